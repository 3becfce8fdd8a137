"""The images' part of a model's arguments and of their layout."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from intervene.errors import InputError
from intervene.inputs.images import patches
from intervene.inputs.images.features import ENCODED, ImageFeatures
from intervene.inputs.images.patches import PATCH_GRIDS, PIXELS, Units, is_of_images
from intervene.inputs.images.regions import Grid
from intervene.inputs.layout import Inputs, Layout
from intervene.inputs.tokens import MARKS, TokenRow
from intervene.utils.activations import Ints


def image_token_of(net: nn.Module) -> int | None:
    """The id that holds the place of a piece of an image, if the model has one."""
    config = getattr(net, "config", None)
    ids = (getattr(config, name, None) for name in ("image_token_id", "image_token_index"))
    return next((token for token in ids if isinstance(token, int)), None)


def add_images(
    net: nn.Module,
    inputs: Inputs,
    rows: Sequence[TokenRow],
    starts: Ints | None,
    device: torch.device,
    features: ImageFeatures | None,
) -> Inputs:
    """`inputs`, which are the tokens of `rows` from `starts` on, with the images among them.

    A row starts at its first token, or after its last image.
    """
    starts = np.zeros(len(rows), np.int64) if starts is None else starts
    shown = [None if start else row.images for row, start in zip(rows, starts, strict=True)]
    kwargs, images = dict(inputs.kwargs), [x for x in shown if x]
    if images:
        tensors = patches.joined([x.sizes if features else x.whole.load() for x in images])
        kwargs |= {name: tensor.to(device) for name, tensor in tensors.items()}
        if features:
            kwargs[ENCODED] = features.of(net, [part for x in images for part in x.parts], device)
    if starts.any() and any(row.images and PATCH_GRIDS in row.images.sizes for row in rows):
        positions = torch.zeros(3, len(rows), inputs.layout.length or 0, dtype=torch.long)
        for place, (row, start) in enumerate(zip(rows, starts.tolist(), strict=True)):
            positions[:, place, : len(row) - start] = _grid_positions(net, row)[:, start:]
        kwargs["position_ids"] = positions.to(kwargs["attention_mask"].device)
    units = [x.units if x else Units(()) for x in shown]
    return replace(inputs, kwargs=kwargs, layout=replace(inputs.layout, images=units))


def _grid_positions(net: Any, row: TokenRow) -> Tensor:
    """`[3, tokens]`: the positions in a model that counts them along an image's axes."""
    tensors = {name: torch.tensor([ids]) for name, ids in row.fields.items() if name != MARKS}
    if row.images is None:
        return torch.arange(len(row)).expand(3, -1)
    grids = row.images.sizes[PATCH_GRIDS].cpu()
    positions: Tensor = net.base_model.get_rope_index(**tensors, image_grid_thw=grids)[0][:, 0]
    return positions


def rows_with_images(net: nn.Module, batch: Mapping[str, Any]) -> list[dict[str, Tensor]]:
    """A processor's batch, as one batch of one row for each of its rows."""
    if not all(isinstance(value, Tensor) for value in batch.values()):
        raise InputError("Give a processor's output as tensors, with return_tensors='pt'.")
    tokens = [np.flatnonzero(row) for row in (batch["input_ids"] == image_token_of(net)).cpu()]
    of_images = {name: value for name, value in batch.items() if is_of_images(name)}
    return [
        {name: value[row : row + 1] for name, value in batch.items() if name not in of_images} | own
        for row, own in enumerate(patches.by_row(of_images, tokens))
    ]


def with_image_spans(net: nn.Module, layout: Layout, named: Mapping[str, Any]) -> Layout:
    """The `layout` of a user's own tensors, with the spans and units of any images among them."""
    ids, token = named.get("input_ids"), image_token_of(net)
    if not isinstance(named.get(PIXELS), Tensor) or layout.problem:
        return layout
    if ids is None:
        grid = patch_grid(net, named[PIXELS])
        found = [patches.spans_of([grid]) if grid else {}] * layout.size
    elif token is not None and ids.ndim == 2 and (ids == token).any():
        is_image = (ids == token).cpu().numpy()
        tokens = [
            np.flatnonzero(row[real]) for row, real in zip(is_image, layout.mask(), strict=True)
        ]
        tensors = {name: x for name, x in named.items() if is_of_images(name) and x is not None}
        try:
            rows = patches.by_row(tensors, tokens)
        except InputError:
            return layout  # the model itself may well run this batch
        places = [
            patches.places_of(own, at) if own else ({}, Units(()))
            for own, at in zip(rows, tokens, strict=True)
        ]
        found = [spans for spans, _ in places]
        layout = replace(layout, images=[units for _, units in places])
    else:
        return layout
    return replace(layout, spans=[{**x, **layout.spans_of(row)} for row, x in enumerate(found)])


def patch_grid(net: nn.Module, pixels: Tensor) -> Grid | None:
    """The patches in a model of images alone, counted from the end: any other tokens come first."""
    config = getattr(net, "config", None)
    size = getattr(config, "patch_size", None)
    has_stages = hasattr(config, "depths") or hasattr(config, "num_detection_tokens")
    if not isinstance(size, int) or pixels.ndim != 4 or has_stages:
        return None
    rows, columns = (side // size for side in pixels.shape[2:])
    return Grid.of(range(-rows * columns, 0), columns)
