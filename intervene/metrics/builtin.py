"""The library's own metrics, but for `exact_match`."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from intervene.data.example_batch import ExampleBatch
from intervene.errors import InputError
from intervene.metrics.base import Metric
from intervene.metrics.readouts import (
    AmongAnswers,
    LabelPair,
    LabelScores,
    Logits,
    Prediction,
    WithUnedited,
)

_TOKENS_AT_ONCE = 32  # a divergence makes several copies of their logits


class _BuiltIn(Metric):
    _scores_examples_apart = True


class Accuracy(_BuiltIn):
    """1 if the label is the likeliest choice, or with no choices the top at each of its tokens."""

    name, readout, is_differentiable = "accuracy", LabelScores("metric"), False

    def __call__(self, output: Tensor, batch: ExampleBatch) -> Tensor:
        margins = output[:, 1].detach()
        return (margins > 0).float().masked_fill(margins.isnan(), torch.nan)


class AccuracyAmongAnswers(_BuiltIn):
    """1 if the label is the likeliest of all the examples' distinct labels and base labels."""

    name, readout, is_differentiable = "accuracy_among_answers", AmongAnswers(), False

    def __call__(self, output: Tensor, batch: ExampleBatch) -> Tensor:
        return (output > 0).float().masked_fill(output.isnan(), torch.nan)


class CrossEntropy(_BuiltIn):
    """Minus the log-probability of the label. As a loss, it is the mean over label tokens."""

    name, readout, higher_is_better = "cross_entropy", LabelScores("loss"), False

    def __call__(self, output: Tensor, batch: ExampleBatch) -> Tensor:
        return output[:, 0]

    def loss(self, output: Tensor, batch: ExampleBatch) -> Tensor:
        return output[:, 0].sum() / len(batch.owners)

    def _weights_in_loss(self, batch: ExampleBatch) -> NDArray[np.float64]:
        return np.full(len(batch), 1 / len(batch.owners))

    def _terms_in_loss(self, batch: ExampleBatch) -> int:
        return len(batch.owners)


class Probability(_BuiltIn):
    """The probability of the label: for an answer, that of all its tokens."""

    name, readout = "probability", LabelScores("metric")

    def __call__(self, output: Tensor, batch: ExampleBatch) -> Tensor:
        return (-output[:, 0]).exp()


class LogitDifference(_BuiltIn):
    """log p(label) - log p(base_label), which for single tokens is the difference of logits."""

    name, readout = "logit_difference", LabelPair(normalised=False)

    def __call__(self, output: Tensor, batch: ExampleBatch) -> Tensor:
        return output[:, 0] - output[:, 1]


class ProbabilityDifference(_BuiltIn):
    """p(label) - p(base_label)."""

    name, readout = "probability_difference", LabelPair(normalised=True)

    def __call__(self, output: Tensor, batch: ExampleBatch) -> Tensor:
        return output[:, 0].exp() - output[:, 1].exp()


class LogOdds(_BuiltIn):
    """How far the intervention raises the logit difference: CausalGym's log odds ratio."""

    name, readout = "log_odds", WithUnedited(LabelPair(normalised=False))

    def __call__(self, output: Tensor, batch: ExampleBatch) -> Tensor:
        edited, unedited = (output[..., 0] - output[..., 1]).unbind(1)
        return edited - unedited


class KL(_BuiltIn):
    """KL(unedited || edited) of the model's distributions, summed over the label's positions."""

    name, readout, higher_is_better = "kl", WithUnedited(Logits()), False

    def __call__(self, output: Tensor, batch: ExampleBatch) -> Tensor:
        if output.ndim != 3 or output.shape[2] < 2:
            raise InputError(
                "kl needs logits [batch, classes] for two classes or more, not "
                f"{list(output[:, 0].shape)}."
            )
        divergences = []
        for piece in output.split(_TOKENS_AT_ONCE):
            edited, unedited = piece.log_softmax(-1).unbind(1)
            terms = unedited.exp() * (unedited - edited).masked_fill(unedited.isneginf(), 0)
            divergences.append(terms.sum(-1))
        return batch.per_example(torch.cat(divergences))


class SquaredError(_BuiltIn):
    """The squared error of the model's output, or of the logit difference of two choices."""

    name, readout, higher_is_better = "squared_error", Prediction(), False

    def __call__(self, output: Tensor, batch: ExampleBatch) -> Tensor:
        targets = batch.labels
        if not targets.is_floating_point() or output.numel() != targets.numel():
            raise InputError(
                "squared_error needs labels that are floats, one for each output of the model. "
                f"Here they are {targets.dtype} {list(targets.shape)}, and the output is "
                f"{list(output.shape)}. To score a logit difference, give each example two choices."
            )
        return (output.reshape(len(batch), -1) - targets.reshape(len(batch), -1)).square().mean(1)
