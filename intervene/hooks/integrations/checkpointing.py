"""Keeping gradients right under gradient checkpointing.

A checkpoint runs its region again in the backward pass. The hooks are gone by then, so it would
recompute unedited activations and give a wrong gradient without any error. So whatever follows a
hook in such a region is kept in memory, as if there were no checkpoint.
"""

import contextlib
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from intervene.errors import SiteError

_CHECKPOINT = "torch.utils.checkpoint"
_FLAG = "gradient_checkpointing"


@contextlib.contextmanager
def suspended(net: nn.Module, hooked: Iterable[nn.Module]) -> Iterator[None]:
    """Turn checkpointing off in the innermost Hugging Face blocks that contain a hooked module."""
    with contextlib.ExitStack() as restore:
        if torch.is_grad_enabled() and net.training:
            targets = set(hooked)
            for module in net.modules():
                if getattr(module, _FLAG, False) is not True:
                    continue
                inside = set(module.modules())
                is_innermost = not any(hasattr(part, _FLAG) for part in inside - {module})
                if is_innermost and targets & inside:
                    restore.callback(setattr, module, _FLAG, True)
                    setattr(module, _FLAG, False)
        yield


def leave_open_regions() -> None:
    """Make each open `torch.utils.checkpoint` region keep its activations from here on.

    Call it from a hook, in a run that began with gradients enabled.
    """
    if not torch.is_grad_enabled():
        _refuse_reentrant()
        return
    # A region is an entry on autograd's stack of saved-tensor hooks, which has no public API.
    autograd: Any = torch._C._autograd
    stack = []
    while (hooks := autograd._top_saved_tensors_default_hooks(False)) is not None:
        stack.append(hooks)
        autograd._pop_saved_tensors_default_hooks()
    for pack, unpack in reversed(stack):
        if getattr(pack, "__module__", None) == _CHECKPOINT:
            pack = unpack = Tensor.detach
        autograd._push_saved_tensors_default_hooks(pack, unpack)


def _refuse_reentrant() -> None:
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") == _CHECKPOINT and frame.f_code.co_name == "forward":
            raise SiteError(
                "it is inside a reentrant checkpoint, where gradients would be wrong. "
                "Pass use_reentrant=False to torch.utils.checkpoint, or run under torch.no_grad()."
            )
        frame = frame.f_back
