"""The result of the screen: an estimate for every site, and exact scores for some."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from intervene.analysis.locate.columns import Column
from intervene.analysis.locate.map import plot_map
from intervene.results.base import AnalysisResult
from intervene.results.flags import Flag, Flags
from intervene.results.rows import site_columns
from intervene.results.tables import Table
from intervene.sites import Site

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LEAST_CORRELATION = 0.5
_PRINTED = 8


@dataclass
class Estimate:
    """What is known of one site. `Screen` describes the fields."""

    value: float
    rank: int
    whole: float
    holds_input: bool
    exact: float | None = None
    exact_whole: float | None = None


def correlation_of(estimates: Mapping[Site, Estimate]) -> float:
    """Pearson's, of the estimates with the exact scores. It is NaN for fewer than three."""
    scored = [x for x in estimates.values() if x.exact is not None]
    candidates = [x for x in scored if not x.holds_input] or scored
    known = np.array([(x.value, x.exact) for x in candidates])
    if len(known) < 3 or not np.ptp(known, axis=0).all():
        return math.nan
    return float(np.corrcoef(known.T)[0, 1])


@dataclass(frozen=True, eq=False, kw_only=True)
class Screen(AnalysisResult):
    """Every site that `locate` screened, with how far a swap of its best subspace lowers the loss.

    Attributes:
        rows: One for each site, with its `component`, `layer`, `token` and `head`, and the `word`
            that the shortest base has there. `value` is the estimate, for as many directions as
            `rank`: the fewest that give 80% of what any number gives. `whole` is the
            estimate for the whole vector. `exact` and `exact_whole` are the true gains, where
            they were measured. All are of examples whose label changes.
            `holds_input` says that the site is at a token in which
            the pairs differ, and that replacing the token would do as well.
        metric: The name of the loss.
        examples: The number of training examples behind the estimates.
        widened: Why the search went beyond the screen's best sites, if it did.
        chosen: The site that was found.
    """

    metric: str
    examples: int
    widened: str | None
    chosen: Site
    _estimates: Mapping[Site, Estimate]
    _columns: Mapping[Site, Column]

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        """As the class describes them."""
        return [
            site_columns([site])
            | {"word": self._columns[site].word, **asdict(estimate)}
            | {"low": None, "high": None, "site": repr(site)}
            for site, estimate in self._estimates.items()
        ]

    @property
    def correlation(self) -> float:
        """Pearson's correlation of `value` with `exact`, away from the input. It may be NaN."""
        return correlation_of(self._estimates)

    @cached_property
    def flags(self) -> Flags:
        """A warning in plain words, if the estimates proved unreliable."""
        if not self.widened:
            return Flags()
        text = f"The screen is a poor guide here: {self.widened}. So the search was widened."
        return Flags([Flag(text, "approximation")])

    def plot(self) -> "Figure":
        """Draw the map: layers by tokens, dark where a swap moves the answer.

        Returns:
            The figure.
        """
        values = {site: estimate.value for site, estimate in self._estimates.items()}
        path = [site for site, estimate in self._estimates.items() if estimate.holds_input]
        label = f"estimated fall in {self.metric.replace('_', ' ')}"
        return plot_map(values, self._columns, path, self.chosen, label)

    @property
    def _agreement(self) -> str:
        """How well the estimates agreed with exact scores, as a sentence."""
        count = sum(row["exact"] is not None for row in self.rows)
        text = f"Sites screened: {len(self.rows):,}, on {self.examples} examples."
        text += f" Scored exactly: {count}"
        if math.isnan(self.correlation):
            return f"{text}."
        return f"{text}, with a correlation of {self.correlation:.2f} to the screen."

    def _summary(self) -> list[str]:
        return [self._agreement, f"The value is the estimated fall in {self.metric}."]

    def _table(self) -> Table:
        best = sorted(self.rows, key=lambda row: -row["value"])[:_PRINTED]
        keys = ["component", "layer", "token", "word", "rank", "value", "exact", "holds_input"]
        return Table.of(best, keys)
