"""The exceptions that the library raises, and a helper for their messages."""

import difflib
from collections.abc import Iterable


class InterveneError(ValueError):
    """The base of every error that this library raises."""


class SiteError(InterveneError):
    """A site is malformed, is not in the model, or does not fit the activation found there."""


class InputError(InterveneError):
    """An input, span, example, label or option cannot be used."""


class StorageError(InterveneError):
    """A save is missing, truncated, altered or too new, or a value cannot be saved."""


class ModelMismatchError(InterveneError):
    """An alignment or a saved edit was made for a model of another shape."""


def suggest(name: object, known: Iterable[str]) -> str:
    """A sentence that names the nearest of `known`, or lists them when none is near."""
    names = list(known)
    if near := difflib.get_close_matches(str(name), names, n=3):
        return f"Did you mean {' or '.join(map(repr, near))}?"
    if not names:
        return "There are none."
    more = f" and {len(names) - 10} more" if len(names) > 10 else ""
    return f"Choose from {', '.join(map(repr, names[:10]))}{more}."
