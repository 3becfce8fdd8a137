"""Reusing the keys and values of the tokens before a site, in a causal model."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from intervene.execution.batching.uploads import Indices, Uploads
from intervene.execution.storage.budget import MemoryTracker
from intervene.execution.storage.store import Store
from intervene.inputs import Inputs
from intervene.inputs.collate import Collator
from intervene.inputs.tokens import TokenRow
from intervene.utils.activations import Ints


def cache_keyword(collator: Collator) -> str | None:
    """What the model calls its key/value cache. It would swallow the wrong name in silence."""
    for name in ("cache", "past_key_values"):
        if name in collator.parameters:
            return name
    return None


@dataclasses.dataclass(frozen=True)
class SharedPrefixes:
    """Beginnings that several rows of a table share. A row has one at most.

    Attributes:
        rows: The beginnings themselves.
        index: For each row of the table, which of them it has, or -1.
        lengths: For each row of the table, the length of that, or 0.
    """

    rows: list[TokenRow]
    index: Ints
    lengths: Ints

    @classmethod
    def of(cls, rows: Sequence[TokenRow], groups: Sequence[tuple[list[int], int]]) -> Self:
        """Those of `groups`, each of which has some of `rows` and the length that they share."""
        shared = cls([], np.full(len(rows), -1), np.zeros(len(rows), dtype=np.int64))
        for members, length in groups:
            shared.index[members] = len(shared.rows)
            shared.lengths[members] = length
            fields = {name: values[:length] for name, values in rows[members[0]].fields.items()}
            shared.rows.append(TokenRow(fields, int(length), {}))
        return shared

    @property
    def saved(self) -> int:
        """How many fewer tokens have to run."""
        return int(self.lengths.sum()) - sum(len(row) for row in self.rows)


class PrefixKeysValues:
    """The keys and values of each table row's first `lengths[row]` tokens, in `layers`.

    Those of a shared prefix are held once, as a row that comes after the table's. They are held for
    the earlier layers too, until `forget_early_layers`.
    """

    def __init__(
        self,
        collator: Collator,
        memory: MemoryTracker,
        lengths: Ints,
        shared: SharedPrefixes,
        layers: range,
    ) -> None:
        self.shared = shared
        self._keyword = cache_keyword(collator) or ""
        config = getattr(collator.net, "config", None)
        self._is_sdpa = getattr(config, "_attn_implementation", None) == "sdpa"
        shared_lengths = np.array([len(row) for row in shared.rows], dtype=np.int64)
        after_resume = np.concatenate([np.maximum(lengths - shared.lengths, 0), shared_lengths])
        before_resume = np.concatenate([np.zeros_like(lengths), shared_lengths])
        self._layers = layers
        self._counts = [
            after_resume if layer in layers else before_resume for layer in range(layers.stop)
        ]
        self._stores = [(Store(memory, counts), Store(memory, counts)) for counts in self._counts]

    @property
    def stores(self) -> list[Store]:
        """The stores of all layers' keys and values."""
        return [store for pair in self._stores for store in pair]

    def attach(
        self,
        rows: Ints,
        starts: Ints,
        suffix: Inputs,
        uploads: Uploads,
        *,
        length: int | None = None,
        records: bool = False,
    ) -> Inputs:
        """`suffix`, which has each of `rows` from `starts` on, with the earlier tokens in a cache.

        Those are padded on the left, to `length` if that is given, so that each row's tokens stay
        next to one another. The tensors of `suffix` and of the result are on the host.
        """
        from intervene.execution.storage import prefix_attention

        length = length or int(starts.max())
        if not (length or records):
            return suffix
        positions = np.arange(length) - (length - starts)[:, None]
        # Layers that were filled alike share one array of indices.
        indices: dict[Hashable, Indices] = {}

        def reader(store: Store, counts: Ints) -> Callable[[], Tensor]:
            key = id(counts), store.heads
            if key not in indices:
                index = self._index(store, rows, positions.clip(0)) if length else positions
                indices[key] = uploads.add(store.index_by_head(index))
            return partial(store.read_heads, indices[key])

        layers = [
            prefix_attention.ReadOnlyLayer(
                length,
                reader(keys, counts),
                reader(values, counts),
                records=records and bool(counts[rows].any()),
                is_sdpa=self._is_sdpa,
            )
            for (keys, values), counts in zip(self._stores, self._counts, strict=True)
        ]
        kwargs: dict[str, Any] = dict(suffix.kwargs)
        kwargs |= {self._keyword: prefix_attention.cache_of(layers), "use_cache": True}
        if length:
            mask = kwargs["attention_mask"].numpy()
            new_positions = np.where(mask, starts[:, None] + np.arange(mask.shape[1]), 0)
            kwargs.setdefault("position_ids", torch.from_numpy(new_positions))
            kwargs["attention_mask"] = torch.from_numpy(np.hstack([positions >= 0, mask]))
        return dataclasses.replace(suffix, kwargs=kwargs)

    def keep(self, rows: Ints, recorded: Inputs) -> None:
        """Store what a pass added to `attach(rows, ..., records=True)`."""
        layers = recorded.kwargs[self._keyword].layers
        for layer, pair, counts in zip(layers, self._stores, self._counts, strict=True):
            if not counts[rows].any():
                continue
            if layer.added is None:
                raise ValueError("a block has no keys and values of its own")
            for store, state in zip(pair, layer.added, strict=True):
                store.add(rows, state.transpose(1, 2), np.zeros_like(rows), counts[rows])

    def forget_early_layers(self) -> None:
        """Drop what only the filling needed."""
        for pair in self._stores[: self._layers.start]:
            for store in pair:
                store.release()

    def _index(self, store: Store, rows: Ints, positions: Ints) -> Ints:
        """Where `store` has each of `positions` `[rows, tokens]`."""
        prefix_lengths = self.shared.lengths[rows, None]
        prefix_rows = len(self.shared.index) + self.shared.index[rows]
        in_prefix = store.offsets[prefix_rows, None] + positions
        after_prefix = store.offsets[rows, None] + positions - prefix_lengths
        return np.where(positions < prefix_lengths, in_prefix, after_prefix)
