"""The values that a variable takes in examples, and when two values are the same one."""

import copy
import dataclasses
import enum
import inspect
import math
from collections.abc import Hashable, Iterable, Mapping
from functools import partial
from numbers import Number
from typing import Any

import numpy as np

from intervene.data.examples import Example
from intervene.errors import InputError
from intervene.inputs.batch import Batch
from intervene.utils.activations import Ints
from intervene.utils.indexing import to_python


def value_key(value: Any, *, by_identity: bool = False) -> Hashable:
    """A key for a dict or a set, which is the same for equal values.

    1 and 1.0 are one value, and so are a tensor, an array, a list and a tuple of equal numbers.
    Every NaN becomes `math.nan`, which a container finds by identity. A batch's spans are ignored.

    Args:
        by_identity: Whether to accept an object that equals only itself.
    """
    if type(value) in (str, int, bool) or value is None:
        return value  # type: ignore[no-any-return]
    key = partial(value_key, by_identity=by_identity)
    if isinstance(value, enum.Enum | type) or inspect.isroutine(value):
        return value
    plain = to_python(value)
    if type(plain) is not type(value):
        return key(plain)
    if isinstance(value, float | Number):
        return value if value == value else math.nan
    if isinstance(value, list | tuple):
        return tuple(map(key, value))
    if isinstance(value, Batch):
        return key(value.inputs)
    if isinstance(value, Mapping):
        return frozenset((name, key(item)) for name, item in value.items())
    if isinstance(value, set | frozenset):
        return frozenset(map(key, value))
    if all("__eq__" not in vars(cls) for cls in type(value).__mro__[:-1]):
        if not by_identity:
            raise InputError(
                f"A {type(value).__name__} cannot be compared by its value: {value!r:.60}. Use "
                "numbers, text, tensors, containers of those, or a dataclass."
            )
    elif dataclasses.is_dataclass(value):
        # Its fields become keys too, since a tensor among them has no plain equality.
        value = copy.copy(value)
        for field in dataclasses.fields(value):
            if field.compare:
                object.__setattr__(value, field.name, key(getattr(value, field.name)))
    return value if isinstance(value, Hashable) else _Unhashable(value)


@dataclasses.dataclass(frozen=True)
class _Unhashable:
    """A key for an object that has equality but no hash."""

    value: Any

    def __hash__(self) -> int:
        if dataclasses.is_dataclass(self.value):
            fields = [field for field in dataclasses.fields(self.value) if field.compare]
            return hash(tuple(getattr(self.value, field.name) for field in fields))
        return hash(type(self.value))

    def __repr__(self) -> str:
        return repr(self.value)


def same_value(first: Any, second: Any) -> bool:
    """Whether the two have one key."""
    return [value_key(first)] == [value_key(second)]  # in a list, math.nan equals itself


def numbered(values: Iterable[Any]) -> tuple[list[Hashable], Ints]:
    """The keys of the distinct values in order of appearance, and each value's place among them."""
    places: dict[Hashable, int] = {}
    numbers = [
        places.setdefault(value_key(value, by_identity=True), len(places)) for value in values
    ]
    return list(places), np.array(numbers, dtype=np.int64)


@dataclasses.dataclass(frozen=True, eq=False)
class Values:
    """The values of one variable, in the examples that swap it.

    Attributes:
        classes: `[2, examples]`: a number for the base's value and for the source's. The numbers
            count from 0, in order of appearance.
        are_labels: Whether the examples give no values, so that `base_label` and `label` stand in.
    """

    classes: Ints
    are_labels: bool


def info_keys(variable: str) -> tuple[str, str]:
    """The keys of an example's `info` that hold a variable's value in the base and the source."""
    return variable, f"source_{variable}"


def info_in_words(variable: str) -> str:
    """How a message describes the `info` that gives a variable's values."""
    base_key, source_key = info_keys(variable)
    return f"info={{{base_key!r}: the base's value, {source_key!r}: the source's}}"


def values_in_info(example: Example, variable: str) -> tuple[Any, Any] | None:
    """A variable's value in the base and in the source, if the example's `info` has both."""
    base_key, source_key = info_keys(variable)
    if base_key in example.info and source_key in example.info:
        return example.info[base_key], example.info[source_key]
    return None


def read_values(examples: Iterable[Example], variable: str) -> Values:
    """The values from each training example's `info`, or from the labels if none has any."""
    keys = info_keys(variable)
    base_key, source_key = keys
    swapping = {
        index: example for index, example in enumerate(examples) if variable in example.sources
    }
    are_labels = not any(key in example.info for example in swapping.values() for key in keys)
    bases, sources = [], []
    for index, example in swapping.items():
        values = values_in_info(example, variable)
        if values is not None:
            bases.append(values[0])
            sources.append(values[1])
        elif are_labels and example.base_label is not None and len(example.sources) == 1:
            bases.append(example.base_label)
            sources.append(example.label)
        else:
            name = example.origin or f"train[{index}]"
            raise InputError(
                f"This method needs the value of {variable!r} in the base and the source of "
                f"{name}. Give info={{{base_key!r}: ..., {source_key!r}: ...}}, or if the labels "
                "are the values, a base_label and one source."
            )
    distinct, classes = numbered(bases + sources)
    if len(distinct) == len(classes):
        # No two values are equal, perhaps because they are objects that have no equality. If so,
        # this raises the error that says so.
        value_key(distinct)
    return Values(classes.reshape(2, -1), are_labels)
