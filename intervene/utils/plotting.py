"""Helpers for all plots. matplotlib is imported on first use, and labels are never mathtext."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_LONGEST_LABEL = 20
_MOST_LABELS = 48


def panels(
    rows: int, columns: int, size: tuple[float, float], *, share_y: bool = True
) -> tuple["Figure", list["Axes"]]:
    """A new figure, and its axes row by row."""
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(
        rows, columns, figsize=size, sharey=share_y, squeeze=False, layout="constrained"
    )
    return figure, list(axes.flat)


def panel(ax: "Axes | None", size: tuple[float, float]) -> tuple["Figure", "Axes"]:
    """`ax` and its figure, or new ones."""
    if ax is None:
        _, (ax,) = panels(1, 1, size)
    return ax.figure.figure, ax  # the whole figure, if `ax` is in a subfigure


def legend(owner: Any, handles: Sequence[Any], labels: Sequence[str], **options: Any) -> None:
    """Give a figure or an axes a legend."""
    # The labels are set afterwards, because matplotlib drops those that start with an underscore.
    box = owner.legend(handles, ["label"] * len(labels), edgecolor="none", **options)
    for text, label in zip(box.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)


def heatmap(
    ax: "Axes", values: Any, rows: Sequence[str], columns: Sequence[str], **options: Any
) -> Any:
    """Draw `values` `[rows, columns]`, with numbers in the cells if they fit. Returns the image."""
    import numpy as np

    image = ax.imshow(values, aspect="auto", **options)
    name_columns(ax, columns)
    ax.set_yticks(range(len(rows)), rows, parse_math=False)
    if len(columns) <= 8:
        places = decimal_places(max(map(abs, image.get_clim())))
        for (row, column), value in np.ndenumerate(values):
            if np.isfinite(value):
                color = ink_on(image.cmap(image.norm(value)))
                text = f"{value:z.{places}f}"
                ax.text(column, row, text, ha="center", va="center", color=color, size=8)
    return image


def visible(text: str) -> str:
    """A token's text as a label: short, and with nothing invisible in it."""
    text = text.strip(" ") or text.replace(" ", "\N{OPEN BOX}")
    text = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
    return text if len(text) <= _LONGEST_LABEL else f"{text[: _LONGEST_LABEL - 1]}…"


def ink_on(fill: Any) -> str:
    """Black or white, whichever is readable on the RGB or RGBA colour `fill`."""
    return "#fff" if sum(fill[:3]) < 1.5 else "#000"


def decimal_places(largest: float) -> int:
    """Enough decimal places to show two digits of a heatmap's largest value."""
    return max(2, 1 - math.floor(math.log10(largest))) if 0 < largest < 1 else 2


def name_columns(ax: "Axes", columns: Sequence[str]) -> None:
    """Label the columns of a heatmap."""
    is_wide = max(map(len, columns)) > 3 and len(columns) > 2
    rotation: Any = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if is_wide else {}
    step = math.ceil(len(columns) / _MOST_LABELS)
    ax.set_xticks(range(0, len(columns), step), columns[::step], parse_math=False, **rotation)
