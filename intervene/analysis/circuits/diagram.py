"""Drawing a circuit as a graph."""

import itertools
import math
import re
import statistics
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from intervene.analysis.circuits.graph import Edge
from intervene.utils.plotting import legend, panel

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# The line of an edge, by the input of a head that it goes to. Other edges have no such input.
_LINE_STYLES: dict[str, Any] = {"": "-", "v": "-", "q": "--", "k": ":"}
_BENDS = {"": 0.1, "v": 0.1, "q": -0.1, "k": 0.22}  # so that edges between two nodes stay apart
_RAISES, _LOWERS, _UNSCORED = "#2166ac", "#b2182b", "0.4"
# Rows are staggered, so that a long edge does not run through the nodes between its ends.
_ROW_SHIFTS = (-1.5, 1.5, -0.5, 0.5)


def position(node: str) -> tuple[float, int]:
    """Sorts nodes as a forward pass reaches them: by their depth, and then by head."""
    if node == "input":
        return -1, 0
    if node == "logits":
        return math.inf, 0
    layer, *head = map(int, re.findall(r"\d+", node))
    return (2 * layer, head[0]) if head else (2 * layer + 1, 0)


def nodes_in_order(edges: Iterable[Edge]) -> list[str]:
    """The nodes that `edges` join, in the order of a forward pass."""
    return sorted({node for edge in edges for node in (edge.writer, edge.node)}, key=position)


def draw(
    scores: Mapping[str, float | None], title: str, metric: str, ax: "Axes | None"
) -> "Figure":
    """Draw the edges that `scores` names, each as wide as its score is large."""
    from matplotlib.patches import FancyArrowPatch

    edges = {name: Edge.named(name) for name in scores}
    places = _places(list(edges.values()))
    width = 2 * max(abs(x) for x, _ in places.values()) + 1
    top_row = max(row for _, row in places.values())
    figure, ax = panel(ax, (max(6.0, 0.95 * width + 2.4), max(3.0, 0.45 * top_row + 1.2)))
    for node, place in places.items():
        box = {
            "boxstyle": "round,pad=0.25",
            "facecolor": _fill_of(node),
            "edgecolor": "0.5",
            "linewidth": 0.6,
        }
        ax.text(*place, node, ha="center", va="center", size=8, bbox=box, zorder=3)
    largest = max(abs(score or 0) for score in scores.values()) or 1
    for name, edge in reversed(edges.items()):
        score = scores[name]
        if score is None:
            colour, line_width = _UNSCORED, 1.0
        else:
            colour = _RAISES if score > 0 else _LOWERS
            line_width = 0.5 + 3.5 * abs(score) / largest
        arrow = FancyArrowPatch(
            places[edge.writer],
            places[edge.node],
            arrowstyle="-",
            connectionstyle=f"arc3,rad={_BENDS[edge.input]}",
            color=colour,
            linewidth=line_width,
            linestyle=_LINE_STYLES[edge.input],
            alpha=0.75,
        )
        ax.add_patch(arrow)
    _add_legend(ax, metric, has_scores=None not in scores.values())
    ax.set(xlim=(-width / 2 - 0.3, width / 2 + 0.3), ylim=(-0.6, top_row + 0.6))
    ax.set_title(title, size=10, parse_math=False)
    ax.set_axis_off()
    return figure


def _fill_of(node: str) -> str:
    if node.startswith("a"):
        return "#e8eef5"
    return "#f5efe0" if node.startswith("m") else "0.92"


def _add_legend(ax: "Axes", metric: str, *, has_scores: bool) -> None:
    from matplotlib.lines import Line2D

    lines: dict[str, tuple[str, Any]] = {}
    if has_scores:
        lines[f"its patch raises\nthe {metric}"] = _RAISES, "-"
        lines["its patch lowers it;\nwider is more"] = _LOWERS, "-"
    lines["into a query"] = _UNSCORED, _LINE_STYLES["q"]
    lines["into a key"] = _UNSCORED, _LINE_STYLES["k"]
    lines["into a value,\nan MLP or the logits"] = _UNSCORED, _LINE_STYLES["v"]
    handles = [Line2D([], [], color=colour, linestyle=style) for colour, style in lines.values()]
    legend(ax, handles, list(lines), loc="upper left", bbox_to_anchor=(1, 1), fontsize=8)


def _places(edges: list[Edge]) -> dict[str, tuple[float, int]]:
    """Each node's x and row. A depth has one row, in the order of the nodes that it reads."""
    places: dict[str, tuple[float, int]] = {}

    def mean_x_of_writers(node: str) -> float:
        writers = [edge.writer for edge in edges if edge.node == node and edge.writer in places]
        return statistics.fmean(places[writer][0] for writer in writers) if writers else 0.0

    by_depth = itertools.groupby(nodes_in_order(edges), lambda node: position(node)[0])
    for row, (_, members) in enumerate(by_depth):
        nodes = sorted(members, key=mean_x_of_writers)
        shift = 0.0
        if nodes[0] not in ("input", "logits"):
            shift = _ROW_SHIFTS[row % len(_ROW_SHIFTS)] / len(nodes)
        for column, node in enumerate(nodes):
            places[node] = column - (len(nodes) - 1) / 2 + shift, row
    return places
