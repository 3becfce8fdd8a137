"""Keeping offloaded weights offloaded while gradients pass through them.

Autograd would hold every weight after the site until the backward pass. It gets a note of where
each one is instead, and loads it again when it gets there.
"""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def is_offloaded(net: nn.Module) -> bool:
    """Whether accelerate loads some of its weights for each pass."""
    return hasattr(net, "_hf_hook") and any(weight.is_meta for weight in net.parameters())


def all_weights(net: nn.Module) -> Iterator[Tensor]:
    """`net.parameters()`, with each offloaded one loaded in its turn."""
    if not is_offloaded(net):
        yield from net.parameters()
        return
    loads = {id(module._parameters[name]): load for (module, name), load in _stores(net).items()}
    untied = _untied_head(net)
    for weight in net.parameters():
        if weight is not untied:
            yield loads[id(weight)]().to(weight.dtype) if id(weight) in loads else weight


def _untied_head(net: Any) -> Tensor | None:
    """The head's weight, if it is the embeddings' and offloading has made two objects of it."""
    if not getattr(getattr(net, "config", None), "tie_word_embeddings", False):
        return None
    weight: Tensor | None = getattr(net.get_output_embeddings(), "weight", None)
    return None if weight is net.get_input_embeddings().weight else weight


@contextlib.contextmanager
def reloading_weights(net: nn.Module) -> Iterator[None]:
    """Within the block, autograd keeps no frozen weight that accelerate has offloaded."""
    if not (torch.is_grad_enabled() and hasattr(net, "_hf_hook")):
        yield
        return
    stores = _stores(net)

    def pack(tensor: Tensor) -> Any:
        weight = tensor if tensor._base is None else tensor._base
        if isinstance(weight, nn.Parameter) and not weight.requires_grad and weight.is_contiguous():
            for (module, name), load in stores.items():
                if module._parameters[name] is weight:
                    offset = int(tensor.storage_offset() - weight.storage_offset())
                    form = tensor.device, tensor.dtype, tensor.shape, tensor.stride(), offset
                    return partial(_loaded, load, *form)
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x() if callable(x) else x):
        yield


def _stores(net: nn.Module) -> dict[tuple[nn.Module, str], Any]:
    """For each offloaded parameter, a function that reads it from where it is kept."""
    stores = {}
    for owner in net.modules():
        attached = getattr(owner, "_hf_hook", None)
        for hook in getattr(attached, "hooks", [attached]):
            if not getattr(hook, "offload", False):
                continue
            for path, _ in owner.named_parameters(recurse=hook.place_submodules):
                inner, _, name = path.rpartition(".")
                stores[owner.get_submodule(inner), name] = partial(
                    hook.weights_map.__getitem__, path
                )
    return stores


def _loaded(
    load: Any,
    device: torch.device,
    dtype: torch.dtype,
    shape: torch.Size,
    strides: tuple[int, ...],
    offset: int,
) -> Tensor:
    weight: Tensor = load().to(device, dtype).contiguous()
    return weight.as_strided(shape, strides, weight.storage_offset() + offset)
