"""Reusing the keys and values of the tokens before a site, in a causal model."""

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from intervene.engine.store import Store
from intervene.inputs import Inputs
from intervene.inputs.feeder import Feeder
from intervene.readings import Ints, filled, on_device

if TYPE_CHECKING:
    from transformers import DynamicCache


def cache_keyword(feeder: Feeder) -> str | None:
    """What the model calls its key/value cache. It would swallow the wrong name in silence."""
    return next((name for name in ("cache", "past_key_values") if name in feeder.parameters), None)


def _new_cache() -> "DynamicCache":
    from transformers import DynamicCache

    # Without a config every layer keeps all of its tokens, those with a sliding window too.
    return DynamicCache()


class Prefixes:
    """The keys and values of each row's tokens before `starts[row]`, from `first_layer` on."""

    def __init__(self, keyword: str, starts: Ints, first_layer: int) -> None:
        self.starts = starts
        self.stores: list[Store] = []  # keys and values by turns
        self._keyword = keyword
        self._first_layer = first_layer

    def recording(self, inputs: Inputs) -> Inputs:
        """`inputs` with an empty cache for the model to fill."""
        kwargs = {**inputs.kwargs, self._keyword: _new_cache(), "use_cache": True}
        return dataclasses.replace(inputs, kwargs=kwargs)

    def keep(self, rows: Ints, recorded: Inputs) -> None:
        """Store the prefixes of `rows` from inputs that `recording` gave and that have run."""
        layers = recorded.kwargs[self._keyword].layers[self._first_layer :]
        states = [state for layer in layers for state in (layer.keys, layer.values)]
        self.stores = self.stores or [Store(len(self.starts)) for _ in states]
        for store, state in zip(self.stores, states, strict=True):
            store.add(rows, state.transpose(1, 2), np.zeros_like(rows), self.starts[rows])

    def behind(self, rows: Ints, suffix: Inputs) -> Inputs:
        """`suffix` with the prefixes of `rows` in a new cache, which the model will alter.

        Prefixes are padded on the left, so that each row's tokens stay next to one another.
        """
        starts = self.starts[rows]
        length = int(starts.max())
        if not length:
            return suffix
        kwargs: dict[str, Any] = dict(suffix.kwargs)
        mask = kwargs["attention_mask"]
        cache = _new_cache()
        # Skipped layers never attend, but the model asks the first layer how long the prefix is.
        blank = torch.zeros(len(rows), 1, length, 1, device=mask.device)
        for layer in range(self._first_layer):
            cache.update(blank, blank, layer)
        states = [store.take(rows, pad_left=True).transpose(1, 2) for store in self.stores]
        for index in range(len(states) // 2):
            cache.update(states[2 * index], states[2 * index + 1], self._first_layer + index)
        seen = on_device(filled(starts, length)[:, ::-1].astype(np.int64), mask.device)
        kwargs |= {self._keyword: cache, "attention_mask": torch.cat([seen, mask], dim=1)}
        if "position_ids" not in kwargs:
            positions = starts[:, None] + np.arange(mask.shape[1])
            kwargs["position_ids"] = on_device(positions, mask.device) * mask
        return dataclasses.replace(suffix, kwargs=kwargs | {"use_cache": True})
