"""How a processor lays out the patches of a batch, and which of them belong to which row.

A *unit* is one entry of what the vision tower takes: an image, a tile of one, or a single patch.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from intervene.errors import InputError
from intervene.inputs.images.regions import IMAGE, Grid
from intervene.utils.activations import Ints

Tensors = Mapping[str, Tensor]
PIXELS, PATCH_GRIDS = "pixel_values", "image_grid_thw"


class Units(NamedTuple):
    """How many units each image of a row has, and whether those are patches or square pictures."""

    counts: tuple[int, ...]
    are_patches: bool = False
    are_square: bool = False


def have_one_tile_each(rows: Sequence[Units]) -> bool:
    """Whether the tower's first axis has just the batch's rows."""
    return all(units.counts == (1,) and not units.are_patches for units in rows)


def is_of_images(name: str) -> bool:
    """Whether a model's argument describes the images, and not the tokens."""
    return name.startswith(("pixel_", "image_", "spatial_", "batch_num_images"))


def joined(rows: Sequence[Tensors]) -> dict[str, Tensor]:
    """The tensors of several rows as those of a batch: end to end, and padded with zeros."""
    batch = {}
    for name in rows[0]:
        parts = [row[name] for row in rows]
        sizes = np.max([part.shape for part in parts], axis=0)
        padded = []
        for part in parts:
            missing = (sizes - part.shape)[:0:-1].tolist()
            padded.append(functional.pad(part, [x for count in missing for x in (0, count)]))
        batch[name] = torch.cat(padded)
    return batch


def by_row(tensors: Tensors, image_tokens: Sequence[Ints]) -> list[dict[str, Tensor]]:
    """The inverse of `joined`, given where each row has image tokens. A row with none gets `{}`."""
    counts = np.array([len(tokens) for tokens in image_tokens])
    pixels = tensors[PIXELS]
    if np.count_nonzero(counts) == 1 and not _has_a_row_axis(tensors):
        return [dict(tensors) if count else {} for count in counts]
    if PATCH_GRIDS in tensors:
        patches = tensors[PATCH_GRIDS].prod(1).cpu().numpy()
        pixel_ends = counts.cumsum() * patches.sum() // counts.sum()
        ends = np.searchsorted(patches.cumsum(), pixel_ends, side="right")
    else:
        ends = pixel_ends = _units_by_row(tensors, image_tokens).cumsum()
    parts = {
        name: tensor.tensor_split(
            (pixel_ends if len(tensor) == len(pixels) else ends)[:-1].tolist()
        )
        for name, tensor in tensors.items()
    }
    return [
        {name: split[row] for name, split in parts.items()} if count else {}
        for row, count in enumerate(counts)
    ]


def _has_a_row_axis(tensors: Tensors) -> bool:
    """Whether the pixels are `[rows, tiles, ...]`. With `image_sizes`, those rows are images."""
    return tensors[PIXELS].ndim == 5 and "image_sizes" not in tensors


def _units_by_row(tensors: Tensors, image_tokens: Sequence[Ints]) -> Ints:
    """How many entries of the pixels' first axis each row has."""
    total = len(tensors[PIXELS])
    counts = np.array([len(tokens) for tokens in image_tokens])
    if _has_a_row_axis(tensors):
        candidates = [np.ones_like(counts)]
    else:
        runs = np.array([len(_runs(tokens)) for tokens in image_tokens])
        candidates = [np.minimum(counts, 1), runs]
        if not (counts * total % counts.sum()).any():
            candidates.append(counts * total // counts.sum())
    for candidate in candidates:
        if candidate.sum() == total:
            return np.asarray(candidate)
    raise InputError(
        "It cannot be told which images of this batch belong to which row. Give a list with the "
        "processor's output for each row, or give conversations and processor=."
    )


def places_of(
    tensors: Tensors, tokens: Ints, parts: Sequence[tuple[Tensors, int]] = ()
) -> tuple[dict[str, Any], Units]:
    """The spans of one row's images among its image `tokens`, and their units.

    Args:
        parts: Each image's own tensors and its number of tokens, where those are known.
    """
    columns: Sequence[int | None]
    shape = tensors[PIXELS].shape
    is_square = len(shape) > 3 and shape[-1] == shape[-2] and "image_sizes" not in tensors
    if PATCH_GRIDS in tensors:
        grids = tensors[PATCH_GRIDS].cpu().numpy()
        units, merged = grids.prod(1).tolist(), grids.prod(1).sum() // len(tokens)
        counts = [count // merged for count in units]
        columns = (grids[:, 2] // math.isqrt(merged)).tolist()
    else:
        units = [sum(_tiles(own)) for own, _ in parts] or _tiles(tensors)
        counts = [count for _, count in parts] or [len(run) for run in _runs(tokens)]
        if len(counts) != len(units):
            is_even = len(tokens) % len(units) == 0 and "image_sizes" not in tensors
            counts = [len(tokens) // len(units)] * len(units) if is_even else [len(tokens)]
            units = units if is_even else [sum(units)]
        columns = [
            math.isqrt(count)
            if is_square and tiles == 1 and math.isqrt(count) ** 2 == count
            else None
            for count, tiles in zip(counts, units, strict=True)
        ]
    by_image = np.split(tokens, np.cumsum(counts)[:-1])
    images = [Grid.of(own.tolist(), width) for own, width in zip(by_image, columns, strict=True)]
    return spans_of(images), Units(tuple(units), PATCH_GRIDS in tensors, is_square)


def spans_of(images: Sequence[Grid]) -> dict[str, Any]:
    """`image` for the tokens of all of `images`, and `image0` and so on for each."""
    whole = images[0] if len(images) == 1 else Grid.of(itertools.chain(*images), None)
    return {IMAGE: whole} | {f"{IMAGE}{number}": grid for number, grid in enumerate(images)}


def _tiles(tensors: Tensors) -> list[int]:
    """The number of tiles of each image. Where that cannot be told, each tile is an image."""
    pixels = tensors[PIXELS]
    if pixels.ndim != 5:
        return [1] * len(pixels)
    counts: list[int] = pixels.flatten(2).any(2).sum(1).tolist()  # tiles of zeros are padding
    return [1] * sum(counts) if _has_a_row_axis(tensors) else counts


def _runs(tokens: Ints) -> list[Ints]:
    """The stretches of adjacent `tokens`."""
    return np.split(tokens, np.flatnonzero(np.diff(tokens) > 1) + 1) if len(tokens) else []
