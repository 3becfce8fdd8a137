"""Turning a user's labels into targets."""

import re
import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from intervene.activations import Ints
from intervene.errors import InputError, suggest
from intervene.network import Network


@dataclass(frozen=True)
class Labels:
    """Every example's targets, end to end: one for a class, and one for each token of an answer."""

    values: Tensor
    counts: Ints
    offsets: Ints

    @staticmethod
    def of(targets: list[list[Any]]) -> "Labels":
        """Pack each example's list of targets."""
        flat = [target for own in targets for target in own]
        if all(type(target) is int for target in flat):
            values = torch.tensor(flat)
        elif any(isinstance(x, list | tuple) and str in map(type, x) for x in flat):
            raise InputError("A label is a list of texts. If any counts, write iv.AnyOf(*texts).")
        else:
            try:
                values = torch.stack([torch.as_tensor(target).detach().cpu() for target in flat])
            except (TypeError, ValueError, RuntimeError) as error:
                raise InputError(f"The labels must all have one shape and type: {error}") from None
        counts = np.array([len(own) for own in targets])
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
        if self._extremes[0] >= 0 and self._extremes[1] < classes:
            return None
        place = int(((self.values < 0) | (self.values >= classes)).nonzero()[0])
        return int(self.offsets.searchsorted(place, "right")) - 1, int(self.values[place])

    def take(self, examples: Ints) -> tuple[Tensor, Ints, Ints]:
        """The targets of `examples`; for each, its place in `examples` and in its answer."""
        counts = self.counts[examples]
        owners = np.repeat(np.arange(len(examples)), counts)
        steps = np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
        return self.values[torch.from_numpy(self.offsets[examples][owners] + steps)], owners, steps


def encode(network: Network, label: Any, prompt: Any, who: str) -> list[Any]:
    """The targets for one label. `prompt` is the base input that an answer continues."""
    if label is None:
        raise InputError(f"{who} is None.")
    architecture, tokenizer = network.architecture, network.collator.tokenizer
    is_language_model = architecture.language_head is not None
    if isinstance(label, str):
        if architecture.is_masked_lm:  # the answer stands for the mask, and continues nothing
            return _answer_ids(tokenizer, label, None, who, False)
        if is_language_model or (tokenizer is not None and not class_names(network)):
            return _answer_ids(tokenizer, label, prompt, who, architecture.is_encoder_decoder)
        return [_class_index(network, label, who)]
    if is_language_model:
        ids = label.tolist() if hasattr(label, "tolist") else label
        if isinstance(ids, list | tuple) and not ids:
            raise InputError(f"{who} is empty, so it has no tokens.")
        if isinstance(ids, list | tuple) and {*map(type, ids)} == {int}:
            return list(ids)
    if getattr(label, "ndim", None) == 0:
        label = label.item()
    return [int(label) if isinstance(label, int) else label]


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
    # Tokenised after its prompt, since many tokenizers treat the start of a text differently.
    prompt = prompt if isinstance(prompt, str) and not is_target else ""
    texts = [prompt, prompt + answer]
    # A decoder may have a vocabulary of its own, as in Marian. A multilingual tokenizer has one
    # vocabulary, and takes no text_target until it has a target language.
    if is_target and getattr(tokenizer, "tgt_lang", "") is not None:
        before, after = tokenizer(text_target=texts, add_special_tokens=False)["input_ids"]
    else:
        before, after = tokenizer(texts, add_special_tokens=False)["input_ids"]
    if after[: len(before)] != before:
        raise InputError(
            f"{who}, {answer!r}, merges with the end of its prompt, {prompt[-20:]!r}, into other "
            "tokens. End the prompt with no space, and start the answer with one."
        )
    if len(after) == len(before):
        raise InputError(f"{who}, {answer!r}, has no tokens.")
    if re.fullmatch("[A-Za-z]{2}", prompt[-1:] + answer[:1]):
        warnings.warn(
            "An answer has no leading space, so it continues the last word of its prompt. "
            "For a new word, write ' Mary', not 'Mary'.",
            stacklevel=2,
        )
    return list(after[len(before) :])
