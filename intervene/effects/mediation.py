"""Measuring the controlled direct, natural direct and total effects in a trained model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from intervene.effects import plots
from intervene.effects.curves import effect_rows
from intervene.effects.data import as_table, column_index, feature_names
from intervene.effects.expectation import DEFAULT_MEMORY, Expectation
from intervene.effects.function import Function, measuring
from intervene.effects.mediators import Equation, Mediators, with_column
from intervene.effects.priors import SIGNS, Prior, prior_slopes
from intervene.effects.slopes import EffectKind, Reference, reference_of, require_kind, row_slopes
from intervene.effects.value_grids import plan_grid
from intervene.errors import InputError
from intervene.results.base import AnalysisResult
from intervene.results.calls import recorded
from intervene.utils.indexing import whole_number

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, kw_only=True)
class MediatedEffects(AnalysisResult):
    """The result of `measure_effects`: three effects of one feature, as tensors on the CPU.

    Attributes:
        name: The feature's name.
        reference: The value at which every curve is zero.
        values: `[values]`: what the feature was set to.
        slopes: For each effect by name, the slopes `[rows, outputs]` that CREDO penalises.
    """

    name: str
    reference: float
    values: Tensor
    slopes: dict[str, Tensor]
    _curves: dict[str, Tensor]
    _rows: Tensor
    _feature: int
    _graph: Mediators
    metric = "effect"

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        """For each kind of `effect`, each number that the feature was `set_to`, each `output`."""
        return [
            {"effect": effect, **row}
            for effect, curve in self._curves.items()
            for row in effect_rows(self.values, curve)
        ]

    def _summary(self) -> list[str]:
        return [f"The effects of {self.name}, against its reference value {self.reference:g}."]

    @property
    def controlled(self) -> Tensor:
        """`[values, outputs]`: the change in the mean output, with other inputs as in the data."""
        return self._curve("controlled")

    @property
    def natural(self) -> Tensor:
        """`[values, outputs]`: that change, with the mediators as they would be at `reference`."""
        return self._curve("natural")

    @property
    def total(self) -> Tensor:
        """`[values, outputs]`: that change, with the mediators following the feature."""
        return self._curve("total")

    def _curve(self, effect: str) -> Tensor:
        require_kind(effect, has_mediators=effect in self._curves)
        return self._curves[effect]

    def plot(
        self,
        prior: Prior | None = None,
        *,
        effect: EffectKind = "controlled",
        output: int = 0,
        label: str = "learned",
        ax: "Axes | None" = None,
    ) -> "Figure":
        """Draw one learned effect beside a prior.

        Args:
            prior: A prior as in `credo_penalty`. A monotone one is drawn as the region it allows.
            effect: `"controlled"`, `"natural"` or `"total"`.
            output: The index of the output to draw.
            label: The curve's name in the legend.
            ax: The axes to draw on. Pass the same ones to draw several models together.

        Returns:
            The matplotlib figure.
        """
        learned = self._curve(effect)
        learned = learned[:, column_index(output, learned.shape[1], what="output")]
        sign = SIGNS.get(prior) if isinstance(prior, str) else None
        curve = None if prior is None or sign else self._integral(prior, effect)
        return plots.against_prior(
            ax,
            learned=(self.values, learned),
            label=label,
            prior=curve,
            sign=sign,
            reference=self.reference,
            titles=(self.name, f"{effect} effect"),
        )

    def _integral(self, prior: Prior, effect: EffectKind) -> tuple[Tensor, Tensor]:
        """The curve with the prior's mean slope over the rows, through zero at the reference."""
        grid = torch.linspace(self.values.min(), self.values.max(), 200, dtype=torch.float64)
        grid = torch.cat([grid, grid.new_tensor([self.reference])]).unique()
        intervened = self._graph.do if effect == "total" else partial(with_column, self._rows)
        mean_slopes = []
        for value in grid.tolist():
            rows = intervened(self._feature, value)
            mean_slopes.append(prior_slopes(prior, rows, self._feature).mean().item())
        slopes = torch.tensor(mean_slopes)
        area = torch.cat([grid.new_zeros(1), torch.cumulative_trapezoid(slopes.double(), grid)])
        return grid, area - area[grid == self.reference]


@recorded
def measure_effects(
    f: Function,
    data: Any,
    feature: int | str,
    values: Any = None,
    *,
    mediators: Mapping[int, Equation] | None = None,
    reference: Reference = 0.0,
    names: Sequence[str] | None = None,
    batch_size: int = 4096,
) -> MediatedEffects:
    """Measure the controlled, natural and total effects of a feature on a model's outputs.

    These are the effects that `credo_penalty` can shape. They differ in what happens to the
    mediators, the inputs that the feature causes. Without `mediators`, only the controlled effect
    is known.

    Args:
        f: A module or a function from `[rows, features]` to outputs.
        data: A tensor, array or data frame `[rows, features]`.
        feature: The feature's index or name.
        values: What to set the feature to. The default is an even grid over its range.
        mediators: For each column that other inputs cause, a function from the rows to its mean.
        reference: The untreated value, at which every effect is zero, or one for each feature.
        names: A name for each feature. The default is a data frame's columns.
        batch_size: The most rows in one call of `f`.

    Returns:
        Each effect as a curve over `values`, and its slope in each row.
    """
    batch_size = whole_number(batch_size, "batch_size", minimum=1)
    with measuring(f):
        rows = as_table(data, f, "data")
        labels = feature_names(data, names, rows.shape[1])
        index = column_index(feature, rows.shape[1], labels)
        untreated = reference_of(reference, index)
        grid = plan_grid(labels[index], rows[:, index], values, None).values
        points = torch.cat([grid.new_tensor([untreated]), grid])[:, None]

        def means(inputs: Tensor, settings: Tensor) -> Tensor:
            return Expectation(f, inputs, "exact", DEFAULT_MEMORY, batch_size)([index], settings)

        graph = Mediators(mediators, rows, smooth=True)
        mean_outputs: dict[EffectKind, Tensor] = {"controlled": means(rows, points)}
        if mediators is not None:
            mean_outputs["natural"] = means(graph.do(index, untreated), points)
            mean_outputs["total"] = torch.cat(
                [means(graph.do(index, point.item()), point[None]) for point in points]
            )
        if not all(part.isfinite().all() for part in mean_outputs.values()):
            raise InputError(f"The output is NaN or infinite at some values of {labels[index]}.")
        pairs = [(output, index) for output in range(mean_outputs["controlled"].shape[1])]
        slopes: dict[str, Tensor] = {}
        for kind in mean_outputs:
            parts = []
            for batch in rows.split(batch_size):
                by_output = row_slopes(f, batch, pairs, kind, mediators, untreated)
                parts.append(torch.stack(by_output, dim=1))
            slopes[kind] = torch.cat(parts).cpu()
    dtype = torch.promote_types(rows.dtype, torch.float32)
    return MediatedEffects(
        name=labels[index],
        reference=untreated,
        values=grid.to(dtype),
        _curves={kind: (part[1:] - part[0]).to(dtype) for kind, part in mean_outputs.items()},
        _graph=graph,
        slopes=slopes,
        _rows=rows,
        _feature=index,
    )
