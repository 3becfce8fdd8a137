"""Single operations that stand in for chains of them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from intervene.architectures import HookPoint
from intervene.architectures.modifications import custom_classes
from intervene.execution.shortcuts.base import Shortcut
from intervene.execution.shortcuts.frozen_linear import frozen_layers
from intervene.execution.shortcuts.full_mask import mask_builder
from intervene.execution.shortcuts.plan import ExecutionPlan
from intervene.execution.shortcuts.workload import Workload
from intervene.hooks.containers import logits_of
from intervene.hooks.core import Hook, forward
from intervene.hooks.monkeypatch import Override, overridden
from intervene.inputs.tables import TokenTable

# Each of these modules takes about eight operations for what torch has as one.
_GELU = "NewGELUActivation"
_RMS_NORMS = [
    f"{family}RMSNorm" for family in "Llama Mistral Mixtral Phi3 Qwen2 Qwen3 SmolLM3".split()
]


class FuseKernels(Shortcut):
    """Assumes that each module which it replaces computes what its class says."""

    name = "fuse_kernels"
    summary = "the head is read once a step, and frozen layers use faster operations"

    def saves_work(self, workload: Workload, plan: ExecutionPlan) -> bool:
        (fused,) = self.variants(workload, plan)
        return bool(fused.head or fused.overrides or fused.full_mask)

    def variants(self, workload: Workload, plan: ExecutionPlan) -> list[ExecutionPlan]:
        net = workload.network.net
        overrides: dict[nn.Module, Override] = {}
        for module in net.modules():
            kind = type(module)
            if not kind.__module__.startswith("transformers.") or "forward" in vars(module):
                continue
            if kind.__name__ == _GELU:
                overrides[module] = _gelu
            elif kind.__name__ in _RMS_NORMS and module.weight.is_cuda:  # Only CUDA fuses it.
                overrides[module] = partial(_rms_norm, module)
        head = None
        if plan.trims_head and workload.tokens:
            with overridden(overrides):
                head = workload.once("head", partial(_bare_head, workload, workload.tokens))
        overrides |= frozen_layers(net, workload.memory, shares_passes=bool(plan.join))
        patched = custom_classes(net)
        overrides = {
            module: override
            for module, override in overrides.items()
            if type(module) not in patched
        }
        overrides = {**plan.overrides, **overrides}
        return [replace(plan, head=head, full_mask=mask_builder(workload), overrides=overrides)]


def _gelu(original: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    return functional.gelu(hidden, approximate="tanh")


def _rms_norm(norm: Any, original: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    if hidden.dtype != norm.weight.dtype or torch.is_autocast_enabled("cuda"):
        return original(hidden)
    return functional.rms_norm(hidden, norm.weight.shape, norm.weight, norm.variance_epsilon)


def _bare_head(workload: Workload, table: TokenTable) -> nn.Linear | None:
    """The output head, if it is a plain matrix whose product the model returns unchanged."""
    net = workload.network.net
    head = workload.network.architecture.language_head
    if type(head) is not nn.Linear or type(head.weight) is not nn.Parameter:
        return None
    if "forward" in vars(head) or head._forward_hooks or head._forward_pre_hooks:
        return None
    products: list[Tensor] = []
    copies: list[Tensor] = []

    def keep(product: Tensor) -> Tensor:
        products.append(product)
        copies.append(product.clone())
        return product

    try:
        last_token = table.batch(np.array([0]), workload.data.lengths[:1] - 1)
        logits = logits_of(forward(net, last_token, [Hook(HookPoint(head, "output"), keep)]))
    except Exception:  # The model needs more than one token.
        return None
    # The logits must be the very same memory, because a soft cap or a scale may leave the values of
    # one input equal by rounding.
    is_unchanged = logits.data_ptr() == products[0].data_ptr() and torch.equal(copies[0], logits)
    if is_unchanged and logits.dtype == head.weight.dtype and not net._forward_hooks:
        return head
    return None
