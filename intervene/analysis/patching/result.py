"""What activation patching gives: a grid of effects, beside its two controls."""

import math
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from intervene.analysis.patching import over_image
from intervene.analysis.patching.over_image import Picture
from intervene.analysis.patching.pairs import pairs_in_words
from intervene.execution.planner import Plan
from intervene.metrics import MetricFacts
from intervene.results.agreement import Agreement
from intervene.results.base import AnalysisResult
from intervene.results.flags import Flags
from intervene.results.rows import site_columns
from intervene.results.scores import ExampleScores, Groups, is_binary
from intervene.results.tables import Table
from intervene.sites import Site
from intervene.utils.plotting import heatmap, panel

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Cell = Site | tuple[Site, ...]
ByCell = list[list[list[Any]]]
_PRINTED, _MOST_BARS = 5, 40
_WIDEST = 15.0  # inches
_UNBOUNDED = (-math.inf, math.inf)


def sites_of(cell: Cell) -> tuple[Site, ...]:
    """The sites that one cell patches."""
    return (cell,) if isinstance(cell, Site) else cell


def name_of(cell: Cell) -> str:
    """A cell's sites, spelled out."""
    first, *others = sites = sites_of(cell)
    if others and all(replace(site, layer=first.layer) == first for site in others):
        return f"{replace(first, layer=None)} in layers {', '.join(str(x.layer) for x in sites)}"
    return ", ".join(map(repr, sites))


def _among(by_cell: ByCell | None, examples: Iterable[int]) -> ByCell | None:
    return by_cell and [[[cell[at] for at in examples] for cell in row] for row in by_cell]


@dataclass(frozen=True, eq=False, kw_only=True)
class PatchGrid(AnalysisResult):
    """What `patch` and its presets give: the effect of patching each cell of a grid.

    Its means leave out the pairs whose label equals their `base_label`, unless all are such pairs.

    Attributes:
        sites: The site of each cell, or the tuple of its sites. There is a row for each layer, or
            from `patch` a row of one cell for each entry.
        axis: What the columns are: `"token"`, `"head"`, or from `patch` `"site"`.
        columns: Their names. Those of all positions have the first base's tokens in them.
        scores: The metric's value for each example: `[rows, columns, examples]`.
        plan: The shortcuts that ran.
        flags: Reasons to doubt the grid, in plain words. Each is a string that also has a `.name`.
        metrics: A grid like this one for each metric, by its name. This is that of the first.
            Where the model mostly gives none of a few answers, `accuracy_among_answers` is added.
        method: `"exact"`, or `"attribution"` if the scores are linear estimates.
        agreement: For attribution, how well some of its scores agree with exact patching.
        counted: For each example, whether it is in the means. `None` means that all are.
        texts: With a metric of generated text, what the model wrote: `[row][column][example]`.
        predictions: Each example's likeliest choice, likewise, if the examples have `choices`.
    """

    sites: list[list[Any]]
    axis: str
    columns: list[str]
    metric: str
    scores: Tensor
    plan: Plan
    flags: Flags
    metrics: dict[str, "PatchGrid"] = field(default_factory=dict)
    method: str
    agreement: Agreement | None
    counted: Tensor | None
    texts: ByCell | None = None
    predictions: ByCell | None = None
    _picture: Picture | None = None
    _facts: MetricFacts
    _groups: Groups
    _unpatched: Tensor  # the scores with no patch: a row for the bases, and any for the sources

    @cached_property
    def base(self) -> float:
        """The metric's mean on the bases, with no patch."""
        return self._of_counted(self._unpatched[0]).double().mean().item()

    @cached_property
    def source(self) -> float:
        """The metric's mean on the sources, with no patch. It is NaN in a grid of `edit=`."""
        if not self._swaps_sources:
            return math.nan
        return self._of_counted(self._unpatched[1]).double().mean().item()

    @property
    def count(self) -> int:
        """The number of examples in the means."""
        return self.scores.shape[2] if self.counted is None else int(self.counted.sum())

    @property
    def values(self) -> Tensor:
        """The mean over the counted examples: `[rows, columns]`."""
        return self._of_counted(self.scores).mean(2)

    @property
    def recovered(self) -> Tensor:
        """`values` on a scale from 0 at `base` to 1 at `source`; NaN if those two are the same."""
        if math.isclose(self.base, self.source, rel_tol=1e-4):
            return torch.full_like(self.values, torch.nan)
        return (self.values - self.base) / (self.source - self.base)

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        """One for each cell. `low` and `high` bound a 95% interval for `value`.

        `change` is `value` less `base`. Its interval, from `change_low` to `change_high`, pairs
        each example with itself, and so says whether the patch has any effect.
        """
        groups = self._groups
        if self.counted is not None:
            groups = groups.among(self.counted.numpy().nonzero()[0])
        by_cell = self._of_counted(self.scores).flatten(0, 1)
        on_bases = self._of_counted(self._unpatched[0])
        unbounded = replace(self._facts, bounds=_UNBOUNDED)
        # An estimate may leave the metric's bounds, and a graded metric may be 0 in one cell.
        is_graded = self._facts.bounds is None and not is_binary(by_cell)
        facts = unbounded if self.method != "exact" or is_graded else self._facts
        rows, shares = [], self.recovered.flatten().tolist()
        for cell, scores, share in zip(self._cells, by_cell, shares, strict=True):
            change = ExampleScores(scores - on_bases, unbounded, groups).mean()
            row = {
                **site_columns(sites_of(cell)),
                **ExampleScores(scores, facts, groups).mean().columns,
                "recovered": share,
                "base": self.base,
                "source": self.source,
                "change": change.value,
                "change_low": change.interval[0],
                "change_high": change.interval[1],
            }
            if not self._swaps_sources:
                del row["recovered"], row["source"]
            if self.axis == "site":
                row["site"] = name_of(cell)
            rows.append(row)
        return rows

    def by(self, key: str) -> dict[Any, "PatchGrid"]:
        """Break the grid down by what the examples say of themselves.

        Args:
            key: A key of the examples' `info`.

        Returns:
            For each of its values, the grid of the examples that have it.
        """
        grids = {}
        for value, members in self._groups.members(key).items():
            kept = torch.from_numpy(members)
            counted = None
            if self.counted is not None and self.counted[kept].any():
                counted = self.counted[kept]
            grids[value] = replace(
                self,
                scores=self.scores[..., kept],
                metrics={},
                counted=counted,
                texts=_among(self.texts, members),
                predictions=_among(self.predictions, members),
                _groups=self._groups.among(members),
                _unpatched=self._unpatched[:, kept],
            )
        return grids

    def _of_counted(self, scores: Tensor) -> Tensor:
        """The part of `scores` `[..., examples]` that is in the means."""
        return scores if self.counted is None else scores[..., self.counted]

    @property
    def _swaps_sources(self) -> bool:
        return len(self._unpatched) > 1

    def _unpatched_in_words(self, digits: int) -> str:
        if not self._swaps_sources:
            return f"{self.base:.{digits}g} with no edit"
        return f"{self.base:.{digits}g} on the bases and {self.source:.{digits}g} on the sources"

    @property
    def _cells(self) -> list[Cell]:
        return [cell for row in self.sites for cell in row]

    @property
    def _title(self) -> str:
        title = "each cell edited alone" if self.axis == "site" else str(self.sites[0][0].component)
        return title if self.method == "exact" else f"{title}, estimated by attribution"

    def _largest(self, count: int) -> list[int]:
        """The places in `rows` of the cells whose patch changes the metric most."""
        sizes = (self.values - self.base).abs().flatten()
        return sizes.argsort(descending=True, stable=True)[:count].tolist()

    def plot(self, *, ax: "Axes | None" = None) -> "Figure":
        """Draw how far each patch moves the metric from `base`.

        A grid of layers is a heatmap. A list of sites has a bar for each of its 40 largest effects.
        Where the columns are an image's patches, up to 12 layers are drawn over the first base's
        image, unless `ax` is given.

        Args:
            ax: Axes to draw on. The default is a new figure.

        Returns:
            The figure.
        """
        title = f"{self._title}\n{self._facts.in_words}: {self._unpatched_in_words(3)}"
        if self._picture is not None and ax is None:
            changes, label = (self.values - self.base).numpy(), f"change in {self._facts.in_words}"
            figure = over_image.draw(self._picture, changes, self._layers, self.columns, label)
            figure.suptitle(title, size=10, parse_math=False)
            return figure
        figure, ax = self._bars(ax) if self.axis == "site" else self._heatmap(ax)
        ax.set_title(title, size=10, parse_math=False)
        return figure

    @property
    def _layers(self) -> list[str]:
        firsts = [row[0] for row in self.sites]
        unlayered = "connector" if firsts[0].component == "connector_output" else "embeddings"
        return [unlayered if site.layer is None else str(site.layer) for site in firsts]

    def _heatmap(self, ax: "Axes | None") -> tuple["Figure", "Axes"]:
        layers = self._layers
        size = (
            min(_WIDEST, max(5.5, 2.2 + 0.32 * len(self.columns))),
            max(2.8, 1.7 + 0.24 * len(layers)),
        )
        figure, ax = panel(ax, size)
        change = (self.values - self.base).numpy()
        reach = float(abs(change).max()) or 1.0
        image = heatmap(ax, change, layers, self.columns, cmap="RdBu", vmin=-reach, vmax=reach)
        ax.set(xlabel=self.axis, ylabel="layer")
        figure.colorbar(image).set_label(f"change in {self._facts.in_words}", parse_math=False)
        return figure, ax

    def _bars(self, ax: "Axes | None") -> tuple["Figure", "Axes"]:
        rows = [self.rows[index] for index in sorted(self._largest(_MOST_BARS))]
        figure, ax = panel(ax, (8.5, 1.5 + 0.26 * len(rows)))
        places, changes = range(len(rows)), [row["change"] for row in rows]
        ax.barh(places, changes, color=["#2166ac" if x > 0 else "#b2182b" for x in changes])
        lows, highs = [row["change_low"] for row in rows], [row["change_high"] for row in rows]
        ax.hlines(places, lows, highs, color="0.15")
        ax.axvline(0, color="0.3", linewidth=0.8)
        names = [textwrap.shorten(row["site"], 60, placeholder=" ...") for row in rows]
        ax.set_yticks(places, names, parse_math=False, size=8)
        ax.set_ylim(len(rows) - 0.4, -0.6)
        ax.set_xlabel(f"change in {self._facts.in_words}, with 95% intervals", parse_math=False)
        return figure, ax

    def _summary(self) -> list[str]:
        layers, columns, total = self.scores.shape
        shape = f"{layers} x {columns} (layers x {self.axis}s)"
        if self.axis == "site":
            shape = "1 cell" if layers == 1 else f"{layers} cells"
        (largest,) = self._largest(1)
        kind = "Patching" if self.method == "exact" else "Attribution"
        examples = pairs_in_words(self.count, total - self.count)
        if not self._swaps_sources:
            kind, examples = "Editing", examples.replace("pair", "example")
        summary = [
            f"{kind} of {shape} on {examples}. The {self._facts.in_words} is",
            f"  {self._unpatched_in_words(4)}. It moves most, "
            f"to {self.values.flatten()[largest]:.4g}, at",
            f"  {name_of(self._cells[largest])}",
        ]
        first = next(iter(self.metrics.values()), self)
        return summary if first.metric == self.metric else first._summary() + summary

    def _table(self) -> Table:
        place = ["site"] if self.axis == "site" else ["layer", self.axis]
        rows = [self.rows[index] for index in self._largest(_PRINTED)]
        last = ["recovered"] if self._swaps_sources else ["change_low", "change_high"]
        return Table.of(rows, [*place, "value", "low", "high", "change", *last])

    def _notes(self) -> list[str]:
        return super()._notes() + ([str(self.agreement)] if self.agreement else [])
