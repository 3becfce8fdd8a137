"""Whether the text that the model generates is the label."""

import re
import unicodedata
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from intervene.data.example_batch import ExampleBatch
from intervene.errors import InputError
from intervene.metrics.base import Metric
from intervene.metrics.readouts import Generated, Writing

_SPARE_TOKENS = 3  # the model may spell an answer in more tokens, and the next one ends its word


@dataclass(frozen=True)
class _StartsWithLabel(Generated):
    def writing(self, batch: ExampleBatch) -> Writing:
        data = batch.data
        if not data.labels.are_classes:
            raise InputError("exact_match needs labels that are text or token ids.")
        longest = data.answers.longest_label if data.answers else int(data.labels.counts.max())
        return Writing(longest + _SPARE_TOKENS)

    def from_texts(self, texts: list[str], batch: ExampleBatch) -> Tensor:
        data = batch.data
        tokenizer = data.table.collator.tokenizer
        matches = []
        for text, example in zip(texts, batch.indices.tolist(), strict=True):
            if data.answers:
                forms = data.answers.label_forms[example]
            else:
                forms = [data.labels.take(np.array([example]))[0].tolist()]
            matches.append(any(_matches(text, form, tokenizer) for form in forms))
        return torch.tensor(matches, dtype=torch.float32, device=batch.device)


def _matches(text: str, form: list[int], tokenizer: Any) -> bool:
    """Whether `text`, which holds no special token, begins with the tokens `form`."""
    unknown = getattr(tokenizer, "unk_token_id", None)
    if unknown in form and unknown != tokenizer.eos_token_id:
        return False  # the tokenizer cannot write this label
    answer = tokenizer.decode(form, skip_special_tokens=True)
    if not answer or form[-1] == tokenizer.eos_token_id:
        return bool(text.strip() == answer.strip())
    if answer.isspace():
        return text.startswith(answer)
    text, answer = text.lstrip(), answer.strip()
    return text.startswith(answer) and not _goes_on(answer[-1], text[len(answer) :])


def _goes_on(last: str, rest: str) -> bool:
    """Whether `rest` continues the word or number that ends with the character `last`."""
    if any(unicodedata.east_asian_width(character) == "W" for character in last + rest[:1]):
        return False  # Chinese and Japanese put no space between words
    if not last.isalnum():
        return False
    continuation = r"\w|[.,]\d" if last.isdigit() else r"\w"
    return re.match(continuation, rest) is not None


class ExactMatch(Metric):
    """1 if the text from greedy generation begins with the label, as whole words."""

    name = "exact_match"
    readout = _StartsWithLabel()
    is_differentiable = False
    bounds = (0.0, 1.0)
    _is_right_or_wrong = True

    def __call__(self, output: Tensor, batch: ExampleBatch) -> Tensor:
        return output
