"""Activations of token rows that outlast one job, so that a later one need not compute them."""

from collections.abc import Hashable, Sequence

import psutil
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from intervene.architectures import Point
from intervene.engine.skipping import Cut
from intervene.inputs.tokens import TokenRow


class Memo:
    """For each cut in a list of blocks, the whole activation of the rows that have reached it."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._kept: dict[Point, tuple[Cut, dict[Hashable, Tensor]]] = {}

    def keep(self, cut: Cut, rows: Sequence[TokenRow], x: Tensor) -> None:
        """Copy each row's part of `x`, unless the memo already has half of the memory left."""
        if self.nbytes + x.nbytes > free_memory(x.device):
            return
        _, kept = self._kept.setdefault(cut.point, (cut, {}))
        for row, values in zip(rows, x, strict=True):
            if row.tokens not in kept:
                kept[row.tokens] = values[: len(row)].clone()
                self.nbytes += kept[row.tokens].nbytes

    def origins(self, cut: Cut) -> list[Cut]:
        """The cuts from which a pass can go on to `cut`, the nearest first."""
        found = [
            other
            for other, _ in self._kept.values()
            if other.blocks == cut.blocks and _depth(other) <= _depth(cut)
        ]
        return sorted(found, key=_depth, reverse=True)

    def has(self, cut: Cut, row: TokenRow) -> bool:
        """Whether `row` can resume from `cut`, which is one of `origins`."""
        return row.tokens in self._kept[cut.point][1]

    def take(self, cut: Cut, rows: Sequence[TokenRow]) -> Tensor:
        """A new right-padded batch of `rows` at `cut`."""
        kept = self._kept[cut.point][1]
        return pad_sequence([kept[row.tokens] for row in rows], batch_first=True)


def _depth(cut: Cut) -> tuple[int, bool]:
    # A block's input comes after the output of the one before it: the model may act in between.
    return len(cut.skipped), cut.point.side == "input"


def free_memory(device: torch.device) -> int:
    """The bytes that new tensors on `device` can take."""
    if device.type == "cuda":
        spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + spare
    return int(psutil.virtual_memory().available)
