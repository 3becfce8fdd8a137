"""Columns of plain text, from a table in any format."""

from collections.abc import Sequence
from pathlib import Path

from intervene.errors import InputError, suggest
from intervene.example_files.formats import read_records
from intervene.example_files.records import column_key, is_empty, text_of


def read_texts(
    file: Path, columns: Sequence[str], encoding: str | None, sheet: str | None
) -> tuple[list[tuple[str, ...]], list[str]]:
    """Each row's texts in `columns`, and notes on how the file was read."""
    records = read_records(file, columns, encoding, sheet)
    keys, places = [column_key(name) for name in records.header], []
    for name in columns:
        count = keys.count(column_key(name))
        if count > 1:
            raise InputError(f"{file} has {count} columns called {name!r}. Rename all but one.")
        if not count:
            raise InputError(f"{file} has no column {name!r}. {suggest(name, records.header)}")
        places.append(keys.index(column_key(name)))
    rows = []
    for where, cells in records.rows:
        for name, place in zip(columns, places, strict=True):
            if is_empty(cells[place]) or isinstance(cells[place], list | dict):
                raise InputError(
                    f"The {name} in {where} is not a text. {records.why_empty}".strip()
                )
        rows.append(tuple(text_of(cells[place]) for place in places))
    if not rows:
        raise InputError(f"{file} has no rows.")
    return rows, list(records.notes)
