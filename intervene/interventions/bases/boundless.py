"""Subspaces whose sizes are learned, as in Boundless DAS (Wu et al., 2023)."""

from collections.abc import Mapping
from typing import Self

import torch
from torch import Tensor, nn

from intervene.interventions.bases.basis import Basis, Coordinates, Record, checked_penalty
from intervene.interventions.bases.coordinates import Projection, SoftMasked, project
from intervene.interventions.bases.records import take_tensor, to_record
from intervene.interventions.bases.rotation import Rotation

_FINAL_SOFTNESS = 0.1  # the width of the soft boundary at the end of training, in dimensions
_SORTING_PHASE = 0.6  # the first fraction of training, which moves useful columns to the front
_SPARE_COLUMNS = 2  # columns past the boundary that train in that phase, in case it cut too many
_GRADIENT_CLIP = 4  # the loss's largest gradient on a boundary, as a multiple of the penalty's
_GOLDEN_RATIO = 0.618034  # the fractional parts of its multiples spread evenly between 0 and 1
_MAX_SHARE = 1.25  # a little past the end, so that the last column can have its full weight


class Boundless(Basis):
    """A rotation that also learns how many of each subspace's columns to use (Boundless DAS).

    Each subspace has a boundary, and only the columns before it are used. During `train_das` the
    boundary is a sigmoid that gets sharper at every step. Everywhere else it is hard, and `sizes`
    says where it is.

    The sigmoid's width falls from a quarter of the largest size to a tenth of a dimension. In the
    first 60% of training, every other step swaps only the first few columns, which brings the
    useful ones to the front. A size moves by about `lr` times the largest size at each step.

    Args:
        width: The width of the site.
        subspaces: The largest size of each named subspace. Each starts at that size.
        penalty: The loss that one dimension must save in order to be kept.
        seed: The seed of the random start. Without it, torch's global generator is used.

    Attributes:
        rotation: All the columns, used or not.
        shares: Each boundary as a fraction of its subspace's largest size, `[subspaces]`.
    """

    _saved_name = "boundless"
    _has_soft_form = True

    def __init__(
        self,
        width: int,
        subspaces: Mapping[str, int],
        *,
        penalty: float = 0.02,
        seed: int | None = None,
    ) -> None:
        super().__init__(width, subspaces)
        self.penalty = checked_penalty(penalty)
        self.rotation = Rotation(width, subspaces, seed=seed)
        self.rotation._is_kept_short = False  # its size settles only as its steps shrink
        self.shares = nn.Parameter(torch.ones(len(subspaces), dtype=torch.float32, device="cpu"))
        self._sizes = self.rotation.sizes  # the largest sizes
        self._truncation: float | None = None  # the fraction of columns that a sorting step swaps

    @property
    def sizes(self) -> dict[str, int]:
        """The learned size of each subspace, which is at least 1."""
        return {
            name: min(max(1, round(share * limit)), limit)
            for (name, limit), share in zip(self._sizes.items(), self.shares.tolist(), strict=True)
        }

    @property
    def matrix(self) -> Tensor:
        """The orthonormal columns in use, `[width, sum of sizes]`, first subspace first."""
        blocks = self.rotation.matrix.split(list(self._sizes.values()), dim=1)
        used = [block[:, :size] for block, size in zip(blocks, self.sizes.values(), strict=True)]
        return torch.cat(used, 1)

    def _bind(self) -> Mapping[str | None, Coordinates]:
        if self._progress is None:
            return project(self.matrix, self._consecutive_slices(self.sizes))
        blocks = self.rotation.matrix.split(list(self._sizes.values()), dim=1)
        soft: dict[str | None, Coordinates] = {}
        for name, share, block in zip(self, self.shares, blocks, strict=True):
            limit = self._sizes[name]
            centres = torch.arange(limit, device=share.device) + 0.5
            if self._truncation is None:
                softness = (limit / 4) ** (1 - self._progress) * _FINAL_SOFTNESS**self._progress
                weights = torch.sigmoid((share * limit - centres) / softness)
            else:
                weights = centres < 1 + self._truncation * (share * limit + _SPARE_COLUMNS)
                weights = weights.to(share.dtype)
            soft[name] = SoftMasked(Projection(block), weights)
        return soft

    def _anneal(self, progress: float | None, step: int = 0) -> None:
        self._progress = progress
        # The boundary can shrink only if the useful directions come first, and nothing else would
        # move them there. So early on, every other step swaps only the first few columns.
        is_sorting = progress is not None and progress < _SORTING_PHASE and step % 2 == 1
        self._truncation = step // 2 * _GOLDEN_RATIO % 1 if is_sorting else None
        with torch.no_grad():
            for share, limit in zip(self.shares, self._sizes.values(), strict=True):
                share.clamp_(1 / limit, _MAX_SHARE)

    def _add_penalty_gradient(self) -> None:
        costs = self.shares.new_tensor([self.penalty * limit for limit in self._sizes.values()])
        if self._truncation is not None:  # in a sorting step the loss gives `shares` no gradient
            self.shares.grad = costs
        elif self.shares.grad is not None and self.penalty:
            # Unclipped, the first large gradients would stay in Adam's state and drown the penalty.
            clipped = self.shares.grad.clamp(-_GRADIENT_CLIP * costs, _GRADIENT_CLIP * costs)
            self.shares.grad = clipped + costs

    def _reinitialised(self, seed: int) -> Basis:
        return Boundless(self.width, self._sizes, penalty=self.penalty, seed=seed)

    def _to_record(self, key: str, tensors: dict[str, Tensor]) -> Record:
        tensors[f"{key}.shares"] = self.shares
        inner = to_record(self.rotation, key, tensors)
        return {"inner": inner, "shares": f"{key}.shares", "penalty": self.penalty}

    @classmethod
    def _from_record(cls, record: Record, tensors: dict[str, Tensor]) -> Self:
        rotation = Rotation._from_record(record["inner"], tensors)
        boundless = cls(rotation.width, rotation.sizes, penalty=record["penalty"], seed=0)
        boundless.rotation = rotation
        boundless.shares.data.copy_(take_tensor(tensors, record["shares"], [len(rotation.sizes)]))
        return boundless
