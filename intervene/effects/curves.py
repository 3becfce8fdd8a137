"""The result of an ACE attribution."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from intervene.effects import plots
from intervene.effects.data import column_index
from intervene.effects.value_grids import Curve
from intervene.errors import InputError
from intervene.results.base import AnalysisResult

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class CausalEffect(AnalysisResult):
    """The result of `ace`: average causal effects, as tensors on the CPU.

    The shapes below are for one feature. For a list of features or all of them, each gains a first
    axis, and `result[i]` or `result[name]` is the result for one.

    Args:
        curves: The results for one feature or for several, which `ace` computes.
    """

    metric = "average causal effect"

    def __init__(self, curves: Curve | Sequence[Curve]) -> None:
        self._is_single = isinstance(curves, Curve)
        self._curves = [curves] if isinstance(curves, Curve) else list(curves)

    @property
    def names(self) -> list[str]:
        """The features' names."""
        return [curve.name for curve in self._curves]

    @property
    def values(self) -> Tensor:
        """`[values]`: what the feature was set to."""
        return self._stack([curve.values for curve in self._curves])

    @property
    def expectation(self) -> Tensor:
        """`[values, outputs]`: the mean output with the feature at each value."""
        return self._stack([curve.expectation for curve in self._curves])

    @property
    def baseline(self) -> Tensor:
        """`[outputs]`: the expectation averaged over the range, or that at a binary feature's 0."""
        return self._stack([curve.baseline for curve in self._curves])

    @property
    def effect(self) -> Tensor:
        """`[values, outputs]`: `expectation - baseline`."""
        return self._stack([curve.effect for curve in self._curves])

    @property
    def fitted(self) -> Tensor:
        """`[values, outputs]`: the causal regressor's smooth version of `effect`."""
        return self._stack([curve.fitted for curve in self._curves])

    @property
    def std(self) -> Tensor:
        """`[values, outputs]`: the regressor's predictive standard deviation about `fitted`."""
        return self._stack([curve.std for curve in self._curves])

    @property
    def degree(self) -> Tensor:
        """`[outputs]`: the regressor's degree; 0 for a discrete feature, which needs none."""
        return self._stack([curve.degree for curve in self._curves])

    @property
    def strength(self) -> Tensor:
        """`[outputs]`: the highest expectation less the lowest, for ranking features."""
        return self._stack([curve.effect.amax(0) - curve.effect.amin(0) for curve in self._curves])

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        """For each `feature`, each number that it was `set_to` and each `output`, the effect."""
        return [
            {"feature": curve.name, **row}
            for curve in self._curves
            for row in effect_rows(curve.values, curve.effect)
        ]

    def __getitem__(self, feature: int | str) -> "CausalEffect":
        return CausalEffect(self._curves[column_index(feature, len(self._curves), self.names)])

    def plot(
        self, *, outputs: Sequence[int] | None = None, labels: Sequence[str] | None = None
    ) -> "Figure":
        """Draw a panel for each feature, with each output's effect and the regressor's 95% band.

        Args:
            outputs: Which outputs to draw. The default is all.
            labels: A name for each output that is drawn.

        Returns:
            The matplotlib figure.
        """
        return plots.effect_curves(self._curves, outputs, labels)

    def _stack(self, parts: list[Tensor]) -> Tensor:
        if len({part.shape for part in parts}) > 1:
            raise InputError(
                "These features have different numbers of values, so they do not stack. "
                "Take one at a time: result[0].effect."
            )
        return parts[0] if self._is_single else torch.stack(parts)

    def __iter__(self) -> Iterator["CausalEffect"]:
        return map(CausalEffect, self._curves)

    def _summary(self) -> list[str]:
        return [f"The average causal effects of {', '.join(map(str, self.names)):.200}."]


def effect_rows(values: Tensor, effects: Tensor) -> list[dict[str, Any]]:
    """A row for each entry of `effects` `[values, outputs]`."""
    return [
        {"set_to": set_to, "output": output, "value": effect, "low": None, "high": None}
        for set_to, by_output in zip(values.tolist(), effects.tolist(), strict=True)
        for output, effect in enumerate(by_output)
    ]
