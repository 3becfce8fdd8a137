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
    """Entries in one tensor, on a device or in main memory."""

    def __init__(self, like: Tensor, capacity: int, device: torch.device) -> None:
        self._data = like.new_empty((capacity, *like.shape[1:]), device=device)

    def write(self, start: int, values: Tensor) -> None:
        self._data[start : start + len(values)] = values

    def read(self, index: Indices) -> Tensor:
        entries = self._data.index_select(0, index.on(self._data.device).flatten())
        return entries.view(*index.array.shape, *self._data.shape[1:])

    def read_heads(self, index: Indices) -> Tensor:
        by_head = self._data.flatten(0, 1)
        entries = by_head.index_select(0, index.on(self._data.device).flatten())
        return entries.view(*index.array.shape, -1)


class _OnDisk:
    """Entries in a file. It is not mapped, because mapped pages would count as memory."""

    def __init__(self, like: Tensor, folder: Path) -> None:
        self._like = like
        self._entry_bytes = math.prod(like.shape[1:]) * like.element_size()
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def write(self, start: int, values: Tensor) -> None:
        try:
            self._file.seek(start * self._entry_bytes)
            self._file.write(values.cpu().flatten().view(torch.uint8).numpy().data)
            self._file.flush()
        except OSError as error:
            raise OverBudget(f"its cache could not be written to disk: {error}") from None

    def read(self, index: Indices) -> Tensor:
        return self._read(index.array)

    def read_heads(self, index: Indices) -> Tensor:
        return self._read(index.array[:, 0] // self._like.shape[1]).transpose(1, 2)

    def _read(self, index: Ints) -> Tensor:
        wanted, places = np.unique(index.ravel(), return_inverse=True)
        entries = self._like.new_empty((len(wanted), *self._like.shape[1:]), device="cpu")
        buffer = entries.view(-1).view(torch.uint8).numpy().data
        # Each run of neighbouring entries takes one read.
        after_gaps = (np.diff(wanted) > 1).nonzero()[0] + 1
        for start, stop in itertools.pairwise([0, *after_gaps, len(wanted)]):
            self._file.seek(wanted[start] * self._entry_bytes)
            self._file.readinto(buffer[start * self._entry_bytes : stop * self._entry_bytes])
        in_order = entries.index_select(0, torch.from_numpy(places))
        return in_order.view(*index.shape, *entries.shape[1:])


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
        self._memory = memory
        self._expected = expected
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
        form = kept.shape[1:], kept.dtype
        if self._form is None:
            self._form = form
        elif form != self._form:
            raise ValueError(f"the activation is {form} in one batch, and {self._form} in another")
        counts = np.maximum(stops - starts, 0)
        self.counts[rows] = counts
        self.offsets[rows] = self._total + counts.cumsum() - counts
        total = self._total + len(kept)
        if total > self._capacity:
            expected_so_far = max(1, int(self._expected[self.counts > 0].sum()))
            likely_total = math.ceil(total * int(self._expected.sum()) / expected_so_far)
            self._grow(kept, max(total, likely_total, self._capacity * 5 // 4))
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
        """Move the entries to a place with room for `capacity` entries like `values`."""
        self._device = values.device
        size = capacity * values[0].nbytes
        place = self._memory.reserve(values.device, size)
        like = values.new_empty((0, *values.shape[1:]))
        backend: _InMemory | _OnDisk
        if place is None:
            backend = _OnDisk(like, self._memory.folder)
        else:
            backend = _InMemory(like, capacity, place)
        for start in range(0, self._total, _MOVED_AT_ONCE):
            moved = np.arange(start, min(start + _MOVED_AT_ONCE, self._total))
            backend.write(start, self._backend.read(Uploads(self._device).add(moved)))
        self.release()
        self._backend = backend
        self._capacity = capacity
        self.place = place
        self.nbytes = size
