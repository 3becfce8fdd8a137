"""Putting a space before the answers that need one, by asking the model.

To most tokenizers "Mary" and " Mary" are different tokens. After "Her name is" only the second can
come, and after an opening quote only the first.
"""

import logging
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from intervene.architectures.network import Network
from intervene.data import encoding
from intervene.data.causal.data import Counterfactuals
from intervene.data.examples import Example, answers_of, labels_of, with_answers
from intervene.data.labels import AsWritten, takes_answer_text
from intervene.errors import InputError
from intervene.execution.answers.sampling import odd_stride
from intervene.execution.batching.length_groups import in_batches
from intervene.execution.passes.runner import Runner
from intervene.inputs.batch import Batch, as_batch
from intervene.interventions.intervention import Intervention
from intervene.metrics.readouts import LabelScores
from intervene.utils.warn import warn

_MOST_TRIED = 8
# The model clearly prefers a form that is ten times as likely as the other.
_CLEAR_PREFERENCE = math.log(10)
Splits = Mapping[str, Iterable[Example]]


class _PromptedAnswer(NamedTuple):
    """An answer, with the text of the prompt that it follows."""

    example: Example
    prompt: str
    answer: str


def with_spaces(network: Network, splits: Splits, batch_size: int) -> Splits:
    """`splits`, with a space before their answers if the model clearly expects one there.

    Words and numbers are decided apart. The labels decide if any lacks a space, so that adding
    choices does not change them.
    """
    if not takes_answer_text(network) or not any(map(_has_text, splits.values())):
        return splits
    examples = [example for part in splits.values() for example in part]
    spacer = _Spacer(network, batch_size)
    spacer.refuse_trailing_spaces(examples)
    kinds = [kind for kind in ("word", "number") if spacer.expects_space(examples, kind)]
    if not kinds:
        return splits
    return {
        name: [spacer.spaced(example, kinds) for example in part] for name, part in splits.items()
    }


def _has_text(examples: Iterable[Example]) -> bool:
    if isinstance(examples, Counterfactuals) and isinstance(examples._labels, Tensor):
        return False
    return any(type(answer) is str for example in examples for answer in answers_of(example))


class _Spacer:
    """Asks the model where it expects a space."""

    def __init__(self, network: Network, batch_size: int) -> None:
        self._network = network
        self._batch_size = batch_size
        self._tokenizer = network.collator.tokenizer
        self._space_matters: dict[str, bool] = {}

    def expects_space(self, examples: Sequence[Example], kind: str) -> bool:
        """Whether the answers of `kind` that have no space should get one. Tells the user."""
        bare = self._bare_answers(examples, kind, labels_of)
        if not bare:
            bare = self._bare_answers(examples, kind, answers_of)
        if not bare:
            return False
        tried = _sample(bare)
        as_written = [
            Example(prompted.example.base, {}, _first_word(prompted)) for prompted in tried
        ]
        spaced = [replace(example, label=f" {example.label}") for example in as_written]
        answer = bare[0].answer[:40]
        if self._prefers(spaced, as_written):
            logging.getLogger("intervene").warning(
                "Scoring %r for %r, and likewise the other answers, as the model expects a space.",
                f" {answer}",
                answer,
            )
            return True
        if any(re.search(r"[^\W\d_]$|[.,:;!?]$", prompted.prompt) for prompted in tried):
            warn(
                f"The answer {answer!r} has no leading space, and is scored as it is written, "
                f"since the model does not clearly expect one. For a new word, write ' {answer}'."
            )
        return False

    def spaced(self, example: Example, kinds: Sequence[str]) -> Example:
        """`example`, with a space before each of its answers of `kinds` that has none."""

        def with_space(answer: object) -> object:
            return f" {answer}" if self._kind_if_bare(example, answer) in kinds else answer

        return with_answers(example, with_space)

    def refuse_trailing_spaces(self, examples: Sequence[Example]) -> None:
        """Raise if prompts end in a space that the model expects as a part of the next token.

        Dropping the space would move every site that counts from the end, so the user must do it.
        """
        if not self._network.architecture.continues_text:
            return
        answers = []
        for example in examples:
            prompt = as_batch(example.base).inputs
            if isinstance(prompt, str) and prompt.endswith(" ") and prompt.strip():
                for label in labels_of(example):
                    if type(label) is str and label.strip():
                        answers.append(_PromptedAnswer(example, prompt, label))
        tried = _sample(answers)
        as_written = [Example(prompted.prompt, {}, _first_word(prompted)) for prompted in tried]
        moved = [
            Example(example.base.rstrip(" "), {}, " " + example.label.lstrip(" "))
            for example in as_written
        ]
        if tried and self._prefers(moved, as_written):
            raise InputError(
                f"{tried[0].example.origin or 'A prompt'} ends in a space, "
                f"{tried[0].prompt[-20:]!r}, but the model expects that space as a part of the "
                f"answer's first token. End the prompt with no space, and write the answer as "
                f"{moved[0].label!r}."
            )

    def _bare_answers(
        self, examples: Sequence[Example], kind: str, listed: Callable[[Example], Iterable[Any]]
    ) -> list[_PromptedAnswer]:
        """The answers of `kind` that may lack a space, of those that `listed` gives."""
        return [
            _PromptedAnswer(example, self._prompt(example), answer)
            for example in examples
            for answer in listed(example)
            if self._kind_if_bare(example, answer) == kind
        ]

    def _kind_if_bare(self, example: Example, answer: object) -> str | None:
        """Whether `answer` is a word or a number, if it may lack a space after its prompt."""
        if not isinstance(answer, str) or isinstance(answer, AsWritten) or not answer[:1].isalnum():
            return None
        if unicodedata.east_asian_width(answer[0]) == "W":
            return None  # Chinese and Japanese put no space between words.
        last = self._prompt(example)[-1:]
        if last.isspace() or (last.isdigit() and answer[0].isdigit()):
            return None
        if f" {answer}" in answers_of(example) or not self._does_space_matter(last, answer):
            return None
        return "number" if answer[0].isdigit() else "word"

    def _does_space_matter(self, last: str, answer: str) -> bool:
        """Whether a space changes the tokens. To BERT's tokenizer, for one, it does not."""
        key = last + answer[:1]
        if key not in self._space_matters:
            encode = partial(self._tokenizer.encode, add_special_tokens=False)
            anchor = "\n" if last else ""
            self._space_matters[key] = encode(anchor + answer) != encode(f"{anchor} {answer}")
        return self._space_matters[key]

    def _prompt(self, example: Example) -> str:
        """The text that the answer continues. One at a mask or in a decoder continues none."""
        architecture = self._network.architecture
        if architecture.is_masked_lm or architecture.is_encoder_decoder:
            return ""
        base: Batch = encoding.with_text(self._network, as_batch(example.base))
        if isinstance(base.inputs, Tensor) and base.inputs.ndim == 1:
            return str(self._tokenizer.decode(base.inputs[-4:]))
        return base.inputs if isinstance(base.inputs, str) else ""

    def _prefers(self, first: list[Example], second: list[Example]) -> bool:
        """Whether the model clearly prefers the labels of `first` in most of the pairs."""
        score = partial(log_probabilities, self._network, batch_size=self._batch_size)
        with np.errstate(invalid="ignore"):
            gains = score(first) - score(second)
        return bool(2 * (gains > _CLEAR_PREFERENCE).sum() > len(gains))


def log_probabilities(network: Network, examples: list[Example], batch_size: int) -> np.ndarray:
    """The log-probability of each label, or -inf if it cannot be scored, as for too few masks."""
    try:
        return _log_probabilities(network, examples, batch_size)
    except InputError:
        if len(examples) == 1:
            return np.array([-np.inf])
        return np.concatenate([log_probabilities(network, [example], 1) for example in examples])


def _log_probabilities(network: Network, examples: list[Example], batch_size: int) -> np.ndarray:
    readout = LabelScores("metric")
    data = encoding.build(network, [], {"answers": examples})
    runner = Runner(network, data, batch_size=batch_size)
    losses = []
    for indices in in_batches([np.arange(len(examples))], batch_size):
        step = runner.prepare(runner.batch(indices), [Intervention()])
        (outputs,) = runner.forward(step, [readout])
        losses += outputs[readout][:, 0].tolist()
    return -np.array(losses)


def _sample(answers: list[_PromptedAnswer]) -> list[_PromptedAnswer]:
    return answers[:: odd_stride(len(answers), _MOST_TRIED)]


def _first_word(prompted: _PromptedAnswer) -> str:
    """The start of the answer, which is all that a space bears on. Masks need the whole of it."""
    if not prompted.prompt:
        return prompted.answer
    return re.split(r"(?<=\S)\s", prompted.answer, maxsplit=1)[0]
