"""Choosing between two kernels by timing them, on the machine and the shapes at hand.

The first few real calls of each kind take turns, so the choice costs no extra work.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import torch
from torch import Tensor

_TURNS = 3  # for each kernel. Its fastest counts, since the first also builds a plan
_LEAD = 1.1  # how many times as fast a rival must be, so that a near tie always ends alike


@dataclass
class Race:
    """The usual kernel against a rival, on calls of one kind."""

    _usual_times: list[float] = field(default_factory=list)
    _rival_times: list[float] = field(default_factory=list)

    @property
    def rival_has_lost(self) -> bool:
        """Whether only the usual kernel will run from now on."""
        if torch.are_deterministic_algorithms_enabled():  # the two kernels round differently
            return True
        return self._is_over and _LEAD * min(self._rival_times) >= min(self._usual_times)

    def run(self, usual: Callable[[], Tensor], rival: Callable[[], Tensor], rows: int) -> Tensor:
        """The result of the winner, or of the kernel whose turn it is."""
        if self.rival_has_lost:
            return usual()
        if self._is_over:
            return rival()
        is_rivals_turn = len(self._rival_times) < len(self._usual_times)
        began = time.perf_counter()
        result = rival() if is_rivals_turn else usual()
        times = self._rival_times if is_rivals_turn else self._usual_times
        times.append((time.perf_counter() - began) / rows)
        return result

    @property
    def _is_over(self) -> bool:
        return len(self._rival_times) >= _TURNS


_RACES: defaultdict[Hashable, Race] = defaultdict(Race)


def race_of(rival: str, rows: int, matrix: Tensor) -> Race:
    """This process's race for products of about that many rows with a matrix of that layout."""
    return _RACES[rival, rows.bit_length(), matrix.shape, matrix.stride(), torch.get_num_threads()]
