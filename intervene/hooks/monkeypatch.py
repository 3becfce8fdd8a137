"""Temporarily replacing a method of some modules, for what a forward hook cannot do."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from functools import partial, update_wrapper
from typing import Any, NamedTuple

from torch import nn

# An override is called as `override(original_method, *args, **kwargs)`.
Override = Callable[..., Any]


class _Patch(NamedTuple):
    """One replaced method, shared by all open blocks, so that they may end in any order."""

    instance_attribute: Any  # accelerate keeps its own `forward` there, which has to come back
    overrides: list[tuple[Override, Callable[[], bool]]]


_LOCK = threading.Lock()
_PATCHES: dict[tuple[nn.Module, str], _Patch] = {}


@contextlib.contextmanager
def overridden(
    overrides: Mapping[nn.Module, Override],
    method: str = "forward",
    is_active: Callable[[], bool] | None = None,
) -> Iterator[None]:
    """Send calls of each module's `method` to its override, within the block.

    The modules' hooks still fire. Where blocks nest, the inner override wraps the outer one.

    Args:
        overrides: The override for each module.
        method: The name of the method to replace.
        is_active: Says at each call whether the overrides apply. By default they apply only in the
            thread that entered the block.
    """
    thread = threading.get_ident()
    pairs = list(overrides.items())
    is_active = is_active or (lambda: threading.get_ident() == thread)
    with _LOCK:
        for module, override in pairs:
            key = (module, method)
            if key not in _PATCHES:
                original = getattr(module, method)
                _PATCHES[key] = _Patch(vars(module).get(method), [])
                dispatch = partial(_dispatch, key, original)
                # `forward` is replaced at every training step, where this would be too slow.
                if method != "forward":
                    update_wrapper(dispatch, original)
                vars(module)[method] = dispatch
            _PATCHES[key].overrides.append((override, is_active))
    try:
        yield
    finally:
        with _LOCK:
            for module, override in pairs:
                patch = _PATCHES[module, method]
                patch.overrides.remove((override, is_active))
                if not patch.overrides:
                    del _PATCHES[module, method]
                    vars(module).pop(method, None)
                    if patch.instance_attribute is not None:
                        vars(module)[method] = patch.instance_attribute


def without_overrides(module: nn.Module, attributes: Mapping[str, Any]) -> dict[str, Any]:
    """The `attributes` of `module` as they would be with none of its methods replaced."""
    kept = dict(attributes)
    with _LOCK:
        for (owner, method), patch in _PATCHES.items():
            if owner is module:
                kept.pop(method, None)
                if patch.instance_attribute is not None:
                    kept[method] = patch.instance_attribute
    return kept


def _dispatch(key: tuple[nn.Module, str], call: Override, /, *args: Any, **kwargs: Any) -> Any:
    patch = _PATCHES.get(key)  # a deep copy of a patched module has none
    overrides = list(patch.overrides) if patch else []
    for override, is_active in overrides:
        if is_active():
            call = partial(override, call)
    return call(*args, **kwargs)
