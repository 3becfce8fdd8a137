"""The neuron basis."""

from collections.abc import Mapping, Sequence
from typing import Self

import torch
from torch import Tensor

from intervene.errors import InputError
from intervene.interventions.bases.basis import Basis, Coordinates, Record
from intervene.interventions.bases.coordinates import AllNeurons, Selected
from intervene.utils.indexing import normalise, resolve


class Neurons(Basis):
    """Named groups of neurons, for the hypothesis that a variable sits in particular units.

    It has no parameters. `indices` maps each name to the list of its neurons.

    Args:
        width: The width of the site.
        subspaces: For each name, a list or a slice of neurons. Or, for every name, a size: the
            groups then lie one after another from neuron 0. Groups must not overlap.

    Example:
        >>> iv.Neurons(4, {"X": [0, 3]})["X"].encode(torch.tensor([5.0, 6.0, 7.0, 8.0]))
        tensor([5., 8.])
    """

    _saved_name = "neurons"

    def __init__(self, width: int, subspaces: Mapping[str, int | slice | Sequence[int]]) -> None:
        super().__init__(width, subspaces)
        groups = {
            name: normalise(group, f"subspace {name!r}", InputError)
            for name, group in subspaces.items()
        }
        is_size = [isinstance(group, int) for group in groups.values()]
        if all(is_size):
            groups = dict(self._consecutive_slices(groups))
        elif any(is_size):
            raise InputError("Give a size for every subspace, or a list or slice for every one.")
        self.indices: dict[str, list[int]] = {}
        owners: dict[int, str] = {}
        for name, group in groups.items():
            try:
                indices = list(resolve(group, self.width))
            except IndexError as error:
                raise InputError(f"Subspace {name!r}: {error} for width {width}.") from None
            if shared := [index for index in indices if index in owners]:
                first = min(shared)
                raise InputError(f"{owners[first]!r} and {name!r} overlap at neuron {first}.")
            owners.update(dict.fromkeys(indices, name))
            self.indices[name] = indices
            self.sizes[name] = len(indices)

    def _bind(self) -> Mapping[str | None, Coordinates]:
        return self._select_from(AllNeurons(self.width))

    def _select_from(self, inner: Coordinates) -> Mapping[str | None, Coordinates]:
        """Each group, and all of them together, as a selection of the features of `inner`."""
        together = [index for group in self.indices.values() for index in group]
        groups = [*self.indices.items(), (None, together)]
        return {name: Selected(inner, torch.tensor(group)) for name, group in groups}

    def _random_control(self, seed: int) -> "Neurons":
        order = torch.randperm(self.width, generator=torch.Generator().manual_seed(seed))
        return Neurons(
            self.width, {name: order[group].tolist() for name, group in self.indices.items()}
        )

    def _to_record(self, key: str, tensors: dict[str, Tensor]) -> Record:
        return {"width": self.width, "subspaces": list(self.indices.items())}

    @classmethod
    def _from_record(cls, record: Record, tensors: dict[str, Tensor]) -> Self:
        # A size in place of a list could claim any number of neurons.
        return cls(record["width"], {name: list(group) for name, group in record["subspaces"]})
