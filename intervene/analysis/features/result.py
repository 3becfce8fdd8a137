"""What `patch_features` gives."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from intervene.analysis.features.check import AutoencoderCheck
from intervene.analysis.features.units import Units
from intervene.analysis.patching.pairs import pairs_in_words
from intervene.analysis.patching.result import name_of
from intervene.errors import InputError
from intervene.interventions.alignment import Alignment
from intervene.results.agreement import Agreement
from intervene.results.base import AnalysisResult
from intervene.results.flags import Flags
from intervene.results.rows import site_columns
from intervene.results.tables import Table
from intervene.saving.identity import Identity
from intervene.sites import Site
from intervene.utils.activations import Ints
from intervene.utils.indexing import whole_number
from intervene.utils.plotting import panel

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_PRINTED = 10


@dataclass(frozen=True, eq=False, kw_only=True)
class FeatureEffects(AnalysisResult):
    """What `patch_features` gives: the estimated effect of swapping each neuron or feature alone.

    Attributes:
        values: For each site, the mean change in the metric for each of its units.
        others: For each site with an autoencoder, the effect that is in no feature: that of the
            reconstruction `"error"`, and of a transcoder's `"skip"`.
        base: The metric's mean on the bases, with no patch.
        source: Its mean on the sources.
        count: The number of pairs behind the means.
        left_out: The number of pairs that do not count, because their label stays.
        gradient: `"relp"` or `"plain"`.
        agreement: How well the largest estimates, and some others, agree with exact patching.
        checks: For each site with an autoencoder, how well that fits a few of the bases.
        flags: Reasons to doubt the result, in plain words. Each is a string with a `.name`.
    """

    metric: str
    values: dict[Site, Tensor]
    others: dict[Site, dict[str, float]]
    base: float
    source: float
    count: int
    left_out: int
    gradient: str
    agreement: Agreement | None
    checks: dict[Site, AutoencoderCheck]
    flags: Flags
    _units: Units
    _sign: int  # 1 if a higher metric is better
    _made_for: Identity

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        """The `value` of each unit that has any effect, the largest in size first.

        A row has its site's columns, its `kind` (`"neuron"`, `"feature"`, `"error"` or `"skip"`),
        and its index as `unit`.
        """
        return self._largest(None)

    def top(self, count: int, *, signed: bool = False) -> Alignment:
        """Make the hypothesis that the units with the largest effects hold the variable.

        Args:
            count: How many, over all sites. Units with no effect are never among them.
            signed: Whether to take only those whose swap improves the metric. By default, only the
                size counts.

        Returns:
            An alignment of those units, to evaluate, audit or sweep on other examples.
        """
        count = whole_number(count, "count", minimum=1)
        places = self._ranked(signed)[:count]
        if not len(places):
            raise InputError(
                f"No unit has {'a helpful' if signed else 'any'} effect on the metric."
            )
        alignment = self._units.alignment(places)
        alignment._made_for = self._made_for
        return alignment

    def plot(self, *, count: int = 20, ax: "Axes | None" = None) -> "Figure":
        """Draw the largest effects as bars. Those that belong to no feature are grey.

        Args:
            count: How many.
            ax: Axes to draw on. The default is a new figure.

        Returns:
            The figure.
        """
        rows = self._largest(whole_number(count, "count", minimum=1))[::-1]
        figure, ax = panel(ax, (7, 1 + 0.22 * len(rows)))
        colours = [
            "0.6" if row["unit"] is None else "#2166ac" if row["value"] > 0 else "#b2182b"
            for row in rows
        ]
        ax.barh(range(len(rows)), [row["value"] for row in rows], color=colours)
        ax.set_yticks(range(len(rows)), map(_title_of, rows), size=8, parse_math=False)
        ax.axvline(0, color="0.3", linewidth=0.8)
        ax.set_xlabel(f"estimated change in {self.metric.replace('_', ' ')}", parse_math=False)
        return figure

    @cached_property
    def _effects(self) -> np.ndarray:
        """Those of all units, by their places."""
        return torch.cat(list(self.values.values())).numpy()

    def _ranked(self, signed: bool = False) -> Ints:
        sizes = self._sign * self._effects if signed else abs(self._effects)
        return np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes > 0)]

    def _largest(self, count: int | None) -> list[dict[str, Any]]:
        places, units = self._ranked()[:count], self._units
        found: list[tuple[Site, str, int | None, float]] = [
            (site, units.kind_at(site), index, value)
            for (site, index), value in zip(
                units.at(places), self._effects[places].tolist(), strict=True
            )
        ]
        for site, parts in self.others.items():
            found += [(site, kind, None, value) for kind, value in parts.items()]
        found.sort(key=lambda entry: -abs(entry[3]))
        columns = {site: {"site": name_of(site), **site_columns([site])} for site in self.values}
        return [
            columns[site] | {"kind": kind, "unit": index, "value": value, "low": None, "high": None}
            for site, kind, index, value in found[:count]
        ]

    def _summary(self) -> list[str]:
        return [
            f"On {pairs_in_words(self.count, self.left_out)}, the {self.metric.replace('_', ' ')} "
            f"is {self.base:.4g} on the bases and {self.source:.4g} on the sources. Its estimated "
            "change when one unit is swapped:"
        ]

    def _table(self) -> Table:
        body = [[_title_of(row), f"{row['value']:+.4g}"] for row in self._largest(_PRINTED)]
        return Table(["unit", "change"], body)

    def _notes(self) -> list[str]:
        hidden = np.count_nonzero(self._effects) + sum(map(len, self.others.values())) - _PRINTED
        notes = [f"{hidden:,} more are in .rows."] if hidden > 0 else []
        if self.agreement:
            notes.append(str(self.agreement))
        return notes + [line for check in self.checks.values() for line in check._summary()]


def _title_of(row: dict[str, Any]) -> str:
    unit = row["kind"] if row["unit"] is None else f"{row['kind']} {row['unit']}"
    return f"{unit} of {row['site']}"
