"""Drawing effects."""

import math
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from intervene.effects.data import column_index
from intervene.effects.value_grids import Curve
from intervene.errors import InputError
from intervene.utils.plotting import legend, panel, panels

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_PANELS, _MOST_LINES = 36, 10


def effect_curves(
    curves: Sequence[Curve], outputs: Sequence[int] | None, labels: Sequence[str] | None
) -> "Figure":
    """A panel for each curve."""
    count = len(curves[0].baseline)
    if outputs is None:
        outputs = range(count)
    drawn = [column_index(output, count, what="output") for output in outputs]
    if len(curves) > _MOST_PANELS or not 0 < len(drawn) <= _MOST_LINES:
        raise InputError(
            f"{len(curves)} features and {len(drawn)} outputs will not fit: a plot holds up to "
            f"{_MOST_PANELS} and {_MOST_LINES}. Plot result[i], choose some with outputs=, "
            "or draw result.strength as an image."
        )
    labels = [f"output {index}" for index in drawn] if labels is None else list(labels)
    if len(labels) != len(drawn):
        raise InputError(f"There are {len(labels)} labels for {len(drawn)} outputs.")
    columns = min(len(curves), max(4, math.ceil(len(curves) ** 0.5)))
    rows = math.ceil(len(curves) / columns)
    figure, axes = panels(rows, columns, (2.4 + 2.6 * columns, 0.6 + 2.6 * rows))
    for ax in axes[len(curves) :]:
        ax.remove()
    for place, (ax, curve) in enumerate(zip(axes, curves, strict=False)):
        order = curve.values.argsort()
        values = curve.values[order].numpy()
        ax.axhline(0, color="0.8", linewidth=0.8)
        lines = []
        for index in drawn:
            effect, fitted, std = (
                part[order, index].numpy() for part in (curve.effect, curve.fitted, curve.std)
            )
            lines += ax.plot(values, effect, "o" if curve.is_discrete or len(values) == 1 else "-")
            if not curve.is_discrete:
                band = fitted - 1.96 * std, fitted + 1.96 * std
                ax.fill_between(values, *band, color=lines[-1].get_color(), alpha=0.25, linewidth=0)
        if curve.is_discrete:
            ax.set_xticks(values)
        ax.set_xlabel(textwrap.fill(curve.name, 32), parse_math=False)
        if place % columns == 0:
            ax.set_ylabel("average causal effect")
    legend(figure, lines, labels, loc="outside right upper")
    return figure


def step_heatmap(strength: Tensor, names: Sequence[str], output: int | None) -> "Figure":
    """`strength` `[steps, features, outputs]`, with steps across and features down."""
    from matplotlib.ticker import MaxNLocator

    if output is not None:
        strength = strength[:, :, [column_index(output, strength.shape[2], what="output")]]
    figure, (ax,) = panels(1, 1, (7.5, min(2 + 0.3 * len(names), 14)))
    image = ax.imshow(strength.amax(2).T.numpy(), aspect="auto", vmin=0, interpolation="nearest")
    ax.set_yticks(range(len(names)), names, parse_math=False)
    ax.xaxis.set_major_locator(MaxNLocator(15, integer=True))
    ax.set_xlabel("step")
    figure.colorbar(image, label="range of the effect")
    return figure


def against_prior(
    ax: "Axes | None",
    learned: tuple[Tensor, Tensor],
    label: str,
    prior: tuple[Tensor, Tensor] | None,
    sign: int | None,
    reference: float,
    titles: tuple[str, str],
) -> "Figure":
    """A learned curve, with a prior's curve or the quadrants that a monotone prior allows."""
    figure, ax = panel(ax, (5, 3.6))
    order = learned[0].argsort()
    values, effect = (part[order].numpy() for part in learned)
    ax.plot(values, effect, label=label, gid="intervene")
    if prior is not None:
        ax.plot(prior[0].numpy(), prior[1].numpy(), "k--", label="prior", gid="intervene")
    if sign is not None:
        ends = np.array(
            [min(values[0], reference), reference, reference, max(values[-1], reference)]
        )
        reach = 1.1 * max(np.abs(line.get_ydata()).max() for line in ax.lines) * sign
        heights = [-reach, -reach, reach, reach]
        ax.fill_between(ends, heights, color="0.9", label="prior allows", gid="intervene")
    ax.set_xlabel(titles[0], parse_math=False)
    ax.set_ylabel(titles[1], parse_math=False)
    artists = {
        str(artist.get_label()): artist
        for artist in ax.get_children()
        if artist.get_gid() == "intervene"
    }
    legend(ax, list(artists.values()), list(artists), fontsize="x-small")
    return figure
