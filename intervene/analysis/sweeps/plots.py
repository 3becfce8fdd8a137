"""The plots of a sweep."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from intervene.analysis.sweeps.rows import Row, size_of
from intervene.architectures.grid import label_of
from intervene.metrics import MetricFacts
from intervene.results.scores import Score
from intervene.sites import ModuleSite, Site
from intervene.utils.plotting import heatmap, legend, panel, panels

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class _Place(NamedTuple):
    """Where a cell is drawn."""

    panel: str
    layer: str
    token: str


def plot_heatmaps(
    rows: Sequence[Row],
    sites: Sequence[Sequence[Site]],
    column: str,
    *,
    metric: MetricFacts,
    label: str,
    best: Row,
    choosers: str,
) -> "Figure":
    """A heatmap of `column` for each component, method and rank. `sites` has each row's."""
    from matplotlib.patches import Rectangle

    has_methods = any(row["method"] != "das" for row in rows)
    has_heads = len({repr(row["head"]) for row in rows}) > 1
    places = []
    for row, cell_sites in zip(rows, sites, strict=True):
        place = _place_of(cell_sites, has_heads)
        method = f"{row['method']}: " if has_methods else ""
        places.append(place._replace(panel=method + place.panel + size_of(row)))
    names, layers, tokens = (list(dict.fromkeys(axis)) for axis in zip(*places, strict=True))
    indices = [
        (names.index(place.panel), layers.index(place.layer), tokens.index(place.token))
        for place in places
    ]
    totals, counts = np.zeros((2, len(names), len(layers), len(tokens)))
    for index, row in zip(indices, rows, strict=True):
        totals[index] += row[column]
        counts[index] += 1
    means = totals / np.where(counts, counts, np.nan)

    across = 3 if len(names) in (5, 6) else min(len(names), 4)
    down = math.ceil(len(names) / across)
    width = 2.2 + across * max(2.4, 0.45 * len(tokens))
    figure, axes = panels(down, across, (width, down * max(2.4, 1.3 + 0.26 * len(layers))))
    colours, low, high = colour_scale(metric, means[counts > 0].tolist())
    for ax, name, values in zip(axes, names, means, strict=False):
        image = heatmap(ax, values, layers, tokens, cmap=colours, vmin=low, vmax=high)
        ax.set_title(name, parse_math=False, size=10)
        ax.set_xlabel("token and head" if has_heads else "token")
    for ax in axes[len(names) :]:
        ax.set_visible(False)
    idle = {index for index, row in zip(indices, rows, strict=True) if row["trained"] is False}
    for number, y, x in sorted(idle):
        hatch = Rectangle((x - 0.5, y - 0.5), 1, 1, fill=False, hatch="//", ec="0.7", lw=0)
        axes[number].add_patch(hatch)
    number, y, x = indices[rows.index(best)]
    outline = Rectangle((x - 0.5, y - 0.5), 1, 1, fill=False, ec="C1", lw=2, clip_on=False)
    axes[number].add_patch(outline)
    axes[0].set_ylabel("layer")
    figure.colorbar(image, ax=axes).set_label(label, parse_math=False)
    key = f"Outlined: the best on the {choosers}"
    if idle:
        key += "\nHatched: no swap there changes the output"
    figure.suptitle(key, size=9)
    return figure


def colour_scale(metric: MetricFacts, values: Sequence[float]) -> tuple[str, float, float]:
    """A colour map in which darker is better, and the values at its two ends."""
    low, high = min(values), max(values)
    if metric.may_be_share and 0 <= low <= high <= 1:
        low, high = 0, 1
    return "Blues" if metric.higher_is_better else "Blues_r", low, high


def plot_methods(
    scores: Mapping[str, Mapping[str, Score]],
    no_intervention: float,
    label: str,
    choosers: str,
    ax: "Axes | None",
) -> "Figure":
    """A line for each method of `scores`, through its score in each layer."""
    figure, ax = panel(ax, (6, 3.8))
    lines, layers = [], list(dict.fromkeys(at for by_layer in scores.values() for at in by_layer))
    for number, by_layer in enumerate(scores.values()):
        places = np.array([layers.index(layer) for layer in by_layer])
        x = places + 0.04 * (number - (len(scores) - 1) / 2)  # side by side
        (line,) = ax.plot(x, [score.value for score in by_layer.values()], marker="o", markersize=4)
        low, high = zip(*(score.interval for score in by_layer.values()), strict=True)
        ax.vlines(x, low, high, color=line.get_color(), linewidth=1)
        lines.append(line)
    lines.append(ax.axhline(no_intervention, color="0.4", linestyle=":", linewidth=1))
    names = [*scores, "no intervention"]
    legend(figure, lines, names, loc="outside right center", fontsize="small")
    ax.set_xticks(range(len(layers)), layers, parse_math=False)
    ax.set_xlabel("layer")
    ax.set_ylabel(label, parse_math=False)
    ax.set_title(f"Each layer's best cell on the {choosers}, with 95% intervals", size=9)
    return figure


def layer_names(sites: Sequence[Sequence[Site]]) -> list[str]:
    """What an axis calls the layer of each cell, from the sites of each."""
    return [_place_of(cell_sites, has_heads=False).layer for cell_sites in sites]


def _place_of(sites: Sequence[Site], has_heads: bool) -> _Place:
    """The place of a cell. Where its sites differ, their names are joined."""
    places = [_place_of_site(site, has_heads) for site in sites]
    return _Place(*(" + ".join(dict.fromkeys(names)) for names in zip(*places, strict=True)))


def _place_of_site(site: Site, has_heads: bool) -> _Place:
    rest = replace(site, layer=None, token=None, head=None if has_heads else site.head)
    name, token = repr(rest).partition("(")[2][:-1].replace("'", ""), label_of(site.token)
    if isinstance(site, ModuleSite):
        return _Place("", name, token)
    if has_heads:
        token += f", head {label_of(site.head)}"
    if site.layer is not None:
        return _Place(f"{name}, ", str(site.layer), token)
    layer = "embeddings" if site.component == "embedding_output" else site.component
    return _Place(f"{name}, ", layer, token)
