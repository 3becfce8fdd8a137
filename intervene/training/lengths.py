"""Keeping Adam's steps on a rotation from dying away.

A rotation is the orthonormal factor of a free matrix. Adam moves every entry of that matrix by
about the learning rate, so a column of length n turns by up to lr * sqrt(width) / n radians a step.
Those steps also lengthen the column. That calms a rate that is too high for the width, but it would
stall a fit at a low one. So a column may grow only until its steps average `_LEAST_TURN`.
"""

import math
from collections.abc import Iterable
from typing import cast

import torch
from torch import Tensor

from intervene.training.state import TrainState

_LEAST_TURN = 0.11
# At this length, a rate turns a column as fast as under torch's orthogonal parametrisation.
_SHORTEST = 0.5


class LengthLimits:
    """Shortens the columns of the rotations that `states` train with Adam."""

    def __init__(self, states: Iterable[TrainState]) -> None:
        self._alike: dict[tuple[float, torch.Size, torch.dtype, torch.device], list[Tensor]] = {}
        for state in states:
            # A natural rotation's length is not the one that its optimizer sees.
            if state.natural or not isinstance(state.optimizer, torch.optim.Adam):
                continue
            for module in state.intervention.modules():
                if getattr(module, "_is_kept_short", False) and module.weight.requires_grad:
                    weight = cast(Tensor, module.weight)
                    limit = max(
                        _SHORTEST, state.config.mean_lr * math.sqrt(len(weight)) / _LEAST_TURN
                    )
                    key = limit, weight.shape, weight.dtype, weight.device
                    self._alike.setdefault(key, []).append(weight)

    @torch.no_grad()
    def apply(self) -> None:
        """Shorten each column that is over its limit. That changes no subspace."""
        for (limit, *_), weights in self._alike.items():
            stacked = torch.stack(weights)
            lengths = torch.linalg.vector_norm(stacked, dim=1, keepdim=True)
            torch._foreach_copy_(weights, (stacked * (limit / lengths).clamp(max=1)).unbind())
