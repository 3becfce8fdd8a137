"""Columns that the rows of several results share."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from intervene.sites import Site

_PREFIXES = ("", "val_", "train_", "random_", "final_")


def value_keys_as(name: str, variables: Iterable[str] = ()) -> dict[str, str]:
    """What each key that holds the first metric becomes, with `name` in place of `value`."""
    keys = {f"{prefix}value": f"{prefix}{name}" for prefix in _PREFIXES}
    return keys | {f"value_{variable}": f"{name}_{variable}" for variable in variables}


def renamed(row: Mapping[str, Any], keys: Mapping[str, str]) -> dict[str, Any]:
    """`row`, with each of `keys` replaced."""
    return {keys.get(key, key): value for key, value in row.items()}


def with_iia(row: Mapping[str, Any], metric: str, variables: Iterable[str] = ()) -> dict[str, Any]:
    """`row`, which for accuracy also has each of its values under a key with `iia`."""
    if metric != "accuracy":
        return dict(row)
    return renamed(row, value_keys_as("iia", variables)) | dict(row)


def shared_or_each(values: Sequence[Any]) -> Any:
    """The one value that all sites of a cell have, or else a tuple of their values."""
    return values[0] if all(value == values[0] for value in values) else tuple(values)


def site_columns(sites: Sequence[Site]) -> dict[str, Any]:
    """Where a cell of one or more sites is."""
    names = ("component", "layer", "token", "head")
    return {name: shared_or_each([getattr(site, name) for site in sites]) for name in names}
