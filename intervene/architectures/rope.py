"""Rotary position angles that depend on the length of the input."""

import math
import weakref
from typing import Any

from torch import nn

_DYNAMIC: "weakref.WeakKeyDictionary[nn.Module, list[Any]]" = weakref.WeakKeyDictionary()


def static_rope_length(net: nn.Module) -> float:
    """The length up to which rotary angles do not depend on the longest row of a batch."""
    limits = [math.inf]
    for rotary in _dynamic_rotaries(net):
        # Before transformers 5, the config held these settings itself.
        parameters = getattr(rotary.config, "rope_parameters", None) or vars(rotary.config)
        limits.append(getattr(rotary, "original_max_seq_len", 0))
        limits.append(parameters.get("original_max_position_embeddings") or math.inf)
    return min(limits)


def reset_rope(net: nn.Module) -> None:
    """Make dynamic rotary angles forget the longest row that an earlier pass has shown them."""
    for rotary in _dynamic_rotaries(net):
        for name, length in list(vars(rotary).items()):
            if name.endswith("max_seq_len_cached") and length > rotary.original_max_seq_len:
                # The prefix is a type of layer, or nothing, which transformers 5.0 spells "None_".
                kind = name.removesuffix("max_seq_len_cached").removeprefix("None_")
                device = getattr(rotary, f"{kind}inv_freq").device
                original = getattr(rotary, f"{kind}original_inv_freq")
                setattr(rotary, f"{kind}inv_freq", original.to(device))
                setattr(rotary, name, rotary.original_max_seq_len)


def _dynamic_rotaries(net: nn.Module) -> list[Any]:
    if net not in _DYNAMIC:
        kinds = {module: str(getattr(module, "rope_type", "")) for module in net.modules()}
        _DYNAMIC[net] = [
            module for module, kind in kinds.items() if "dynamic" in kind or "longrope" in kind
        ]
    return _DYNAMIC[net]
