"""The part of one activation that a site selects."""

from dataclasses import replace

import numpy as np
import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional

from intervene.architectures import TensorSpec
from intervene.errors import SiteError
from intervene.hooks.tower_tokens import TowerTokens
from intervene.inputs import Layout
from intervene.inputs.images.patches import have_one_tile_each
from intervene.sites import Site
from intervene.utils.activations import Activations, Bools, Ints, length_mask, on_device
from intervene.utils.indexing import resolve


class SiteSelection:
    """Reads and writes the rows, tokens and dimensions of an activation that a site selects.

    An activation with three axes is `[batch, tokens, width]`. Any other has no token axis, and all
    its axes after the first make up the width.
    """

    def __init__(
        self,
        activation: Tensor,
        site: Site,
        view: TensorSpec,
        layout: Layout,
        rows: Bools | None,
        with_answers: bool = False,
    ) -> None:
        self._shape = activation.shape
        layout = layout.of(view.stream)
        activation = with_tokens(activation, view, layout.size, layout.length, site)
        _require_shape(activation, view, layout)
        self._has_tokens = activation.ndim == 3
        length = activation.shape[1] if self._has_tokens else 1
        if self._has_tokens:
            columns, self._counts = layout.select(site.token, length, rows, with_answers)
        elif site.token is None:
            columns = np.zeros((len(activation), 1), dtype=np.int64)
            self._counts = (
                np.ones(len(activation), np.int64) if rows is None else rows.astype(np.int64)
            )
        else:
            raise SiteError(
                f"the activation has shape {list(activation.shape)}, with no token axis. "
                "Leave token= out."
            )
        self._flat = activation.reshape(len(activation) * length, -1)
        self._selected_shape = columns.shape
        self._flat_index = (columns + length * np.arange(len(activation))[:, None]).ravel()
        self._is_whole = np.array_equal(self._flat_index, np.arange(len(self._flat)))
        self._tokens = self._flat
        if not self._is_whole:
            self._index = on_device(self._flat_index, activation.device)
            self._tokens = self._flat.index_select(0, self._index)
        dims = _selected_dims(site, view, self._flat.shape[1])
        self._dims = None if dims is None else on_device(dims, activation.device)

    def places(self) -> Tensor:
        """Those of the selected tokens, counted over all rows."""
        return on_device(self._flat_index, self._flat.device)

    def read(self) -> Activations:
        """The selected values. They may share memory with the activation."""
        values = self._tokens if self._dims is None else self._tokens.index_select(1, self._dims)
        return Activations(
            values.reshape(*self._selected_shape, -1), self._counts, self._has_tokens
        )

    def write(self, values: Tensor) -> Tensor:
        """A new activation with `values` in the selected part, and every other entry as it was."""
        new = values.to(self._flat.dtype).reshape(len(self._flat_index), -1)
        if self._dims is not None:
            new = self._tokens.index_copy(1, self._dims, new)
        is_real = length_mask(self._counts, self._selected_shape[1]).ravel()
        if not is_real.all():
            new = new.index_select(0, on_device(is_real.nonzero()[0], new.device))
            new = self._flat.index_copy(0, on_device(self._flat_index[is_real], new.device), new)
        elif self._is_whole:
            new = new.clone(memory_format=torch.contiguous_format)  # the model may work in place
        else:
            new = self._flat.index_copy(0, self._index, new)
        return new.reshape(self._shape)


def _require_shape(activation: Tensor, view: TensorSpec, layout: Layout) -> None:
    """Raise unless `activation` has the rows, tokens and width that the input and `view` imply."""
    if activation.is_nested:
        raise SiteError(
            "the activation is a nested tensor. Build nn.TransformerEncoder with "
            "enable_nested_tensor=False."
        )
    if activation.ndim < 2 or len(activation) != layout.size:
        raise SiteError(
            f"the activation has shape {list(activation.shape)}, but a site needs "
            f"[batch, ..., width] and the input has {layout.size} rows. Batch the input, or pass "
            "the tensor that you want through an nn.Identity with its batch axis first, and name "
            "that."
        )
    if view.width is not None and activation.shape[2:] != (view.width,):
        raise SiteError(
            f"the activation has shape {list(activation.shape)}, and not [batch, tokens, "
            f"{view.width}] as that component should. Use iv.Site.module(path) in this model."
        )
    if view.width is not None and layout.length not in (None, activation.shape[1]):
        raise SiteError(
            f"the activation has {activation.shape[1]} positions on its second axis, but the input "
            f"has {layout.length} tokens, so tokens cannot be told apart there. With no token=, "
            "iv.Site.module(path) takes all the positions. Virtual tokens, a filled cache and "
            "a mask of audio frames all cause this."
        )


def _selected_dims(site: Site, view: TensorSpec, width: int) -> Ints | None:
    """The indices along the last axis that `site` means, or `None` for all `width` of them."""
    columns = None if view.columns is None else np.array(view.columns)
    if site.dims is None:
        return columns
    if columns is not None:
        width = len(columns)
    try:
        picked = np.array(resolve(site.dims, width))
    except IndexError as error:
        raise SiteError(f"dims {error} for width {width}.") from None
    return picked if columns is None else columns[picked]


class _WeightsSelection(SiteSelection):
    """Attention weights as `[batch, queries, heads * keys]`, with each row's real keys first."""

    def __init__(
        self, weights: Tensor, site: Site, view: TensorSpec, layout: Layout, rows: Bools | None
    ) -> None:
        count = view.width or 1
        if weights.ndim < 3 or weights.shape[:-2] not in (
            (layout.size, count),
            (layout.size * count,),
        ):
            raise SiteError(
                f"the weights are {list(weights.shape)}, not [batch, {count} heads, queries, keys]."
            )
        self._original_shape = weights.shape
        self._weights = weights.reshape(layout.size, count, *weights.shape[-2:])
        keys = layout.of(view.keys or view.stream)
        cached = keys.cached_among(weights.shape[-1])
        if keys.problem or keys.length not in (None, weights.shape[-1] - cached):
            raise SiteError(
                f"the {weights.shape[-1]} keys of these weights are not the input's tokens."
            )
        try:
            columns, self._key_counts = keys.select(site.dims, weights.shape[-1] - cached, None)
        except SiteError as error:
            raise SiteError(f"dims selects the keys, and {error}") from None
        self._heads = on_device(np.array(view.columns or range(count)), weights.device)
        self._keys = on_device(cached + columns, weights.device)[:, None, None]
        is_real_key = length_mask(self._key_counts, columns.shape[1])
        self._is_real_key = on_device(is_real_key, weights.device)[:, None, None]
        self._head_weights = self._weights.index_select(1, self._heads)
        self._keys = self._keys.expand(*self._head_weights.shape[:3], -1)
        picked = self._head_weights.gather(3, self._keys) * self._is_real_key
        flat = rearrange(picked, "batch head query key -> batch query (head key)")
        super().__init__(flat, replace(site, dims=None), TensorSpec(view.stream), layout, rows)

    def read(self) -> Activations:
        """The selected weights, with each row's number of keys."""
        return replace(super().read(), keys=self._key_counts)

    def write(self, values: Tensor) -> Tensor:
        """New weights. Padding keeps its own, so that a row gives what it gives alone."""
        new = rearrange(
            super().write(values),
            "batch query (head key) -> batch head query key",
            head=len(self._heads),
        )
        # Padding slots are written to a spare column, which is then dropped.
        targets = self._keys.masked_fill(~self._is_real_key, self._head_weights.shape[3])
        heads = functional.pad(self._head_weights, (0, 1)).scatter(3, targets, new)[..., :-1]
        return self._weights.index_copy(1, self._heads, heads).reshape(self._original_shape)


class _TowerSelection(SiteSelection):
    """An activation of a vision tower, whose first axis does not have the batch's rows."""

    def __init__(
        self, activation: Tensor, site: Site, view: TensorSpec, layout: Layout, rows: Bools | None
    ) -> None:
        self._tower = tower = TowerTokens(activation, layout.images or ())
        if site.token is None:  # a row with no image has nothing to select
            has_images = np.array([bool(units.counts) for units in layout.images or ()])
            rows = has_images if rows is None else rows & has_images
        super().__init__(tower.by_row, site, replace(view, stream="main"), tower.layout, rows)

    def places(self) -> Tensor:
        return self._tower.every_place

    def write(self, values: Tensor) -> Tensor:
        return self._tower.restored(super().write(values))


def select(
    activation: Tensor,
    site: Site,
    view: TensorSpec,
    layout: Layout,
    rows: Bools | None,
    with_answers: bool = False,
) -> SiteSelection:
    """The selection of `site` in `activation`, which is an activation or attention weights."""
    if site.across == "concat":
        # Otherwise the prompt's tokens would be joined with the answer's.
        layout = layout.without_answers()
    if view.stream == "state":  # its hook has already chosen the token
        site = replace(site, token=None)
    if view.stream == "unmasked" and layout.images:
        is_one_each = have_one_tile_each(layout.images)
        if view.keys is None and (activation.ndim == 3 or not is_one_each):
            return _TowerSelection(activation, site, view, layout, rows)
        if not is_one_each:
            raise SiteError("a vision tower's attention weights need one tile in each row.")
    if view.keys is not None:
        return _WeightsSelection(activation, site, view, layout, rows)
    return SiteSelection(activation, site, view, layout, rows, with_answers)


def copy_selected(
    activation: Tensor, site: Site, view: TensorSpec, layout: Layout, rows: Bools | None
) -> Activations:
    """A copy of what `site` selects in `activation`, which the model may later change in place."""
    selected = select(activation, site, view, layout, rows).read()
    return selected.with_values(selected.values.clone())


def with_tokens(
    activation: Tensor, view: TensorSpec, size: int, length: int | None, site: Site
) -> Tensor:
    """`activation` as `[batch, tokens, width]`, if the model has merged the first two axes."""
    if not view.may_be_flat or activation.is_nested or activation.ndim != 2:
        return activation
    if view.width is not None:  # a named component always has tokens
        fits = len(activation) % size == 0
    else:
        fits = len(activation) == size * (length or 0) and (length != 1 or site.token is not None)
    return activation.reshape(size, -1, activation.shape[1]) if fits else activation


def joined(activations: Activations, pad_to: int | None) -> Activations:
    """Each row's tokens as one vector, for `across="concat"`, padded with zeros to `pad_to`."""
    counts = activations.counts[activations.counts > 0]
    if pad_to is not None:
        most = activations.counts.max()
        if most > pad_to:
            raise SiteError(f"a row selects {most} tokens, more than pad_to={pad_to}.")
        missing = pad_to - activations.values.shape[1]
        activations = activations.with_values(
            functional.pad(activations.zero_filled(), (0, 0, 0, missing))
        )
    elif len(counts) and counts.min() != counts.max():
        raise SiteError(
            f"across='concat' needs the same number of tokens in every row, but the rows select "
            f"from {counts.min()} to {counts.max()}. Select a fixed number, or set pad_to=."
        )
    return activations.joined()
