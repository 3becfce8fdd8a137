"""The axes of a grid of sites, from a user's arguments."""

import logging
from collections.abc import Iterable
from typing import Any

from intervene.architectures import Architecture
from intervene.errors import Argument, InputError
from intervene.sites import Site
from intervene.utils.indexing import to_python, whole_number
from intervene.utils.warn import warn


def listed(axis: Any, name: str) -> list[Any]:
    """The values of one axis. A single value stands for a list of one."""
    axis = to_python(axis)
    is_several = isinstance(axis, Iterable) and not isinstance(axis, str)
    values = list(axis) if is_several else [axis]
    if not values:
        raise InputError(f"{name} is empty.")
    for index, value in enumerate(values):
        if value in values[:index]:
            raise InputError(Argument(name), f" has {value!r} twice.")
    return values


def layers_of(
    architecture: Architecture, component: str, requested: Any, stack: str | None = None
) -> list[int | None]:
    """The layers `requested`, counted from 0, or else all that have `component`."""
    if component in ("embedding_output", "connector_output", "logits"):
        return [None]
    count = architecture.depth(Site(component, stack=stack))
    if requested is None:
        sites = [Site(component, layer=layer, stack=stack) for layer in range(count)]
        # If no layer has the component, locating it in layer 0 raises the error that says why.
        requested = [site.layer for site in sites if architecture.has(site)] or [0]
        lacking = [str(site.layer) for site in sites if not architecture.has(site)]
        if 0 < len(lacking) < count:
            logging.getLogger("intervene").warning(
                "Skipping the layers that have no %s: %s.", component, ", ".join(lacking)
            )
    layers = [whole_number(layer, "Each of layers") for layer in listed(requested, "layers")]
    for layer in layers:
        architecture.locate(Site(component, layer=layer, stack=stack))
    return listed([layer % count for layer in layers], "layers")


def layers_of_one(
    architecture: Architecture, component: str, requested: Any, stack: str | None = None
) -> list[int | None]:
    """`layers_of`, with a warning if layers are requested for a component that is in none."""
    layers = layers_of(architecture, component, requested, stack)
    if requested is not None and layers == [None]:
        warn(f"layers= has no effect: {component} is in no layer.")
    return layers


def label_of(selector: object) -> str:
    """A selection of tokens or heads, for the axis of a plot."""
    if isinstance(selector, slice):
        ends = [selector.start, selector.stop]
        if selector.step:
            ends.append(selector.step)
        return ":".join("" if end is None else str(end) for end in ends)
    if isinstance(selector, tuple):
        return ", ".join(map(str, selector))
    return "all" if selector is None else str(selector)
