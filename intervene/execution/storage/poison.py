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

_READS_VALUES = {
    *("__bool__", "__int__", "__float__", "__index__", "__array__", "__contains__"),
    *("item", "tolist", "numpy", "equal", "allclose", "is_nonzero"),
}


class PoisonTensor(Tensor):
    """Whatever is computed from one is `PoisonTensor` too, and deciding anything by one raises."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if name in _READS_VALUES or (in_place and args and not isinstance(args[0], cls)):
            raise _used()
        try:
            result = super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        except RuntimeError as error:  # only the residual stream's shape follows the batch
            raise _used() from error
        with torch._C.DisableTorchFunctionSubclass():
            if any(isinstance(x, cls) and not x.is_floating_point() for x in tree_leaves(result)):
                raise _used()
        return result


def poison(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A placeholder, full of NaN."""
    return torch.full(shape, torch.nan, dtype=dtype, device=device).as_subclass(PoisonTensor)


def require_unpoisoned(x: Tensor) -> Tensor:
    """`x`, unless it was computed from a placeholder."""
    if isinstance(x, PoisonTensor):
        raise _used()
    return x


def _used() -> SiteError:
    return SiteError(
        "the model uses more of the modules before the site than the cached activation, so they "
        "cannot be skipped. replay=False runs them all."
    )
