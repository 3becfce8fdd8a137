"""The average and the individual causal effect of a model's inputs."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from intervene.effects.curves import CausalEffect
from intervene.effects.data import as_numbers, as_rows, as_values, column_index, feature_names
from intervene.effects.expectation import DEFAULT_MEMORY, Expectation, Method
from intervene.effects.function import Function, measuring, outputs
from intervene.effects.value_grids import ValueGrid, plan_grid
from intervene.errors import InputError
from intervene.results.calls import recorded
from intervene.utils.warn import warn

Feature = int | str
_Columns = tuple[int, ...]


@recorded
def ace(
    f: Function,
    data: Any,
    feature: Feature | Sequence[Feature] | None = None,
    values: Any = None,
    *,
    method: Method = "exact",
    bounds: tuple[float, float] | None = None,
    categorical: Sequence[Feature | Sequence[Feature]] = (),
    names: Sequence[str] | None = None,
    memory: int = DEFAULT_MEMORY,
) -> CausalEffect:
    """The average causal effect of inputs on every output: `E[f | do(feature = value)] - baseline`.

    It sets a feature to one value in every row, and averages the outputs. The baseline is that
    average, taken over the feature's whole range too.

    Inputs may share a cause, but must not cause each other; for that, see `measure_effects`.

    Args:
        f: A module, or a function from a tensor of rows to their outputs.
        data: A tensor, array or data frame `[rows, ...]`. Features count over a flattened row.
        feature: An index or a name, a list of them, or `None` for all.
        values: What to set each feature to. The default is an even grid over its range, or its
            categories.
        method: `"exact"` averages over the rows. `"taylor"` and `"hessian_free"` expand `f` to
            second order about the mean row, by autograd and by float64 differences.
        bounds: The range over which the baseline averages. The default is that of `values`, or of
            the data if there are fewer than two.
        categorical: Features that hold category codes. A list within it is a one-hot group, which
            counts as one feature with the categories 0, 1, 2 and so on.
        names: A name for each feature. The default is a data frame's columns.
        memory: About how many bytes one batch may take.

    Returns:
        The effect `[values, outputs]` and the parts that it is made of. With several features, each
        tensor gains a first axis.

    Example:
        >>> data = torch.tensor([[0.0, 1.0], [1.0, 5.0], [2.0, 3.0]])
        >>> result = iv.ace(lambda x: 2 * x[:, 0] + x[:, 1], data, 0, [0.0, 2.0])
        >>> result.expectation.flatten(), result.effect.flatten()
        (tensor([3., 7.]), tensor([-2.,  2.]))
    """
    with measuring(f):
        rows = as_rows(data, f)
        width = rows[0].numel()
        labels = feature_names(data, names, width)
        groups = _categorical_groups(categorical, labels)
        listed = range(width) if feature is None else _as_list(feature)
        if not len(listed):
            raise InputError("feature is an empty list.")
        indices = [column_index(item, width, labels) for item in listed]
        targets = list(dict.fromkeys(groups.get(index, (index,)) for index in indices))
        are_categorical = all(target[0] in groups for target in targets)
        if are_categorical and bounds is not None:
            warn("bounds= has no effect: a categorical feature's baseline is over its categories.")
        if are_categorical and _takes_integers(f, data):
            rows = torch.as_tensor(data).to(rows.device)

        flat = rows.flatten(1)
        grids = [
            _plan_grid(flat, labels, target, values, bounds, target[0] in groups)
            for target in targets
        ]
        expectation = Expectation(f, rows, method, memory)
        curves = [
            grid.curve(partial(_mean_outputs, expectation, target), expectation.dtype)
            for target, grid in zip(targets, grids, strict=True)
        ]
    if feature is None or _is_list(feature):
        return CausalEffect(curves)
    return CausalEffect(curves[0])


def individual_effect(f: Function, row: Any, feature: int, values: Any) -> Tensor:
    """The causal effect of a feature on one row: `f(row with feature = value) - f(row)`.

    Args:
        f: A module, or a function from a tensor of rows to their outputs.
        row: One input, `[features]`.
        feature: The index of the feature.
        values: What to set the feature to.

    Returns:
        The change in each output, `[values, outputs]`.
    """
    with measuring(f):
        numbers = as_numbers(row, "row")
        if numbers.shape[:-1] not in ((), (1,)):
            raise InputError(
                f"row must be one row, [features], not {list(numbers.shape)}. If the model takes "
                "more axes, flatten the row and reshape it inside f."
            )
        batch = numbers.reshape(1, -1)
        rows = as_rows(batch if isinstance(row, Tensor) else batch.numpy(), f, "row")
        index = column_index(feature, rows.numel())
        expectation = Expectation(f, rows, "exact", DEFAULT_MEMORY)
        effect = expectation([index], as_values(values)[:, None]) - outputs(f, rows.clone()).cpu()
    if not effect.isfinite().all():
        raise InputError("The output is NaN or infinite for this row at some of the values.")
    return effect.to(expectation.dtype)


def _takes_integers(f: Function, data: Any) -> bool:
    """Whether `data` holds integers that must reach `f` as integers."""
    if not isinstance(data, Tensor | np.ndarray) or "int" not in str(data.dtype):
        return False
    if isinstance(f, nn.Module):
        return any(isinstance(module, nn.Embedding | nn.EmbeddingBag) for module in f.modules())
    return isinstance(data, Tensor)


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0


def _as_list(value: Any) -> Sequence[Any]:
    return list(value) if _is_list(value) else [value]


def _categorical_groups(categorical: Any, labels: list[str]) -> dict[int, _Columns]:
    """For each categorical column, all the columns of its feature."""
    groups: dict[int, _Columns] = {}
    for entry in _as_list(categorical):
        columns = tuple(column_index(item, len(labels), labels) for item in _as_list(entry))
        for index in columns:
            if index in groups:
                raise InputError(f"{labels[index]} is listed twice in categorical.")
            groups[index] = columns
    return groups


def _plan_grid(
    rows: Tensor, names: list[str], columns: _Columns, values: Any, bounds: Any, categorical: bool
) -> ValueGrid:
    """The values at which to hold one feature: a single column, or a one-hot group."""
    observed = rows[:, columns]
    labels = [names[column] for column in columns]
    if len(labels) == 1:
        return plan_grid(labels[0], observed, values, bounds, categorical=categorical or None)
    is_binary = ((observed == 0) | (observed == 1)).all(1)
    bad_rows = (~is_binary | (observed.sum(1) != 1)).nonzero()
    if len(bad_rows):
        raise InputError(
            f"{labels} is not one-hot in row {int(bad_rows[0])}: it needs exactly one 1. "
            "If a category was dropped, add its column back and drop it inside f."
        )
    return plan_grid(
        " / ".join(labels), torch.arange(len(labels)).double(), values, None, categorical=True
    )


def _mean_outputs(expectation: Expectation, columns: _Columns, values: Tensor) -> Tensor:
    """The mean output at each value. A value of a one-hot group is a category number."""
    settings = torch.eye(len(columns))[values.long()] if len(columns) > 1 else values[:, None]
    return expectation(columns, settings)
