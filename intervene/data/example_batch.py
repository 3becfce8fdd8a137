"""Some examples of an encoded dataset, as a metric or an intervention sees them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from intervene.data.dataset import EncodedDataset
from intervene.errors import InputError, suggest
from intervene.inputs.row_keys import RowKey
from intervene.utils.activations import Bools, Ints, on_device


@dataclass(frozen=True, eq=False)
class ExampleBatch:
    """The examples of one step.

    The model's output for them has one row for each label token. That is one row for each example,
    unless some answer has several tokens.

    Attributes:
        indices: Which examples of `data` they are.
        positions: The place of each among all the examples that the executor was asked to run.
        device: Where the tensors are.
    """

    data: EncodedDataset
    indices: Ints
    positions: Ints
    device: torch.device

    def __len__(self) -> int:
        return len(self.indices)

    @cached_property
    def labels(self) -> Tensor:
        """The label of each row of the output: `[label tokens, ...]`."""
        labels = self.data.labels.take(self.indices)[0]
        return labels.to(self.device, non_blocking=self.device.type == "cuda")

    @cached_property
    def base_labels(self) -> Tensor:
        """The classes or token ids of the `base_label`s, end to end, with -1 for a missing one."""
        return on_device(self.data.base_labels.take(self.indices)[0].numpy(), self.device)

    @cached_property
    def owners(self) -> Ints:
        """For each row of the output, its example's place in the batch."""
        return np.repeat(np.arange(len(self)), self.data.labels.counts[self.indices])

    def has_source(self, variable: str) -> Bools:
        """Whether each example swaps `variable`."""
        return self.data.sources[variable][self.indices] >= 0

    @property
    def info(self) -> list[Mapping[str, Any]]:
        """The `info` of each example."""
        return [self.data.infos.get(index, {}) for index in self.indices.tolist()]

    def values_of(self, key: str) -> Tensor:
        """The entry `key` of each example's `info`, as one tensor `[examples, ...]`."""
        data, values = self.data, list[Tensor]()
        parents = data.answers.parents if data.answers else []
        first_extra = len(data) - len(parents)
        for index in self.indices.tolist():
            example = index if index < first_extra else parents[index - first_extra]
            info, name = data.infos.get(example, {}), data.name(example)
            if key not in info:
                raise InputError(f"{name} has no {key!r} in its info. {suggest(key, info)}")
            try:
                values.append(torch.as_tensor(info[key]).to(self.device, torch.float32))
            except (TypeError, ValueError, RuntimeError):
                raise InputError(
                    f"The {key!r} of {name} must be a number or a tensor, not {info[key]!r:.60}."
                ) from None
            if values[-1].shape != values[0].shape:
                raise InputError(
                    f"The {key!r} of {name} has shape {list(values[-1].shape)}, and that of "
                    f"another example {list(values[0].shape)}. Give all of them one shape."
                )
        return torch.stack(values)

    def row_keys(self) -> list[RowKey]:
        """What each example's seeded random numbers depend on."""
        return [self.data.row_keys[index] for index in self.indices.tolist()]

    def with_extras(self) -> "ExampleBatch":
        """These examples, followed by the extra ones that run their other answers."""
        if not (self.data.answers and self.data.answers.parents):
            return self
        extras, parents = self.data.answers.extras_of(self.indices)
        indices = np.append(self.indices, extras)
        positions = np.append(self.positions, self.positions[parents])
        return ExampleBatch(self.data, indices, positions, self.device)

    def select(self, part: Ints | Bools | slice) -> "ExampleBatch":
        """The batch of some of these examples."""
        return ExampleBatch(self.data, self.indices[part], self.positions[part], self.device)

    def per_example(self, values: Tensor, reduce: str = "sum") -> Tensor:
        """Each example's `"sum"`, `"mean"` or `"amin"` of `values` `[label tokens]`."""
        if len(values) == len(self):
            return values
        owners = on_device(self.owners, values.device)
        blank = values.new_zeros(len(self))
        return blank.scatter_reduce(0, owners, values, reduce, include_self=False)
