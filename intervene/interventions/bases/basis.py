"""The `Basis` base class, its subspaces, and the functions that work on any basis."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, Self, runtime_checkable

import torch
from torch import Tensor, nn

from intervene.errors import InputError, suggest
from intervene.utils.activations import at_least_float32
from intervene.utils.indexing import whole_number

Record = dict[str, Any]  # JSON data


@runtime_checkable
class Coordinates(Protocol):
    """Anything that an edit accepts as `subspace=`."""

    def encode(self, x: Tensor) -> Tensor:
        """The features of `x`: `[..., width]` to `[..., size]`."""

    def update(self, x: Tensor, features: Tensor) -> Tensor:
        """`x` with its features replaced, and all else kept."""


class Basis(nn.Module):
    """The base class of bases. A basis says in which coordinates an edit acts.

    A basis splits the activations of a site into named subspaces, and an activation's coordinates
    in a subspace are its features. `basis[name]` is one subspace, and iterating gives the names.
    An edit takes a subspace or a whole basis as `subspace=`. Use a subclass, such as `Rotation`.

    Args:
        width: The length of the last axis of the site's activations.
        subspaces: A mapping whose keys name the subspaces. Each subclass defines the values.
    """

    _saved_name: ClassVar[str]  # the "kind" in a saved record; it can never change
    # Whether training uses a differentiable (soft) form that sharpens into the final (hard) one.
    _has_soft_form = False
    # Whether its subspaces share directions.
    _overlaps = False
    # Whether `encode` is anything but a projection on orthonormal columns, as in an autoencoder.
    _is_nonlinear = False
    _progress: float | None = None  # from 0 to 1 in the soft form, and `None` in the hard form

    def __init__(self, width: int, subspaces: Mapping[str, Any]) -> None:
        super().__init__()
        self.width = whole_number(width, "width", minimum=1)
        if not isinstance(subspaces, Mapping) or not subspaces:
            raise InputError(
                f"subspaces must map names to sizes, as {{'X': 8}}, not {subspaces!r}."
            )
        if not all(isinstance(name, str) for name in subspaces):
            raise InputError(f"Subspaces are named by strings, not {list(subspaces)!r}.")
        self._sizes: dict[str, int] = {}

    @property
    def sizes(self) -> dict[str, int]:
        """The number of features in each subspace, by name."""
        return self._sizes

    def __getitem__(self, name: str) -> "Subspace":
        if name not in self._sizes:
            raise InputError(f"There is no subspace {name!r}. {suggest(name, self._sizes)}")
        return Subspace(self, name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._sizes)

    def encode(self, x: Tensor) -> Tensor:
        """Compute the features of all the named subspaces, concatenated in order.

        Args:
            x: Activations, `[..., width]`.

        Returns:
            The features, `[..., size]`, where `size` is the sum of `sizes`.
        """
        return self._bind()[None].encode(x)

    def update(self, x: Tensor, features: Tensor) -> Tensor:
        """Write new features into activations, and keep whatever the features do not span.

        Args:
            x: Activations, `[..., width]`. They are not changed in place.
            features: The new features, `[..., size]`, as `encode` lays them out.

        Returns:
            The new activations, with the shape and dtype of `x`.
        """
        return self._bind()[None].update(x, features)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.width}, {self.sizes})"

    def _subspace(self, name: str | None) -> "Basis | Subspace":
        """The subspace `name`, or the whole basis for `None`. This is the inverse of `split`."""
        return self if name is None else self[name]

    def _feature_count(self, name: str | None) -> int:
        """The number of features in the subspace `name`, or in all of them for `None`."""
        return sum(self.sizes.values()) if name is None else self.sizes[name]

    def _bind(self) -> Mapping[str | None, Coordinates]:
        """Compute each subspace's coordinates from the current parameters.

        The key `None` gives all subspaces together. The soft form may leave that key out.
        """
        raise NotImplementedError

    @classmethod
    def _bind_many(cls, bases: Sequence[Self]) -> list[Mapping[str | None, Coordinates]]:
        """`_bind` for each of `bases`. A subclass may do that in one batch."""
        return [basis._bind() for basis in bases]

    def _anneal(self, progress: float | None, step: int = 0) -> None:
        """Switch to the soft form for a training step, or to the hard one if `progress` is None."""
        self._progress = progress

    def _add_penalty_gradient(self) -> None:
        """Add the gradient of the size penalty to the parameters' gradients, after `backward`."""

    def _columns(self, name: str | None) -> Tensor | None:
        """The orthonormal columns `[width, size]` of a subspace (or of all), if it has any."""
        if self._is_nonlinear:
            return None
        size = self._feature_count(name)
        identity = torch.eye(size).to(at_least_float32(next(self.parameters(), torch.zeros(0))))
        with torch.no_grad():
            return self._bind()[name].update(identity.new_zeros(size, self.width), identity).T

    def _reinitialised(self, seed: int) -> "Basis":
        """An untrained basis with the same settings. One with nothing to train returns itself."""
        return self

    def _random_control(self, seed: int) -> "Basis | None":
        """A control: random subspaces of the same kind and sizes. `None` means a `Rotation`."""
        return None

    def _to_record(self, key: str, tensors: dict[str, Tensor]) -> Record:
        """Describe this basis as JSON data, and add its tensors under keys that start with `key`.

        Save subspaces as a list of pairs, because their order matters and a JSON object has none.
        """
        raise NotImplementedError

    @classmethod
    def _from_record(cls, record: Record, tensors: dict[str, Tensor]) -> Self:
        """Rebuild the basis that `_to_record` described."""
        raise NotImplementedError

    def _consecutive_slices(self, sizes: Mapping[str, Any]) -> dict[str, slice]:
        """The slice of each subspace, when those of the given sizes lie one after another."""
        blocks = {}
        start = 0
        for name, size in sizes.items():
            stop = start + whole_number(size, f"The size of {name!r}", minimum=1)
            blocks[name] = slice(start, stop)
            start = stop
        if start > self.width:
            raise InputError(f"The sizes add up to {start}, more than the width {self.width}.")
        return blocks


@dataclass(frozen=True)
class Subspace:
    """One named subspace of a basis, as `basis[name]` gives it.

    It refers to the basis, so it changes as the basis trains.

    Args:
        basis: The basis that it belongs to.
        name: Its name in that basis.
    """

    basis: Basis
    name: str

    def encode(self, x: Tensor) -> Tensor:
        """Compute the features of activations in this subspace.

        Args:
            x: Activations, `[..., width]`.

        Returns:
            The features, `[..., size]`, where `size` is `basis.sizes[name]`.
        """
        return self.basis._bind()[self.name].encode(x)

    def update(self, x: Tensor, features: Tensor) -> Tensor:
        """Write new features into activations, and keep whatever the features do not span.

        Args:
            x: Activations, `[..., width]`. They are not changed in place.
            features: The new features, `[..., size]`, as `encode` lays them out.

        Returns:
            The new activations, with the shape and dtype of `x`.
        """
        return self.basis._bind()[self.name].update(x, features)


# The result of `_bind` for each basis that has been evaluated.
BoundBases = dict[Basis, Mapping[str | None, Coordinates]]


def bind_all(
    subspaces: Iterable[Coordinates | None], bound: BoundBases | None = None
) -> list[Coordinates | None]:
    """The coordinates of each subspace for one run. Each basis is evaluated only once.

    Calls that are given the same `bound` share that work, so the parameters must not change
    between them.
    """
    if bound is None:
        bound = {}
    subspaces = list(subspaces)
    parts = [split(subspace) for subspace in subspaces]
    unbound_by_class: dict[type[Basis], dict[Basis, None]] = {}
    for basis, _ in parts:
        if basis is not None and basis not in bound:
            unbound_by_class.setdefault(type(basis), {})[basis] = None
    for kind, bases in unbound_by_class.items():
        bound.update(zip(bases, kind._bind_many(list(bases)), strict=True))
    return [
        subspace if basis is None else bound[basis][name]
        for subspace, (basis, name) in zip(subspaces, parts, strict=True)
    ]


def split(subspace: object) -> tuple[Basis | None, str | None]:
    """The basis of a `subspace=` argument, if any, and the name (`None` for a whole basis)."""
    if isinstance(subspace, Subspace):
        return subspace.basis, subspace.name
    return (subspace if isinstance(subspace, Basis) else None), None


def seeded_generator(seed: int | None) -> torch.Generator | None:
    """A generator with a user's `seed`. With no seed it is `None`, which means the global one."""
    if seed is None:
        return None
    return torch.Generator().manual_seed(whole_number(seed, "seed"))


def checked_penalty(penalty: object) -> float:
    """`penalty` as a float. It must be finite and not negative."""
    if not isinstance(penalty, int | float) or not 0 <= penalty < math.inf:
        raise InputError(f"penalty must be a number that is not negative, not {penalty!r}.")
    return float(penalty)
