"""Activations read at a site, padded to one shape, and small tensor helpers."""

from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# Indices and masks stay in NumPy on the host, so that looking at one never waits for a device.
Ints: TypeAlias = NDArray[np.int64]
Bools: TypeAlias = NDArray[np.bool_]


def on_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """A host array as a tensor on `device`, without waiting for the work queued there."""
    return torch.from_numpy(array).to(device, non_blocking=device.type == "cuda")


def length_mask(counts: Ints, slots: int) -> Bools:
    """A `[rows, slots]` mask of the first `counts[row]` slots of each row."""
    return np.arange(slots) < counts[:, None]


def take_tokens(values: Tensor, indices: Ints) -> Tensor:
    """From `values` `[rows, tokens, width]`, each row's tokens at `indices` `[rows, count]`."""
    return values.take_along_dim(on_device(indices, values.device)[..., None], 1)


def at_least_float32(x: Tensor) -> Tensor:
    """`x` in float32, or in float64 if it already is."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


@dataclass(frozen=True)
class Activations:
    """The values at a site for a batch, with a different number of tokens in each row.

    Attributes:
        values: `[rows, tokens, width]`. A row's entries after its count are padding, of any value.
        counts: `[rows]`: how many tokens each row selects.
        has_tokens: Whether the activation had a token axis. If not, each row counts as one token.
        keys: `[rows]`, for attention weights: each row's number of keys. Each head takes as much of
            the width as the largest of these.
    """

    values: Tensor
    counts: Ints
    has_tokens: bool
    keys: Ints | None = None

    def with_values(self, values: Tensor) -> "Activations":
        """The same rows and tokens with other values."""
        return replace(self, values=values)

    def zero_filled(self) -> Tensor:
        """A copy of the values with zeros in place of the padding."""
        mask = on_device(length_mask(self.counts, self.values.shape[1]), self.values.device)
        return self.values.masked_fill(~mask[..., None], 0)

    def real_tokens(self) -> Tensor:
        """The values of every row's selected tokens, one after another: `[tokens, width]`."""
        mask = length_mask(self.counts, self.values.shape[1])
        return self.values[on_device(mask, self.values.device)]

    def averaged(self) -> "Activations":
        """Each row's mean token."""
        counts = on_device(np.maximum(self.counts, 1), self.values.device)
        mean = at_least_float32(self.zero_filled()).sum(1, keepdim=True) / counts[:, None, None]
        return Activations(mean, np.minimum(self.counts, 1), self.has_tokens)

    def joined(self) -> "Activations":
        """Each row's tokens as one long vector."""
        values = self.values.flatten(1)[:, None]
        return Activations(values, np.minimum(self.counts, 1), self.has_tokens)
