"""The plots of a report, as PNG files."""

import io
import warnings
from typing import TYPE_CHECKING, Any

from intervene.analysis.patching.result import PatchGrid
from intervene.analysis.sweeps.plots import layer_names
from intervene.analysis.sweeps.result import Sweep
from intervene.reports.tokens import TokenColumns
from intervene.reports.wording import plain
from intervene.training.plots import plot_training
from intervene.utils.plotting import name_columns, panels
from intervene.utils.warn import warn

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_CURVES = 6


def sweep_picture(sweep: Sweep, tokens: TokenColumns, metric: str | None = None) -> bytes:
    """The heatmap of a sweep. The default `metric` is the one that chose the best cell."""
    column = sweep._key_of(metric) if metric else None
    return png(_with_tokens(sweep.plot(column=column), tokens))


def methods_picture(sweep: Sweep) -> bytes:
    """The methods of a sweep, side by side."""
    return png(sweep.plot_methods())


def patch_picture(grid: PatchGrid, tokens: TokenColumns | None) -> bytes:
    """The heatmap of a patching grid."""
    figure = grid.plot()
    if tokens and grid._picture is None:
        figure = _with_tokens(figure, tokens)
    return png(figure)


def curves(sweep: Sweep, best: dict[str, Any]) -> bytes:
    """The training curves of one cell, and of the best that differ from it only in layer."""
    shared_keys = ("component", "token", "method", "rank", "seed")
    rows = [row for row in sweep.rows if all(row[key] == best[key] for key in shared_keys)]
    sign = 1 if sweep.higher_is_better else -1
    rows.sort(key=lambda row: (row is not best, -sign * row[sweep._chooser]))
    fits = {}
    for row in rows[:_MOST_CURVES]:
        fit = sweep.fit(row)
        (layer,) = layer_names([fit.alignment.sites])
        fits[layer if row["layer"] is None else f"layer {layer}"] = fit
    figure, (left, right) = panels(1, 2, (9, 3.2), share_y=False)
    plot_training(fits, ax=left)
    plot_training(fits, column="loss", ax=right)
    left_legend, right_legend = left.get_legend(), right.get_legend()
    if left_legend and right_legend:  # one legend serves both panels
        left_legend.remove()
        right_legend.set(loc="upper left", bbox_to_anchor=(1, 1))
    return png(figure)


def png(figure: "Figure") -> bytes:
    """The picture of `figure`, which is then closed."""
    from matplotlib import pyplot

    _use_plain_words(figure)
    file = io.BytesIO()
    with warnings.catch_warnings(record=True, action="always") as caught:
        figure.savefig(file, format="png", dpi=140, metadata={"Software": None})
    pyplot.close(figure)
    for warning in caught:
        if "Glyph" in str(warning.message):  # matplotlib gives one for each missing character
            warn("The plots' font lacks some characters. The report's heatmap has them all.")
        else:
            warnings.warn_explicit(
                warning.message, warning.category, warning.filename, warning.lineno
            )
    return file.getvalue()


def _use_plain_words(figure: "Figure") -> None:
    """Reword the titles and the names of the rows. Those of the columns may be a user's tokens."""
    titles = [*figure.texts]
    for ax in figure.axes:
        titles += [ax.title, ax.xaxis.label, ax.yaxis.label]
        names = [label.get_text() for label in ax.get_yticklabels()]
        if names != [plain(name) for name in names]:
            ax.set_yticks(ax.get_yticks(), [plain(name) for name in names], parse_math=False)
    for title in titles:
        title.set_text(plain(title.get_text()))


def _with_tokens(figure: "Figure", tokens: TokenColumns) -> "Figure":
    for ax in figure.axes:
        if ax.images:
            name_columns(ax, [f"{column.token}: {column.shown}" for column in tokens.columns])
    return figure
