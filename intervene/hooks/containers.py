"""Finding the tensor in a module's arguments or result, and putting another in its place."""

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any

from torch import Tensor, nn

from intervene.errors import SiteError, error_context
from intervene.inputs.arguments import Arguments

Change = Callable[[Tensor], Tensor]


def change_output(output: Any, key: int | str | None, change: Change) -> Any:
    """`output` with `change` applied to one tensor. The container is copied, never altered."""
    if isinstance(output, Tensor) and key is None:
        return change(output)
    entries = entries_of(output)
    key = _output_key(output, key)
    old = entries[key]
    entries[key] = change(old)
    if entries[key] is old:
        return output
    if isinstance(output, MutableMapping | list):
        changed: Any = copy.copy(output)
        changed[key] = entries[key]
        return changed
    if isinstance(output, Mapping):
        return entries
    return same_kind_of_sequence(output, entries.values())


def same_kind_of_sequence(like: Any, entries: Iterable[Any]) -> Any:
    """`entries` in a list, a tuple or a named tuple of the same class as `like`."""
    if hasattr(like, "_make"):
        return like._make(entries)
    return type(like)(entries)


def entries_of(output: Any) -> dict[Any, Any]:
    """The entries of a mapping, a tuple or a list, by key or index. Anything else has none."""
    if isinstance(output, Mapping):
        return dict(output)
    return dict(enumerate(output)) if isinstance(output, tuple | list) else {}


def change_logits(output: Any, change: Change) -> Any:
    """A model's output with `change` applied to its logits."""
    entries = entries_of(output)
    tensors = {key: entry for key, entry in entries.items() if isinstance(entry, Tensor)}
    key: int | str | None = next((key for key, entry in tensors.items() if entry.ndim), None)
    if isinstance(output, Mapping):
        key = "logits"
    elif "logits" in getattr(output, "_fields", ()):
        key = output._fields.index("logits")
    changed = change_output(output, key, change)
    # In a tuple, a Hugging Face model puts its loss first.
    has_loss = "loss" in tensors or (0 in tensors and not tensors[0].ndim)
    if changed is not output and has_loss:
        raise SiteError(
            "the model has already computed its loss, from the unedited logits. Leave labels= out, "
            "and compute the loss from the logits that it returns."
        )
    return changed


def logits_of(output: Any) -> Tensor:
    """A model's `logits` entry, or else its first tensor."""
    logits = getattr(output, "logits", None)
    if isinstance(logits, Tensor):
        return logits
    key = "logits" if isinstance(output, Mapping) and "logits" in output else None
    with error_context("The logits"):
        return tensor_in(output, key)


def tensor_in(output: Any, key: int | str | None = None) -> Tensor:
    """The tensor at `key` in a module's result, or else its first."""
    if isinstance(output, Tensor) and key is None:
        return output
    tensor: Tensor = entries_of(output)[_output_key(output, key)]
    return tensor


def _output_key(output: Any, key: int | str | None) -> int | str:
    return _tensor_key(entries_of(output), key, f"the module's result (a {type(output).__name__})")


def change_input(
    module: nn.Module, arguments: Arguments, key: int | str | None, change: Change
) -> Arguments:
    """`arguments` with `change` applied to one tensor, whether it is passed by position or name."""
    args, kwargs = arguments
    if key is None and args and isinstance(args[0], Tensor):
        return (change(args[0]), *args[1:]), kwargs
    names = _parameter_names(module)
    # In the signature's order, so that the result does not depend on how the caller wrote the call.
    entries: dict[Any, Any] = dict(enumerate(args))
    entries |= {name: kwargs[name] for name in names if name in kwargs} | kwargs
    if isinstance(key, int) and len(args) <= key < len(names):
        key = names[key]
    elif isinstance(key, str) and key in names[: len(args)]:
        key = names.index(key)
    key = _tensor_key(entries, key, "the module's arguments")
    if isinstance(key, int):
        return (*args[:key], change(args[key]), *args[key + 1 :]), kwargs
    return args, {**kwargs, key: change(kwargs[key])}


def _parameter_names(module: nn.Module) -> list[str]:
    parameters = inspect.signature(module.forward).parameters.values()
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return [parameter.name for parameter in parameters if parameter.kind not in variadic]


def _tensor_key(entries: dict[Any, Any], key: int | str | None, what: str) -> int | str:
    """`key` if it holds a tensor, or the first key that does if it is `None`."""
    tensors: list[int | str] = [
        name for name, value in entries.items() if isinstance(value, Tensor)
    ]
    if key in tensors:
        return tensors[tensors.index(key)]
    if key is None and tensors:
        return tensors[0]
    where = "" if key is None else f" at key={key!r}"
    others = f"Tensors are at {tensors}." if tensors else "Choose another key=, side= or module."
    raise SiteError(f"there is no tensor{where} in {what}. {others}")
