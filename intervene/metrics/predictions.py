"""Each example's top answer, which a result keeps beside its scores."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from intervene.architectures.network import Network
from intervene.data.answers import BASE_LABEL
from intervene.data.causal.data import Counterfactuals
from intervene.data.dataset import EncodedDataset
from intervene.data.example_batch import ExampleBatch
from intervene.data.examples import Example, forms_of
from intervene.data.labels import class_names, takes_answer_text
from intervene.inputs.text import token_text
from intervene.metrics.answer_scores import score_answers
from intervene.metrics.base import Metric
from intervene.metrics.readouts import Readout, is_cpu_float32
from intervene.utils.activations import on_device

_NO_ANSWER = -1


@dataclass(frozen=True)
class _TopAnswer(Readout):
    """`[examples]`: the place of the likeliest among its choices, or else the top class."""

    def from_logits(self, logits: Tensor, batch: ExampleBatch) -> Tensor:
        if logits.ndim != 2 or logits.shape[1] < 2:
            return torch.full([len(batch)], _NO_ANSWER)
        top = logits[_first_rows(batch, logits.device)].argmax(1)
        answers = batch.data.answers
        if not (answers and answers.choice_places):
            return top
        scores, _ = score_answers(logits, batch, answers)
        scores[:, BASE_LABEL] = -torch.inf  # it is among the other choices too
        found = top.tolist()
        best_answers = scores.argmax(1).tolist()
        for row, example in enumerate(batch.indices.tolist()):
            if example in answers.choice_places:
                found[row] = answers.choice_places[example][best_answers[row]]
        return torch.tensor(found)

    def fuses_with(self, head: nn.Linear, batch: ExampleBatch) -> bool:
        answers = batch.data.answers
        return is_cpu_float32(head) and not (answers and answers.choice_places)

    def from_hidden(self, head: nn.Linear, hidden: Tensor, batch: ExampleBatch) -> Tensor:
        first = hidden[_first_rows(batch, hidden.device)]
        return nn.functional.linear(first, head.weight, head.bias).argmax(1)


def _first_rows(batch: ExampleBatch, device: torch.device) -> Tensor:
    """The row of the logits that predicts the first token of each example's answer."""
    return on_device(np.searchsorted(batch.owners, np.arange(len(batch))), device)


class TopAnswer(Metric):
    """Scores each example with the number of its top answer, for `predictions_of` to read."""

    name = "top answer"
    readout = _TopAnswer()

    def __call__(self, output: Tensor, batch: ExampleBatch) -> Tensor:
        return output


def has_choices(data: EncodedDataset) -> bool:
    """Whether some example is judged among choices."""
    return bool(data.answers and data.answers.choice_places)


def predictions_of(network: Network, examples: Iterable[Example], top: Tensor) -> list[Any] | None:
    """The answers that the scores of `TopAnswer` stand for, in the form of the examples' labels."""
    if (top == _NO_ANSWER).any():
        return None
    if isinstance(examples, Counterfactuals) and isinstance(examples._labels, Tensor):
        return top.long().tolist()  # so that no object is made for each of many examples
    predictions = []
    for example, number in zip(examples, top.long().tolist(), strict=True):
        if example.choices is not None:
            predictions.append(example.choices[number])
        elif not isinstance(forms_of(example.label)[0], str):
            predictions.append(number)
        elif takes_answer_text(network):
            predictions.append(token_text(network.collator.tokenizer, number))
        else:
            predictions.append(class_names(network).get(number, number))
    return predictions
