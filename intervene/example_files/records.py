"""A table's rows, as they are written in a file, a data frame or a data set."""

import functools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Number
from pathlib import Path
from typing import Any

import numpy as np

from intervene.errors import InputError

MOST_TITLE_ROWS = 50
MOST_BYTES = 100_000_000
BYTES_PER_VALUE = 8  # what a value of a workbook or a Parquet file counts for, besides its text


@dataclass
class SizeLimit:
    """Adds up what the file `name` unpacks to, and raises as soon as that is too much."""

    name: str
    total: int = 0

    def add(self, size: int) -> None:
        """Count `size` more bytes."""
        self.total += size
        if self.total > MOST_BYTES:
            raise InputError(
                f"{self.name} is over the limit of {MOST_BYTES / 1e6:.0f} MB, which counts a file "
                "as it is unpacked. Use fewer rows or columns."
            )


class Cells(dict[int, Any]):
    """A row's values by the index of their column. An empty cell takes no room, and is `None`."""

    def __missing__(self, column: int) -> None:
        return None


class JSONNumber(str):
    """A number in a JSON file, as it is written there."""


class FormattedNumber(str):
    """A number in a workbook, whose cell may show it otherwise, as 0.5 can be shown as 50%.

    Attributes:
        shown: The text that the cell shows, or `None` if its format is not a simple one.
    """

    shown: str | None


@dataclass
class Records:
    """A table.

    Attributes:
        name: What messages call it.
        header: The names of its columns, as written.
        rows: For each row that is not empty, what messages call it, and its cells.
        notes: What a user should know of how it was read.
        why_empty: For messages, why a cell may be empty though the user wrote something in it.
        can_hold_lists: Whether the format has lists, so that text in brackets is only text.
        folder: Where the paths in its cells start from.
    """

    name: str
    header: list[str]
    rows: list[tuple[str, Cells]]
    notes: list[str] = field(default_factory=list)
    why_empty: str = ""
    can_hold_lists: bool = False
    folder: Path = Path()


def column_key(column: str) -> str:
    """A column's name, normalised so that letter case and spacing do not matter."""
    return re.sub(r"[\s_-]+", "_", column.strip("\ufeff").strip()).casefold()


def is_empty(value: Any) -> bool:
    """Whether a cell has nothing in it."""
    return value is None or (isinstance(value, str) and not value.strip())


def is_answer(entry: object) -> bool:
    """Whether an entry of a list can be an answer: a number, or text that is not blank."""
    return isinstance(entry, str | Number) and not is_empty(entry)


def text_of(value: object) -> str:
    """A cell as text. A whole float loses its point: pandas makes 6.0 of 6 beside an empty cell."""
    return np.format_float_positional(value, trim="-") if isinstance(value, float) else str(value)


def table_of(
    name: str, header: list[str], rows: Iterable[tuple[str, Iterable[tuple[int, Any]]]]
) -> Records:
    """A table of the `rows` that are not empty. Each gives its values with their columns' index."""
    records = Records(name, header, [])
    for where, values in rows:
        plain = ((column, python_value(value)) for column, value in values)
        if cells := Cells((column, value) for column, value in plain if not is_empty(value)):
            records.rows.append((where, cells))
    return records


def python_value(value: Any) -> Any:
    """A cell in Python's own types, with None for a missing value."""
    if isinstance(value, np.floating):
        value = float(str(value))  # so that float32's 0.1 does not become 0.10000000149
    elif hasattr(value, "tolist"):
        value = value.tolist()
    # NaN, NaT and pandas.NA do not equal themselves.
    return value if (value == value) is True else None


def read_objects(name: str, objects: Iterable[tuple[str, Any]]) -> Records:
    """A table of dicts, each with what messages call it."""
    header: list[str] = []
    index_of: dict[str, int] = {}

    @functools.cache
    def index(column: str) -> int:
        place = index_of.setdefault(column_key(column), len(header))
        if place == len(header):
            header.append(column)
        return place

    rows = []
    for where, record in objects:
        if not isinstance(record, Mapping):
            raise InputError(f"{where} must map columns to values, but is {record!r:.60}.")
        values = {index(str(column)): value for column, value in record.items()}
        if len(values) < len(record):
            raise InputError(f"{where} has a column twice, in other letter case or spacing.")
        rows.append((where, values.items()))
    records = table_of(name, header, rows)
    records.can_hold_lists = True
    return records
