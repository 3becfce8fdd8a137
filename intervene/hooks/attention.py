"""Hooking attention weights, which are computed inside a module, out of a forward hook's reach."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from intervene.architectures import HookPoint
from intervene.architectures.modifications import declare_hooks_harmless
from intervene.errors import SiteError
from intervene.hooks.containers import Change
from intervene.utils.activations import at_least_float32

declare_hooks_harmless(__name__)

_SOFTMAXES = (functional.softmax, torch.softmax, Tensor.softmax)
# The interceptor of the attention that is under way. All hooks of that call share it.
_OPEN: ContextVar["_Interceptor | None"] = ContextVar("intervene_attention", default=None)


@contextlib.contextmanager
def attention_hook(
    point: HookPoint, change: Change, is_active: Callable[[], bool]
) -> Iterator[None]:
    """Apply `change` to the weights or their mask, in each call while `is_active()`."""
    module, side = point.module, point.side
    with contextlib.ExitStack() as hooks, contextlib.ExitStack() as during_call:

        def enter(*_: Any) -> None:
            if not is_active():
                return
            interceptor = _OPEN.get()
            if interceptor is None:
                interceptor = during_call.enter_context(_Interceptor(point.view.width))
                during_call.callback(_OPEN.reset, _OPEN.set(interceptor))
            interceptor.changes[side].append(change)

        def leave(*_: Any) -> None:
            if is_active():
                during_call.close()

        hooks.enter_context(module.register_forward_pre_hook(enter))
        hooks.enter_context(module.register_forward_hook(leave, prepend=True, always_call=True))
        yield


class _Interceptor(TorchFunctionMode):
    """Changes what goes into a softmax and what comes out, also inside fused attention."""

    def __init__(self, heads: int | None) -> None:
        super().__init__()
        self.heads = heads
        self.changes: dict[str, list[Change]] = {"mask": [], "weights": []}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _SOFTMAXES:
            return self._changed("weights", self._softmax(func, *args, **kwargs))
        if func is not functional.scaled_dot_product_attention:
            return func(*args, **kwargs)
        names = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
        named = dict(zip(names, args, strict=False)) | kwargs
        given_shape = named["query"].shape[:-1]
        self._unpack_heads(named)
        has_no_key = self._mask_sdpa(named) if self.changes["mask"] else None
        inputs = [named.pop(name) for name in names[:3]]
        output = func(*inputs, **named)
        if has_no_key is not None:
            output = output.masked_fill(has_no_key, 0)
        if self.changes["weights"]:
            output = self._change_sdpa(output, has_no_key, *inputs, **named)
        return output.reshape(*given_shape, -1)

    def _unpack_heads(self, named: dict[str, Any]) -> None:
        """For a single token, transformers passes the heads that share a key as so many queries."""
        query, mask = named["query"], named.get("attn_mask")
        if query.ndim != 4 or query.shape[2] == 1 or query.shape[1:3].numel() != self.heads:
            return
        named |= {"query": query.flatten(1, 2)[:, :, None], "enable_gqa": True}
        if mask is not None:
            named["attn_mask"] = mask.expand(*query.shape[:3], -1).flatten(1, 2)[:, :, None]

    def _changed(self, side: str, tensor: Tensor) -> Tensor:
        for change in self.changes[side]:
            tensor = change(tensor)
        return tensor

    def _softmax(self, softmax: Any, scores: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not self.changes["mask"]:
            return cast(Tensor, softmax(scores, *args, **kwargs))
        blocked = self._changed("mask", torch.zeros_like(scores, dtype=torch.bool))
        scores, has_no_key = _without(scores, blocked)
        return cast(Tensor, softmax(scores, *args, **kwargs).masked_fill(has_no_key, 0))

    def _mask_sdpa(self, named: dict[str, Any]) -> Tensor:
        """Add the masked pairs to the arguments. Gives the queries that have no key left."""
        query, mask = named["query"], named.get("attn_mask")
        bias = query.new_zeros(*query.shape[:-1], named["key"].shape[-2])
        if named.pop("is_causal", False):
            mask = torch.ones(bias.shape[-2:], dtype=torch.bool, device=bias.device).tril()
        if mask is not None and mask.dtype == torch.bool:
            bias = bias.masked_fill(~mask, torch.finfo(bias.dtype).min)
        elif mask is not None:
            bias = bias + mask
        blocked = self._changed("mask", torch.zeros_like(bias, dtype=torch.bool))
        named["attn_mask"], has_no_key = _without(bias, blocked)
        return has_no_key

    def _change_sdpa(
        self,
        output: Tensor,
        has_no_key: Tensor | None,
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
        if has_no_key is not None:
            weights = weights.masked_fill(has_no_key, 0)
        changed = self._changed("weights", weights)
        if changed is weights:
            return output
        return (output + (changed - weights) @ at_least_float32(value)).to(output.dtype)


def _without(scores: Tensor, blocked: Tensor) -> tuple[Tensor, Tensor]:
    """`scores` with the `blocked` ones masked, and the queries `[..., 1]` that then have no key.

    The model masks with the lowest number, so such a query would attend to later tokens as well.
    """
    lowest = torch.finfo(scores.dtype).min
    has_no_key = (blocked | (scores < lowest / 2)).all(-1, keepdim=True)
    has_no_key &= blocked.any(-1, keepdim=True)
    return scores.masked_fill(blocked & ~has_no_key, -torch.inf), has_no_key
