"""A rotation inside a frozen subspace."""

from collections.abc import Mapping

import torch
from torch import Tensor

from intervene.bases.basis import Basis, Coordinates, Subspace, split
from intervene.bases.rotation import Rotation, project
from intervene.errors import InputError
from intervene.readings import precise


class Nested(Basis):
    """Subspaces that train within another one, to test what that is made of.

    Args:
        parent: A subspace such as `rotation["X"]`, or a whole basis. It is copied as it is now,
            and never trains.
        subspaces: The size of each named subspace.
        seed: Fixes the random start.

    Attributes:
        parent: The parent's orthonormal columns, `[width, size]`.
        inner: The rotation of the parent's features.
    """

    parent: Tensor

    def __init__(
        self, parent: Basis | Subspace, subspaces: Mapping[str, int], *, seed: int | None = None
    ) -> None:
        basis, name = split(parent)
        if basis is None:
            raise InputError(
                f"parent must be a basis or a part of one, such as rotation['X'], not "
                f"{type(parent).__name__}."
            )
        super().__init__(basis.width, subspaces)
        size = sum(basis.sizes.values()) if name is None else basis.sizes[name]
        blocks = self._consecutive(subspaces)
        if (total := max(block.stop for block in blocks.values())) > size:
            raise InputError(f"The sizes add up to {total}, more than the parent's {size}.")
        like = precise(next(basis.parameters(), torch.zeros(0)))
        with torch.no_grad():
            rows = parent.update(like.new_zeros(size, self.width), torch.eye(size).to(like))
        self.register_buffer("parent", rows.T.contiguous())
        self.inner = Rotation(size, subspaces, seed=seed).to(like)
        self.sizes = self.inner.sizes

    @property
    def matrix(self) -> Tensor:
        """The orthonormal columns of the subspaces, `[width, rank]`."""
        return self.parent.to(inner := self.inner.matrix) @ inner

    def _bind(self) -> Mapping[str | None, Coordinates]:
        with torch.autocast(self.parent.device.type, enabled=False):
            return project(self.matrix, self._consecutive(self.sizes))
