"""The map: where a variable enters, moves and is read."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from intervene.analysis.locate.columns import Column
from intervene.sites import ModuleSite, Site
from intervene.utils.plotting import name_columns, panels

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_TOKENS = 24
_MOST_ACROSS = 3
_TITLES = {
    "block_output": "held: the layer's output",
    "attention_output": "moved here by attention",
    "mlp_output": "written by the MLP",
}


class _Place(NamedTuple):
    """Where a site is drawn."""

    panel: str
    layer: str
    token: str


def plot_map(
    values: Mapping[Site, float],
    columns: Mapping[Site, Column],
    path: Collection[Site],
    chosen: Site,
    label: str,
) -> "Figure":
    """A panel for each component, with `path` hatched and `chosen` outlined."""
    from matplotlib.colors import PowerNorm
    from matplotlib.patches import Rectangle

    places = {site: _place_of(site, columns[site]) for site in values}
    names = list(dict.fromkeys(place.panel for place in places.values()))
    layers = list(dict.fromkeys(place.layer for place in places.values()))
    in_order = sorted(places, key=lambda site: columns[site].place)
    all_tokens = list(dict.fromkeys(places[site].token for site in in_order))
    tokens = _strongest(all_tokens, places, values, places[chosen].token)
    across = min(len(names), _MOST_ACROSS)
    down = -(-len(names) // across)
    width = 1.8 + across * max(2.2, 0.24 * len(tokens))
    figure, axes = panels(down, across, (width, 0.6 + down * max(2.6, 1.5 + 0.2 * len(layers))))
    # The input's tokens may gain many times what any other site does, so they set no scale.
    highest = max(values.values())
    darkest = max((x for site, x in values.items() if site not in path), default=0) or highest or 1
    scale = PowerNorm(0.5, vmin=0, vmax=darkest)
    for ax, name in zip(axes, names, strict=False):
        here = {s: p for s, p in places.items() if p.panel == name and p.token in tokens}
        shown = [token for token in tokens if any(p.token == token for p in here.values())]
        grid = np.full((len(layers), len(shown)), np.nan)
        for site, place in here.items():
            y, x = layers.index(place.layer), shown.index(place.token)
            grid[y, x] = values[site]
            marks: list[dict[str, Any]] = []
            if site in path:
                marks.append({"hatch": "///", "ec": "0.6", "lw": 0})
            if site == chosen:
                marks.append({"ec": "C1", "lw": 2.5, "clip_on": False, "zorder": 3})
            for mark in marks:
                ax.add_patch(Rectangle((x - 0.5, y - 0.5), 1, 1, fill=False, **mark))
        image = ax.imshow(grid, aspect="auto", origin="lower", cmap="Blues", norm=scale)
        name_columns(ax, shown)
        ax.set_yticks(range(len(layers)), layers, parse_math=False)
        ax.tick_params(labelsize=8)
        ax.set_title(name, parse_math=False, size=10)
    for ax in axes[len(names) :]:
        ax.set_visible(False)
    axes[0].set_ylabel("module" if isinstance(chosen, ModuleSite) else "layer")
    bar = figure.colorbar(image, ax=axes, extend="max" if highest > darkest else "neither")
    bar.set_label(label, parse_math=False)
    key = "Outlined: the best site."
    if path:
        key += " Hatched: sites that only hold a token in which pairs differ."
    if any(column.varies and column.word for column in columns.values()):
        key += "\nA starred word is one example: other prompts have others there."
    if len(tokens) < len(all_tokens):
        key += f"\nOf {len(all_tokens)} tokens, these are the {len(tokens)} strongest."
    figure.suptitle(key, size=9, wrap=True)
    return figure


def _strongest(
    tokens: Sequence[str], places: Mapping[Site, _Place], values: Mapping[Site, float], chosen: str
) -> list[str]:
    """As many of `tokens` as fit on a page, in their order."""
    highest = dict.fromkeys(tokens, 0.0) | {chosen: np.inf}
    for site, place in places.items():
        highest[place.token] = max(highest[place.token], values[site])
    kept = sorted(tokens, key=lambda token: -highest[token])[:_MOST_TOKENS]
    return [token for token in tokens if token in kept]


def _place_of(site: Site, column: Column) -> _Place:
    rest = repr(replace(site, layer=None, token=None, stack=None, across="each", pad_to=None))
    name = rest.partition("(")[2][:-1].replace("'", "")
    if isinstance(site, ModuleSite):
        return _Place("", name, column.label)
    layer = name if site.layer is None else str(site.layer)
    if name == "embedding_output":
        name, layer = "block_output", "embeddings"
    title = _TITLES.get(name, name)
    return _Place(f"{site.stack}\n{title}" if site.stack else title, layer, column.label)
