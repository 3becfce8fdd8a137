"""All that some objects hold and refer to, in a short form that is the same in any process.

An object counts with what pickling it would save. A user's function counts with its code, defaults,
closure and globals, and a user's class with its methods. Installed code goes by its name.
"""

import contextlib
import copyreg
import dis
import hashlib
import inspect
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

# For each named part: a digest, and then any summary of its floating-point tensors.
Contents = dict[str, list[Any]]

# These say where an object is from or how it has been used, and change no result.
_IGNORED = frozenset(["_made_for", "_abc_impl", "_is_hf_initialized", "_hf_hook", "_old_forward"])
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_DEEPEST, _DEEPEST_NAMED, _MOST_NAMED = 60, 8, 256
_ROUNDING = 1e-5  # of a tensor's norm
_PROJECTIONS, _ROW, _ROWS_AT_ONCE = 4, 1021, 1024


def contents_of(objects: Mapping[str, object], known: Mapping[int, str] | None = None) -> Contents:
    """The parts of `objects`, by names such as `metric.function.k`.

    Args:
        known: Names, by id, for the objects that are checked in another way.
    """
    reader = _Reader(known or {})
    for name, value in objects.items():
        reader.read(value, name, 0)
    return {
        name: [digest.hexdigest()[:16], *reader.sketches.get(name, np.zeros(0)).tolist()]
        for name, digest in reader.digests.items()
    }


def are_close(first: list[Any], second: list[Any]) -> bool:
    """Whether two parts differ at most as a computed tensor does from one machine to another."""
    if first[0] != second[0] or len(first) != len(second):
        return False
    return not first[1:] or np.allclose(first[1:], second[1:], rtol=0, atol=_ROUNDING * first[1])


def of_tokenizer(tokenizer: Any) -> str | None:
    """The digest of what ids mean as text. How a text is split shows in the examples' ids."""
    if not hasattr(tokenizer, "get_vocab"):
        return None
    special = [getattr(tokenizer, f"{name}_token_id", None) for name in ("eos", "unk", "mask")]
    vocabulary = sorted(tokenizer.get_vocab().items())
    return hashlib.sha256(ascii([vocabulary, special]).encode()).hexdigest()


def is_installed(module_name: str | None) -> bool:
    """Whether a Python module is from this library, the standard one or an installed package."""
    package = str(module_name).partition(".")[0]
    if package in ("intervene", "torch", "transformers") or package in sys.stdlib_module_names:
        return True
    file = str(getattr(sys.modules.get(package), "__file__", None))
    return package != "__main__" and ("site-packages" in file or "dist-packages" in file)


def attributes_of(module: nn.Module) -> dict[str, Any]:
    """A module's attributes and buffers, without the bookkeeping that every module has."""
    attributes = vars(module).items()
    return {k: x for k, x in attributes if k not in _OF_EVERY_MODULE | _IGNORED} | module._buffers


class _Reader:
    def __init__(self, known: Mapping[int, str]) -> None:
        self.digests: dict[str, Any] = {}
        self.sketches: dict[str, np.ndarray] = {}
        self._known, self._pieces = dict(known), Counter[str]()
        self._alive: list[object] = []  # so that no id is used again

    def read(self, value: Any, name: str, depth: int) -> None:
        """Add `value` to the part `name`, and what it holds to parts that are named after it."""
        if isinstance(value, np.generic | np.ndarray):
            is_array = value.ndim and value.dtype.kind in "biuf"
            value = torch.tensor(value.copy()) if is_array else value.tolist()
        if type(value) in (bool, int, float, complex, str, bytes) or value is None:
            self._note(name, value)
        elif id(value) in self._known:
            self._note(name, ["the same as", self._known[id(value)]])
        elif isinstance(value, Tensor):
            self._read_tensor(value, name)
        elif isinstance(value, set | frozenset):
            self._note(name, sorted(str(contents_of({"": x}, self._known)) for x in value))
        elif depth < _DEEPEST:
            self._known[id(value)] = name
            self._read_parts(value, name, depth)
            if isinstance(value, tuple | list | dict):  # equal copies count as one that is shared
                del self._known[id(value)]
            else:
                self._alive.append(value)

    def _read_parts(self, value: Any, name: str, depth: int) -> None:
        kind, parts = _parts(value)
        self._note(name, kind)
        # A list is one part, so that it may grow as a log does.
        is_named = depth < _DEEPEST_NAMED and len(parts) <= _MOST_NAMED and type(value) is not list
        if isinstance(value, dict) and is_named:
            self._note(f"{name}'s keys", [key for key, _ in parts])
        for key, part in parts:
            if is_named:
                self.read(part, name + key, depth + 1)
            else:
                self._note(name, key)
                self.read(part, name, max(depth + 1, _DEEPEST_NAMED))

    def _read_tensor(self, tensor: Tensor, name: str) -> None:
        self._note(name, [list(tensor.shape), tensor.dtype])
        if tensor.is_meta or not tensor.numel():
            return
        tensor = tensor.detach().to_dense()
        flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).flatten()
        for piece in flat.split(_ROW * _ROWS_AT_ONCE):
            if not piece.is_floating_point():
                self.digests[name].update(piece.cpu().numpy().tobytes())
                continue
            values = piece.cpu().double().numpy()
            if not (is_finite := np.isfinite(values)).all():
                self._note(name, [np.flatnonzero(~is_finite).tolist(), values[~is_finite].tolist()])
            # Each piece has a weight of its own, so that their order counts.
            self._pieces[name] += 1
            sketch = (2 + np.cos(self._pieces[name] ** 2)) * _sketch(np.where(is_finite, values, 0))
            self.sketches[name] = self.sketches.get(name, 0) + sketch

    def _note(self, name: str, fact: object) -> None:
        self.digests.setdefault(name, hashlib.sha256()).update(f"{fact!a};".encode())


def _sketch(values: np.ndarray) -> np.ndarray:
    """The norm of `values`, and a few fixed projections of them."""
    width = min(len(values), _ROW)
    rows = np.pad(values, (0, -len(values) % width)).reshape(-1, width)
    folded = np.cos(np.arange(len(rows)) ** 2) @ rows
    directions = np.cos(np.outer(np.arange(1, width + 1) ** 2, np.arange(1, _PROJECTIONS + 1)))
    return np.append(np.linalg.norm(values), folded @ directions)


def _parts(value: Any) -> tuple[object, list[tuple[str, Any]]]:
    """What `value` is, and what it holds, each with the ending that it adds to a name."""
    if type(value) in (list, tuple):
        return type(value).__name__, [(f"[{at}]", part) for at, part in enumerate(value)]
    if type(value) is dict:
        if all(isinstance(key, str) for key in value):
            return "dict", [(f"[{key!r}]", part) for key, part in value.items()]
        return "dict", [("", list(value.items()))]
    if isinstance(value, torch.device):  # where things are changes no result
        return "device", []
    if isinstance(value, ModuleType):
        return value.__name__, []
    if isinstance(value, CodeType):
        return (value.co_code, value.co_names), [("", list(value.co_consts))]
    if isinstance(value, MethodType):
        return "method", [("", value.__func__), (".self", value.__self__)]
    if isinstance(value, partial):
        return "partial", [("", value.func), (".args", value.args), *_dotted(value.keywords)]
    if isinstance(value, property):
        return "property", [("", value.fget)]
    if isinstance(value, FunctionType):
        return _parts_of_function(value)
    if isinstance(value, type):
        return _parts_of_class(value)
    if hasattr(type(value), "get_vocab"):
        return of_tokenizer(value), []
    return "object", [("", type(value)), *_state(value)]


def _parts_of_function(function: FunctionType) -> tuple[object, list[tuple[str, Any]]]:
    code, found = function.__code__, {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the variable has no value yet
            found[name] = cell.cell_contents
    if is_installed(module := function.__globals__.get("__name__")):
        name = f"{str(module).partition('.')[0]} {code.co_qualname}"
        return name, _dotted(found)
    for name in _names_in(code, "LOAD_GLOBAL"):
        if name in function.__globals__:
            found[name] = function.__globals__[name]
    for name in _names_in(code, "STORE_GLOBAL", "STORE_DEREF"):
        found.pop(name, None)  # the function changes it as it runs, as it would a counter
    attributes = dict.fromkeys(name for inner in _codes(code) for name in inner.co_names)
    for name, value in list(found.items()):
        if isinstance(value, ModuleType) and not is_installed(value.__name__):
            found |= {f"{name}.{x}": vars(value)[x] for x in attributes if x in vars(value)}
    found |= vars(function) | {"defaults": [function.__defaults__, function.__kwdefaults__]}
    return "function", [(".code", code), *_dotted(found)]


def _names_in(code: CodeType, *operations: str) -> list[str]:
    """The names on which `code` performs one of `operations`."""
    steps = [step for inner in _codes(code) for step in dis.get_instructions(inner)]
    return [step.argval for step in steps if step.opname in operations]


def _codes(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of the functions and comprehensions in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _parts_of_class(cls: type) -> tuple[object, list[tuple[str, Any]]]:
    if is_installed(cls.__module__):
        return cls.__qualname__, []
    members = {
        name: member
        for name, member in vars(cls).items()
        if isinstance(member, FunctionType) or not name.startswith("__")
    }
    for name, method in list(members.items()):
        if isinstance(method, FunctionType) and name != "__init__":
            for changed in _names_in(inspect.unwrap(method).__code__, "STORE_ATTR"):
                members.pop(changed, None)
    return "class", [("", list(cls.__bases__)), *_dotted(members)]


def _state(value: Any) -> list[tuple[str, Any]]:
    """What an object holds."""
    if isinstance(value, nn.Module):
        hooks = [*value._forward_pre_hooks.values(), *value._forward_hooks.values()]
        parts = attributes_of(value) | value._parameters | value._modules
        return _dotted(parts | {"hooks": hooks})
    if isinstance(value, staticmethod | classmethod) or hasattr(type(value), "cache_info"):
        return [("", value.__wrapped__)]
    try:
        reduce = copyreg.dispatch_table.get(type(value))
        saved: Any = reduce(value) if reduce else value.__reduce_ex__(4)
    except Exception:  # an object may refuse to be pickled in any way
        return _dotted(getattr(value, "__dict__", {}))
    if not isinstance(saved, tuple):
        return [("", saved)]
    padded: list[Any] = [*saved, None, None, None]
    arguments, state, items, pairs = padded[1:5]
    rest = [*arguments, *(items or ()), *(pairs or ())]
    return [("", rest), *(_dotted(state) if type(state) is dict else [("", [state])])]


def _dotted(values: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return [(f".{name}", value) for name, value in values.items() if name not in _IGNORED]
