"""What activation patching gives: a grid of effects, beside its two controls."""

import math
import os
import textwrap
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from intervene.analysis.patching.pairs import pairs_in_words
from intervene.execution.planner import Plan
from intervene.results.agreement import Agreement
from intervene.results.scores import Groups, is_share
from intervene.saving.csv_writer import write_csv
from intervene.sites import Site
from intervene.utils.plotting import heatmap, panel

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, kw_only=True)
class PatchGrid:
    """What `patch_tokens` and `patch_heads` give: the effect of patching each cell of a grid.

    Its means leave out the pairs whose label equals their `base_label`, unless all are such pairs.

    Attributes:
        sites: The site of each cell, with a row for each layer.
        axis: What the columns are: `"token"` or `"head"`.
        columns: Their names. Those of all positions have the first base's tokens in them.
        metric: What was measured.
        scores: Its value for each example: `[layers, columns, examples]`.
        base: Its mean on the bases, with no patch.
        source: Its mean on the sources, with no patch.
        plan: The shortcuts that ran.
        flags: Reasons to doubt the grid, in plain words.
        metrics: A grid like this one for each metric, by its name. This is that of the first.
            Where the model mostly gives none of a few answers, `accuracy_among_answers` is added.
        method: `"exact"`, or `"attribution"` if the scores are linear estimates.
        agreement: For attribution, how well some of its scores agree with exact patching.
        counted: For each example, whether it is in the means. `None` means that all are.
    """

    sites: list[list[Site]]
    axis: str
    columns: list[str]
    metric: str
    scores: Tensor
    base: float
    source: float
    plan: Plan
    flags: list[str] = field(default_factory=list)
    metrics: dict[str, "PatchGrid"] = field(default_factory=dict)
    method: str = "exact"
    agreement: Agreement | None = None
    counted: Tensor | None = None
    # The examples' groups, and their scores with no patch: `[2, examples]`, for bases and sources.
    _unpatched: tuple[Groups, Tensor] | None = field(default=None, init=False)

    @property
    def count(self) -> int:
        """The number of examples in the means."""
        return self.scores.shape[2] if self.counted is None else int(self.counted.sum())

    @property
    def values(self) -> Tensor:
        """The mean over the counted examples: `[layers, columns]`."""
        return self._of_counted(self.scores).mean(2)

    @property
    def recovered(self) -> Tensor:
        """`values` on a scale from 0 at `base` to 1 at `source`; NaN if those two are the same."""
        if math.isclose(self.base, self.source, rel_tol=1e-4):
            return torch.full_like(self.values, torch.nan)
        return (self.values - self.base) / (self.source - self.base)

    @property
    def rows(self) -> list[dict[str, Any]]:
        """One for each cell. `low` and `high` bound a 95% interval for `value`.

        `change` is `value` less `base`. Its interval, from `change_low` to `change_high`, pairs
        each example with itself, and so says whether the patch has any effect.
        """
        sites = [site for row in self.sites for site in row]
        cells = self._of_counted(self.scores).flatten(0, 1)
        shares = self.recovered.flatten().tolist()
        groups, unpatched = self._examples
        base = self._of_counted(unpatched[0])
        clusters = groups.clusters.among(None if self.counted is None else self.counted.numpy())
        changes = [clusters.interval(scores - base, is_share=False) for scores in cells]
        are_shares = is_share(cells, self.metric)
        intervals = [clusters.interval(scores, is_share=are_shares) for scores in cells]
        is_bounded = self.metric == "probability" and self.method == "exact"
        least, most = (0.0, 1.0) if is_bounded else (-math.inf, math.inf)
        return [
            {
                **{name: getattr(site, name) for name in ("component", "layer", "token", "head")},
                "value": scores.double().mean().item(),
                "low": max(least, low),
                "high": min(most, high),
                "recovered": share,
                "base": self.base,
                "source": self.source,
                "change": (scores - base).double().mean().item(),
                "change_low": change[0],
                "change_high": change[1],
            }
            for site, scores, (low, high), share, change in zip(
                sites, cells, intervals, shares, changes, strict=True
            )
        ]

    def by(self, key: str) -> dict[Any, "PatchGrid"]:
        """Break the grid down by what the examples say of themselves.

        Args:
            key: A key of the examples' `info`.

        Returns:
            For each of its values, the grid of the examples that have it.
        """
        (groups, unpatched), grids = self._examples, {}
        for value, mask in groups.masks(key).items():
            kept = torch.from_numpy(mask.nonzero()[0])
            infos = [groups.infos[at] for at in kept.tolist()]
            counted = None
            if self.counted is not None and self.counted[kept].any():
                counted = self.counted[kept]
            grid = replace(self, scores=self.scores[..., kept], metrics={}, counted=counted)
            grids[value] = grid._on(
                Groups(groups.clusters.among(kept.numpy()), infos), unpatched[:, kept]
            )
        return grids

    def _on(self, groups: Groups, unpatched: Tensor) -> "PatchGrid":
        """This grid, on examples with these scores for their bases and sources."""
        base, source = self._of_counted(unpatched).double().mean(1).tolist()
        grid = replace(self, base=base, source=source)
        object.__setattr__(grid, "_unpatched", (groups, unpatched))
        return grid

    def _of_counted(self, scores: Tensor) -> Tensor:
        """The part of `scores` `[..., examples]` that is in the means."""
        return scores if self.counted is None else scores[..., self.counted]

    @property
    def _examples(self) -> tuple[Groups, Tensor]:
        count = self.scores.shape[2]
        means = torch.tensor([[self.base], [self.source]]).expand(2, count)
        return self._unpatched or (Groups.of_nothing(count), means)

    @property
    def _title(self) -> str:
        return self.sites[0][0].component + ", estimated by attribution" * (self.method != "exact")

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write the rows as a table.

        Args:
            path: The file.
        """
        write_csv(path, self.rows)

    def plot(self, *, ax: "Axes | None" = None) -> "Figure":
        """Draw a heatmap of how far each patch moves the metric from `base`.

        Args:
            ax: Axes to draw on. The default is a new figure.

        Returns:
            The figure.
        """
        layers = ["embeddings" if row[0].layer is None else str(row[0].layer) for row in self.sites]
        size = max(5.5, 2.2 + 0.32 * len(self.columns)), max(2.8, 1.7 + 0.24 * len(layers))
        figure, ax = panel(ax, size)
        change, name = (self.values - self.base).numpy(), self.metric.replace("_", " ")
        reach = float(abs(change).max()) or 1.0
        image = heatmap(ax, change, layers, self.columns, cmap="RdBu", vmin=-reach, vmax=reach)
        ax.set(xlabel=self.axis, ylabel="layer")
        ax.set_title(
            f"{self._title}\n{name}: {self.base:.3g} on the bases, "
            f"{self.source:.3g} on the sources",
            size=10,
            parse_math=False,
        )
        figure.colorbar(image).set_label(f"change in {name}", parse_math=False)
        return figure

    def __repr__(self) -> str:
        layers, columns, total = self.scores.shape
        pairs = pairs_in_words(self.count, total - self.count)
        at = int((self.values - self.base).abs().argmax())
        summary = (
            f"{'Patching' if self.method == 'exact' else 'Attribution'} of {layers} x {columns} "
            f"(layers x {self.axis}s) on {pairs}. The "
            f"{self.metric.replace('_', ' ')} is\n  {self.base:.4g} on the bases and "
            f"{self.source:.4g} on the sources. It moves most, to "
            f"{self.values.flatten()[at]:.4g}, at\n  {self.sites[at // columns][at % columns]}"
        )
        flags = [textwrap.fill(f"! {flag}", 100, subsequent_indent="  ") for flag in self.flags]
        checked = [textwrap.fill(str(self.agreement), 100)] if self.agreement else []
        first = next(iter(self.metrics.values()), self)
        leading = [repr(first)] if first.metric != self.metric else []
        return "\n".join([*leading, summary, *checked, *flags])
