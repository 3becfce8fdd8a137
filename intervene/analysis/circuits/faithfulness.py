"""How much of a model's behaviour a circuit keeps, when every other edge is patched."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from scipy.integrate import trapezoid
from torch import Tensor

from intervene.analysis.circuits.edge_runs import EdgeRuns
from intervene.analysis.patching.pairs import nothing_to_restore, pairs_in_words
from intervene.metrics import METRICS, MetricFacts
from intervene.results.base import AnalysisResult
from intervene.results.flags import Flag, Flags
from intervene.results.intervals import Clusters
from intervene.results.scores import ExampleScores, Groups
from intervene.results.tables import Table
from intervene.utils.activations import Bools, Ints
from intervene.utils.plotting import legend, panel

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# The sizes of circuit in the MIB benchmark (Mueller et al., 2025), as shares of all edges.
SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)
_RANKINGS = {"by_size": "by size", "signed": "signed", "random": "random"}
_EDGES_FOR_SIGN = 10


@dataclass(frozen=True, eq=False, kw_only=True)
class Faithfulness(AnalysisResult):
    """What `Circuit.evaluate` gives: the model's behaviour when only the circuit sees the base.

    Attributes:
        edges: The number of edges in the circuit.
        scores: The metric's value for each example, with all other edges patched or ablated.
        counted: For each example, whether it is in the means. One whose label stays is not.
        value: The mean of the scores that count.
        base: Its mean for the whole model, on the bases.
        source: Its mean on the sources, which is that of a circuit with no edges.
        faithfulness: `value` on a scale from 0 at `source` to 1 at `base`; NaN if those two are the
            same. It is over 1 if the circuit leaves out edges that work against the behaviour.
        interval: A 95% interval for `faithfulness`.
        random: The faithfulness of as many random edges, as a control.
        flags: Reasons to doubt the result, in plain words. Each is a string with a `.name`.
    """

    edges: int
    metric: str
    scores: Tensor
    counted: Tensor
    value: float
    base: float
    source: float
    faithfulness: float
    interval: tuple[float, float]
    random: float
    flags: Flags
    _facts: MetricFacts
    _groups: Groups
    # `[4, examples]`: on the bases, on the sources, with the circuit, and with random edges.
    _all_scores: Tensor

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        """One row: the `value` from `low` to `high`, and the `faithfulness` with its own ends."""
        scores = ExampleScores(self.scores, self._facts, self._groups)
        low, high = self.interval
        row = {
            "edges": self.edges,
            **scores.mean(self.counted.numpy()).columns,
            "faithfulness": self.faithfulness,
            "faithfulness_low": low,
            "faithfulness_high": high,
            "random": self.random,
            "base": self.base,
            "source": self.source,
        }
        return [row]

    def by(self, key: str) -> dict[Any, "Faithfulness"]:
        """Break the faithfulness down by what the examples say of themselves.

        Args:
            key: A key of the examples' `info`.

        Returns:
            For each of its values, the result on the examples that have it.
        """
        results = {}
        for value, members in self._groups.members(key).items():
            counted = self.counted[members]
            results[value] = _result(
                self._all_scores[:, members],
                counted if counted.any() else ~counted,  # if none would count, all do
                self._groups.among(members),
                edges=self.edges,
                metric=self._facts,
                flags=self.flags,
            )
        return results

    def _summary(self) -> list[str]:
        low, high = self.interval
        pairs = pairs_in_words(int(self.counted.sum()), int((~self.counted).sum()))
        return [
            f"A circuit of {self.edges:,} edges has a faithfulness of {self.faithfulness:z.3f} "
            f"[{low:z.3f}, {high:z.3f}] on {pairs}, and as many random edges have "
            f"{self.random:z.3f}. Its {self._facts.in_words} is {self.value:.4g}, beside "
            f"{self.base:.4g} for the whole model and {self.source:.4g} for no edges."
        ]

    def _table(self) -> Table:
        return Table.of(self.rows, ("edges", "faithfulness", "random", "value", "low", "high"))


@dataclass(frozen=True, eq=False, kw_only=True)
class FaithfulnessCurve(AnalysisResult):
    """What `Circuit.curve` gives: faithfulness at ten sizes of circuit, from 0.1% to all edges.

    Attributes:
        rows: A dict for each size: its `share` of the model's edges, their number `edges`, and the
            faithfulness of the top edges `by_size`, of the top `signed` ones, and of `random` ones.
            `value` is `by_size` again, with its 95% interval from `low` to `high`.
        count: The number of pairs behind them.
        left_out: The number of pairs that do not count, because their label stays.
        flags: Reasons to doubt the result, in plain words. Each is a string with a `.name`.
    """

    rows: list[dict[str, Any]]
    metric: str
    count: int
    left_out: int
    flags: Flags

    @property
    def cpr(self) -> float:
        """The circuit performance ratio: the area under the `signed` curve. Higher is better."""
        return self._area("signed")

    @property
    def cmd(self) -> float:
        """The circuit-model distance: the area between the curve `by_size` and 1. 0 is best."""
        return self._area("by_size", distance=True)

    @property
    def random_cpr(self) -> float:
        """The same as `cpr`, for random edges."""
        return self._area("random")

    @property
    def random_cmd(self) -> float:
        """The same as `cmd`, for random edges."""
        return self._area("random", distance=True)

    def _area(self, ranking: str, *, distance: bool = False) -> float:
        shares = np.array([row["share"] for row in self.rows])
        heights = np.array([row[ranking] for row in self.rows])
        return float(trapezoid(abs(1 - heights) if distance else heights, shares))

    def plot(self, *, ax: "Axes | None" = None) -> "Figure":
        """Draw faithfulness against the number of edges.

        Args:
            ax: Axes to draw on. The default is a new figure.

        Returns:
            The figure.
        """
        figure, ax = panel(ax, (5.2, 3.4))
        sizes = [row["edges"] for row in self.rows]
        lines = [
            ax.plot(sizes, [row[key] for row in self.rows], marker="o", markersize=3)[0]
            for key in _RANKINGS
        ]
        ax.axhline(1, color="0.6", linewidth=0.8, linestyle=":")
        ax.set_xscale("log" if sizes[0] else "symlog")
        ax.set(xlabel="edges in the circuit", ylabel="faithfulness")
        ax.set_title(f"CMD {self.cmd:.3f}, CPR {self.cpr:.2f}", size=10)
        legend(ax, lines, list(_RANKINGS.values()), fontsize=8)
        return figure

    def _summary(self) -> list[str]:
        return [
            f"CMD {self.cmd:.3f} and CPR {self.cpr:.3f}. Random edges have {self.random_cmd:.3f} "
            f"and {self.random_cpr:.3f}."
        ]

    def _table(self) -> Table:
        return Table.of(self.rows, ["edges", *_RANKINGS])

    def _notes(self) -> list[str]:
        if not self.left_out:
            return []
        return [f"All are for {pairs_in_words(self.count, self.left_out)}."]


def metric_flags(runs: EdgeRuns, unpatched: Tensor) -> Flags:
    """Flags for the metric's scores `[2, examples]` on the bases and on the sources."""
    if _are_alike(*unpatched.mean(1).tolist()):
        text = (
            "The metric is the same on the bases and on the sources, so there is no behaviour for "
            "a circuit to keep. Use sources that change the answer."
        )
        if runs.ablation:
            text = (
                "Ablating every edge leaves the metric as it is, so a circuit has nothing to keep."
            )
        return Flags([Flag(text, "no_behaviour")])
    # Only a built-in metric is known to watch the source's answer.
    watches_source = METRICS.get(runs.metric.name) is runs.metric and not runs.ablation
    return Flags(nothing_to_restore(runs.metric, unpatched) if watches_source else [])


def of_circuit(runs: EdgeRuns, kept: tuple[Ints, Ints], seed: int) -> Faithfulness:
    """The faithfulness of the edges `kept`, which are given by their readers and writers."""
    count = len(kept[0])
    masks = [_all_but_first(runs, edges, count) for edges in (kept, _random_ranking(runs, seed))]
    scores = runs.exact(masks, runs.examples, len(masks))
    counted = torch.from_numpy(runs.counted)
    return _result(
        scores,
        counted,
        Groups.of(runs.executor.data, runs.examples),
        edges=count,
        metric=runs.metric.facts,
        flags=metric_flags(runs, scores[:2, counted]),
    )


def _result(
    all_scores: Tensor,
    counted: Tensor,
    groups: Groups,
    *,
    edges: int,
    metric: MetricFacts,
    flags: Flags,
) -> Faithfulness:
    scores = all_scores[:, counted]
    faithfulness, random = _faithfulness_of_each(scores)
    clusters = groups.clusters.among(counted.numpy())
    base, source, value, _ = scores.mean(1).tolist()
    return Faithfulness(
        edges=edges,
        metric=metric.name,
        scores=all_scores[2],
        counted=counted,
        value=value,
        base=base,
        source=source,
        faithfulness=faithfulness,
        interval=_interval(scores[:2], scores[2], faithfulness, clusters),
        random=random,
        flags=flags,
        _facts=metric,
        _groups=groups,
        _all_scores=all_scores,
    )


def _interval(
    unpatched: Tensor, patched: Tensor, faithfulness: float, clusters: Clusters
) -> tuple[float, float]:
    """A 95% interval for a faithfulness, by the delta method for a ratio of two means."""
    if math.isnan(faithfulness):
        return math.nan, math.nan
    on_bases, on_sources = unpatched
    gap = on_bases - on_sources
    linear = faithfulness + (patched - on_sources - faithfulness * gap) / gap.mean()
    return clusters.interval(linear, is_share=False)


def curve(
    runs: EdgeRuns, by_size: tuple[Ints, Ints], signed: tuple[Ints, Ints], seed: int
) -> FaithfulnessCurve:
    """The curve of two rankings of all edges."""
    counts = [int(share * len(by_size[0])) for share in SHARES]
    rankings = by_size, signed, _random_ranking(runs, seed)
    masks = [_all_but_first(runs, edges, count) for count in counts for edges in rankings]
    counted = runs.examples[runs.counted]
    scores = runs.exact(masks, counted, len(masks))
    clusters = Clusters.in_dataset(runs.executor.data, counted)
    faithfulness = _faithfulness_of_each(scores)
    rows = []
    for number, (share, count) in enumerate(zip(SHARES, counts, strict=True)):
        first = number * len(rankings)
        row = {"share": share, "edges": count}
        row |= dict(zip(_RANKINGS, faithfulness[first : first + len(rankings)], strict=True))
        low, high = _interval(scores[:2], scores[2 + first], row["by_size"], clusters)
        rows.append(row | {"value": row["by_size"], "low": low, "high": high})
    return FaithfulnessCurve(
        rows=rows,
        metric=runs.metric.name,
        count=len(counted),
        left_out=int((~runs.counted).sum()),
        flags=metric_flags(runs, scores[:2]),
    )


def helpful_sign(runs: EdgeRuns, by_size: tuple[Ints, Ints], scores: Sequence[float]) -> int:
    """The sign that `scores` give to an edge whose patch moves the metric towards the source's.

    Tools and metrics differ in that, so the largest edges are patched to see.
    """
    readers, writers = by_size
    masks = list(map(runs.graph.mask, readers[:_EDGES_FOR_SIGN], writers[:_EDGES_FOR_SIGN]))
    base, source, *patched = runs.exact(masks, runs.examples[runs.counted], len(masks)).mean(1)
    agreement = sum(score * (value - base) for score, value in zip(scores, patched, strict=False))
    return -1 if agreement * (source - base) < 0 else 1


def _all_but_first(runs: EdgeRuns, edges: tuple[Ints, Ints], count: int) -> Bools:
    """The mask of every edge but the first `count` of `edges`."""
    readers, writers = edges
    return runs.graph.exists & ~runs.graph.mask(readers[:count], writers[:count])


def _random_ranking(runs: EdgeRuns, seed: int) -> tuple[Ints, Ints]:
    readers, writers = runs.graph.exists.nonzero()
    order = np.random.default_rng(seed).permutation(len(readers))
    return readers[order], writers[order]


def _faithfulness_of_each(scores: Tensor) -> list[float]:
    """The faithfulness of each circuit, from what `EdgeRuns.exact` gives."""
    base, source, *values = scores.mean(1).tolist()
    gap = math.nan if _are_alike(base, source) else base - source
    return [(value - source) / gap for value in values]


def _are_alike(base: float, source: float) -> bool:
    return math.isclose(base, source, rel_tol=1e-4, abs_tol=1e-7)
