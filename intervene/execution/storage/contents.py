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

from intervene.architectures.sharding import whole_tensor

# Each named part has a digest, and then any summary of its floating-point tensors.
Contents = dict[str, list[Any]]

# These say where an object is from or how it has been used, and change no result.
_IGNORED = frozenset(["_made_for", "_abc_impl", "_is_hf_initialized", "_hf_hook", "_old_forward"])
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
# Objects are read to this depth.
_DEEPEST = 60
# A part has a name of its own only to this depth, and among at most this many parts.
_DEEPEST_NAMED = 8
_MOST_NAMED = 256
# Two summaries of a tensor may differ by this share of its norm.
_ROUNDING = 1e-5
# A summary folds a tensor into rows of this length, and takes this many projections of their sum.
_ROW = 1021
_PROJECTIONS = 4
_ROWS_AT_ONCE = 1024


def contents_of(objects: Mapping[str, object], known: Mapping[int, str] | None = None) -> Contents:
    """The parts of `objects`, by names such as `metric.function.k`.

    Args:
        known: Names, by id, for the objects that are checked in another way.
    """
    reader = _Reader(known or {})
    for name, value in objects.items():
        reader.read(value, name, 0)
    contents = {}
    for name, digest in reader.digests.items():
        sketch = reader.sketches[name].tolist() if name in reader.sketches else []
        contents[name] = [digest.hexdigest()[:16], *sketch]
    return contents


def are_close(first: list[Any], second: list[Any]) -> bool:
    """Whether two parts differ at most as a computed tensor does from one machine to another."""
    first_digest, *first_sketch = first
    second_digest, *second_sketch = second
    if first_digest != second_digest or len(first_sketch) != len(second_sketch):
        return False
    if not first_sketch:
        return True
    norm = first_sketch[0]
    return np.allclose(first_sketch, second_sketch, rtol=0, atol=_ROUNDING * norm)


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
    left_out = _OF_EVERY_MODULE | _IGNORED
    attributes = {name: value for name, value in vars(module).items() if name not in left_out}
    return attributes | module._buffers


def closure_of(function: FunctionType) -> dict[str, Any]:
    """The variables that `function` takes from enclosing functions, with their values."""
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            values[name] = cell.cell_contents
    return values


class _Reader:
    """Walks through objects, and adds what it meets to the digest and the sketch of each part."""

    def __init__(self, known: Mapping[int, str]) -> None:
        self.digests: dict[str, Any] = {}
        self.sketches: dict[str, np.ndarray] = {}
        self._known = dict(known)
        self._pieces: Counter[str] = Counter()
        # Objects that have been read are kept alive, so that no other gets the same id.
        self._alive: list[object] = []

    def read(self, value: Any, name: str, depth: int) -> None:
        """Add `value` to the part `name`, and what it holds to parts that are named after it."""
        if isinstance(value, np.generic | np.ndarray):
            is_array = value.ndim > 0 and value.dtype.kind in "biuf"
            value = torch.tensor(value.copy()) if is_array else value.tolist()
        if type(value) in (bool, int, float, complex, str, bytes) or value is None:
            self._note(name, value)
        elif id(value) in self._known:
            self._note(name, ["the same as", self._known[id(value)]])
        elif isinstance(value, Tensor):
            self._read_tensor(value, name)
        elif isinstance(value, set | frozenset):
            members = [str(contents_of({"": member}, self._known)) for member in value]
            self._note(name, sorted(members))
        elif depth < _DEEPEST:
            self._known[id(value)] = name
            self._read_parts(value, name, depth)
            if isinstance(value, tuple | list | dict):
                # A container that is shared must count the same as equal copies of it.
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
        tensor = whole_tensor(tensor.detach()).to_dense()
        flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).flatten()
        for piece in flat.split(_ROW * _ROWS_AT_ONCE):
            if not piece.is_floating_point():
                self.digests[name].update(piece.cpu().numpy().tobytes())
                continue
            values = piece.cpu().double().numpy()
            is_finite = np.isfinite(values)
            if not is_finite.all():
                self._note(name, [np.flatnonzero(~is_finite).tolist(), values[~is_finite].tolist()])
            # Each piece has a weight of its own, so that their order counts.
            self._pieces[name] += 1
            weight = 2 + np.cos(self._pieces[name] ** 2)
            sketch = weight * _sketch(np.where(is_finite, values, 0))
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
        return type(value).__name__, [(f"[{index}]", part) for index, part in enumerate(value)]
    if type(value) is dict:
        if all(isinstance(key, str) for key in value):
            return "dict", [(f"[{key!r}]", part) for key, part in value.items()]
        return "dict", [("", list(value.items()))]
    if isinstance(value, torch.device):  # Placement changes no result.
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
    code = function.__code__
    references = closure_of(function)
    module_name = function.__globals__.get("__name__")
    if is_installed(module_name):
        package = str(module_name).partition(".")[0]
        return f"{package} {code.co_qualname}", _dotted(references)
    for name in _names_in(code, "LOAD_GLOBAL"):
        if name in function.__globals__:
            references[name] = function.__globals__[name]
    # A value that the function changes as it runs, such as a counter, does not count.
    for name in _names_in(code, "STORE_GLOBAL", "STORE_DEREF"):
        references.pop(name, None)
    # Of a user's Python module, the members count that the code names.
    attributes = dict.fromkeys(name for inner in _codes(code) for name in inner.co_names)
    for name, value in list(references.items()):
        if isinstance(value, ModuleType) and not is_installed(value.__name__):
            for attribute in attributes:
                if attribute in vars(value):
                    references[f"{name}.{attribute}"] = vars(value)[attribute]
    references |= vars(function)
    references["defaults"] = [function.__defaults__, function.__kwdefaults__]
    return "function", [(".code", code), *_dotted(references)]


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
    # An attribute that a method changes as it runs does not count.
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
    except Exception:  # An object may refuse to be pickled in any way.
        return _dotted(getattr(value, "__dict__", {}))
    if not isinstance(saved, tuple):
        return [("", saved)]
    # Of what `__reduce_ex__` gives, the last three entries are optional.
    padded: list[Any] = [*saved, None, None, None]
    arguments, state, items, pairs = padded[1:5]
    unnamed = [*arguments, *(items or ()), *(pairs or ())]
    if type(state) is dict:
        return [("", unnamed), *_dotted(state)]
    return [("", unnamed), ("", [state])]


def _dotted(values: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """`values` as parts whose names end in a dot and their key."""
    return [(f".{name}", value) for name, value in values.items() if name not in _IGNORED]
