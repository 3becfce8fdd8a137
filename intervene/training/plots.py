"""Plots of fits and rotations."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from intervene.errors import InputError
from intervene.interventions.bases import Rotation
from intervene.metrics import facts_by_name
from intervene.training.result import Fit
from intervene.utils.plotting import legend, panel

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

History = Sequence[Mapping[str, float]]


def plot_training(
    fits: Fit | Mapping[str, Fit | History], *, column: str = "value", ax: "Axes | None" = None
) -> "Figure":
    """Plot training curves: solid on the training examples, dashed on any validation examples.

    Args:
        fits: A fit, or names mapped to fits or to their `history`.
        column: `"value"`, which for accuracy is also `"iia"`, or `"loss"`.
        ax: Axes to draw on. The default is a new figure.

    Returns:
        The figure.
    """
    from matplotlib.lines import Line2D
    from matplotlib.ticker import MaxNLocator

    if column not in ("value", "iia", "loss"):
        raise InputError(f"column must be 'value', 'iia' or 'loss', not {column!r}.")
    named: Any = {None: fits} if isinstance(fits, Fit) else fits
    if not isinstance(named, Mapping) or not named:
        raise InputError(f"fits must be an iv.Fit, or map names to fits, not {fits!r:.80}.")
    histories: dict[Any, Any] = {name: getattr(fit, "history", fit) for name, fit in named.items()}
    columns = {name: _column_in(rows, column, name) for name, rows in histories.items()}

    figure, ax = panel(ax, (5.5, 3.6))
    handles, labels, validated = [], [], False
    for name, rows in histories.items():
        epochs = [row["epoch"] for row in rows]
        key = columns[name]
        (line,) = ax.plot(epochs, [row[key] for row in rows], marker=".")
        if f"val_{key}" in rows[0]:
            held_out = [row[f"val_{key}"] for row in rows]
            ax.plot(epochs, held_out, "--", marker=".", color=line.get_color())
            validated = True
        if name is not None:
            handles.append(line)
            labels.append(str(name))
    if validated:
        handles += [Line2D([], [], color="0.4", linestyle=style) for style in ("-", "--")]
        labels += ["training", "validation"]
    if handles:
        legend(ax, handles, labels, fontsize="small")
    known = [fit._facts for fit in named.values() if isinstance(fit, Fit)]
    has_iia = all("iia" in rows[0] for rows in histories.values())
    metric = known[0] if known else facts_by_name("accuracy" if has_iia else "value")
    ax.set_xlabel("epoch")
    ax.set_ylabel("loss" if column == "loss" else metric.title, parse_math=False)
    if column != "loss" and metric.may_be_share and 0 <= ax.dataLim.y0 <= ax.dataLim.y1 <= 1:
        ax.set_ylim(0, 1.03)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure


def plot_angles(rotation: Rotation, *, ax: "Axes | None" = None) -> "Figure":
    """Plot a histogram of `rotation.angles()`, beside those of a random rotation of that shape.

    Random rotations have large angles too, so large angles alone do not show that a variable is
    distributed. `nearest_localist` tests that.

    Args:
        rotation: Such as `fit.alignment[site]`.
        ax: Axes to draw on. The default is a new figure.

    Returns:
        The figure.
    """
    if not isinstance(rotation, Rotation):
        raise InputError(
            f"rotation must be an iv.Rotation, such as fit.alignment[site] or nested.inner, not "
            f"{type(rotation).__name__}."
        )
    width, columns = rotation.weight.shape
    draws = range(2**31, 2**31 + max(1, 512 // width))  # seeds that a fit will not have begun from
    chance = [Rotation(width, {"all": columns}, seed=seed).angles().numpy() for seed in draws]
    bins = np.linspace(0, 180, 13)
    figure, ax = panel(ax, (5, 3.4))
    bars = ax.stairs(np.histogram(rotation.angles().numpy(), bins)[0], bins, fill=True, alpha=0.7)
    line = ax.stairs(np.histogram(chance, bins)[0] / len(draws), bins, color="0.2")
    legend(ax, [bars, line], ["this rotation", "a random one"], fontsize="small")
    ax.set(xlabel="angle (degrees)", ylabel="eigenvectors", xticks=range(0, 181, 30), xlim=(0, 180))
    ax.margins(y=0.25)
    return figure


def _column_in(history: object, column: str, name: object) -> str:
    """The key under which `history` has `column`. A user's own rows may have only `iia`."""
    rows = history if isinstance(history, Sequence) else ()
    for key in (column, "iia") if column == "value" else (column,):
        if rows and all(isinstance(row, Mapping) and {"epoch", key} <= row.keys() for row in rows):
            return key
    raise InputError(f"fits[{name!r}] must be an iv.Fit or its history, with {column!r} in it.")
