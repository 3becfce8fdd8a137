"""Drawing a circuit as a graph."""

import itertools
import math
import re
import statistics
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from intervene.analysis.circuits.graph import Edge
from intervene.utils.plotting import legend, panel

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_LINES: dict[str, Any] = {"": "-", "v": "-", "q": "--", "k": ":"}
_RAISES, _LOWERS, _UNSCORED = "#2166ac", "#b2182b", "0.4"
_BENDS = {"": 0.1, "v": 0.1, "q": -0.1, "k": 0.22}  # so that edges between two nodes stay apart


def position(node: str) -> tuple[float, int]:
    """Sorts nodes as a forward pass reaches them: by their depth, and then by head."""
    if node in ("input", "logits"):
        return -1 if node == "input" else math.inf, 0
    layer, *head = map(int, re.findall(r"\d+", node))
    return (2 * layer, head[0]) if head else (2 * layer + 1, 0)


def draw(
    scores: Mapping[str, float | None], title: str, metric: str, ax: "Axes | None"
) -> "Figure":
    """Draw the edges that `scores` names, each as wide as its score is large."""
    from matplotlib.lines import Line2D
    from matplotlib.patches import FancyArrowPatch

    edges = {name: Edge.named(name) for name in scores}
    places = _places([*edges.values()])
    width, rows = (
        2 * max(abs(x) for x, _ in places.values()) + 1,
        places[max(places, key=position)][1],
    )
    figure, ax = panel(ax, (max(6.0, 0.95 * width + 2.4), max(3.0, 0.45 * rows + 1.2)))
    for node, place in places.items():
        fill = "#e8eef5" if node[0] == "a" else "#f5efe0" if node[0] == "m" else "0.92"
        box = {
            "boxstyle": "round,pad=0.25",
            "facecolor": fill,
            "edgecolor": "0.5",
            "linewidth": 0.6,
        }
        ax.text(*place, node, ha="center", va="center", size=8, bbox=box, zorder=3)
    largest = max(abs(score or 0) for score in scores.values()) or 1
    for name, edge in reversed(edges.items()):
        score = scores[name]
        arrow = FancyArrowPatch(
            places[edge.writer],
            places[edge.node],
            arrowstyle="-",
            connectionstyle=f"arc3,rad={_BENDS[edge.input]}",
            color=_UNSCORED if score is None else _RAISES if score > 0 else _LOWERS,
            linewidth=1 if score is None else 0.5 + 3.5 * abs(score) / largest,
            linestyle=_LINES[edge.input],
            alpha=0.75,
        )
        ax.add_patch(arrow)
    inputs = {"q": "into a query", "k": "into a key", "v": "into a value,\nan MLP or the logits"}
    keys = {title: (_UNSCORED, _LINES[kind]) for kind, title in inputs.items()}
    if None not in scores.values():
        keys = {
            f"its patch raises\nthe {metric}": (_RAISES, "-"),
            "its patch lowers it;\nwider is more": (_LOWERS, "-"),
            **keys,
        }
    handles = [Line2D([], [], color=colour, linestyle=line) for colour, line in keys.values()]
    legend(ax, handles, [*keys], loc="upper left", bbox_to_anchor=(1, 1), fontsize=8)
    ax.set(xlim=(-width / 2 - 0.3, width / 2 + 0.3), ylim=(-0.6, rows + 0.6))
    ax.set_title(title, size=10, parse_math=False)
    ax.set_axis_off()
    return figure


def _places(edges: list[Edge]) -> dict[str, tuple[float, int]]:
    """A row for each depth. Nodes of one row are in the order of the nodes that they read."""
    nodes = sorted({node for edge in edges for node in edge[:2]}, key=position)
    places: dict[str, tuple[float, int]] = {}

    def beneath(node: str) -> float:
        found = [places[x.writer][0] for x in edges if x.node == node and x.writer in places]
        return statistics.fmean(found or [0])

    for row, (_, members) in enumerate(itertools.groupby(nodes, lambda node: position(node)[0])):
        own = sorted(members, key=beneath)
        # Rows are staggered, so that a long edge does not run through the nodes between its ends.
        shift = 0 if own[0] in ("input", "logits") else (-1.5, 1.5, -0.5, 0.5)[row % 4] / len(own)
        places |= {node: (at - (len(own) - 1) / 2 + shift, row) for at, node in enumerate(own)}
    return places
