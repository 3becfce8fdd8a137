"""Computing a 16-bit model's logits in float32.

Logits near 100 are rounded to steps of 0.5 in bfloat16, so answers that the hidden states tell
apart would tie. Only the head's product is widened, and no copy of its weights is kept.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from intervene.architectures.network import Network
from intervene.hooks.containers import logits_of
from intervene.hooks.core import forward
from intervene.hooks.monkeypatch import Override, overridden
from intervene.inputs.tables import Table
from intervene.utils.activations import at_least_float32
from intervene.utils.tolerance import rounding

_WEIGHTS_AT_ONCE = 2**24


def float32_head(network: Network, table: Table) -> dict[nn.Module, Override]:
    """The override that widens the model's head, if it computes in fewer than 32 bits."""
    net, device = network.net, network.collator.device
    if rounding(net, torch.empty(0, device=device)) <= torch.finfo(torch.float32).eps:
        return {}
    head = network.architecture.language_head
    if head is not None:
        return {head: _in_float32}
    linear_layers = [module for module in net.modules() if isinstance(module, nn.Linear)]
    overrides: dict[nn.Module, Override] = dict.fromkeys(linear_layers[-1:], _in_float32)
    try:
        with torch.no_grad(), overridden(overrides):
            logits = logits_of(forward(net, table.batch(np.array([0])), []))
    except RuntimeError:  # The last linear layer is not the head, and feeds a 16-bit operation.
        return {}
    return overrides if logits.dtype == torch.float32 else {}


def float32_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear` in float32 or better, whatever the types and any autocast."""
    if type(weight) not in (Tensor, nn.Parameter) or not weight.is_floating_point():
        return functional.linear(input, weight, bias)  # The weight is sharded or quantised.
    with torch.autocast(input.device.type, enabled=False):
        hidden = at_least_float32(input)
        if weight.requires_grad or weight.dtype == hidden.dtype:
            logits = functional.linear(hidden, weight.to(hidden.dtype))
        else:
            logits = _InChunks.apply(hidden, weight)  # type: ignore[no-untyped-call]
        return logits if bias is None else logits + bias


def _in_float32(original: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    # The head's own `forward` still runs, as it may fetch offloaded weights or add an adapter.
    with _WideLinear():
        return original(*args, **kwargs)


class _WideLinear(TorchFunctionMode):
    """Turns each call of `functional.linear` into one of `float32_linear`."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is functional.linear:
            func = float32_linear
        return func(*args, **(kwargs or {}))


class _InChunks(torch.autograd.Function):
    """`hidden @ weight.T` for a frozen weight, of which a few rows at a time are widened."""

    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        context.chunks = weight.split(max(1, _WEIGHTS_AT_ONCE // weight.shape[1]))
        logits = hidden.new_empty(*hidden.shape[:-1], len(weight))
        parts = logits.split(len(context.chunks[0]), -1)
        for chunk, part in zip(context.chunks, parts, strict=True):
            part.copy_(hidden @ chunk.T.to(hidden.dtype))
        return logits

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Any, None]:
        parts = gradients[0].split(len(context.chunks[0]), -1)
        pairs = zip(parts, context.chunks, strict=True)
        return sum(part @ chunk.to(part.dtype) for part, chunk in pairs), None
