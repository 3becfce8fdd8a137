"""Heatmaps as tables, whose numbers and tokens can be selected and read aloud."""

import statistics
from dataclasses import dataclass
from typing import Any

from intervene.analysis.patching.result import PatchGrid, sites_of
from intervene.analysis.sweeps.plots import colour_scale, layer_names
from intervene.analysis.sweeps.result import Sweep
from intervene.analysis.sweeps.rows import size_of
from intervene.utils.plotting import decimal_places, ink_on

Row = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Square:
    """One cell of a heatmap.

    Attributes:
        fill: The colour of its background.
        ink: The colour of its text.
        tooltip: What it shows on hovering.
        is_idle: Whether nothing was trained there, because no swap changes the output.
    """

    value: float
    fill: str
    ink: str
    tooltip: str
    is_best: bool = False
    is_idle: bool = False


@dataclass(frozen=True)
class Heatmap:
    """A square for each token or head, in a row for each layer."""

    title: str
    rows: dict[str, list[Square]]
    decimal_places: int


def of_sweep(sweep: Sweep, column: str) -> list[Heatmap]:
    """One for each method, component and rank, of `column` averaged over the seeds."""
    has_methods = any(row["method"] != "das" for row in sweep.rows)
    layers = layer_names([fit.alignment.sites for fit in sweep.fits])
    # Each square has a title, a layer and a token, and one of the sweep's rows for each seed.
    rows_by_place: dict[tuple[str, str, Any], list[Row]] = {}
    for row, layer in zip(sweep.rows, layers, strict=True):
        title = f"{row['component']}, {size_of(row)}"
        if has_methods:
            title = f"{row['method']}: {title}"
        rows_by_place.setdefault((title, layer, row["token"]), []).append(row)
    means = [statistics.fmean(row[column] for row in rows) for rows in rows_by_place.values()]
    colour_map, low, high = colour_scale(sweep._facts_of(column), means)

    panels: dict[str, dict[str, list[Square]]] = {}
    for ((title, layer, _), rows), mean in zip(rows_by_place.items(), means, strict=True):
        fill, ink = _colours(colour_map, (mean - low) / (high - low) if high > low else 0.5)
        square = Square(
            value=mean,
            fill=fill,
            ink=ink,
            tooltip="\n".join(dict.fromkeys(_seed_in_words(row, column) for row in rows)),
            is_best=sweep.best in rows,
            is_idle=all(row["trained"] is False for row in rows),
        )
        panels.setdefault(title, {}).setdefault(layer, []).append(square)
    places = decimal_places(max(abs(low), abs(high)))
    return [Heatmap(title, squares, places) for title, squares in panels.items()]


def of_patches(grid: PatchGrid) -> Heatmap:
    """The change that each patch makes."""
    reach = float((grid.values - grid.base).abs().max()) or 1.0
    layers = layer_names([sites_of(cell) for cells in grid.sites for cell in cells])
    squares: dict[str, list[Square]] = {}
    for row, layer in zip(grid.rows, layers, strict=True):
        change = row["value"] - grid.base
        fill, ink = _colours("RdBu", 0.5 + change / reach / 2)
        tooltip = f"patched: {row['value']:.3g} ({row['low']:.3g} to {row['high']:.3g})"
        square = Square(value=change, fill=fill, ink=ink, tooltip=tooltip)
        squares.setdefault(layer, []).append(square)
    return Heatmap(grid._title, squares, decimal_places(reach))


def _seed_in_words(row: Row, column: str) -> str:
    """One seed's score. Only the first metric has an interval and a random control."""
    text = f"seed {row['seed']}: {row[column]:.3f}"
    if column == "value":
        text += f" ({row['low']:.2f} to {row['high']:.2f})"
        if row["method"] != "full":
            text += f"; random {row['random_value']:.3f}"
    return text


def _colours(colour_map: str, share: float) -> tuple[str, str]:
    """The colour at `share` of the way along `colour_map`, and that of readable text on it."""
    from matplotlib import colormaps, colors

    fill = colormaps[colour_map](float(share))
    return colors.to_hex(fill), ink_on(fill)
