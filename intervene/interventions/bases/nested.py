"""A rotation inside a frozen subspace."""

from collections.abc import Mapping
from typing import Self

import torch
from torch import Tensor

from intervene.errors import InputError
from intervene.interventions.bases.basis import Basis, Coordinates, Record, Subspace, split
from intervene.interventions.bases.coordinates import project
from intervene.interventions.bases.records import take_tensor, to_record
from intervene.interventions.bases.rotation import Rotation


class Nested(Basis):
    """A trainable rotation inside a frozen subspace.

    Use it to ask whether a subspace that stands for one variable holds smaller ones inside it.

    Args:
        parent: A subspace such as `rotation["X"]`, or a whole basis. It is copied, and the copy
            never trains.
        subspaces: The size of each named subspace.
        seed: The seed of the random start. Without it, torch's global generator is used.

    Attributes:
        parent: The parent's orthonormal columns, `[width, size]`.
        inner: The rotation of the parent's features.
    """

    _saved_name = "nested"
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
        columns = basis._columns(name)
        if columns is None:
            raise InputError(
                "The features of a non-linear basis are not a space to rotate in. Use iv.Mask."
            )
        size = columns.shape[1]
        total = max(block.stop for block in self._consecutive_slices(subspaces).values())
        if total > size:
            raise InputError(f"The sizes add up to {total}, more than the parent's {size}.")
        self.register_buffer("parent", columns.contiguous())
        self.inner = Rotation(size, subspaces, seed=seed).to(columns)
        self._sizes = self.inner.sizes

    @property
    def matrix(self) -> Tensor:
        """The orthonormal columns of the subspaces, `[width, rank]`."""
        inner = self.inner.matrix
        return self.parent.to(inner) @ inner

    def _bind(self) -> Mapping[str | None, Coordinates]:
        with torch.autocast(self.parent.device.type, enabled=False):
            return project(self.matrix, self._consecutive_slices(self.sizes))

    def _reinitialised(self, seed: int) -> Basis:
        parent = Rotation.from_matrix(self.parent, {"parent": self.parent.shape[1]})
        return Nested(parent, self.sizes, seed=seed)

    def _random_control(self, seed: int) -> Basis:
        return self._reinitialised(seed)

    def _to_record(self, key: str, tensors: dict[str, Tensor]) -> Record:
        tensors[f"{key}.parent"] = self.parent
        return {"parent": f"{key}.parent", "inner": to_record(self.inner, key, tensors)}

    @classmethod
    def _from_record(cls, record: Record, tensors: dict[str, Tensor]) -> Self:
        inner = Rotation._from_record(record["inner"], tensors)
        width = len(tensors[record["parent"]])
        parent = take_tensor(tensors, record["parent"], (width, inner.width))
        nested = cls(Rotation.from_matrix(parent, {"parent": parent.shape[1]}), inner.sizes, seed=0)
        nested.parent, nested.inner = parent, inner
        return nested
