"""The rows of JSON and JSON Lines text."""

import json
import re
from typing import Any

from intervene.errors import InputError
from intervene.example_files.records import JSONNumber, Records, read_objects

_SPACE = re.compile(r"\s*")


def read_json(name: str, text: str) -> Records:
    """Read one object a line, or one document that holds all the rows."""
    # Numbers stay as written, as they would in a CSV file.
    decoder = json.JSONDecoder(
        parse_int=JSONNumber, parse_float=JSONNumber, parse_constant=lambda _: None
    )
    values: list[tuple[str, Any]] = []
    end, line = 0, 1
    while (gap := _SPACE.match(text, end)) and (start := gap.end()) < len(text):
        line += gap.group().count("\n")
        try:
            value, end = decoder.raw_decode(text, start)
        except (json.JSONDecodeError, RecursionError) as error:
            raise InputError(f"{name} is not valid JSON, from line {line} on: {error}.") from None
        values.append((f"line {line} of {name}", value))
        line += text.count("\n", start, end)
    if len(values) == 1 and (entries := _entries(values[0][1])) is not None:
        values = [(f"entry {at} of {name}", x) for at, x in enumerate(entries, start=1)]
    records = read_objects(name, values)
    for _, cells in records.rows:
        cells.update({at: json.dumps(x) for at, x in cells.items() if isinstance(x, bool)})
    return records


def _entries(document: Any) -> list[Any] | None:
    """The rows of a list of objects, of an object that wraps one, or of an object of columns."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else None
    parts = list(document.values())
    if len(parts) > 1 and all(isinstance(part, list | dict) for part in parts):
        columns = [dict(enumerate(part)) if isinstance(part, list) else part for part in parts]
        if all(column.keys() == columns[0].keys() for column in columns):
            return [dict(zip(document, (c[at] for c in columns), strict=True)) for at in columns[0]]
    lists = [part for part in parts if part and isinstance(part, list) and type(part[0]) is dict]
    return lists[0] if len(lists) == 1 else None
