"""The plots of a report, as PNG files."""

import io
import warnings
from typing import TYPE_CHECKING, Any

from intervene.analysis.patching.result import PatchGrid
from intervene.analysis.sweeps.result import Sweep
from intervene.report.tokens import Tokens
from intervene.training.plots import plot_training
from intervene.utils.plotting import name_columns, panels

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_CURVES = 6


def sweep_picture(grid: Sweep, tokens: Tokens, metric: str | None = None) -> bytes:
    """The heatmap of a sweep."""
    column = metric and grid._key_of(metric)
    return png(_with_tokens(grid.plot(column=column), tokens))


def methods_picture(grid: Sweep) -> bytes:
    """The methods of a sweep, side by side."""
    return png(grid.plot_methods())


def patch_picture(grid: PatchGrid, tokens: Tokens | None) -> bytes:
    """The heatmap of a patching grid."""
    return png(_with_tokens(grid.plot(), tokens) if tokens else grid.plot())


def curves(grid: Sweep, best: dict[str, Any]) -> bytes:
    """The training curves of one cell, and of the best that differ from it only in layer."""
    alike = ("component", "token", "method", "rank", "seed")
    rows = [row for row in grid.rows if all(row[name] == best[name] for name in alike)]
    sign = 1 if grid.higher_is_better else -1
    rows.sort(key=lambda row: (row is not best, -sign * row[grid._chooser]))
    fits = {
        "embeddings" if row["layer"] is None else f"layer {row['layer']}": grid.fit(row)
        for row in rows[:_MOST_CURVES]
    }
    figure, (left, right) = panels(1, 2, (9, 3.2), share_y=False)
    plot_training(fits, ax=left)
    plot_training(fits, column="loss", ax=right)
    if (extra := left.get_legend()) and (legend := right.get_legend()):
        extra.remove()
        legend.set(loc="upper left", bbox_to_anchor=(1, 1))
    return png(figure)


def png(figure: "Figure") -> bytes:
    """The picture of `figure`, which is then closed."""
    from matplotlib import pyplot

    file = io.BytesIO()
    with warnings.catch_warnings(record=True, action="always") as caught:
        figure.savefig(file, format="png", dpi=140, metadata={"Software": None})
    pyplot.close(figure)
    for own in caught:  # there is one for each missing character
        lacks = "The plots' font lacks some characters. The report's heatmap has them all."
        warnings.warn(lacks if "Glyph" in str(own.message) else own.message, stacklevel=2)
    return file.getvalue()


def _with_tokens(figure: "Figure", tokens: Tokens) -> "Figure":
    for ax in figure.axes:
        if ax.images:
            name_columns(ax, [f"{own.token}: {own.shown}" for own in tokens.columns])
    return figure
