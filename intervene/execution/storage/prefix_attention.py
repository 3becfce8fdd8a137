"""A read-only key/value cache, whose earlier tokens are fetched as each layer asks for them.

This imports transformers, so import it late.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from intervene.utils.activations import at_least_float32

Fetch = Callable[[], Tensor]


class ReadOnlyLayer(DynamicLayer):
    """One layer's view of `length` earlier tokens.

    The batch may be several copies of the rows that `keys` and `values` give, one after another.

    Attributes:
        added: The keys and values that the pass added, if `records`.
    """

    def __init__(
        self, length: int, keys: Fetch, values: Fetch, *, records: bool, is_sdpa: bool
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.added: tuple[Tensor, Tensor] | None = None
        self._length = length
        self._keys = keys
        self._values = values
        self._records = records
        self._is_sdpa = is_sdpa

    def get_seq_length(self) -> int:
        return self._length

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if self._records:
            self.added = key_states, value_states
        if not self._length:
            return key_states, value_states
        keys, values = self._keys(), self._values()
        # Copying a short past costs less than leaving the fused kernel does. On a GPU, so does
        # copying a long one once.
        is_long = self._length >= 4 * key_states.shape[2]
        is_costly = is_long and (keys.is_cpu or len(key_states) > len(keys))
        join = _LazyConcatenation.of if self._is_sdpa and is_costly else _concatenated
        return join(keys, key_states), join(values, value_states)


def cache_of(layers: Sequence[ReadOnlyLayer]) -> DynamicCache:
    """A cache for a model's `forward`."""
    cache = DynamicCache()
    cache.layers = list(layers)
    return cache


def _concatenated(past: Tensor, new: Tensor) -> Tensor:
    copies = new.unflatten(0, (-1, len(past)))
    return torch.cat([past.expand(len(copies), *past.shape), copies], dim=3).flatten(0, 1)


class _LazyConcatenation(Tensor):
    """`_concatenated(past, new)`, formed only if something other than attention uses it.

    Attention reads `past` once for all copies of the rows, and takes no gradient for it. Where
    several heads share a key, transformers first repeats it for each, and that is put off too.
    """

    past: Tensor
    added: Tensor

    @staticmethod
    def of(past: Tensor, new: Tensor, shape: Sequence[int] = ()) -> Tensor:
        """With `shape`, each head is repeated, in its own axis or in a new one after it."""
        shape = shape or (*new.shape[:2], past.shape[2] + new.shape[2], new.shape[3])
        joined = new.new_full((), torch.nan).expand(shape).as_subclass(_LazyConcatenation)
        joined.past, joined.added = past, new
        return joined

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(getattr(func, "__self__", func), "__name__", "")
        if name in ("shape", "dtype", "device", "ndim", "size", "dim"):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if (
            func is functional.scaled_dot_product_attention
            and [type(arg) for arg in args] == [Tensor, cls, cls]
            and not (kwargs.get("is_causal") or kwargs.get("dropout_p"))
        ):
            return _attend(args[0], args[1], args[2], kwargs.get("attn_mask"), kwargs.get("scale"))
        if args and type(args[0]) is cls and not kwargs:
            shape = args[0]._shape_when_repeated(name, args[1:])
            if shape:
                return cls.of(args[0].past, args[0].added, shape)
        args, kwargs = tree_map_only(cls, cls._formed, (args, kwargs))
        return func(*args, **kwargs)

    def _shape_when_repeated(self, name: str, args: tuple[Any, ...]) -> tuple[int, ...]:
        """The result's shape, if this call is one of the three that repeat the heads."""
        rows, heads, *repeats, length, size = self.shape
        if name == "__getitem__" and not repeats and heads == self.added.shape[1]:
            adds_axis = repr(args[0]) == repr(np.s_[:, :, None, :, :])
            return (rows, heads, 1, length, size) if adds_axis else ()
        if name == "expand" and repeats == [1]:
            return (
                args if args[:2] + args[3:] == (rows, heads, length, size) and args[2] > 0 else ()
            )
        if name == "reshape" and repeats:
            return args if args == (rows, heads * repeats[0], length, size) else ()
        return ()

    def _formed(self) -> Tensor:
        joined = _concatenated(self.past, self.added)
        repeats = self.shape.numel() // joined.numel()
        return joined[:, :, None].expand(-1, -1, repeats, -1, -1).reshape(self.shape)


def _attend(
    query: Tensor,
    key: _LazyConcatenation,
    value: _LazyConcatenation,
    mask: Tensor | None,
    scale: float | None,
) -> Tensor:
    """Scaled dot-product attention, without joining the past to the new keys and values."""
    rows, groups, length, _ = key.past.shape
    shape = query.shape[:3]

    def times_past(factor: Tensor, past: Tensor) -> Tensor:
        # The copies of a row, and the heads that share a key, all become rows of one product.
        merged = rearrange(factor, "(copy row) group query d -> row group (copy query) d", row=rows)
        return rearrange(
            merged @ past,
            "row group (copy query) d -> (copy row) group query d",
            query=factor.shape[2],
        )

    scale = query.shape[-1] ** -0.5 if scale is None else scale
    queries = (at_least_float32(query) * scale).reshape(len(query), groups, -1, query.shape[-1])
    past_scores = times_past(queries, at_least_float32(key.past).mT)
    new_scores = queries @ at_least_float32(key.added).mT
    scores = torch.cat([past_scores, new_scores], dim=3).view(*shape, -1)
    if mask is not None and mask.dtype == torch.bool:
        scores = scores.masked_fill(~mask, torch.finfo(scores.dtype).min)
    elif mask is not None:
        scores = (scores + mask).clamp(min=torch.finfo(scores.dtype).min)
    weights = scores.softmax(-1).view(*queries.shape[:3], -1)
    past_weights, new_weights = weights.split([length, key.added.shape[2]], dim=3)
    from_past = times_past(past_weights, at_least_float32(value.past))
    output: Tensor = from_past + new_weights @ at_least_float32(value.added)
    return output.reshape(*shape, -1).to(query.dtype)
