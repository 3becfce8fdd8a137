"""The rows of JSON and JSON Lines text."""

import json
import re
from typing import Any

from intervene.errors import InputError
from intervene.example_files.records import JSONNumber, Records, read_objects

_NOT_SPACE = re.compile(r"\S")


def read_json(name: str, text: str) -> Records:
    """Read one object a line, or one document that holds all the rows."""
    # Numbers stay as written, as they would in a CSV file.
    decoder = json.JSONDecoder(
        parse_int=JSONNumber, parse_float=JSONNumber, parse_constant=lambda _: None
    )
    values: list[tuple[str, Any]] = []
    line = 1
    end = 0  # This is where the latest value ends.
    while first_character := _NOT_SPACE.search(text, end):
        start = first_character.start()
        line += text.count("\n", end, start)
        try:
            value, end = decoder.raw_decode(text, start)
        except (json.JSONDecodeError, RecursionError) as error:
            raise InputError(f"{name} is not valid JSON, from line {line} on: {error}.") from None
        values.append((f"line {line} of {name}", value))
        line += text.count("\n", start, end)
    entries = _entries(values[0][1]) if len(values) == 1 else None
    if entries is not None:
        values = [(f"entry {number} of {name}", entry) for number, entry in enumerate(entries, 1)]
    records = read_objects(name, values)
    for _, cells in records.rows:
        for column, value in cells.items():
            if isinstance(value, bool):
                cells[column] = json.dumps(value)
    return records


def _entries(document: Any) -> list[Any] | None:
    """The rows of a list of objects, of an object that wraps one, or of an object of columns."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else None
    parts = list(document.values())
    if len(parts) > 1 and all(isinstance(part, list | dict) for part in parts):
        columns = [dict(enumerate(part)) if isinstance(part, list) else part for part in parts]
        if all(column.keys() == columns[0].keys() for column in columns):
            named = dict(zip(document, columns, strict=True))
            return [{name: column[row] for name, column in named.items()} for row in columns[0]]
    lists = [part for part in parts if part and isinstance(part, list) and type(part[0]) is dict]
    return lists[0] if len(lists) == 1 else None
