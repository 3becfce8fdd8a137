"""The whole activation, as the subspace of every variable."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from intervene.interventions.bases.basis import Basis, Coordinates, Record
from intervene.interventions.bases.coordinates import require_width


class Whole(Basis):
    """Swaps all of a site for each of `variables`. If an example swaps two, the later one wins."""

    _saved_name = "whole"
    _overlaps = True

    def __init__(self, width: int, variables: Iterable[str]) -> None:
        sizes = dict.fromkeys(variables, width)
        super().__init__(width, sizes)
        self._sizes = sizes

    def _bind(self) -> Mapping[str | None, Coordinates]:
        together: dict[str | None, Coordinates] = {None: _Copies(self.width, len(self.sizes))}
        return together | dict.fromkeys(self, _Copies(self.width, 1))

    def _random_control(self, seed: int) -> Self:
        return self

    def _to_record(self, key: str, tensors: dict[str, Tensor]) -> Record:
        return {"width": self.width, "variables": list(self)}

    @classmethod
    def _from_record(cls, record: Record, tensors: dict[str, Tensor]) -> Self:
        return cls(record["width"], record["variables"])


@dataclass(frozen=True)
class _Copies:
    """The features that are `count` copies of the activation. An update keeps the last."""

    width: int
    count: int

    def encode(self, x: Tensor) -> Tensor:
        require_width(x, self.width)
        return torch.cat([x] * self.count, -1)

    def update(self, x: Tensor, features: Tensor) -> Tensor:
        require_width(x, self.width)
        copies = features.to(x).expand(*x.shape[:-1], self.count * self.width)
        return copies[..., -self.width :].clone(memory_format=torch.contiguous_format)
