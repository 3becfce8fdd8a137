"""Cached activations for rows of different lengths, packed with no padding."""

import numpy as np
import torch
from torch import Tensor

from intervene.readings import Ints, on_device


class Store:
    """Holds a run of entries for each of some rows of a table. Fill it with `add`, then `seal`."""

    def __init__(self, table_size: int) -> None:
        self.counts = np.zeros(table_size, dtype=np.int64)
        self._offsets = np.zeros(table_size, dtype=np.int64)
        self._chunks: list[Tensor] = []
        self._total = 0

    def add(self, rows: Ints, values: Tensor, starts: Ints, stops: Ints) -> None:
        """Keep `values[i, starts[i]:stops[i]]` for each `rows[i]` where that is not empty."""
        slots = np.arange(values.shape[1])
        row, slot = ((starts[:, None] <= slots) & (slots < stops[:, None])).nonzero()
        self._chunks.append(values[on_device(row, values.device), on_device(slot, values.device)])
        counts = np.maximum(stops - starts, 0)
        self.counts[rows] = counts
        self._offsets[rows] = self._total + counts.cumsum() - counts
        self._total += int(counts.sum())

    def seal(self) -> None:
        """Join what was added into one tensor."""
        self._chunks = [torch.cat(self._chunks)] if self._chunks else []

    @property
    def nbytes(self) -> int:
        """The memory that the entries take."""
        return sum(chunk.nbytes for chunk in self._chunks)

    def take(self, rows: Ints, *, pad_left: bool = False) -> Tensor:
        """A new tensor `[rows, slots, ...]`. Filler slots repeat some real entry."""
        (data,) = self._chunks
        counts = self.counts[rows, None]
        slots = np.arange(max(1, counts.max()))[None]
        if pad_left:
            slots = slots - (slots.size - counts)
        index = self._offsets[rows, None] + slots.clip(0, np.maximum(counts - 1, 0))
        taken = data.index_select(0, on_device(index.clip(max=len(data) - 1).ravel(), data.device))
        return taken.view(*index.shape, *data.shape[1:])
