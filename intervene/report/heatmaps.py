"""Heatmaps as tables, whose numbers and tokens can be selected and read aloud."""

import statistics
from dataclasses import dataclass
from typing import Any

from intervene.analysis.patching.result import PatchGrid
from intervene.analysis.sweeps.plots import colour_scale
from intervene.analysis.sweeps.result import Sweep
from intervene.analysis.sweeps.rows import size_of
from intervene.utils.plotting import decimal_places, ink_on

Row = dict[str, Any]


@dataclass(frozen=True)
class Square:
    """One cell, with `more` to show on hovering."""

    value: float
    fill: str
    ink: str
    more: str
    is_best: bool = False
    is_idle: bool = False


@dataclass(frozen=True)
class Heatmap:
    """A square for each token or head, in a row for each layer."""

    title: str
    rows: dict[str, list[Square]]
    places: int = 2


def of_sweep(grid: Sweep, column: str = "value") -> list[Heatmap]:
    """One for each method, component and rank, of `column` averaged over the seeds."""
    nested: dict[str, dict[str, dict[Any, list[Row]]]] = {}
    has_methods = any(row["method"] != "das" for row in grid.rows)
    for row in grid.rows:
        title = f"{row['method']}: " * has_methods + f"{row['component']}, {size_of(row)}"
        panel = nested.setdefault(title, {})
        panel.setdefault(_layer(row["layer"]), {}).setdefault(row["token"], []).append(row)

    def mean(cells: list[Row]) -> float:
        return statistics.fmean(row[column] for row in cells)

    means = [mean(x) for panel in nested.values() for own in panel.values() for x in own.values()]
    scale, low, high = colour_scale(grid._facts_of(column), means)
    best = grid.best

    def square(cells: list[Row]) -> Square:
        value, lines = mean(cells), []
        for row in cells:
            lines.append(f"seed {row['seed']}: {row[column]:.3f}")
            if column == "value":
                lines[-1] += " ({low:.2f} to {high:.2f})".format(**row)
                lines[-1] += f"; random {row['random_value']:.3f}" * (row["method"] != "full")
        colours = _colours(scale, (value - low) / (high - low) if high > low else 0.5)
        is_idle = all(row["trained"] is False for row in cells)
        return Square(value, *colours, "\n".join(dict.fromkeys(lines)), best in cells, is_idle)

    places = decimal_places(max(abs(low), abs(high)))
    return [
        Heatmap(title, {name: [*map(square, own.values())] for name, own in panel.items()}, places)
        for title, panel in nested.items()
    ]


def of_patches(grid: PatchGrid) -> Heatmap:
    """The change that each patch makes."""
    reach, cells = float((grid.values - grid.base).abs().max()) or 1.0, dict[str, list[Square]]()
    for row in grid.rows:
        change = row["value"] - grid.base
        more = "patched: {value:.3g} ({low:.3g} to {high:.3g})".format(**row)
        square = Square(change, *_colours("RdBu", 0.5 + change / reach / 2), more)
        cells.setdefault(_layer(row["layer"]), []).append(square)
    return Heatmap(grid._title, cells, decimal_places(reach))


def _layer(layer: int | None) -> str:
    return "embeddings" if layer is None else str(layer)


def _colours(scale: str, share: float) -> tuple[str, str]:
    from matplotlib import colormaps, colors

    fill = colormaps[scale](float(share))
    return colors.to_hex(fill), ink_on(fill)
