"""A learned choice of neurons, heads, or the features of another basis."""

import copy
from collections.abc import Iterable, Mapping
from typing import Self

import torch
from torch import Tensor, nn

from intervene.errors import InputError
from intervene.interventions.bases.basis import (
    Basis,
    Coordinates,
    Record,
    Subspace,
    checked_penalty,
    split,
)
from intervene.interventions.bases.coordinates import Selected, SoftMasked
from intervene.interventions.bases.neurons import Neurons
from intervene.interventions.bases.records import from_record, take_tensor, to_record
from intervene.utils.indexing import whole_number

_FIRST_TEMPERATURE, _LAST_TEMPERATURE = 0.3, 0.01  # of the softmax, over training


class Mask(Basis):
    """A learned mask that assigns each unit (a neuron, head or feature) to one variable or to none.

    During `train_das` a softmax divides each unit among the variables, and its temperature falls
    at every step. Everywhere else the assignment is hard, and `units` gives it. Before training,
    no variable has any unit.

    Args:
        parent: A width, to choose among neurons; or a basis or subspace, to choose among its
            features. It is copied, and the copy never trains.
        variables: One name or several.
        group: How many adjacent features make a unit. For attention heads, give a head's size.
        penalty: The loss that one unit must save in order to be kept.

    Attributes:
        logits: `[units, 1 + variables]`. The first column is for no variable.
    """

    _saved_name = "mask"
    _has_soft_form = True
    excluded: Tensor  # like `logits`, and true where a unit may not be assigned; the audit sets it

    def __init__(
        self,
        parent: int | Basis | Subspace,
        variables: str | Iterable[str],
        *,
        group: int = 1,
        penalty: float = 0.02,
    ) -> None:
        basis, part = split(parent)
        if basis is None:
            width = whole_number(parent, "parent, if it is not a basis,", minimum=1)
            basis = Neurons(width, {"all": width})
        is_listed = isinstance(variables, Iterable) and not isinstance(variables, str | Mapping)
        names = list(variables) if is_listed else [variables]
        are_names = all(isinstance(name, str) for name in names)
        if not names or not are_names or len(set(names)) < len(names):
            raise InputError(f"variables must be distinct names, as ['X', 'Y'], not {variables!r}.")
        super().__init__(basis.width, dict.fromkeys(map(str, names)))
        self._sizes = dict.fromkeys(map(str, names), 0)
        self.parent = copy.deepcopy(basis).requires_grad_(False)
        self.part = part
        self._is_nonlinear = basis._is_nonlinear
        self.group = whole_number(group, "group", minimum=1)
        self.penalty = checked_penalty(penalty)
        features = basis._feature_count(part)
        if features % self.group or not features:
            raise InputError(f"The parent's {features} features do not make groups of {group}.")
        count = features // self.group
        self.logits = nn.Parameter(torch.zeros(count, 1 + len(names), dtype=torch.float32))
        self.register_buffer("excluded", torch.zeros(self.logits.shape, dtype=torch.bool), False)

    @property
    def units(self) -> dict[str, list[int]]:
        """The indices of the units that each variable has."""
        owners = self._allowed_logits().argmax(1).cpu()
        return {
            name: (owners == number).nonzero()[:, 0].tolist() for number, name in enumerate(self, 1)
        }

    @property
    def sizes(self) -> dict[str, int]:
        """The number of features in each variable's units."""
        return {name: len(units) * self.group for name, units in self.units.items()}

    def _allowed_logits(self) -> Tensor:
        return self.logits.masked_fill(self.excluded, -torch.inf)

    def _soft_weights(self) -> Tensor:
        """Each variable's weight on each unit, `[units, variables]`."""
        progress = self._progress or 0.0
        temperature = _FIRST_TEMPERATURE ** (1 - progress) * _LAST_TEMPERATURE**progress
        return torch.softmax(self._allowed_logits() / temperature, 1)[:, 1:]

    def _feature_indices(self, name: str | None) -> Tensor:
        """The features in the units of the variable `name`, or of all variables for `None`."""
        units = []
        for owner, owned in self.units.items():
            if name in (owner, None):
                units += owned
        first_features = torch.tensor(units).long() * self.group
        return (first_features[:, None] + torch.arange(self.group)).ravel()

    def _bind(self) -> Mapping[str | None, Coordinates]:
        inner = self.parent._bind()[self.part]
        if self._progress is None:
            return {name: Selected(inner, self._feature_indices(name)) for name in (*self, None)}
        weights = self._soft_weights().repeat_interleave(self.group, 0)
        return {
            name: SoftMasked(inner, column) for name, column in zip(self, weights.T, strict=True)
        }

    def _add_penalty_gradient(self) -> None:
        if self.logits.grad is not None:
            torch.autograd.backward(self.penalty * self._soft_weights().sum())

    def _reinitialised(self, seed: int) -> "Mask":
        parent = self.parent._subspace(self.part)
        return Mask(parent, list(self), group=self.group, penalty=self.penalty)

    def _random_control(self, seed: int) -> Basis:
        control = self._reinitialised(seed)
        order = torch.randperm(len(self.logits), generator=torch.Generator().manual_seed(seed))
        control.logits.data = self._allowed_logits().detach().cpu()[order]
        return control

    def _to_record(self, key: str, tensors: dict[str, Tensor]) -> Record:
        tensors[key] = self.logits
        return {
            "parent": to_record(self.parent, f"{key}.parent", tensors),
            "part": self.part,
            "variables": list(self),
            "logits": key,
            "group": self.group,
            "penalty": self.penalty,
        }

    @classmethod
    def _from_record(cls, record: Record, tensors: dict[str, Tensor]) -> Self:
        basis = from_record(record["parent"], tensors)
        parent = basis._subspace(record["part"])
        features = basis._feature_count(record["part"])
        shape = features // record["group"], 1 + len(record["variables"])
        logits = take_tensor(tensors, record["logits"], shape)
        mask = cls(parent, record["variables"], group=record["group"], penalty=record["penalty"])
        mask.logits.data.copy_(logits)
        return mask
