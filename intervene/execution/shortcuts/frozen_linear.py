"""On a CPU, frozen linear layers run by the fastest kernel, and those used most may be prepacked.

A product of a few rows with a matrix spends about half of its time repacking that matrix. A frozen
matrix can be packed once.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from intervene.architectures.sharding import shard_group
from intervene.execution.storage.budget import HOST, MemoryTracker
from intervene.hooks.monkeypatch import Override
from intervene.kernels import onednn
from intervene.kernels.race import race_of

# Packing costs about as much as this many products.
_USES_BEFORE_PACKING = 4
# Products of many rows gain less, so their copies may add up to only this share of the weights.
_SHARE_FOR_MANY_ROWS = 0.3


class _Packer:
    """Decides which matrices are worth the memory of a packed copy."""

    def __init__(self, memory: MemoryTracker, bytes_for_many_rows: float) -> None:
        self._memory = memory
        self._bytes_left = bytes_for_many_rows

    def packed(self, matrix: Tensor, rows: int) -> Tensor | None:
        """A packed copy of `matrix`, if it is."""
        size = matrix.nbytes
        gains_too_little = rows > onednn.FEW_ROWS and size > self._bytes_left
        if gains_too_little or not self._memory.has_room(HOST, size):
            return None
        self._bytes_left -= size
        self._memory.charge(HOST, size)
        return onednn.pack(matrix, rows)


class _FrozenMatrix:
    """Computes `hidden @ matrix.T`, and packs the matrix once it has been used often enough."""

    def __init__(self, matrix: Tensor, packer: _Packer) -> None:
        self._matrix = matrix.detach()
        self._packed: Tensor | None = None
        self._packer = packer
        self._uses = 0

    def __call__(
        self, hidden: Tensor, bias: Tensor | None = None, *, trains: bool = True
    ) -> Tensor:
        rows = len(hidden)
        race = race_of("packed", rows, self._matrix)
        if self._packed is None and (trains or rows <= onednn.FEW_ROWS):
            self._uses += 1
            if self._uses >= _USES_BEFORE_PACKING and not race.rival_has_lost:
                self._packed = self._packer.packed(self._matrix, rows)
        unpacked = partial(onednn.linear, hidden, self._matrix, bias)
        if self._packed is None:
            return unpacked()
        return race.run(unpacked, partial(onednn.product, hidden, self._packed, bias), rows)


def frozen_layers(
    net: nn.Module, memory: MemoryTracker, *, shares_passes: bool = False
) -> dict[nn.Module, Override]:
    """An override for each large float32 linear layer on the CPU.

    Args:
        shares_passes: Whether many fits run together. Their activations then need the memory, and
            only layers that meet few rows are packed.
    """
    overrides: dict[nn.Module, Override] = {}
    if shard_group(net) is not None:  # its processes must round alike, and so cannot race
        return overrides
    weight_bytes = sum(weight.nbytes for weight in net.parameters())
    packer = _Packer(memory, 0 if shares_passes else _SHARE_FOR_MANY_ROWS * weight_bytes)
    for module in net.modules():
        kind = type(module).__module__, type(module).__name__
        is_transposed = kind == ("transformers.pytorch_utils", "Conv1D")
        if (type(module) is nn.Linear or is_transposed) and "forward" not in vars(module):
            layer: Any = module
            weight = layer.weight.T if is_transposed else layer.weight
            is_plain = type(layer.weight) is nn.Parameter and not module._forward_pre_hooks
            if is_plain and onednn.handles(weight) and weight.numel() >= onednn.SMALLEST:
                overrides[module] = _FrozenLayer(weight, layer.bias, packer)
    return overrides


class _FrozenLayer:
    """Stands in for the `forward` of one linear layer."""

    def __init__(self, weight: Tensor, bias: Tensor | None, packer: _Packer) -> None:
        self.forward_matrix = _FrozenMatrix(weight, packer)
        self.backward_matrix = _FrozenMatrix(weight.T, packer)
        self.bias = None if bias is None else bias.detach()

    def __call__(self, original: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        hidden = args[0] if len(args) == 1 and not kwargs else None
        if type(hidden) is not Tensor:
            return original(*args, **kwargs)
        if hidden.is_nested or not hidden.numel() or not onednn.handles(hidden):
            return original(hidden)
        rows = hidden.reshape(-1, hidden.shape[-1])
        result: Tensor = _FrozenLinear.apply(rows, self)  # type: ignore[no-untyped-call]
        return result.view(*hidden.shape[:-1], -1)


class _FrozenLinear(torch.autograd.Function):
    """The product with a `_FrozenLayer`, which takes a gradient for its input alone."""

    @staticmethod
    def forward(context: Any, hidden: Tensor, layer: _FrozenLayer) -> Tensor:
        context.layer = layer
        return layer.forward_matrix(hidden, layer.bias, trains=context.needs_input_grad[0])

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return context.layer.backward_matrix(gradients[0]), None
