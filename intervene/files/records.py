"""A table's rows, as they are written in a file, a data frame or a data set."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from intervene.errors import InputError

MOST_TITLE_ROWS = 50


class JSONNumber(str):
    """A number in a JSON file, as it is written there."""


class FormattedNumber(str):
    """A number in a workbook, whose cell may show it otherwise, as 0.5 can be shown as 50%."""


@dataclass
class Records:
    """A table.

    Attributes:
        name: What messages call it.
        header: The names of its columns, as written.
        rows: For each row that is not empty, what messages call it, and a value for each column.
        notes: What a user should know of how it was read.
        why_empty: For messages, why a cell may be empty though the user wrote something in it.
    """

    name: str
    header: list[str]
    rows: list[tuple[str, list[Any]]]
    notes: list[str] = field(default_factory=list)
    why_empty: str = ""


def column_key(column: str) -> str:
    """A column's name, normalised so that letter case and spacing do not matter."""
    return re.sub(r"[\s_-]+", "_", column.strip("\ufeff").strip()).casefold()


def is_empty(value: Any) -> bool:
    """Whether a cell has nothing in it."""
    return value is None or (isinstance(value, str) and not value.strip())


def text_of(value: object) -> str:
    """A cell as text. A whole float loses its point: pandas makes 6.0 of 6 beside an empty cell."""
    return np.format_float_positional(value, trim="-") if isinstance(value, float) else str(value)


def table_of(name: str, header: list[str], rows: Iterable[tuple[str, Sequence[Any]]]) -> Records:
    """A table of the `rows` that are not empty, in Python's own types."""
    plain = ((where, [*map(python_value, cells)]) for where, cells in rows)
    return Records(name, header, [row for row in plain if not all(map(is_empty, row[1]))])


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
    header: dict[str, str] = {}
    rows = []
    for where, record in objects:
        if not isinstance(record, Mapping):
            raise InputError(f"{where} must map columns to values, but is {record!r:.60}.")
        keys = [column_key(str(column)) for column in record]
        if len({*keys}) < len(keys):
            raise InputError(f"{where} has a column twice, in other letter case or spacing.")
        for key, column in zip(keys, record, strict=True):
            header.setdefault(key, str(column))
        rows.append((where, dict(zip(keys, record.values(), strict=True))))
    return table_of(name, [*header.values()], ((w, [*map(x.get, header)]) for w, x in rows))
