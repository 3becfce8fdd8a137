"""Columns of values: a tensor with one row an input, or else an array of Python objects."""

import copy
from collections.abc import Hashable
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from intervene.data.values import same_value, value_key
from intervene.errors import InputError
from intervene.utils.activations import Bools, Ints

Column: TypeAlias = Tensor | NDArray[np.object_]


def defensive_copy(value: Any) -> Any:
    """`value`, or a copy if it is an array or a container that could be changed in place."""
    if isinstance(value, Tensor):
        return value.clone()
    return copy.deepcopy(value) if isinstance(value, list | dict | set | np.ndarray) else value


def plain(value: Any) -> Any:
    """A NumPy or torch scalar as a Python one, which adds and hashes as a number does."""
    return value.item() if getattr(value, "ndim", None) == 0 else value


def tensor_column(value: Any, size: int | None, what: str) -> Tensor:
    """`value` as a tensor, which must have `size` rows if that is given."""
    try:
        column = torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(
            f"{what} is {value!r:.60}, but a batched causal model works on tensors."
        ) from None
    if column.ndim == 0 or size not in (None, len(column)):
        each = "each" if size is None else f"each of the {size}"
        raise InputError(
            f"{what} has shape {list(column.shape)}, but a batched causal model needs one row for "
            f"{each} inputs."
        )
    return column


def take(column: Column, rows: Ints) -> Column:
    """The entries of `column` at `rows`."""
    return column[torch.tensor(rows)] if isinstance(column, Tensor) else column[rows]


def differ(first: Column, second: Column) -> Bools:
    """Which entries are not equal."""
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        unequal = (first != second) & ~(first.isnan() & second.isnan())
        return unequal[..., None].flatten(1).any(1).cpu().numpy()
    pairs = zip(first, second, strict=True)
    return np.array(
        [not same_value(first_value, second_value) for first_value, second_value in pairs],
        dtype=bool,
    )


def defined(column: Column) -> Bools:
    """Which entries are not `None`."""
    if isinstance(column, Tensor):
        return np.ones(len(column), dtype=bool)
    return np.array([value is not None for value in column], dtype=bool)


def first_equal(*columns: Column) -> Ints:
    """For each row, the first row that equals it in all the columns."""
    tensors = [column for column in columns if isinstance(column, Tensor)]
    if len(tensors) < len(columns):
        seen: dict[Hashable, int] = {}
        rows = enumerate(zip(*columns, strict=True))
        return np.array([seen.setdefault(value_key(row), i) for i, row in rows], dtype=np.int64)
    raw = torch.cat([_row_bytes(tensor) for tensor in tensors], dim=1).numpy()
    _, first, inverse = np.unique(
        raw.view(f"V{raw.shape[1]}")[:, 0], return_index=True, return_inverse=True
    )
    return first[inverse].astype(np.int64)


def _row_bytes(column: Tensor) -> Tensor:
    """Bytes that are equal for equal rows, although zero has two signs and NaN has many forms."""
    rows = column.detach().cpu().reshape(len(column), -1)
    if rows.is_floating_point():
        rows = (rows + 0.0).nan_to_num_(torch.nan, torch.inf, -torch.inf)
    return rows.contiguous().view(torch.uint8)
