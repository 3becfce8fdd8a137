"""What several calls on one frozen model can share."""

import logging
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from intervene.engine.containers import logits_of
from intervene.engine.hooks import forward
from intervene.engine.memo import Memo
from intervene.engine.network import Network
from intervene.inputs.tables import TokenTable
from intervene.inputs.tokens import TokenRow

logger = logging.getLogger("intervene")


class Cache:
    """Lets calls of `train_das`, `evaluate` and `brute_force` on text or token ids share work.

    Pass one object as `cache=` to each. An input then runs once up to a layer, and goes on from
    there to any later layer. If the model changes between two calls, the cache empties itself.
    """

    def __init__(self) -> None:
        self.clear()

    @property
    def nbytes(self) -> int:
        """The memory that the kept activations take."""
        return self._memo.nbytes

    def clear(self) -> None:
        """Forget everything."""
        self._memo = Memo()
        self._checked: dict[Hashable, Any] = {}  # the planner's notes on passed self-checks
        self._unedited: dict[Hashable, Tensor] = {}
        self._witness: _Witness | None = None

    def _refresh(self, network: Network, table: TokenTable) -> None:
        """Forget everything unless the model is as it was in the last call."""
        if self._witness is not None and not self._witness.recognises(network):
            logger.info("Emptying the cache, because the model has changed.")
            self.clear()
        if self._witness is None:
            row = min(table.rows, key=len)
            self._witness = _Witness(network.net, _writes(network.net), row, _logits(network, row))

    def __repr__(self) -> str:
        return f"Cache({self.nbytes / 1e6:.1f} MB)"


@dataclass(frozen=True)
class _Witness:
    """A model's state, seen twice over.

    Each weight's counter sees ordinary writes, and its sum those through `.data`. One input's
    logits see what both miss: hooks, adapters, casts and moves.
    """

    net: nn.Module
    writes: list[float]
    row: TokenRow
    logits: Tensor

    def recognises(self, network: Network) -> bool:
        if network.net is not self.net or _writes(self.net) != self.writes:
            return False
        then, now = self.logits, _logits(network, self.row)
        return (then.device, then.dtype) == (now.device, now.dtype) and torch.equal(then, now)


def _writes(net: nn.Module) -> list[float]:
    weights = [p for p in net.parameters() if not p.is_meta]
    sums = [p.sum(dtype=torch.float32) for p in weights if p.is_floating_point()]
    return [*(p._version for p in weights if not p.is_inference()), *map(float, sums)]


def _logits(network: Network, row: TokenRow) -> Tensor:
    return logits_of(forward(network.net, network.feeder.from_tokens([row]), []))
