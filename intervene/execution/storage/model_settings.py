"""The values in a model that are not weights, but that its output may depend on.

Saved folders hold the digests of `settings_of`, so those must stay as they are.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from types import CodeType, FunctionType, MethodType, NoneType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from intervene.architectures.modifications import custom_classes, modifications
from intervene.architectures.sharding import class_of
from intervene.execution.storage.contents import attributes_of, closure_of, is_installed

# These say how a model was loaded or is run, and change no result.
_IGNORED = frozenset(
    "training gradient_checkpointing use_cache name_or_path hf_device_map transformers_version "
    "architectures dtype return_dict output_hidden_states output_attentions warnings_issued "
    "support_avx512bf16_for_cpu model_type".split()
)
# These attributes are private, but they do change results.
_INCLUDED = frozenset(["_attn_implementation", "_active_adapter", "_disable_adapters"])
_SEEN_ELSEWHERE = frozenset(["config", "generation_config", "forward"])
_DATA = (bool, int, float, str, NoneType, Tensor, np.ndarray, np.generic, list, tuple, dict)
# Containers, objects and functions are read to this depth.
_DEEPEST = 4


def settings_of(net: nn.Module) -> dict[str, str]:
    """A digest of each config entry, buffer and attribute, and of what each hook refers to.

    Modules of one class share an entry for each attribute, such as `Linear.scaling`.
    """
    summaries: dict[str, list[object]] = defaultdict(list)
    for name, value in _named_values(net):
        summaries[name].append(_summary(value, _DEEPEST))
    return {
        name: hashlib.sha256(repr(values).encode()).hexdigest()[:16]
        for name, values in summaries.items()
    }


def code_and_state(net: nn.Module) -> dict[str, object]:
    """What `settings_of` sees only in part: hooks, functions, buffers and the user's modules."""
    parts: dict[str, list[Any]] = defaultdict(list)
    parts["kinds of module"].append([class_of(module).__name__ for module in net.modules()])
    for module in net.modules():
        is_users = not is_installed(class_of(module).__module__)
        for name, value in attributes_of(module).items():
            is_function = callable(value) and not name.startswith("_")
            is_number = isinstance(value, Tensor) and value.is_floating_point()
            if (is_users or is_function or is_number) and name not in _IGNORED | _SEEN_ELSEWHERE:
                parts[f"{class_of(module).__name__}.{name}"].append(value)
    for kind in dict.fromkeys(class_of(module) for module in net.modules()):
        parts[kind.__name__].append(kind)
    for kind, function in custom_classes(net).items():
        parts[f"{kind.__name__}.forward"].append(function)
    for modification in modifications(net):
        parts[f"({modification.description})"].append(modification.function)
    return {name: tuple(values) if len(values) > 1 else values[0] for name, values in parts.items()}


def _named_values(net: nn.Module) -> Iterator[tuple[str, Any]]:
    configs = {}
    for module in net.modules():
        attributes: dict[str, Any] = vars(module) | module._buffers
        config: Any = attributes.pop("config", None)
        if hasattr(config, "model_type"):
            backend = {"_attn_implementation": config._attn_implementation}
            configs[id(config)] = vars(config) | backend
        yield from _data_attributes(class_of(module).__name__, attributes, module._buffers)
    for entries in configs.values():
        yield from _data_attributes("config", entries, {})
    added = [(change.description, change.function) for change in modifications(net)]
    added += [(kind.__name__, function) for kind, function in custom_classes(net).items()]
    for where, function in added:
        for name, value in _references(function).items():
            if isinstance(value, nn.Module) and value not in net.modules():
                value = value.state_dict()
            yield f"{name} ({where})", value


def _data_attributes(
    owner: str, attributes: Mapping[str, Any], buffers: Mapping[str, Any]
) -> Iterator[tuple[str, Any]]:
    """Those of `attributes` that are data, and are public or known to matter."""
    for name, value in attributes.items():
        is_public = not name.startswith("_") and name not in _IGNORED
        is_data = isinstance(value, _DATA)
        if is_data and (is_public or name in _INCLUDED or name in buffers):
            yield f"{owner}.{name}", value


def _references(function: Any) -> dict[str, Any]:
    """A function's code, and the values that it can see apart from its arguments."""
    if isinstance(function, partial):
        return _references(function.func) | {"bound arguments": (function.args, function.keywords)}
    if isinstance(function, MethodType):
        return _references(function.__func__) | _attributes(function.__self__)
    if not isinstance(function, FunctionType):
        return _attributes(function)
    code = function.__code__
    visible = {name: function.__globals__.get(name) for name in code.co_names}
    visible |= closure_of(function)
    references = {name: value for name, value in visible.items() if value is not None}
    return references | {"code": code, "defaults": (function.__defaults__, function.__kwdefaults__)}


def _attributes(owner: Any) -> dict[str, Any]:
    """Those of an object that is called, or whose method is, with a module's own tensors."""
    attributes = getattr(owner, "__dict__", {})
    public = {name: value for name, value in attributes.items() if not name.startswith("_")}
    if isinstance(owner, nn.Module):
        public |= dict(owner.named_parameters(recurse=False))
    return public


def _summary(value: Any, depth: int) -> object:
    """A description of `value` that is the same in any process and on any device."""
    if isinstance(value, bool | int | float | str | bytes | np.generic | None):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        value = torch.tensor(value)
    if isinstance(value, Tensor) and not value.is_meta and value.layout == torch.strided:
        # Computed values, such as rotary frequencies, differ in their last bits, so round them.
        data = value.detach().to(torch.bfloat16) if value.is_floating_point() else value
        raw = data.cpu().contiguous().flatten().view(torch.uint8).numpy()
        return list(value.shape), hashlib.sha256(raw.data).hexdigest()
    if isinstance(value, CodeType):
        constants = [_summary(constant, depth) for constant in value.co_consts]
        return value.co_code, value.co_names, constants
    if depth and isinstance(value, list | tuple):
        return [_summary(part, depth - 1) for part in value]
    if depth and isinstance(value, Mapping):
        return sorted(repr(_summary(pair, depth)) for pair in value.items())
    if depth and isinstance(value, FunctionType | partial):
        return _summary(_references(value), min(depth, 2) - 1)
    return type(value).__name__
