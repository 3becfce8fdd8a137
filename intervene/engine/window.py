"""The part of one activation that a site selects."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from intervene.errors import SiteError
from intervene.indexing import resolve
from intervene.inputs import Layout
from intervene.readings import Bools, Reading, filled, on_device
from intervene.sites import Site


class Window:
    """Reads and writes the rows, tokens and dimensions of `x` that `site` and `rows` select.

    An activation with three axes is `[batch, tokens, width]`. Any other has no token axis, and all
    its axes after the first make up the width.
    """

    def __init__(self, x: Tensor, site: Site, layout: Layout, rows: Bools | None) -> None:
        if x.is_nested:
            raise SiteError(
                "the activation is a nested tensor. Build nn.TransformerEncoder with "
                "enable_nested_tensor=False."
            )
        if x.ndim < 2 or len(x) != layout.size:
            raise SiteError(
                f"the activation has shape {list(x.shape)}, but a site needs [batch, ..., width] "
                f"and the input has {layout.size} rows. Batch the input, or pass the tensor that "
                "you want through an nn.Identity with its batch axis first, and name that."
            )
        self._shape = x.shape
        self._has_tokens = x.ndim == 3
        length = x.shape[1] if self._has_tokens else 1
        if self._has_tokens:
            columns, self._counts = layout.select(site.token, length, rows)
        elif site.token is None:
            columns = np.zeros((len(x), 1), dtype=np.int64)
            self._counts = np.ones(len(x), np.int64) if rows is None else rows.astype(np.int64)
        else:
            raise SiteError(
                f"the activation has shape {list(x.shape)}, with no token axis. Leave token= out."
            )
        self._flat = x.reshape(len(x) * length, -1)
        self._slots = columns.shape
        self._places = (columns + length * np.arange(len(x))[:, None]).ravel()
        self._is_whole = np.array_equal(self._places, np.arange(len(self._flat)))
        self._tokens = self._flat
        if not self._is_whole:
            self._index = on_device(self._places, x.device)
            self._tokens = self._flat.index_select(0, self._index)
        self._dims = None
        if site.dims is not None:
            width = self._flat.shape[1]
            try:
                self._dims = on_device(np.array(resolve(site.dims, width)), x.device)
            except IndexError as error:
                raise SiteError(f"dims {error} for width {width}.") from None

    def read(self) -> Reading:
        """The selected values. They may share memory with the activation."""
        values = self._tokens if self._dims is None else self._tokens.index_select(1, self._dims)
        return Reading(values.reshape(*self._slots, -1), self._counts, self._has_tokens)

    def write(self, values: Tensor) -> Tensor:
        """A new activation with `values` in the window, and every other entry as it was."""
        new = values.to(self._flat.dtype).reshape(len(self._places), -1)
        if self._dims is not None:
            new = self._tokens.index_copy(1, self._dims, new)
        real = filled(self._counts, self._slots[1]).ravel()
        if not real.all():
            new = new.index_select(0, on_device(real.nonzero()[0], new.device))
            new = self._flat.index_copy(0, on_device(self._places[real], new.device), new)
        elif self._is_whole:
            new = new.clone(memory_format=torch.contiguous_format)  # the model may work in place
        else:
            new = self._flat.index_copy(0, self._index, new)
        return new.reshape(self._shape)


def joined(reading: Reading, pad_to: int | None) -> Reading:
    """`reading` for `across="concat"`."""
    counts = reading.counts[reading.counts > 0]
    if pad_to is not None:
        if (most := reading.counts.max()) > pad_to:
            raise SiteError(f"a row selects {most} tokens, more than pad_to={pad_to}.")
        missing = pad_to - reading.values.shape[1]
        reading = reading.holding(functional.pad(reading.zero_filled(), (0, 0, 0, missing)))
    elif len(counts) and counts.min() != counts.max():
        raise SiteError(
            f"across='concat' needs the same number of tokens in every row, but the rows select "
            f"from {counts.min()} to {counts.max()}. Select a fixed number, or set pad_to=."
        )
    return reading.joined()
