"""Placeholders for the outputs of skipped modules, which cannot be used unnoticed.

NaN alone would not do: `NaN > 0` is simply false, so a gate on a skipped result would take one
branch for every input, and pass any check whose examples happen to take that branch too.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from intervene.errors import SiteError

_READS_VALUES = frozenset(
    "__bool__ __int__ __float__ __index__ __array__ __contains__ "
    "item tolist numpy equal allclose is_nonzero".split()
)


class PoisonTensor(Tensor):
    """Whatever is computed from one is `PoisonTensor` too, and deciding anything by one raises."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        writes_to_real_tensor = in_place and len(args) > 0 and not isinstance(args[0], cls)
        if name in _READS_VALUES or writes_to_real_tensor:
            raise _use_error()
        try:
            result = super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        except RuntimeError as error:  # Only the residual stream's shape follows the batch.
            raise _use_error() from error
        with torch._C.DisableTorchFunctionSubclass():
            # A result of integers or booleans cannot hold NaN, and could steer the model.
            for leaf in tree_leaves(result):
                if isinstance(leaf, cls) and not leaf.is_floating_point():
                    raise _use_error()
        return result


def poison(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A placeholder, full of NaN."""
    return torch.full(shape, torch.nan, dtype=dtype, device=device).as_subclass(PoisonTensor)


def require_unpoisoned(tensor: Tensor) -> Tensor:
    """`tensor`, unless it was computed from a placeholder."""
    if isinstance(tensor, PoisonTensor):
        raise _use_error()
    return tensor


def _use_error() -> SiteError:
    return SiteError(
        "the model uses more of the modules before the site than the cached activation, so they "
        "cannot be skipped. replay=False runs them all."
    )
