"""The library's own metrics of the logits. `exact_match` has a module of its own."""

import math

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

    name = "accuracy"
    readout = LabelScores("metric")
    is_differentiable = False
    bounds = (0.0, 1.0)
    _is_right_or_wrong = True

    def __call__(self, output: Tensor, batch: ExampleBatch) -> Tensor:
        margins = output[:, 1].detach()
        return (margins > 0).float().masked_fill(margins.isnan(), torch.nan)


class AccuracyAmongAnswers(_BuiltIn):
    """1 if the label is the likeliest of all the examples' distinct labels and base labels."""

    name = "accuracy_among_answers"
    readout = AmongAnswers()
    is_differentiable = False
    bounds = (0.0, 1.0)
    _is_right_or_wrong = True

    def __call__(self, output: Tensor, batch: ExampleBatch) -> Tensor:
        return (output > 0).float().masked_fill(output.isnan(), torch.nan)


class CrossEntropy(_BuiltIn):
    """Minus the log-probability of the label. As a loss, it is the mean over label tokens."""

    name = "cross_entropy"
    readout = LabelScores("loss")
    higher_is_better = False
    bounds = (0.0, math.inf)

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

    name = "probability"
    readout = LabelScores("metric")
    bounds = (0.0, 1.0)

    def __call__(self, output: Tensor, batch: ExampleBatch) -> Tensor:
        return (-output[:, 0]).exp()


class LogitDifference(_BuiltIn):
    """log p(label) - log p(base_label), which for single tokens is the difference of logits."""

    name = "logit_difference"
    readout = LabelPair(normalised=False)
    bounds = (-math.inf, math.inf)

    def __call__(self, output: Tensor, batch: ExampleBatch) -> Tensor:
        return output[:, 0] - output[:, 1]


class ProbabilityDifference(_BuiltIn):
    """p(label) - p(base_label)."""

    name = "probability_difference"
    readout = LabelPair(normalised=True)
    bounds = (-1.0, 1.0)

    def __call__(self, output: Tensor, batch: ExampleBatch) -> Tensor:
        return output[:, 0].exp() - output[:, 1].exp()


class LogOdds(_BuiltIn):
    """How far the intervention raises the logit difference: CausalGym's log odds ratio."""

    name = "log_odds"
    readout = WithUnedited(LabelPair(normalised=False))
    bounds = (-math.inf, math.inf)

    def __call__(self, output: Tensor, batch: ExampleBatch) -> Tensor:
        edited, unedited = (output[..., 0] - output[..., 1]).unbind(1)
        return edited - unedited


class KL(_BuiltIn):
    """KL(unedited || edited) of the model's distributions, summed over the label's positions."""

    name = "kl"
    readout = WithUnedited(Logits())
    higher_is_better = False
    bounds = (0.0, math.inf)
    ignores_labels = True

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

    name = "squared_error"
    readout = Prediction()
    higher_is_better = False
    bounds = (0.0, math.inf)
    _is_squared_error = True

    def __call__(self, output: Tensor, batch: ExampleBatch) -> Tensor:
        targets = batch.labels
        if not targets.is_floating_point() or output.numel() != targets.numel():
            raise InputError(
                "squared_error needs labels that are floats, one for each output of the model. "
                f"Here they are {targets.dtype} {list(targets.shape)}, and the output is "
                f"{list(output.shape)}. To score a logit difference, give each example two choices."
            )
        errors = output.reshape(len(batch), -1) - targets.reshape(len(batch), -1)
        return errors.square().mean(1)
