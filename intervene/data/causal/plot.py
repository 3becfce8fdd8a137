"""Drawing a causal graph."""

import statistics
import textwrap
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from intervene.utils.indexing import to_python
from intervene.utils.plotting import panel

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def plot_graph(
    parents: Mapping[str, tuple[str, ...]],
    inputs: Collection[str],
    output: str,
    values: Mapping[str, Any],
    ax: "Axes | None",
) -> "Figure":
    """Draw each variable one level above its highest parent. `parents` lists parents first."""
    level: dict[str, int] = {}
    for name, its_parents in parents.items():
        level[name] = 1 + max((level[parent] for parent in its_parents), default=-1)
    rows = [[name for name in level if level[name] == y] for y in range(max(level.values()) + 1)]
    x: dict[str, float] = {}
    for row in rows:
        row.sort(key=lambda name: statistics.fmean([x[parent] for parent in parents[name]] or [0]))
        x |= {name: (place + 0.5) / len(row) for place, name in enumerate(row)}

    figure, ax = panel(ax, (1 + 1.6 * max(map(len, rows)), 0.4 + 1.1 * len(rows)))
    boxes = {}
    for name in parents:
        text = textwrap.fill(name, 18)
        if name in values:
            value = to_python(values[name])
            shown = f"{value:.4g}" if isinstance(value, float) else str(value)
            text += f"\n{shown if len(shown) <= 18 else shown[:17] + '…'}"
        if name in inputs:
            colour = "0.92"
        elif name == output:
            colour = "#fde3c0"
        else:
            colour = "#d5e6f5"
        box = {"boxstyle": "round,pad=0.45", "facecolor": colour, "edgecolor": "0.35"}
        boxes[name] = ax.text(
            x[name], level[name], text, ha="center", va="center", bbox=box, parse_math=False
        )
    for name, its_parents in parents.items():
        for parent in its_parents:
            # An arrow that passes a level bends outwards, around the variables there.
            bend = 0.0
            if level[name] - level[parent] > 1:
                bend = 0.35 if x[parent] >= 0.5 else -0.35
            arrow = {
                "arrowstyle": "-|>",
                "color": "0.35",
                "connectionstyle": f"arc3,rad={bend}",
                "patchA": boxes[parent].get_bbox_patch(),
                "patchB": boxes[name].get_bbox_patch(),
            }
            ax.annotate(
                "", (x[name], level[name]), (x[parent], level[parent]), arrowprops=arrow, zorder=1
            )
    ax.set(xlim=(0, 1), ylim=(-0.4, len(rows) - 0.6))
    ax.set_axis_off()
    return figure
