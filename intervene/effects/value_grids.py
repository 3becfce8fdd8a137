"""The values at which a feature is held, and the curve that they give."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from intervene.effects.data import as_values
from intervene.effects.regressor import regress
from intervene.errors import InputError
from intervene.utils.warn import warn

_GRID_POINTS = 33  # the points of an even grid over a range
_MIN_GRID_POINTS = 20  # a user's even values serve as the regressor's grid from this many


@dataclass(frozen=True)
class Curve:
    """One feature's results. `CausalEffect` describes the fields."""

    name: str
    is_discrete: bool
    values: Tensor
    expectation: Tensor
    baseline: Tensor
    effect: Tensor
    fitted: Tensor
    std: Tensor
    degree: Tensor


@dataclass(frozen=True)
class ValueGrid:
    """The `values` to report, and the `grid` whose expectations give the baseline."""

    name: str
    is_discrete: bool
    values: Tensor
    grid: Tensor

    def curve(self, expect: Callable[[Tensor], Tensor], dtype: torch.dtype) -> Curve:
        """Run `expect`, which maps values to float64 `[values, outputs]` computed in `dtype`."""
        reuse = self.grid is self.values
        points = self.values if reuse else torch.cat([self.values, self.grid])
        means = expect(points)
        if not means.isfinite().all():
            value = points[(~means.isfinite()).any(1)][0]
            raise InputError(f"The output is NaN or infinite with {self.name} set to {value:.6g}.")
        expectation = means[: len(self.values)]
        on_grid = means[-len(self.grid) :]
        if self.is_discrete:
            baseline = on_grid[0] if len(on_grid) == 2 else on_grid.mean(0)
            mean = expectation
            std = torch.zeros_like(expectation)
            degree = torch.zeros(len(baseline), dtype=torch.int64)
        else:
            low, high = self.grid[0], self.grid[-1]
            scaled = 2 * (self.values - low) / (high - low) - 1
            fit = regress(on_grid.numpy(), scaled.numpy(), torch.finfo(dtype).eps)
            degree, baseline, mean, std = map(torch.from_numpy, fit)
        return Curve(
            name=self.name,
            is_discrete=self.is_discrete,
            values=self.values.to(dtype),
            expectation=expectation.to(dtype),
            baseline=baseline.to(dtype),
            effect=(expectation - baseline).to(dtype),
            fitted=(mean - baseline).to(dtype),
            std=std.to(dtype),
            degree=degree,
        )


def plan_grid(
    name: str, seen: Tensor, values: Any, bounds: Any, *, categorical: bool | None = None
) -> ValueGrid:
    """Choose the values at which to hold a feature that takes the values `seen` in the data.

    With `categorical=None`, a feature of zeros and ones is binary unless asked for other values.
    """
    distinct = seen.unique().cpu().double()
    if not distinct.isfinite().all():
        raise InputError(f"{name} is NaN or infinite for some of the inputs. Leave those out.")
    asked = None if values is None else as_values(values)
    if len(distinct) == 1:
        problem = f"{name} is constant in the data, at {distinct.item():.6g}"
        if bounds is None and (asked is None or len(asked.unique()) == 1):
            raise InputError(f"{problem}, so it has no range. Leave it out, or pass bounds=.")
        warn(f"{problem}, so its effect is an extrapolation.")
    is_seen = asked is None or bool(torch.isin(asked.to(seen.dtype), distinct.to(seen.dtype)).all())
    if categorical is None:
        categorical = distinct.tolist() == [0, 1] and is_seen and bounds is None
    if categorical:
        if not is_seen:
            raise InputError(f"values must be among the categories of {name}: {distinct.tolist()}.")
        reported = distinct if asked is None else asked
        return ValueGrid(name, is_discrete=True, values=reported, grid=distinct)

    ends = distinct if asked is None or len(asked.unique()) == 1 else asked
    if bounds is not None:
        ends = as_values(bounds)
        if len(ends) != 2 or ends[0] >= ends[1]:
            raise InputError(f"bounds must be (low, high) with low < high, not {bounds!r}.")
    low, high = ends.min().item(), ends.max().item()
    if asked is not None and len(asked) >= _MIN_GRID_POINTS:
        even = torch.linspace(low, high, len(asked), dtype=torch.float64)
        # Values built in float32 are even only to that precision, which the regressor would see.
        if torch.allclose(asked, even, rtol=0, atol=1e-6 * (high - low)):
            return ValueGrid(name, is_discrete=False, values=even, grid=even)
    grid = torch.linspace(low, high, _GRID_POINTS, dtype=torch.float64)
    return ValueGrid(name, is_discrete=False, values=grid if asked is None else asked, grid=grid)
