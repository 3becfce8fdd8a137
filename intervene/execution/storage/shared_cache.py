"""What several calls on one frozen model can share."""

import logging
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from intervene.architectures import HookPoint
from intervene.architectures.network import Network
from intervene.execution.storage.budget import MemoryTracker
from intervene.execution.storage.fingerprint import ModelSnapshot
from intervene.execution.storage.resume import ResumePoint
from intervene.inputs.images.features import ImageFeatures
from intervene.inputs.tables import TokenTable
from intervene.inputs.tokens import TokenRow


class Cache:
    """Lets calls on one model's text or token ids share the frozen model's work.

    Pass one object as `cache=` to any functions that run a dataset. An input then runs once up to a
    layer, and goes on from there to any later layer. If the model changes between two calls, the
    cache empties itself.
    """

    def __init__(self) -> None:
        self._shared: SharedActivations | None = None

    @property
    def nbytes(self) -> int:
        """The memory that the kept activations take, in bytes."""
        return self._shared.nbytes + self._shared.images.nbytes if self._shared else 0

    def clear(self) -> None:
        """Forget everything."""
        self._shared = None

    def _contents(self, network: Network, table: TokenTable) -> "SharedActivations":
        """What is kept, after forgetting it if the model has changed since the last call."""
        if self._shared and not self._shared.snapshot.matches(network):
            logging.getLogger("intervene").info("Emptying the cache: the model has changed.")
            self.clear()
        if self._shared is None:
            self._shared = SharedActivations(ModelSnapshot(network, table))
        return self._shared

    def __repr__(self) -> str:
        return f"Cache({self.nbytes / 1e6:.1f} MB)"


class CachedLayerInput(NamedTuple):
    """A point from which a pass can start, and the activations that earlier calls have left there.

    Attributes:
        by_tokens: `[tokens, width]` for each input, by its tokens.
    """

    resume: ResumePoint
    by_tokens: dict[Hashable, Tensor]


class SharedActivations:
    """The contents of a `Cache`, from which each call starts to fill its own `ActivationCache`.

    Attributes:
        checks: The planner's notes on the self-checks that have passed.
        logits: A classifier's logits with no edit, by the tokens of the input.
        images: What the vision tower has given.
    """

    def __init__(self, snapshot: ModelSnapshot) -> None:
        self.snapshot = snapshot
        self.clear()

    def clear(self) -> None:
        """Forget all but the snapshot."""
        self.nbytes = 0
        self.images = ImageFeatures()
        self.checks: dict[Hashable, Any] = {}
        self.logits: dict[Hashable, Tensor] = {}
        self._layer_inputs: dict[HookPoint, CachedLayerInput] = {}

    def keep(
        self, resume: ResumePoint, rows: Sequence[TokenRow], hidden: Tensor, memory: MemoryTracker
    ) -> None:
        """Copy each row's part of `hidden`, unless all would then take over half of the budget."""
        is_small = self.nbytes + hidden.nbytes <= memory.limit(hidden.device) / 2
        if not (is_small and memory.has_room(hidden.device, hidden.nbytes)):
            return
        layer_input = self._layer_inputs.setdefault(resume.point, CachedLayerInput(resume, {}))
        for row, padded in zip(rows, hidden, strict=True):
            if row.tokens not in layer_input.by_tokens:
                values = padded[: len(row)].clone()
                layer_input.by_tokens[row.tokens] = values
                self.nbytes += values.nbytes
                memory.charge(hidden.device, values.nbytes)

    def before(self, end: ResumePoint) -> list[CachedLayerInput]:
        """What is kept at each point from which a pass can go on to `end`, the nearest first."""
        usable = [
            kept
            for kept in self._layer_inputs.values()
            if kept.resume.blocks == end.blocks and kept.resume.depth <= end.depth
        ]
        return sorted(usable, key=lambda kept: kept.resume.depth, reverse=True)
