"""The rows of one sheet of an Excel workbook."""

import io
import re
import warnings
from collections.abc import Sequence
from typing import Any

import openpyxl

from intervene.errors import Argument, InputError, suggest
from intervene.files.records import (
    MOST_TITLE_ROWS,
    FormattedNumber,
    Records,
    column_key,
    is_empty,
    table_of,
    text_of,
)

_WHY_EMPTY = "A formula is empty if it shows an error, or if no spreadsheet program has run it."


def read_workbook(name: str, data: bytes, wanted: set[str], sheet: str | None) -> Records:
    """Read `sheet`, or else the one visible sheet whose header has most of the `wanted` columns."""
    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and other features
            book = openpyxl.load_workbook(io.BytesIO(data), data_only=True)
    except Exception as error:  # the errors of zip, XML and openpyxl share no base class
        raise InputError(
            f"{name} cannot be opened as an Excel workbook ({error}). Save it again as .xlsx, "
            "with no password."
        ) from None
    sheets = {own.title: own for own in book.worksheets}
    if sheet is not None and sheet not in sheets:
        raise InputError(f"{name} has no sheet {sheet!r}. {suggest(sheet, sheets)}")
    visible = [title for title, own in sheets.items() if own.sheet_state == "visible"]
    tables = {
        title: [[*map(_value, row)] for row in sheets[title].iter_rows()]
        for title in ([sheet] if sheet is not None else visible or sheets)
    }
    headers = {title: _find_header(rows, wanted) for title, rows in tables.items()}
    title = max(headers, key=lambda own: headers[own][0])
    if len(usable := [own for own, (matches, _) in headers.items() if matches > 2]) > 1:
        raise InputError(
            f"The sheets {' and '.join(map(repr, usable))} of {name} each hold examples. Choose "
            "one with ",
            Argument("sheet", usable[0]),
            ".",
        )
    rows, start = tables[title], headers[title][1]
    if not rows:
        raise InputError(f"{name} is empty.")
    header = ["" if is_empty(cell) else text_of(cell) for cell in rows[start]]
    place = name if len(sheets) == 1 else f"sheet {title!r} of {name}"
    body = {f"row {at} of {place}": row for at, row in enumerate(rows, start=1) if at > start + 1}
    repeats = [where for where, row in body.items() if row == rows[start]]
    records = table_of(place, header, (row for row in body.items() if row[0] not in repeats))
    records.notes += [
        f"The header is repeated in {where}, which was left out." for where in repeats
    ]
    if any(row.hidden for row in sheets[title].row_dimensions.values()):
        records.notes.append(f"Hidden and filtered rows of {place} were read too.")
    records.why_empty = _WHY_EMPTY
    return records


def _find_header(rows: Sequence[Sequence[Any]], wanted: set[str]) -> tuple[int, int]:
    """The most `wanted` columns that one of the first rows has, and the index of that row."""
    scores = []
    for row in rows[:MOST_TITLE_ROWS]:
        names = [column_key(str(cell)) for cell in row if not is_empty(cell)]
        # Each variable may have a column of its own, such as source_verb.
        matches = sum(own in wanted or own.startswith("source_") for own in names)
        scores.append((matches, 0 if matches else len(names)))
    best = max(range(len(scores)), key=scores.__getitem__, default=0)
    return scores[best][0] if scores else 0, best


def _value(cell: Any) -> Any:
    """A cell's value, as close as possible to what a CSV export would have."""
    value = cell.value
    if cell.data_type == "e":
        return None
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, str):
        return re.sub(r"(?:_x000D_|\r)\n?", "\n", value)
    if isinstance(value, int | float):
        is_plain = cell.number_format in ("General", "@")
        return text_of(value) if is_plain else FormattedNumber(text_of(value))
    return value
