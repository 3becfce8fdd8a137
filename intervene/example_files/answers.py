"""The labels of a table, in the form that a model takes."""

import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from intervene.architectures.network import Network
from intervene.data import encoding
from intervene.data.examples import Example, answers_of, forms_of, labels_of, with_answers
from intervene.data.labels import AsWritten, class_names
from intervene.errors import InputError
from intervene.execution.answers.spacing import log_probabilities
from intervene.execution.cudnn import without_cudnn
from intervene.hooks.freezing import frozen
from intervene.inputs.batch import as_batch

_MOST_TRIED, _BATCH_SIZE = 32, 4
_FIELDS = ("label", "base_label")
_INDEX = re.compile(r"(\d{1,9})(?:[.,]0*)?", re.ASCII)
IDS_HINT = (
    "If they are token ids, give labels_are_ids=True in Python, or --labels-are-ids to a command."
)


def plain_spelling(text: str) -> str:
    """`text` without its letter case, outer spaces, final full stop and full-width letters."""
    return unicodedata.normalize("NFKC", text).strip().casefold().rstrip(".")


def token_ids(text: str) -> list[int]:
    """The ids in `12`, `12.0` or `[12, 7]`. Other text has none."""
    text = text.strip()
    is_list = text.startswith("[") and text.endswith("]")
    parts = text[1:-1].replace(",", " ").split() if is_list else [text]
    ids = []
    for part in parts:
        match = re.fullmatch(r"(\d{1,9})(\.0)?", part, re.ASCII)
        if match is None:
            return []
        ids.append(int(match[1]))
    return ids


def check_ids(network: Network, examples: Sequence[Example]) -> None:
    """Raise unless each label is made of the model's token ids."""
    architecture = network.architecture
    if architecture.classifies:
        raise InputError(
            "The labels cannot be token ids, since the model is a classifier. Its class indices "
            "are read with no option."
        )
    head_size = getattr(architecture.language_head, "out_features", None)
    size = head_size or len(network.collator.tokenizer)
    for example in examples:
        largest = max(np.max(answer) for answer in answers_of(example))
        if largest >= size:
            raise InputError(
                f"A label in {example.origin} has the token id {largest}, but the model's ids go "
                f"up to {size - 1}. Use the ids of this model's tokenizer."
            )


def are_classes(network: Network, examples: Sequence[Example]) -> bool:
    """Whether the labels stand for classes, and not for answer text."""
    architecture = network.architecture
    if architecture.language_head is not None or architecture.is_masked_lm:
        return False
    if class_names(network) or network.collator.tokenizer is None:
        return True
    # A plain module takes either. Most labels decide, so that a mistyped index is an error.
    labels = [label for example in examples for label in labels_of(example)]
    indices = [label for label in labels if _INDEX.fullmatch(label.strip())]
    return 2 * len(indices) >= len(labels)


def as_classes(network: Network, examples: Sequence[Example]) -> list[Example]:
    """`examples` with each label as the index of its class. A name wins over a number."""
    names = class_names(network)

    def index(example: Example, text: str) -> int:
        for form in (str, lambda name: name.strip().casefold(), plain_spelling):
            matches = [number for number, name in names.items() if form(name) == form(text)]
            if len(matches) == 1:
                return int(matches[0])
        digits = _INDEX.fullmatch(text.strip())
        if digits and (not names or int(digits[1]) in names):
            return int(digits[1])
        fields = (field for field in _FIELDS if text in forms_of(getattr(example, field)))
        field = next(fields, "choice")
        core = network.architecture.core
        if getattr(core, "base_model", None) is core:
            raise InputError(
                f"The {field} in {example.origin} is {text!r:.60}, but a {type(core).__name__} has "
                "no head to give an answer or a class. Load it with AutoModelForCausalLM or "
                "AutoModelForSequenceClassification."
            )
        classes = ", ".join(f"{number} or {name!r}" for number, name in sorted(names.items())[:10])
        raise InputError(
            f"The {field} in {example.origin} is {text!r:.60}, which is not a class. "
            + (f"The model has {classes}." if names else "Give its index.")
        )

    return [with_answers(example, partial(index, example)) for example in examples]


def with_spaces(
    network: Network, examples: Sequence[Example], name: str, add: bool | None
) -> tuple[list[Example], str]:
    """`examples` with a space before each answer that needs one, and a note that says so.

    Unless `add` decides, the model does: it is asked which form follows some of the prompts.
    """
    # The labels decide if any is bare, so that adding choices does not change them.
    bare = _bare_answers(network, examples, labels_of)
    if not bare:
        bare = _bare_answers(network, examples, answers_of)
    if not bare:
        kept = as_written(examples) if add is False else list(examples)
        return kept, ""
    why = "as asked"
    if add is None:
        # Use an odd stride, so that both labels and base labels are sampled.
        stride = math.ceil(len(bare) / _MOST_TRIED)
        if stride % 2 == 0:
            stride += 1
        pairs = []
        for example, text in bare[::stride]:
            pairs += [Example(example.base, {}, f" {text}"), Example(example.base, {}, text)]
        with torch.no_grad(), frozen(network.net), without_cudnn(network.net):
            scores = log_probabilities(network, pairs, _BATCH_SIZE)
        votes = (scores[::2] >= scores[1::2]).tolist()
        add = 2 * sum(votes) >= len(votes)
        why = f"as the model prefers in {votes.count(add)} of the {len(votes)} that were tried"
    _, first = bare[0]
    count = f"{len(bare)} answers of {name}" if len(bare) > 1 else f"1 answer of {name}"
    if not add:
        note = f"No space was put before {count}, such as {first!r:.40}, {why}."
        return as_written(examples), note

    def spaced(example: Example, text: str) -> str:
        return f" {text}" if _is_bare(network, example, text) else str(text)

    note = f"A space was put before {count}, as in {' ' + first!r:.40}, {why}."
    return [with_answers(example, partial(spaced, example)) for example in examples], note


def _bare_answers(
    network: Network, examples: Sequence[Example], answers_in: Callable[[Example], list[Any]]
) -> list[tuple[Example, str]]:
    """Each answer from `answers_in` that has no space before it, with its example."""
    return [
        (example, answer)
        for example in examples
        for answer in answers_in(example)
        if _is_bare(network, example, answer)
    ]


def _is_bare(network: Network, example: Example, answer: str) -> bool:
    """Whether no white space separates an answer from its prompt."""
    if answer[0].isspace():
        return False
    if network.architecture.is_masked_lm:
        # The answer stands for the mask. A space is part of RoBERTa's tokens, but not of BERT's.
        tokenizer = network.collator.tokenizer
        if tokenizer is None:
            return False
        return bool(tokenizer.tokenize(answer) != tokenizer.tokenize(f" {answer}"))
    prompt = encoding.with_text(network, as_batch(example.base)).inputs
    if isinstance(prompt, Tensor) and network.collator.tokenizer is not None:
        prompt = network.collator.tokenizer.decode(prompt) or " "
    return isinstance(prompt, str) and not prompt[-1].isspace()


def as_written(examples: Sequence[Example]) -> list[Example]:
    """`examples`, with their answers marked so that no later call puts a space before them."""
    return [with_answers(example, AsWritten) for example in examples]
