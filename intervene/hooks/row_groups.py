"""A padded batch as groups of rows of one length, which can run with no padding at all."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from intervene.architectures import TensorSpec
from intervene.errors import InputError, SiteError
from intervene.hooks.containers import Change, same_kind_of_sequence
from intervene.inputs.arguments import is_per_token
from intervene.utils.activations import Bools, Ints, on_device

ONE_LENGTH = "Padding changes this model's results, so rows of each length run on their own, but"
_USE_ONE_LENGTH = "Give it rows of one length, with no padding."


@dataclass(frozen=True, eq=False)
class RowGroup:
    """Some rows of a padded batch that have equally many tokens.

    Attributes:
        rows: `[rows]`: their places in the batch.
        columns: `[rows, tokens]`: the columns of their tokens.
        shape: The batch's numbers of rows and columns.
    """

    rows: Ints
    columns: Ints
    shape: tuple[int, int]

    @property
    def length(self) -> int:
        """The number of tokens in each row."""
        return int(self.columns.shape[1])

    def index(self, whole: Tensor, token_axes: Sequence[int]) -> tuple[Tensor, ...]:
        """Where the group lies in `whole`, a tensor for the whole batch."""
        # Each axis up to the last one with tokens gets an index, and those broadcast together.
        count = max(token_axes, default=0) + 1
        indices = []
        for axis in range(count):
            shape = [1] * count
            if axis == 0:
                values = self.rows
            elif axis in token_axes:
                values = self.columns
                shape[0] = len(self.rows)
            else:
                values = np.arange(whole.shape[axis])
            shape[axis] = -1
            indices.append(on_device(values.reshape(shape), whole.device))
        return tuple(indices)

    def whole_shape(self, part: Tensor, token_axes: Sequence[int]) -> list[int]:
        """The shape for the whole batch of `part`, a tensor of this group's."""
        sizes = [
            self.shape[1] if axis in token_axes else size for axis, size in enumerate(part.shape)
        ]
        return [self.shape[0], *sizes[1:]]

    def argument(self, name: str, value: Any, *, has_decoder: bool) -> Any:
        """The group's part of an argument of the model."""
        if name == "cache_position":
            return None
        if not isinstance(value, Tensor) or not value.ndim:
            return value
        if name == "position_ids" and len(value) == 1:
            value = value.expand(self.shape[0], -1)
        if len(value) != self.shape[0] or name == "logits_to_keep":
            raise InputError(f"{ONE_LENGTH} {name} cannot be split by row. {_USE_ONE_LENGTH}")
        is_for_decoder = name == "labels" and has_decoder
        has_tokens = is_per_token(name, value, self.shape) and not is_for_decoder
        part = value[self.index(value, [1] if has_tokens else [])]
        if name in ("start_positions", "end_positions"):  # the columns of an answer's ends
            return (on_device(self.columns, part.device) < part.view(-1, 1)).sum(1)
        return part


def groups_of(mask: Bools) -> list[RowGroup]:
    """The rows of a `[rows, columns]` mask by their number of tokens, the longest first."""
    lengths = mask.sum(1)
    groups = []
    for length in np.unique(lengths[lengths > 0])[::-1]:
        rows = (lengths == length).nonzero()[0]
        columns = mask[rows].nonzero()[1].reshape(len(rows), length)
        groups.append(RowGroup(rows, columns, (mask.shape[0], mask.shape[1])))
    return groups


class WholeActivation:
    """One hook's activation for the whole padded batch, which fills up as the groups run.

    Edits, with their rows, sources and values, are written for the whole batch. So the hook is
    given that, and each group takes its own part of the result. Until a row has run, it holds
    copies of another row's first token, so that whatever is computed from it is finite.
    """

    def __init__(self, change: Change, view: TensorSpec) -> None:
        self._change = change
        self._view = view
        self._values: Tensor | None = None
        self._is_flat = False
        self._token_axes: list[int] = []
        self._result = torch.empty(0)
        self._taken: dict[RowGroup, Tensor] = {}

    def change(self, group: RowGroup, activation: Tensor) -> Tensor:
        """What the hook makes of `activation`, the activation of `group`."""
        size = len(group.rows)
        if not activation.ndim or len(activation) % size:
            raise SiteError(f"{ONE_LENGTH} this activation has no batch axis. {_USE_ONE_LENGTH}")
        if self._values is None:
            self._is_flat = len(activation) != size or (
                activation.ndim == 2 and self._view.width is not None
            )
        part = activation.unflatten(0, (size, -1)) if self._is_flat else activation
        if self._values is None:
            axes = self._token_axes_of(part, group.length)
            self._token_axes = axes
            first = tuple(slice(1 if axis in (0, *axes) else None) for axis in range(part.ndim))
            self._values = part[first].expand(group.whole_shape(part, axes))
        if group.whole_shape(part, self._token_axes) != list(self._values.shape):
            raise SiteError(f"{ONE_LENGTH} its shape here differs among them. {_USE_ONE_LENGTH}")
        index = group.index(self._values, self._token_axes)
        self._values = self._values.index_put(index, part)
        whole = self._values.flatten(0, 1) if self._is_flat else self._values
        changed = self._change(whole)
        if changed is whole:
            return activation
        self._result = changed.reshape(self._values.shape)
        taken = self._result[index]
        self._taken[group] = taken.detach().clone()  # the model may work in place
        return taken.reshape(activation.shape)

    @property
    def is_settled(self) -> bool:
        """Whether each group took what the hook gives now that all rows have run."""
        return all(
            torch.equal(taken, self._result[group.index(self._result, self._token_axes)])
            for group, taken in self._taken.items()
        )

    def _token_axes_of(self, part: Tensor, length: int) -> list[int]:
        if self._view.keys is not None:
            streams = {part.ndim - 2: self._view.stream, part.ndim - 1: self._view.keys}
        elif part.ndim == 3:
            streams = {1: self._view.stream}
        else:
            return []
        return [axis for axis in streams if streams[axis] == "main" and part.shape[axis] == length]


def merged(
    outputs: Sequence[Any], groups: Sequence[RowGroup], weights: Sequence[float], padded: Any = None
) -> Any:
    """The model's output for the whole batch, from those of its groups. Padding gets zeros.

    An axis holds tokens if it is as long as the rows in every group. Whatever is not a tensor, such
    as a cache, is left out.

    Args:
        weights: Each group's share of a loss.
        padded: An output for padded rows. With one group, only that shows which axes hold tokens.
    """
    first = outputs[0]
    if isinstance(first, Tensor):
        return _merged_tensor(outputs, groups, weights, padded)

    def entry(key: Any) -> Any:
        parts = [output[key] for output in outputs]
        return merged(parts, groups, weights, None if padded is None else padded[key])

    if isinstance(first, Mapping):
        entries = {key: entry(key) for key in first}
        if not hasattr(first, "to_tuple"):
            return entries
        kind: Any = type(first)
        return kind(**{key: value for key, value in entries.items() if value is not None})
    if isinstance(first, tuple | list):
        return same_kind_of_sequence(first, [entry(key) for key in range(len(first))])
    return None


def _merged_tensor(
    parts: Sequence[Tensor], groups: Sequence[RowGroup], weights: Sequence[float], padded: Any
) -> Tensor:
    first = parts[0]
    if not first.ndim:
        # This is a loss. A group with no labels has the weight 0 and a NaN loss, so it is left out.
        terms = [weight * part for weight, part in zip(weights, parts, strict=True) if weight]
        return torch.stack(terms).sum() if terms else first
    pairs = list(zip(parts, groups, strict=True))
    axes = [
        axis
        for axis in range(1, first.ndim)
        if all(part.shape[axis] == group.length for part, group in pairs)
        and (padded is None or padded.shape[axis] == groups[0].shape[1])
    ]
    whole = first.new_zeros(groups[0].whole_shape(first, axes))
    for part, group in pairs:
        if len(part) != len(group.rows) or group.whole_shape(part, axes) != list(whole.shape):
            raise InputError(f"{ONE_LENGTH} their outputs cannot be joined. {_USE_ONE_LENGTH}")
        whole.index_put_(group.index(whole, axes), part)
    return whole
