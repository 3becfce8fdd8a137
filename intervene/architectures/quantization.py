"""Keeping gradients right in 4-bit models.

On a CPU with AVX512-BF16, a bitsandbytes layer repacks its weights for good the first time that its
input needs no gradient. The packed kernel has no backward pass, so later gradients would flow only
around such layers, without any error.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from intervene.architectures.restoring import Restorer
from intervene.errors import InputError

_MAY_REPACK = "support_avx512bf16_for_cpu"
_FLAGS = Restorer[Any]()


@contextlib.contextmanager
def differentiable(net: nn.Module) -> Iterator[None]:
    """Keep layers from repacking, and refuse a gradient through one that already has."""
    modules = net.modules() if "bitsandbytes" in sys.modules else ()
    layers: list[Any] = [module for module in modules if _MAY_REPACK in vars(module)]
    if not layers:
        yield
        return

    def read() -> dict[Any, bool]:
        return {layer: getattr(layer, _MAY_REPACK) for layer in layers}

    def restore(flags: dict[Any, bool]) -> None:
        for layer, flag in flags.items():
            setattr(layer, _MAY_REPACK, flag)

    with _FLAGS.saving(read, restore), contextlib.ExitStack() as stack:
        for layer in layers:
            setattr(layer, _MAY_REPACK, False)
            state = getattr(getattr(layer, "weight", None), "quant_state", None)
            if getattr(state, "packing_format_for_cpu", False):
                stack.enter_context(layer.register_forward_pre_hook(_refuse_gradient))
        yield


def _refuse_gradient(layer: nn.Module, args: tuple[Tensor, ...]) -> None:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in args):
        raise InputError(
            "bitsandbytes has repacked this model's 4-bit weights for inference, so gradients "
            "through them would be wrong. Load the model again, and run it only through "
            f"IntervenableModel, or first set {_MAY_REPACK} = False on each of its modules."
        )
