"""The way from a pass's logits to its readouts, and from those to the metrics' values."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from intervene.data.example_batch import ExampleBatch
from intervene.metrics import Metric
from intervene.metrics.readouts import Readout, WithUnedited

# The readouts of one batch with one intervention.
Outputs = dict[Readout, Tensor]


def inner_readouts(readouts: Iterable[Readout]) -> list[Readout]:
    """The distinct readouts to take of the edited model. A `WithUnedited` needs its inner one."""
    inner = [
        readout.inner if isinstance(readout, WithUnedited) else readout for readout in readouts
    ]
    return list(dict.fromkeys(inner))


def read_logits(readouts: Iterable[Readout], logits: Tensor, batch: ExampleBatch) -> Outputs:
    """Each of `readouts`, from the logits at the label tokens, on the batch's device."""
    return {readout: readout.from_logits(logits, batch).to(batch.device) for readout in readouts}


def add_unedited(
    outputs: Sequence[Outputs], readouts: Iterable[Readout], unedited: Callable[[Readout], Tensor]
) -> None:
    """Add each `WithUnedited` of `readouts` to `outputs`, which already have its inner readout.

    Args:
        unedited: Gives a readout of the model with no intervention.
    """
    for readout in dict.fromkeys(readouts):
        if isinstance(readout, WithUnedited):
            without_edits = unedited(readout.inner)
            for output in outputs:
                output[readout] = torch.stack([output[readout.inner], without_edits], dim=1)


def metric_values(metrics: Iterable[Metric], outputs: Outputs, batch: ExampleBatch) -> list[Tensor]:
    """Each metric's value for each example."""
    return [metric._of_each(outputs[metric.readout], batch) for metric in metrics]
