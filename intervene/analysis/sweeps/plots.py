"""The plots of a sweep."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from intervene.architectures.grid import label_of
from intervene.metrics import METRICS
from intervene.results.scores import may_be_share
from intervene.sites import ModuleSite, Site
from intervene.utils.plotting import heatmap, legend, panel, panels

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from intervene.analysis.sweeps.result import Sweep


def plot_heatmaps(sweep: "Sweep", column: str, label: str) -> "Figure":
    """A heatmap of `column` for each component, method and rank."""
    from matplotlib.patches import Rectangle

    has_methods = any(row["method"] != "das" for row in sweep.rows)
    cells = [
        (f"{row['method']}: " * has_methods + name + size_of(row), layer, column)
        for row, (name, layer, column) in zip(sweep.rows, _places(sweep), strict=True)
    ]
    names, layers, tokens = (list(dict.fromkeys(axis)) for axis in zip(*cells, strict=True))
    totals, counts = np.zeros((2, len(names), len(layers), len(tokens)))
    at = [(names.index(a), layers.index(b), tokens.index(c)) for a, b, c in cells]
    for index, row in zip(at, sweep.rows, strict=True):
        totals[index] += row[column]
        counts[index] += 1
    means = totals / np.where(counts, counts, np.nan)

    columns = len(names) if len(names) <= 4 else 4 if len(names) > 6 else 3
    lines = math.ceil(len(names) / columns)
    width = 2.2 + columns * max(2.4, 0.45 * len(tokens))
    figure, axes = panels(lines, columns, (width, lines * max(2.4, 1.3 + 0.26 * len(layers))))
    colours, low, high = colour_scale(sweep, column, means[counts > 0].tolist())
    for ax, name, values in zip(axes, names, means, strict=False):
        image = heatmap(ax, values, layers, tokens, cmap=colours, vmin=low, vmax=high)
        ax.set_title(name, parse_math=False, size=10)
        ax.set_xlabel("token" + " and head" * _has_heads(sweep))
    for ax in axes[len(names) :]:
        ax.set_visible(False)
    idle = {index for index, row in zip(at, sweep.rows, strict=True) if row["trained"] is False}
    for number, y, x in sorted(idle):
        hatch = Rectangle((x - 0.5, y - 0.5), 1, 1, fill=False, hatch="//", ec="0.7", lw=0)
        axes[number].add_patch(hatch)
    number, y, x = at[sweep.rows.index(sweep.best)]
    outline = Rectangle((x - 0.5, y - 0.5), 1, 1, fill=False, ec="C1", lw=2, clip_on=False)
    axes[number].add_patch(outline)
    axes[0].set_ylabel("layer")
    figure.colorbar(image, ax=axes).set_label(label, parse_math=False)
    key = f"Outlined: the best on the {sweep._choosers}"
    figure.suptitle(key + "\nHatched: no swap there changes the output" * bool(idle), size=9)
    return figure


def colour_scale(sweep: "Sweep", column: str, values: Sequence[float]) -> tuple[str, float, float]:
    """A colour map in which darker is better, and the values of `column` at its two ends."""
    name = sweep.metric if "iia" in column.split("_") else column
    low, high = min(values), max(values)
    if may_be_share(name) and 0 <= low <= high <= 1:
        low, high = 0, 1
    is_rising = METRICS[name].higher_is_better if name in METRICS else True
    is_rising = sweep.higher_is_better if name == sweep.metric else is_rising
    return "Blues" if is_rising else "Blues_r", low, high


def plot_methods(sweep: "Sweep", label: str, ax: "Axes | None") -> "Figure":
    """A line for each method, through the test score of its best cell in each layer."""
    by_method: dict[str, dict[str, list[dict[str, Any]]]] = defaultdict(lambda: defaultdict(list))
    for row, (_, layer, _) in zip(sweep.rows, _places(sweep), strict=True):
        by_method[row["method"]][layer].append(row)
    figure, ax = panel(ax, (6, 3.8))
    lines, layers = [], list(next(iter(by_method.values())))
    for number, by_layer in enumerate(by_method.values()):
        scores = [sweep._leading(sweep._best_of(by_layer[layer]))[0] for layer in layers]
        x = np.arange(len(layers)) + 0.04 * (number - (len(by_method) - 1) / 2)  # side by side
        (line,) = ax.plot(x, [score.value for score in scores], marker="o", markersize=4)
        low, high = zip(*(score.interval for score in scores), strict=True)
        ax.vlines(x, low, high, color=line.get_color(), linewidth=1)
        lines.append(line)
    lines.append(ax.axhline(sweep._leading(sweep.best)[2], color="0.4", linestyle=":", linewidth=1))
    legend(
        figure, lines, [*by_method, "no intervention"], loc="outside right center", fontsize="small"
    )
    ax.set_xticks(range(len(layers)), layers, parse_math=False)
    ax.set_xlabel("layer")
    ax.set_ylabel(label, parse_math=False)
    ax.set_title(f"Each layer's best cell on the {sweep._choosers}, with 95% intervals", size=9)
    return figure


def size_of(row: dict[str, Any]) -> str:
    """How much of its site a cell swaps, in words."""
    return "whole vector" if row["method"] == "full" else f"rank {row['rank']}"


def _has_heads(sweep: "Sweep") -> bool:
    return len({repr(row["head"]) for row in sweep.rows}) > 1


def _places(sweep: "Sweep") -> list[Sequence[str]]:
    """The panel, row and column of each cell. The sites of a set are joined."""
    has_heads = _has_heads(sweep)
    every = ([_place(site, has_heads) for site in fit.alignment.sites] for fit in sweep.fits)
    return [[" + ".join(dict.fromkeys(part)) for part in zip(*own, strict=True)] for own in every]


def _place(site: Site, has_heads: bool) -> tuple[str, str, str]:
    rest = replace(site, layer=None, token=None, head=None if has_heads else site.head)
    name, column = repr(rest).partition("(")[2][:-1].replace("'", ""), label_of(site.token)
    if isinstance(site, ModuleSite):
        return "", name, column
    layer = str(site.layer) if site.layer is not None else site.component.partition("_")[0]
    column += f", head {label_of(site.head)}" * has_heads
    return f"{name}, ", "embeddings" if layer == "embedding" else layer, column
