"""Hooking attention weights, which are computed inside a module, out of a forward hook's reach."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from intervene.architectures.modifications import declare_hooks_harmless
from intervene.errors import SiteError
from intervene.hooks.containers import Change
from intervene.utils.activations import at_least_float32

declare_hooks_harmless(__name__)

_SOFTMAXES = (functional.softmax, torch.softmax, Tensor.softmax)


@contextlib.contextmanager
def attention_weights_hook(
    module: nn.Module, change: Change, is_active: Callable[[], bool]
) -> Iterator[None]:
    """Apply `change` to the weights of each call of `module` during which `is_active()`."""
    with contextlib.ExitStack() as hooks, contextlib.ExitStack() as during_call:

        def enter(*_: Any) -> None:
            if is_active():
                during_call.enter_context(_WeightsInterceptor(change))

        def leave(*_: Any) -> None:
            if is_active():
                during_call.close()

        hooks.enter_context(module.register_forward_pre_hook(enter))
        hooks.enter_context(module.register_forward_hook(leave, prepend=True, always_call=True))
        yield


class _WeightsInterceptor(TorchFunctionMode):
    """Applies `change` to the result of a softmax, or to the weights inside fused attention."""

    def __init__(self, change: Change) -> None:
        super().__init__()
        self.change = change

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func in _SOFTMAXES:
            return self.change(result)
        if func is functional.scaled_dot_product_attention:
            return self._change_sdpa(result, *args, **kwargs)
        return result

    def _change_sdpa(
        self,
        output: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        """Recompute the weights that the kernel discards, and add the effect of changing them.

        Only the difference is added to `output`, so entries that it does not touch stay
        bit-identical.
        """
        if dropout_p:
            raise SiteError(
                "attention_weights cannot be reached under the dropout of sdpa. Call net.eval(), "
                "or load the model with attn_implementation='eager'."
            )
        if enable_gqa:
            key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
            value = value.repeat_interleave(query.shape[1] // value.shape[1], 1)
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        scores = at_least_float32(at_least_float32(query) @ at_least_float32(key).mT) * scale
        lowest = torch.finfo(scores.dtype).min
        if is_causal:
            attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            scores = scores.masked_fill(~attn_mask, lowest)
        elif attn_mask is not None:
            scores = (scores + attn_mask).clamp(min=lowest)
        weights = scores.softmax(-1)
        changed = self.change(weights)
        if changed is weights:
            return output
        return (output + (changed - weights) @ at_least_float32(value)).to(output.dtype)
