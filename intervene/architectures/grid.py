"""The axes of a grid of sites, from a user's arguments."""

import warnings
from collections.abc import Iterable
from typing import Any

from intervene.architectures import Architecture
from intervene.errors import Argument, InputError
from intervene.sites import Site
from intervene.utils.indexing import whole_number


def listed(given: Any, name: str) -> list[Any]:
    """The values of one axis. A single value stands for a list of one."""
    given = given.tolist() if hasattr(given, "tolist") else given
    values = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not values:
        raise InputError(f"{name} is empty.")
    for index, value in enumerate(values):
        if value in values[:index]:
            raise InputError(Argument(name), f" has {value!r} twice.")
    return values


def layers_of(
    architecture: Architecture, component: str, given: Any, stack: str | None = None
) -> list[int | None]:
    """The layers `given`, counted from 0, or else all that have `component`."""
    if component in ("embedding_output", "logits"):
        return [None]
    count = architecture.depth(Site(component, stack=stack))
    if given is None:
        found = [n for n in range(count) if architecture.has(Site(component, layer=n, stack=stack))]
        given = found or [0]  # for the error that says why there is none
    layers = [whole_number(layer, "Each of layers") for layer in listed(given, "layers")]
    for layer in layers:
        architecture.locate(Site(component, layer=layer, stack=stack))
    return listed([layer % count for layer in layers], "layers")


def layers_of_one(
    architecture: Architecture, component: str, given: Any, stack: str | None = None
) -> list[int | None]:
    """The same where `given` is meant for `component` alone, which should then have layers."""
    layers = layers_of(architecture, component, given, stack)
    if given is not None and layers == [None]:
        warnings.warn(f"layers= has no effect: {component} is in no layer.", stacklevel=3)
    return layers


def label_of(selector: object) -> str:
    """A selection of tokens or heads, for the axis of a plot."""
    if isinstance(selector, slice):
        ends = [selector.start, selector.stop, *([selector.step] if selector.step else [])]
        return ":".join("" if end is None else str(end) for end in ends)
    if isinstance(selector, tuple):
        return ", ".join(map(str, selector))
    return "all" if selector is None else str(selector)
