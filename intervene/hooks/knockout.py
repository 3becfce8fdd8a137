"""Which pairs of a query and a key a `Knockout` masks in one pass."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from intervene.architectures import HookPoint, TensorSpec
from intervene.errors import InputError, SiteError, error_context
from intervene.inputs import Layout
from intervene.interventions.edit import Edit
from intervene.interventions.knockout import Knockout
from intervene.utils.activations import Bools, length_mask, on_device
from intervene.utils.indexing import Token


def point_of(edit: Edit, point: HookPoint) -> HookPoint:
    """Where `edit` acts, if its site is at `point`. A `Knockout` acts before the softmax."""
    if not isinstance(edit, Knockout):
        return point
    if edit._strength is not None:
        raise InputError(f"The Knockout at {edit.site} masks a key or not, and has no strength.")
    return replace(point, side="mask")


def knock_out(
    edit: Knockout, view: TensorSpec, layout: Layout, rows: Bools | None, blocked: Tensor
) -> Tensor:
    """`blocked` `[..., queries, keys]`, with the pairs that `edit` masks set to true."""
    query_count, key_count = blocked.shape[-2:]
    queries = selected(layout.of(view.stream), edit.site.token, query_count, rows, edit)
    with error_context("keys"):
        keys = selected(layout.of(view.keys or view.stream), edit.keys, key_count, rows, edit)
    return with_pairs(blocked, view, queries, keys)


def selected(layout: Layout, token: Token, width: int, rows: Bools | None, edit: Edit) -> Bools:
    """`[rows, width]`: the columns that `token` selects, where cached tokens come first."""
    cached = layout.cached_among(width)
    columns, counts = layout.select(token, width - cached, rows, edit._edits_answers)
    mask = np.zeros((layout.size, width), dtype=bool)
    row_numbers, slots = length_mask(counts, columns.shape[1]).nonzero()
    mask[row_numbers, cached + columns[row_numbers, slots]] = True
    return mask


def with_pairs(blocked: Tensor, view: TensorSpec, queries: Bools, keys: Bools) -> Tensor:
    """`blocked`, with each row's `queries` and `keys` added in the heads of `view`.

    Each row stands for all of its beams, if there are any.
    """
    head_count = view.width or 1
    if blocked.shape[:-2].numel() % (len(queries) * head_count):
        raise SiteError(
            f"the weights are {list(blocked.shape)}, not [batch, {head_count} heads, ...]."
        )
    heads = np.isin(np.arange(head_count), view.columns or range(head_count))
    pairs = on_device(queries[:, :, None] & keys[:, None, :], blocked.device)
    added = pairs[:, None, None] & on_device(heads, blocked.device)[:, None, None]
    by_head = blocked.reshape(len(queries), -1, head_count, *blocked.shape[-2:])
    return (by_head | added).reshape(blocked.shape)
