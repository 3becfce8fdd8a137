"""Checking a user's rows, features and values."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from intervene.errors import InputError, suggest
from intervene.utils.indexing import whole_number
from intervene.utils.warn import warn


def as_numbers(data: Any, what: str) -> Tensor:
    """A tensor as it is, or anything that NumPy can read as float64."""
    if isinstance(data, Tensor):
        return data.detach()
    try:
        return torch.from_numpy(np.array(data, dtype=np.float64))
    except (TypeError, ValueError) as error:
        raise InputError(f"{what} must be an array of numbers: {error}") from None


def as_rows(data: Any, f: object, what: str = "data") -> Tensor:
    """`data` as a finite tensor `[rows, ...]`, in the dtype and on the device that `f` expects."""
    rows = as_numbers(data, what)
    if rows.ndim < 2 or not rows.numel():
        raise InputError(f"{what} must be [rows, features] and not empty, not {list(rows.shape)}.")
    if not rows.isfinite().all():
        not_finite = (~rows.isfinite()).flatten(1).nonzero()
        count = len(not_finite[:, 0].unique())
        row, feature = not_finite[0].tolist()
        raise InputError(
            f"{what} holds NaN or infinite values in {count} rows, first in row {row}, feature "
            f"{feature}. Drop or fill those rows."
        )
    device, dtype = rows.device, rows.dtype
    if not isinstance(data, Tensor) or not rows.is_floating_point():
        dtype = torch.get_default_dtype()
    weights = f.parameters() if isinstance(f, nn.Module) else ()
    for weight in weights:
        if weight.is_floating_point():
            device, dtype = weight.device, weight.dtype
            break
    cast = checked_cast(rows, dtype, what)
    if dtype != rows.dtype and len(rows) > 1:
        spread = (rows.amax(0) - rows.amin(0)).flatten()
        rounding_error = (cast.to(rows.dtype) - rows).abs().amax(0).flatten()
        imprecise = ((rounding_error > spread / 100) & (spread > 0)).nonzero()
        if len(imprecise):
            warn(
                f"Feature {int(imprecise[0])} of {what} varies too little for its size to survive "
                f"{dtype}. Centre it, or use a float64 tensor and model."
            )
    return cast.to(device)


def checked_cast(tensor: Tensor, dtype: torch.dtype, what: str) -> Tensor:
    """A finite `tensor` in `dtype`, raising if a number overflows."""
    cast = tensor.to(dtype)
    if dtype != tensor.dtype and not cast.isfinite().all():
        raise InputError(
            f"{what} holds numbers too large for {dtype}. Rescale them, or use a wider dtype."
        )
    return cast


def for_float64(tensor: Tensor) -> Tensor:
    """`tensor` on a device that has float64. Apple's MPS has none, so it gives way to the CPU."""
    return tensor.cpu() if tensor.device.type == "mps" else tensor


def as_values(values: Any) -> Tensor:
    """The values to set a feature to, as a float64 vector on the host."""
    vector: Tensor = torch.atleast_1d(as_numbers(values, "values")).cpu().double()
    if vector.ndim != 1 or not len(vector) or not vector.isfinite().all():
        raise InputError(f"values must be a non-empty list of finite numbers, not {values!r:.80}.")
    return vector


def feature_names(data: Any, names: Sequence[str] | None, width: int) -> list[str]:
    """The given names, or a data frame's, or `x0`, `x1` and so on."""
    names = getattr(data, "columns", None) if names is None else names
    if names is None:
        return [f"x{index}" for index in range(width)]
    labels = [str(name) for name in names]
    if len(labels) != width:
        raise InputError(f"There are {len(labels)} names for {width} features.")
    return labels


def column_index(feature: Any, width: int, names: Sequence[str] = (), what: str = "feature") -> int:
    """The index from 0 of a feature or output, given by index or by name."""
    if isinstance(feature, str) and names:
        if names.count(feature) != 1:
            raise InputError(f"No single {what} is named {feature!r}. {suggest(feature, names)}")
        return names.index(feature)
    index = whole_number(feature, f"Each {what}")
    if not -width <= index < width:
        raise InputError(f"There is no {what} {index}: there are {width}, counted from 0.")
    return index % width


def as_table(data: Any, f: object, what: str) -> Tensor:
    """As `as_rows`, for exactly two axes."""
    rows = as_rows(data, f, what)
    if rows.ndim != 2:
        raise InputError(f"{what} must be [rows, features], not {list(rows.shape)}.")
    return rows
