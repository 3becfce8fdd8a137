"""A user's `(logits, labels)` functions, as metrics."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from intervene.data.example_batch import ExampleBatch
from intervene.errors import InputError
from intervene.metrics.base import Metric

LogitsFunction = Callable[[Tensor, Tensor], Tensor]


@dataclass
class MetricFunction(Metric):
    """A function that scores each label. An answer of several tokens gets its lowest score."""

    function: LogitsFunction
    name: str = "metric"
    keeps_gradient: bool = False  # otherwise the function may leave torch, as for NumPy

    def __call__(self, output: Tensor, batch: ExampleBatch) -> Tensor:
        logits = output if self.keeps_gradient else output.detach()
        scores: object = self.function(logits, batch.labels)
        if not isinstance(scores, Tensor) or scores.shape != (len(output),):
            raise InputError(
                f"metric must return one score for each label, [{len(output)}], "
                f"not {_described(scores)}."
            )
        # The function may hide NaN logits: argmax picks a class even among them.
        is_broken = output.isnan().reshape(len(output), -1).any(1)
        scores = scores.to(output.device, torch.float32).masked_fill(is_broken, torch.nan)
        return batch.per_example(scores, "amin")


@dataclass
class LossFunction(Metric):
    """A function that gives one loss for a whole batch."""

    function: LogitsFunction
    name: str = "loss"
    higher_is_better: bool = False

    def loss(self, output: Tensor, batch: ExampleBatch) -> Tensor:
        loss: object = self.function(output, batch.labels)
        if not isinstance(loss, Tensor) or loss.ndim:
            raise InputError(f"loss must return a scalar tensor, not {_described(loss)}.")
        return loss

    def _terms_in_loss(self, batch: ExampleBatch) -> int:
        return len(batch.owners)  # it is taken for a mean over the rows of its logits


class LossOfBatch(Metric):
    """Gives each example the loss of its batch, which is all that a user's loss function tells."""

    higher_is_better = False

    def __init__(self, inner: Metric) -> None:
        self.name, self.readout, self._inner = inner.name, inner.readout, inner

    def __call__(self, output: Tensor, batch: ExampleBatch) -> Tensor:
        return self._inner.loss(output, batch).expand(len(batch))


def takes_arguments(function: Callable[..., object], count: int) -> bool:
    """Whether `function` may be called with that many arguments, as far as can be told."""
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # a built-in function may have no signature
        pass
    return True


def _described(value: object) -> str:
    return f"shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
