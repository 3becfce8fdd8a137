"""The CREDO regulariser."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from intervene.effects.data import as_table, column_index, feature_names
from intervene.effects.function import Function, require_function
from intervene.effects.mediators import Equation
from intervene.effects.priors import Prior, violation
from intervene.effects.slopes import EffectKind, Reference, require_kind, row_slopes
from intervene.errors import InputError
from intervene.utils.warn import warn


def credo_penalty(
    f: Function,
    x: Any,
    priors: Mapping[tuple[int, Any], Prior],
    *,
    effect: EffectKind = "controlled",
    mediators: Mapping[int, Equation] | None = None,
    reference: Reference = 0.0,
    margin: float = 0.0,
) -> Tensor:
    """How far a model's causal effects are from priors, as a term to add to a training loss.

    It is the mean over rows of `max(0, sum of |slope - prior| - margin)`, and is differentiable in
    the model's parameters.

    Args:
        f: A module or a function from `[rows, features]` to outputs.
        x: A batch of rows.
        priors: For each `(output, feature)`: a slope, `"increasing"`, `"decreasing"`, an
            `iv.PriorCurve`, or a function from the rows to their slopes.
        effect: `"controlled"` holds every other input at its value in the row. `"natural"` holds
            the mediators where they would be with the feature at `reference`. `"total"` lets them
            follow the feature.
        mediators: For each column that other inputs cause, a function from the rows to its mean.
        reference: The untreated value, or one for each feature. Only `"natural"` uses it.
        margin: The total deviation that a row is allowed for free.

    Returns:
        The penalty, as a scalar tensor.

    Example:
        >>> net = torch.nn.Linear(2, 1)
        >>> net.weight.data = torch.tensor([[1.0, -3.0]])  # the slope in feature 1 is -3
        >>> iv.credo_penalty(net, torch.ones(4, 2), {(0, 1): "increasing"}).item()
        3.0
    """
    require_function(f)
    require_kind(effect, has_mediators=mediators is not None)
    if effect == "controlled" and mediators:
        warn(
            "mediators= has no effect on the controlled effect, which holds every other input "
            "fixed. Did you mean effect='natural' or effect='total'?"
        )
    if effect != "natural" and (isinstance(reference, Mapping) or reference != 0):
        warn("reference= has no effect: only effect='natural' uses it.")
    if not margin >= 0:
        raise InputError(f"margin must not be negative, but is {margin}.")
    if not _maps_pairs(priors):
        raise InputError("priors must map (output, feature) pairs to priors, as {(0, 2): 1.5}.")
    rows = as_table(x, f, "x")
    names = feature_names(x, None, rows.shape[1])
    pairs = [(output, column_index(feature, rows.shape[1], names)) for output, feature in priors]
    slopes = row_slopes(f, rows, pairs, effect, mediators, reference)
    deviations = [
        violation(prior, slope, rows, feature)
        for prior, slope, (_, feature) in zip(priors.values(), slopes, pairs, strict=True)
    ]
    penalty = (torch.stack(deviations).sum(0) - margin).relu().mean()
    if not penalty.isfinite():
        raise InputError(f"The penalty is too large for {penalty.dtype}. Use a wider dtype.")
    return penalty


def _maps_pairs(priors: object) -> bool:
    """Whether `priors` is a mapping that is not empty, and whose keys are all pairs."""
    if not isinstance(priors, Mapping) or not priors:
        return False
    return all(isinstance(key, tuple) and len(key) == 2 for key in priors)
