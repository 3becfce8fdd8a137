"""A grid whose columns are an image's patches, drawn over that image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from intervene.architectures.network import Network
from intervene.data.dataset import EncodedDataset
from intervene.hooks.module_sites import layout_at
from intervene.inputs.images.patches import PIXELS
from intervene.inputs.images.reading import opened
from intervene.inputs.images.regions import IMAGE, Grid
from intervene.inputs.images.rows import RowImages
from intervene.inputs.tables import TokenTable
from intervene.sites import Site
from intervene.utils.plotting import heatmap

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_PANELS, _PANELS_ACROSS, _INCHES = 12, 6, 1.45
_SIDE = 256  # pixels


@dataclass(frozen=True)
class Picture:
    """The first base's image, in grey, and the column of the grid for each of its patches.

    Attributes:
        pixels: `[height, width]`, or `None` if the tensors of the image do not show it.
        columns: `[patches down, patches across]`, with -1 for a patch that is in no column.
    """

    pixels: np.ndarray | None
    columns: np.ndarray


def picture_of(network: Network, data: EncodedDataset, sites: Sequence[Site]) -> Picture | None:
    """That for one row of cells, if most patches of an image are among their tokens."""
    tokens = [site.token for site in sites if isinstance(site.token, int)]
    if len(tokens) < max(len(sites), 2) or not starts_with_an_image(network, data):
        return None
    layout = layout_at(network, data.table.batch(data.bases[:1]), sites[0])
    grid = layout.spans_of(0).get(f"{IMAGE}0")
    if not isinstance(grid, Grid) or grid.columns is None:
        return None
    column_at = {token % layout.longest: column for column, token in enumerate(tokens)}
    columns = np.array([column_at.get(token % layout.longest, -1) for token in grid])
    if (columns >= 0).mean() <= 0.5:
        return None
    return Picture(_grey(data), columns.reshape(-1, grid.columns))


def starts_with_an_image(network: Network, data: EncodedDataset) -> bool:
    """Whether the first base is an image, or has one."""
    if isinstance(data.table, TokenTable):
        return data.table.rows[data.bases[0]].images is not None
    return getattr(network.collator.net, "main_input_name", None) == PIXELS


def _grey(data: EncodedDataset) -> np.ndarray | None:
    """The first image as the model sees it, which may be cropped."""
    table, row = data.table, int(data.bases[0])
    if not isinstance(table, TokenTable):
        pixels = table.columns[PIXELS if PIXELS in table.columns else 0][row]
    else:
        image = cast(RowImages, table.rows[row].images).parts[0]
        pixels = image.load()[PIXELS]
        if pixels.ndim < 4:  # it has been cut into patches, and none is left out
            if image.given is None:
                return None
            return np.array(opened(image.given).convert("L").resize((_SIDE, _SIDE)))
    return pixels.reshape(-1, *pixels.shape[-3:])[0].float().mean(0).cpu().numpy()


def draw(
    picture: Picture, changes: np.ndarray, layers: Sequence[str], names: Sequence[str], label: str
) -> "Figure":
    """A panel for each of some layers, and below them a heatmap of the other columns.

    Args:
        changes: `[layers, columns]`.
        names: Those of the columns.
    """
    from matplotlib import pyplot

    shown = np.unique(np.linspace(0, len(layers) - 1, _MOST_PANELS).round().astype(int))
    across = min(len(shown), _PANELS_ACROSS)
    down = math.ceil(len(shown) / across)
    others = np.setdiff1d(np.arange(len(names)), picture.columns)
    heights = [_INCHES + 0.25] * down + ([1.2 + 0.11 * len(layers)] if len(others) else [])
    size = max(6, 1.3 + _INCHES * across), 0.6 + sum(heights)
    figure = pyplot.figure(figsize=size, layout="constrained")
    cells = figure.add_gridspec(len(heights), across, height_ratios=heights)
    reach = float(abs(changes).max()) or 1.0
    colours: dict[str, Any] = {"cmap": "RdBu", "vmin": -reach, "vmax": reach}
    # One patch often does far less than a token that gathers them all, so each has its own scale.
    of_patches = np.where(picture.columns < 0, np.nan, changes[:, picture.columns])
    patch_reach = float(np.nanmax(abs(of_patches))) or 1.0
    extent = (0, picture.columns.shape[1], picture.columns.shape[0], 0)
    for place, layer in enumerate(shown):
        ax = figure.add_subplot(cells[divmod(place, across)])
        if picture.pixels is not None:
            ax.imshow(picture.pixels, cmap="gray", extent=extent)
        image = ax.imshow(of_patches[layer], extent=extent, alpha=0.75, **colours)
        image.set_clim(-patch_reach, patch_reach)
        title = f"layer {layers[layer]}" if layers[layer].isdigit() else layers[layer]
        ax.set_title(title, size=8)
        ax.set(xticks=[], yticks=[])
    figure.colorbar(image, ax=figure.axes).set_label(label, size=8, parse_math=False)
    if len(others):
        ax = figure.add_subplot(cells[-1, :])
        image = heatmap(ax, changes[:, others], layers, [names[at] for at in others], **colours)
        ax.set(xlabel="other tokens", ylabel="layer")
        ax.tick_params(labelsize=7)
        figure.colorbar(image).set_label(label, size=8, parse_math=False)
    return figure
