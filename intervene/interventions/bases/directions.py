"""Directions that are computed from activations, with no training."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from intervene.errors import InputError


def as_rows(activations: Any) -> Tensor:
    """Check `activations`, and return them as `[rows, width]` in float64 on the CPU."""
    try:
        rows = torch.as_tensor(activations).detach().cpu().double()
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"activations must be a tensor, not {activations!r:.80}.") from None
    rows = rows[:, 0] if rows.ndim == 3 and rows.shape[1] == 1 else rows
    if rows.ndim != 2:
        raise InputError(
            f"activations must be [rows, width] or [rows, 1, width], not {list(rows.shape)}. For "
            "several tokens, make a row of each real one."
        )
    if not rows.isfinite().all():
        raise InputError("activations holds NaN or infinite values.")
    return rows


def principal_components(rows: Tensor, count: int) -> Tensor:
    """The `count` directions of most variance, as columns."""
    directions = leading((rows - rows.mean(0)).T, 1e-6 * float(rows.norm()))
    if directions.shape[1] < count:
        raise InputError(
            f"The sizes add up to {count}, but these {len(rows)} activations vary in only "
            f"{directions.shape[1]} directions."
        )
    kept = directions[:, :count]
    # The sign of a component is arbitrary, so its largest entry is made positive.
    return kept * kept.gather(0, kept.abs().argmax(0, keepdim=True)).sign()


def between_means(rows: Tensor, values: Mapping[str, Any]) -> dict[str, Tensor]:
    """For each variable, columns that span the differences between the means of its values.

    Each variable's columns are made orthogonal to those of the variables before it.
    """
    spans: dict[str, Tensor] = {}
    for name, per_row in values.items():
        labels = np.asarray(per_row.cpu() if isinstance(per_row, Tensor) else per_row)
        if labels.shape != (len(rows),):
            raise InputError(f"values[{name!r}] must have one value for each of {len(rows)} rows.")
        classes = torch.from_numpy(np.unique(labels, return_inverse=True)[1])
        counts = classes.bincount()
        if counts.max() == 1 and len(rows) > 2:
            raise InputError(f"Every row has its own value of {name!r}. Group them into classes.")
        means = (
            rows.new_zeros(len(counts), rows.shape[1]).index_add_(0, classes, rows)
            / counts[:, None]
        )
        differences = (means[1:] - means[0]).T
        for earlier in spans.values():
            differences = differences - earlier @ (earlier.T @ differences)
        columns = leading(differences, 1e-6 * float(means.norm()))
        if not columns.shape[1]:
            raise InputError(
                f"{name!r} has no direction: it has one value, or its means differ only as those "
                "of earlier variables do."
            )
        # Each column points towards the mean of the largest value.
        spans[name] = torch.where(differences[:, -1] @ columns < 0, -columns, columns)
    return spans


def leading(matrix: Tensor, threshold: float) -> Tensor:
    """The left singular vectors of `matrix` whose singular values exceed `threshold`."""
    if not matrix.numel():
        return matrix
    directions, lengths, _ = torch.linalg.svd(matrix, full_matrices=False)
    kept: Tensor = directions[:, lengths > threshold]
    return kept
