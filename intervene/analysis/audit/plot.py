"""An audit as a bar chart."""

from typing import TYPE_CHECKING

from intervene.analysis.audit.controls import subject_of
from intervene.analysis.audit.findings import Findings
from intervene.utils.plotting import panel

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_COLORS = {"alignment": "C0", "task": "C2", "baseline": "0.65"}


def plot_controls(findings: Findings, ax: "Axes | None") -> "Figure":
    """Draw a bar for the alignment and for each control, with its interval."""
    scores = findings._learned_and_controls
    if findings._task_metric != findings.metric:  # the task's scores are then on another scale
        scores = {name: score for name, score in scores.items() if subject_of(name) != "task"}
    values = [score.value for score in scores.values()]
    lows, highs = zip(*(score.interval for score in scores.values()), strict=True)

    figure, ax = panel(ax, (6, 1.2 + 0.26 * len(scores)))
    ax.barh(list(scores), values, color=[_COLORS[subject_of(name)] for name in scores])
    ax.hlines(range(len(scores)), lows, highs, color="0.15")
    ax.axvline(findings.learned.value, color=_COLORS["alignment"], linestyle=":", linewidth=1)
    ax.set_ylim(len(scores) - 0.4, -0.6)
    if findings._facts.may_be_share and all(0 <= value <= 1 for value in values):
        ax.set_xlim(0, 1.02)

    legend = "blue: the alignment; green: the task" if "task" in scores else "blue: the alignment"
    count = len(findings.flags)
    title = "1 flag" if count == 1 else f"{count or 'No'} flags"
    ax.set(xlabel=f"score ({legend})", title=title)
    return figure
