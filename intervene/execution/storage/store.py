"""Cached activations for rows of different lengths, packed with no padding."""

import itertools
import math
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from intervene.execution.batching.uploads import Indices, Uploads
from intervene.execution.storage.budget import MemoryTracker, OverBudget
from intervene.utils.activations import Ints, on_device

_MOVED_AT_ONCE = 1024


class _InMemory:
    def __init__(self, like: Tensor, capacity: int, device: torch.device) -> None:
        self._data = like.new_empty((capacity, *like.shape[1:]), device=device)

    def write(self, at: int, values: Tensor) -> None:
        self._data[at : at + len(values)] = values

    def read(self, index: Indices) -> Tensor:
        found = self._data.index_select(0, index.on(self._data.device).flatten())
        return found.view(*index.array.shape, *self._data.shape[1:])

    def read_heads(self, index: Indices) -> Tensor:
        by_head = self._data.flatten(0, 1)
        found = by_head.index_select(0, index.on(self._data.device).flatten())
        return found.view(*index.array.shape, -1)


class _OnDisk:
    """Read and written by calls, as the pages of a mapped file would count as memory."""

    def __init__(self, like: Tensor, folder: Path) -> None:
        self._like = like
        self._size = math.prod(like.shape[1:]) * like.element_size()
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def write(self, at: int, values: Tensor) -> None:
        try:
            self._file.seek(at * self._size)
            self._file.write(values.cpu().flatten().view(torch.uint8).numpy().data)
            self._file.flush()
        except OSError as error:
            raise OverBudget(f"its cache could not be written to disk: {error}") from None

    def read(self, index: Indices) -> Tensor:
        return self._read(index.array)

    def read_heads(self, index: Indices) -> Tensor:
        return self._read(index.array[:, 0] // self._like.shape[1]).transpose(1, 2)

    def _read(self, index: Ints) -> Tensor:
        wanted, back = np.unique(index.ravel(), return_inverse=True)
        found = self._like.new_empty((len(wanted), *self._like.shape[1:]), device="cpu")
        raw = found.view(-1).view(torch.uint8).numpy().data
        runs = [0, *((np.diff(wanted) > 1).nonzero()[0] + 1), len(wanted)]
        for start, stop in itertools.pairwise(runs):
            self._file.seek(wanted[start] * self._size)
            self._file.readinto(raw[start * self._size : stop * self._size])
        return found.index_select(0, torch.from_numpy(back)).view(*index.shape, *found.shape[1:])


class Store:
    """Holds a run of entries for each of some rows, in the fastest place that has room.

    Args:
        expected: For each row, a number in proportion to its entries. The first rows that are
            added then tell how much room all of them need.
    """

    def __init__(self, memory: MemoryTracker, expected: Ints) -> None:
        self.counts = np.zeros(len(expected), dtype=np.int64)
        self.offsets = np.zeros(len(expected), dtype=np.int64)
        self.nbytes = 0
        self._memory, self._expected = memory, expected
        self._total = self._capacity = 0
        self.place: torch.device | None = None
        self._form: tuple[torch.Size, torch.dtype] | None = None
        self._backend: _InMemory | _OnDisk

    def add(self, rows: Ints, values: Tensor, starts: Ints, stops: Ints) -> None:
        """Keep `values[i, starts[i]:stops[i]]` for each `rows[i]`."""
        slots = np.arange(values.shape[1])
        row, slot = ((starts[:, None] <= slots) & (slots < stops[:, None])).nonzero()
        if not len(row):
            return
        kept = values[on_device(row, values.device), on_device(slot, values.device)]
        self._form = self._form or (kept.shape[1:], kept.dtype)
        if self._form != (form := (kept.shape[1:], kept.dtype)):
            raise ValueError(f"the activation is {form} in one batch, and {self._form} in another")
        counts = np.maximum(stops - starts, 0)
        self.counts[rows] = counts
        self.offsets[rows] = self._total + counts.cumsum() - counts
        if (total := self._total + len(kept)) > self._capacity:
            done = max(1, int(self._expected[self.counts > 0].sum()))
            likely = -(-total * int(self._expected.sum()) // done)
            self._grow(kept, max(total, likely, self._capacity * 5 // 4))
        self._backend.write(self._total, kept)
        self._total = total

    def index_of(self, rows: Ints, skip: Ints | int = 0, slots: int | None = None) -> Ints:
        """`[rows, slots]`: where the entries of `rows` are, after the first `skip` of each.

        Filler slots repeat some real entry.
        """
        counts = (self.counts[rows] - skip)[:, None]
        steps = np.arange(slots or max(1, counts.max())).clip(max=np.maximum(counts - 1, 0))
        index: Ints = ((self.offsets[rows] + skip)[:, None] + steps).clip(max=self._total - 1)
        return index

    def reader(self, index: Indices) -> Callable[[], Tensor]:
        """A function that gives a new tensor of the entries at `index`."""
        return lambda: self._backend.read(index).to(self._device)

    def take(self, rows: Ints) -> Tensor:
        """A new tensor `[rows, slots, ...]` of the entries of `rows`."""
        return self.reader(Uploads(self._device).add(self.index_of(rows)))()

    @property
    def heads(self) -> int:
        """The number of heads, if the entries are `[heads, size]`, or 0 while there are none."""
        return self._form[0][0] if self._form else 0

    def index_by_head(self, index: Ints) -> Ints:
        """`[rows, heads, slots]`: where each head is, of the entries at `index` `[rows, slots]`."""
        first_heads: Ints = index.clip(0, self._total - 1)[:, None] * self.heads
        return first_heads + np.arange(self.heads)[:, None]

    def read_heads(self, index: Indices) -> Tensor:
        """`[rows, heads, slots, size]`, at what `index_by_head` gave."""
        return self._backend.read_heads(index).to(self._device)

    def release(self) -> None:
        """Give the room back. Nothing can be read afterwards."""
        self._memory.charge(self.place, -self.nbytes)
        if self.nbytes:
            del self._backend
        self.nbytes = 0

    def _grow(self, values: Tensor, capacity: int) -> None:
        size, self._device = capacity * values[0].nbytes, values.device
        place = self._memory.reserve(values.device, size)
        like = values.new_empty((0, *values.shape[1:]))
        backend = (
            _OnDisk(like, self._memory.folder)
            if place is None
            else _InMemory(like, capacity, place)
        )
        for at in range(0, self._total, _MOVED_AT_ONCE):
            moved = np.arange(at, min(at + _MOVED_AT_ONCE, self._total))
            backend.write(at, self._backend.read(Uploads(self._device).add(moved)))
        self.release()
        self._backend, self.place, self._capacity, self.nbytes = backend, place, capacity, size
