"""The exceptions that the library raises, and the parts of their messages."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Argument:
    """An argument that a message names, perhaps with a value. The commands show it as a flag."""

    name: str
    value: object = None

    def __str__(self) -> str:
        return self.name if self.value is None else f"{self.name}={self.value!r}"


class PythonOnly(str):
    """A part of a message that applies only in Python. The commands leave it out."""


class InterveneError(ValueError):
    """The base of every error that this library raises.

    Args:
        parts: The pieces of the message, in order: text, and the arguments that it names.
    """

    def __init__(self, *parts: object) -> None:
        super().__init__("".join(map(str, parts)))
        self.parts = parts


class SiteError(InterveneError):
    """A site is malformed, is not in the model, or does not fit the activation found there."""


class InputError(InterveneError):
    """An input, span, example, label or option cannot be used."""


class JudgeError(InterveneError):
    """A judge has raised, or has given no number. The message says where the texts are kept."""


class StorageError(InterveneError):
    """A save is missing, truncated, altered or too new, or a value cannot be saved."""


class ModelMismatchError(InterveneError):
    """An alignment or a saved edit was made for a model of another shape."""


class ProcessError(InterveneError):
    """Another process of the same job has failed, or was killed."""


@contextlib.contextmanager
def error_context(label: object) -> Iterator[None]:
    """Put `label` in front of the library's errors from the block."""
    try:
        yield
    except InterveneError as error:
        error.args = (f"{label}: {error}",)
        error.parts = (f"{label}: ", *error.parts)
        raise


def suggest(name: object, known: Iterable[str]) -> str:
    """A sentence that names the nearest of `known`, or lists them when none is near."""
    names = list(known)
    longer = [known for known in names if known.startswith(f"{name}_")]
    if near := difflib.get_close_matches(str(name), names, n=3) or longer[:3]:
        return f"Did you mean {' or '.join(map(repr, near))}?"
    if not names:
        return "There are none."
    more = f" and {len(names) - 10} more" if len(names) > 10 else ""
    return f"Choose from {', '.join(map(repr, names[:10]))}{more}."
