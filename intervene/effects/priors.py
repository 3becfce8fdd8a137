"""Priors: what a domain expert knows about the shape of an effect."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from intervene.effects.function import differentiating, gradient, not_differentiable
from intervene.effects.mediators import per_row
from intervene.errors import InputError

SIGNS = {"increasing": 1, "decreasing": -1}


@dataclass(frozen=True)
class PriorCurve:
    """A prior for `credo_penalty` that gives the effect as a curve. Only its slope matters.

    Args:
        function: A differentiable, elementwise function of the feature's values.
    """

    function: Callable[[Tensor], Tensor]


Prior: TypeAlias = (
    float | Tensor | Literal["increasing", "decreasing"] | PriorCurve | Callable[[Tensor], Tensor]
)


def prior_slopes(prior: Prior, rows: Tensor, feature: int) -> Tensor:
    """`[rows]`: the slope that a prior other than a monotone one asks for."""
    what = f"The prior for feature {feature}"
    if isinstance(prior, PriorCurve):
        with differentiating(what):
            values = rows[:, feature].clone().requires_grad_()
            slopes = gradient(per_row(prior.function, values, what), values)
        if slopes is None:
            raise not_differentiable("it has no gradient", what)
    elif callable(prior):
        slopes = per_row(prior, rows, f"{what}, which gives slopes unless it is an iv.PriorCurve,")
    elif isinstance(prior, Tensor) and prior.shape in ((), (len(rows),)):
        slopes = prior.to(rows).expand(len(rows))
    elif isinstance(prior, Real) and math.isfinite(prior):
        return torch.full_like(rows[:, 0], float(prior))
    else:
        raise InputError(
            f"{what} must be a slope, a function from the rows to slopes, an iv.PriorCurve, "
            f"'increasing' or 'decreasing', not {prior!r:.80}."
        )
    if not slopes.isfinite().all():
        raise InputError(f"{what} has a NaN or infinite slope at some rows.")
    return slopes


def violation(prior: Prior, slopes: Tensor, rows: Tensor, feature: int) -> Tensor:
    """`[rows]`: how far `slopes` are from what `prior` allows."""
    if isinstance(prior, str) and prior in SIGNS:
        return (-SIGNS[prior] * slopes).relu()
    return (slopes - prior_slopes(prior, rows, feature)).abs()
