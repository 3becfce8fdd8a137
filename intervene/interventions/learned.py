"""Edits that have parameters of their own: ReFT, and a steering vector."""

import math
from typing import Any, Self

import torch
from torch import Tensor, nn

from intervene.errors import InputError, SiteError
from intervene.interventions.bases import Coordinates
from intervene.interventions.bases.basis import seeded_generator
from intervene.interventions.bases.coordinates import no_autocast
from intervene.interventions.bases.rotation import q_factor
from intervene.interventions.edit import Edit, Rows
from intervene.sites import Site
from intervene.utils.indexing import whole_number


class _Learned(Edit):
    """An edit for features of one width."""

    def __init__(
        self, site: Site, width: int, subspace: Coordinates | None, rows: Rows | None
    ) -> None:
        super().__init__(site, subspace=subspace, rows=rows)
        self.width = whole_number(width, "width", minimum=1)

    @property
    def _is_tokenwise(self) -> bool:
        return type(self) in (LoReFT, DiReFT, SteeringVector)

    def _require_width(self, features: Tensor) -> None:
        if features.shape[-1] != self.width:
            raise SiteError(
                f"this {type(self).__name__} has width {self.width}, but the features here have "
                f"width {features.shape[-1]}. Build it for that width; model.sites() lists them."
            )


class LoReFT(_Learned):
    """Low-rank representation fine-tuning: set a few learned coordinates to a linear function.

    The features `h` become `h + Rᵀ(W h + b - R h)`, where the rows of `R` are orthonormal (Wu et
    al., 2024). It is a DAS swap whose source is learned. Train it with `iv.train`.

    Args:
        site: Where to edit. The usual place is a `"block_output"`, at `iv.Ends` of the prompt.
        width: The width of the features there.
        rank: The number of coordinates that it sets.
        seed: The seed of the random start. Without it, torch's global generator is used.
        subspace: The coordinates to edit in, such as `basis[name]`. The default is the neurons.
        rows: The rows to edit: a boolean mask `[batch]` or a list of indices. The default is all.

    Attributes:
        weight: The parameter `W`, `[rank, width]`.
        bias: The parameter `b`, `[rank]`.
        directions: The parameter `[width, rank]` whose QR factor is `rotation`.

    Example:
        >>> edit = iv.LoReFT(iv.Site.module("0"), 8, rank=2, seed=0)
        >>> h = torch.ones(3, 8)
        >>> edited = iv.IntervenableModel(torch.nn.Sequential(torch.nn.Identity()))(h, edit).output
        >>> torch.allclose(edited @ edit.rotation, h @ edit.weight.T + edit.bias, atol=1e-5)
        True
    """

    def __init__(
        self,
        site: Site,
        width: int,
        rank: int = 4,
        *,
        seed: int | None = None,
        subspace: Coordinates | None = None,
        rows: Rows | None = None,
    ) -> None:
        super().__init__(site, width, subspace, rows)
        self.rank = whole_number(rank, "rank", minimum=1)
        if self.rank > self.width:
            raise InputError(f"rank is {self.rank}, more than the width {self.width}.")
        generator = seeded_generator(seed)
        options: dict[str, Any] = {"generator": generator, "dtype": torch.float32, "device": "cpu"}
        start = q_factor(torch.randn(self.width, self.rank, **options))
        # W and b start as a linear layer's do.
        linear = (2 * torch.rand(self.rank, self.width + 1, **options) - 1) / math.sqrt(self.width)
        self.directions = nn.Parameter(start.contiguous())
        self.weight = nn.Parameter(linear[:, :-1].clone(memory_format=torch.contiguous_format))
        self.bias = nn.Parameter(linear[:, -1].clone())

    @property
    def rotation(self) -> Tensor:
        """`Rᵀ`: the orthonormal columns `[width, rank]`. Gradients flow through it."""
        return q_factor(self.directions)

    def forward(self, features: Tensor) -> Tensor:
        self._require_width(features)
        rotation = self.rotation.to(features.dtype)
        with no_autocast(features.device):
            return features + (features @ self._reading(rotation) + self.bias) @ rotation.T

    def _reading(self, rotation: Tensor) -> Tensor:
        """`[width, rank]`: what takes the features to their change along `rotation`."""
        return self.weight.T - rotation

    def _saved_values(self, names: tuple[str, ...]) -> dict[str, Any]:
        trains = self.directions.requires_grad
        return super()._saved_values(names) | {"rotation": nn.Parameter(self.rotation, trains)}

    @classmethod
    def _from_values(cls, site: Site, values: dict[str, Any], **options: Any) -> Self:
        width, rank = values["rotation"].shape
        if (values["weight"].shape, values["bias"].shape) != ((rank, width), (rank,)):
            raise ValueError("the shapes of rotation, weight and bias do not agree")
        edit = cls(site, width, rank, seed=0, **options)
        edit.directions = values["rotation"]
        edit.weight = values["weight"]
        edit.bias = values["bias"]
        return edit

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.site}, {self.width}, rank={self.rank})"


class DiReFT(LoReFT):
    """LoReFT's simpler form, which adds to the coordinates: `h + Rᵀ(W h + b)`.

    Its arguments and attributes are those of `LoReFT`.
    """

    def _reading(self, rotation: Tensor) -> Tensor:
        return self.weight.T


class SteeringVector(_Learned):
    """Add a vector that can be trained. It starts at zero, and so at first changes nothing.

    Args:
        site: Where to edit.
        width: The width of the features there.
        subspace: The coordinates to edit in, such as `basis[name]`. The default is the neurons.
        rows: The rows to edit: a boolean mask `[batch]` or a list of indices. The default is all.

    Attributes:
        vector: The parameter, `[width]`.
    """

    def __init__(
        self,
        site: Site,
        width: int,
        *,
        subspace: Coordinates | None = None,
        rows: Rows | None = None,
    ) -> None:
        super().__init__(site, width, subspace, rows)
        self.vector = nn.Parameter(torch.zeros(self.width, dtype=torch.float32))

    def forward(self, features: Tensor) -> Tensor:
        self._require_width(features)
        return features + self.vector

    @classmethod
    def _from_values(cls, site: Site, values: dict[str, Any], **options: Any) -> Self:
        edit = cls(site, len(values["vector"]), **options)
        edit.vector = values["vector"]
        return edit

    def __repr__(self) -> str:
        return f"SteeringVector({self.site}, {self.width})"


Edit._SAVABLE.update(
    loreft=(LoReFT, ("rotation", "weight", "bias")),
    direft=(DiReFT, ("rotation", "weight", "bias")),
    steering_vector=(SteeringVector, ("vector",)),
)
