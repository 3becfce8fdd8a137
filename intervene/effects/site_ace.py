"""The dose-response curve of a neuron or a direction inside a model, on the cached engine."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import torch
from torch import Tensor

from intervene.architectures.network import network_of
from intervene.data.example_batch import ExampleBatch
from intervene.data.labels import encode
from intervene.effects.curves import CausalEffect
from intervene.effects.data import as_rows
from intervene.effects.function import outputs, profile
from intervene.effects.value_grids import plan_grid
from intervene.errors import InputError
from intervene.execution.config import ExecutionConfig, RunOptions
from intervene.execution.executor import Executor, without_labels
from intervene.inputs.batch import as_batch
from intervene.interventions.bases import Coordinates
from intervene.interventions.builtin import Set
from intervene.interventions.intervention import Intervention
from intervene.metrics.readouts import Logits
from intervene.model import IntervenableModel
from intervene.results.calls import recorded
from intervene.sites import Location, Site
from intervene.utils.activations import Ints, at_least_float32


class _SetEach(Intervention):
    """Sets a coordinate to another value in each of the examples that run."""

    def __init__(self, edit: Set, values: Tensor) -> None:
        super().__init__([edit])
        self._edit, self._values = edit, values

    def _for_batch(self, batch: ExampleBatch) -> Sequence[Set]:
        return [replace(self._edit, value=self._values[torch.from_numpy(batch.positions), None])]


@recorded
def site_ace(
    model: IntervenableModel,
    site: Site,
    inputs: Sequence[Any],
    values: Any = None,
    *,
    subspace: Coordinates | None = None,
    output: Callable[[Tensor], Tensor] | None = None,
    labels: Sequence[Sequence[Any]] | None = None,
    bounds: tuple[float, float] | None = None,
    batch_size: int = 64,
    **options: Unpack[RunOptions],
) -> CausalEffect:
    """Measure the average causal effect of one hidden coordinate: a neuron or a direction.

    It holds the coordinate at each of some values, and averages the model's output over the inputs,
    as `ace` does for an input feature.

    Args:
        model: The wrapped model.
        site: Where the coordinate is. Every token that it selects is held.
        inputs: Unbatched inputs, as in an `Example`.
        values: The values to hold it at. The default is an even grid over the coordinate's own
            range on `inputs`.
        subspace: A subspace of size 1. Without it, the site must select one neuron with `dims`.
        output: Maps a batch of logits (a language model's at the last token) to what is averaged.
        labels: For each input, the classes or one-token answers whose outputs to keep.
        bounds: The range over which the baseline averages, as for `ace`.
        batch_size: The number of examples in one step.
        **options: The run options: `replay`, `cache`, `budget` and `progress`.

    Returns:
        The curve of the mean output against the value.
    """
    edit = Set(site, 0.0, subspace=subspace)
    if isinstance(inputs, str) or not hasattr(inputs, "__len__") or not len(inputs):
        raise InputError("inputs must be a non-empty list of unbatched inputs.")
    network, config = network_of(model), ExecutionConfig.of(site_ace, options, batch_size)
    if isinstance(inputs, np.ndarray) and inputs.dtype.kind == "f":
        inputs = list(as_rows(inputs, model.net, "inputs"))
    splits = {"inputs": without_labels(inputs)}
    with Executor.open(network, splits, [(Location(site),)], config) as executor:
        kept = None if labels is None else _label_indices(model, inputs, labels)
        every, natural = executor.data.splits["inputs"], _natural_values(executor, edit)

        def run(intervention: Intervention, rows: Ints) -> Iterator[tuple[ExampleBatch, Tensor]]:
            for _, batch, results in executor.outputs([intervention], rows, [Logits()]):
                y = outputs(output or (lambda same: same), results[Logits()]).cpu()
                if kept is not None and not 0 <= kept.min() <= kept.max() < y.shape[1]:
                    raise InputError(
                        f"labels must be from 0 to {y.shape[1] - 1} for these outputs."
                    )
                yield batch, y if kept is None else y.gather(1, kept[batch.indices.tolist()])

        if output is not None:  # check that it treats rows apart
            profile(output, at_least_float32(executor.logits(every[:4])))
        ((_, sample),) = run(Intervention(), every[:1])

        def expect(points: Tensor) -> Tensor:
            total = torch.zeros(len(points), sample.shape[1], dtype=torch.float64)
            held = _SetEach(edit, points.repeat_interleave(len(every)))
            for batch, y in run(held, np.tile(every, len(points))):
                total.index_add_(0, torch.from_numpy(batch.positions // len(every)), y.double())
            return total / len(every)

        name = getattr(subspace, "name", None) or repr(site)
        grid = plan_grid(name, natural, values, bounds, categorical=False)
        return CausalEffect(grid.curve(expect, sample.dtype))


def _natural_values(executor: Executor, edit: Set) -> Tensor:
    """The coordinate that `edit` sets, at each selected token of each input."""
    values, bases, size = [], executor.data.bases, executor.config.batch_size
    for rows in np.array_split(bases, -(-len(bases) // size)):  # a site may be wide
        x = executor.activations(edit.site, rows).real_tokens()
        values.append(x if edit.subspace is None else edit.subspace.encode(x))
        if (count := values[-1].shape[-1]) != 1:
            raise InputError(
                f"{edit.site}: a curve needs one coordinate, and there are {count}. Select one "
                "neuron with dims=, or pass a subspace of size 1."
            )
    return torch.cat(values).flatten()


def _label_indices(
    model: IntervenableModel, inputs: Sequence[Any], labels: Sequence[Sequence[Any]]
) -> Tensor:
    labels = labels.tolist() if hasattr(labels, "tolist") else labels
    counts = {len(entry) if isinstance(entry, list | tuple) else 0 for entry in labels}
    if len(labels) != len(inputs) or len(counts) != 1 or 0 in counts:
        raise InputError(f"labels must hold {len(inputs)} lists of one length, one for each input.")
    indices = []
    for row, (item, row_labels) in enumerate(zip(inputs, labels, strict=True)):
        for label in row_labels:
            found = encode(
                model._network, label, as_batch(item).inputs, f"A label of inputs[{row}]"
            )
            if len(found) != 1 or not isinstance(found[0], int):
                raise InputError(f"The label {label!r} of inputs[{row}] is not one class or token.")
            indices += found
    return torch.tensor(indices).reshape(len(inputs), -1)
