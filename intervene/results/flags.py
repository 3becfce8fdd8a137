"""Reasons to doubt a result."""

import textwrap
from typing import Self


class Flag(str):
    """A concern in plain words. It is a string, with a name by which a program can know it.

    Attributes:
        name: Such as `"divergence"`. It is empty for a flag from a file that has only the text.
        variable: The one of several variables that it is about, if any.
    """

    name: str
    variable: str | None

    def __new__(cls, text: str, name: str = "", variable: str | None = None) -> Self:
        flag = super().__new__(cls, text)
        flag.name, flag.variable = name, variable
        return flag


class Flags(list[Flag]):
    """A list of flags, in which `in` also finds a flag by its name."""

    def __contains__(self, wanted: object) -> bool:
        return any(wanted in (flag, flag.name) for flag in self)


def wrapped(paragraph: str) -> str:
    """A paragraph of a printed result, with its later lines indented."""
    return textwrap.fill(
        paragraph, 100, subsequent_indent="  ", break_on_hyphens=False, break_long_words=False
    )


def printed_flag(flag: str) -> str:
    """A flag as every printed result shows it."""
    return wrapped(f"! {flag}")
