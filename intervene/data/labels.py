"""Turning a user's labels into targets."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from intervene.architectures.network import Network
from intervene.errors import InputError, suggest
from intervene.utils.activations import Ints
from intervene.utils.indexing import to_python


class AsWritten(str):
    """An answer whose spacing is settled, so that the model is not asked whether it lacks one."""


@dataclass(frozen=True)
class Labels:
    """Every example's targets, end to end: one for a class, and one for each token of an answer."""

    values: Tensor
    counts: Ints
    offsets: Ints

    @staticmethod
    def of(targets: list[list[Any]]) -> "Labels":
        """Pack each example's list of targets."""
        flat = [target for example_targets in targets for target in example_targets]
        if all(type(target) is int for target in flat):
            values = torch.tensor(flat)
        elif any(isinstance(target, list | tuple) and str in map(type, target) for target in flat):
            raise InputError("A label is a list of texts. If any counts, write iv.AnyOf(*texts).")
        else:
            try:
                values = torch.stack([torch.as_tensor(target).detach().cpu() for target in flat])
            except (TypeError, ValueError, RuntimeError) as error:
                raise InputError(f"The labels must all have one shape and type: {error}") from None
        counts = np.array([len(example_targets) for example_targets in targets])
        return Labels(values, counts, counts.cumsum() - counts)

    @staticmethod
    def one_each(values: Tensor) -> "Labels":
        """One of `values` for each example."""
        return Labels(values, np.ones(len(values), dtype=np.int64), np.arange(len(values)))

    @property
    def are_classes(self) -> bool:
        """Whether each target is a class index or a token id."""
        return self.values.ndim == 1 and self.values.dtype == torch.int64

    @cached_property
    def _extremes(self) -> tuple[int, int]:
        return int(self.values.min()), int(self.values.max())

    def first_outside(self, classes: int) -> tuple[int, int] | None:
        """The first example with a target that is not one of `classes`, and that target."""
        lowest, highest = self._extremes
        if lowest >= 0 and highest < classes:
            return None
        place = int(((self.values < 0) | (self.values >= classes)).nonzero()[0])
        return int(self.offsets.searchsorted(place, "right")) - 1, int(self.values[place])

    def tokens_of(self, example: int) -> tuple[int, ...]:
        """The classes or token ids of one example."""
        start = self.offsets[example]
        return tuple(self._as_list[start : start + self.counts[example]])

    @cached_property
    def _as_list(self) -> list[int]:
        return self.values.tolist()

    def take(self, examples: Ints) -> tuple[Tensor, Ints, Ints]:
        """The targets of `examples`; for each, its place in `examples` and in its answer."""
        counts = self.counts[examples]
        owners = np.repeat(np.arange(len(examples)), counts)
        steps = np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
        return self.values[torch.from_numpy(self.offsets[examples][owners] + steps)], owners, steps


def encode(network: Network, label: Any, prompt: Any, who: str) -> list[Any]:
    """The targets for one label. `prompt` is the base input that an answer continues."""
    if type(label) is int:
        return [label]
    if label is None:
        raise InputError(
            f"{who} is None. Give the answer, as in iv.Example(prompt, label=answer). To score "
            "generated text with no label, use metric=iv.Judge(function)."
        )
    architecture = network.architecture
    tokenizer = network.collator.tokenizer
    is_language_model = architecture.language_head is not None
    if isinstance(label, str):
        if architecture.is_masked_lm:  # the answer stands for the mask, and continues nothing
            return _answer_ids(tokenizer, label, None, who, is_target=False)
        if is_language_model or takes_answer_text(network):
            return _answer_ids(tokenizer, label, prompt, who, architecture.is_encoder_decoder)
        return [_class_index(network, label, who)]
    if is_language_model:
        ids = to_python(label)
        if isinstance(ids, list | tuple) and not ids:
            raise InputError(f"{who} is empty, so it has no tokens.")
        if is_id_list(ids):
            return list(ids)
    if getattr(label, "ndim", None) == 0:
        label = label.item()
    return [int(label) if isinstance(label, int) else label]


def is_id_list(value: object) -> bool:
    """Whether `value` is a list or a tuple of one Python int or more."""
    return isinstance(value, list | tuple) and {type(item) for item in value} == {int}


def takes_answer_text(network: Network) -> bool:
    """Whether a label that is text gets tokenised, as opposed to naming a class."""
    architecture = network.architecture
    predicts_tokens = architecture.language_head is not None or architecture.is_masked_lm
    return network.collator.tokenizer is not None and (predicts_tokens or not class_names(network))


def class_names(network: Network) -> dict[int, str]:
    """The name of each class, if the model's config has them."""
    return getattr(getattr(network.architecture.core, "config", None), "id2label", None) or {}


def _class_index(network: Network, name: str, who: str) -> int:
    classes = {text: int(index) for index, text in class_names(network).items()}
    if not classes:
        raise InputError(f"{who} is {name!r}, but the model names no classes. Give the index.")
    if name not in classes:
        raise InputError(f"{who} is {name!r}, which is not a class. {suggest(name, classes)}")
    return classes[name]


def _answer_ids(tokenizer: Any, answer: str, prompt: Any, who: str, is_target: bool) -> list[int]:
    if tokenizer is None:
        raise InputError(f"{who} is text, which needs iv.IntervenableModel(net, tokenizer=tok).")
    # An answer is tokenised after its prompt, since many tokenizers treat the start of a text
    # differently. Where the two merge, as "17" and "32" do, the prompt keeps the tokens that the
    # model is given, and the answer gets those that it has after a line break, or else alone.
    contexts = [prompt, "\n", ""] if isinstance(prompt, str) and not is_target else [""]
    for context in contexts:
        before, after = _token_ids(tokenizer, [context, context + answer], is_target)
        ids = after[len(before) :]
        if ids and after[: len(before)] == before:
            break
    if not ids:
        raise InputError(f"{who}, {answer!r}, has no tokens.")
    unknown = getattr(tokenizer, "unk_token_id", None)
    if unknown in ids and str(tokenizer.unk_token) not in answer:
        raise InputError(
            f"{who}, {answer!r}, has a part that the tokenizer does not know. It would become "
            f"{tokenizer.unk_token}, and so count as right for any unknown word."
        )
    return ids


def _token_ids(tokenizer: Any, texts: list[str], is_target: bool) -> list[list[int]]:
    # A decoder may have a vocabulary of its own, as in Marian. A multilingual tokenizer has one
    # vocabulary, and takes no text_target until it has a target language.
    as_target = is_target and getattr(tokenizer, "tgt_lang", "") is not None
    if as_target:
        encoded = tokenizer(text_target=texts, add_special_tokens=False)
    else:
        encoded = tokenizer(text=texts, add_special_tokens=False)
    return [list(ids) for ids in encoded["input_ids"]]
