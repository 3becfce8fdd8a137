"""The rows of CSV and TSV text."""

import contextlib
import csv
import io
import itertools
from collections.abc import Iterator
from typing import Any

from intervene.errors import InputError
from intervene.example_files.records import MOST_TITLE_ROWS, Records, column_key, is_empty, table_of

# A row's number, which counts from 1, and its cells.
NumberedRow = tuple[int, list[str]]


def read_delimited(name: str, text: str, wanted: set[str]) -> Records:
    """Read CSV or TSV text, finding its delimiter and its header row."""
    delimiter, start, header = _find_header(name, text, wanted)
    body, notes = _read_body(name, text, delimiter, start)
    if delimiter == "\t":
        _refuse_joined_rows(name, text, body, start, len(header))
    last_named = max((index for index, column in enumerate(header) if column.strip()), default=0)
    most_cells = max(len(header), min((len(cells) for _, cells in body), default=0))
    keys = [column_key(column) for column in header]
    is_header_right = len(wanted.intersection(keys)) > 1
    kept = []
    for number, cells in body:
        if len(cells) > most_cells or not all(map(is_empty, cells[last_named + 1 :])):
            if is_header_right:
                raise InputError(
                    f"Row {number} of {name} has more cells than the header. Put quotation marks "
                    f"around text that has {delimiter!r} in it."
                )
        elif [column_key(cell) for cell in cells[: len(header)]] == keys:
            notes.append(f"Row {number} of {name} repeats the header, and was left out.")
        else:
            kept.append((f"row {number} of {name}", enumerate(cells)))
    records = table_of(name, header, kept)
    records.notes = notes
    return records


def _rows(name: str, text: str, **options: Any) -> Iterator[NumberedRow]:
    """The rows that `csv.reader` finds with `options`."""
    number = 0
    try:
        for number, cells in enumerate(csv.reader(io.StringIO(text), **options), start=1):
            yield number, cells
    except csv.Error as error:
        raise InputError(
            f"Row {number + 1} of {name} cannot be read ({error}). A quoted cell must end "
            "with a quotation mark, and have any others in it doubled."
        ) from None


def _find_header(name: str, text: str, wanted: set[str]) -> tuple[str, int, list[str]]:
    """The delimiter, and the number and cells of the row that is most like a header under it."""

    def score(candidate: tuple[str, int, list[str]]) -> tuple[int, int]:
        # The earliest row with the most wanted columns wins. If none has any, the widest does.
        _, number, cells = candidate
        matches = len(wanted.intersection(column_key(cell) for cell in cells))
        return matches, (-number if matches else len(cells))

    candidates = []
    for delimiter in ",;\t|":
        with contextlib.suppress(InputError):  # A wrong delimiter may make later rows unreadable.
            top_rows = _rows(name, text, delimiter=delimiter, skipinitialspace=True)
            for number, cells in itertools.islice(top_rows, MOST_TITLE_ROWS):
                candidates.append((delimiter, number, cells))
    return max(candidates, key=score, default=(",", 1, []))


def _read_body(
    name: str, text: str, delimiter: str, start: int
) -> tuple[list[NumberedRow], list[str]]:
    """The rows below row `start` that are not empty, and notes on how they were read."""
    rows = _rows(name, text, delimiter=delimiter)
    header = next(cells for number, cells in rows if number == start)
    first_row = next((cells for _, cells in rows if any(cells)), [])
    # A file that was typed by hand may have a space after each delimiter, in the header too.
    header_is_spaced = all(cell.startswith(" ") for cell in header[1:])
    skips_spaces = header_is_spaced and all(cell.startswith(" ") for cell in first_row[1:])
    options = {"delimiter": delimiter, "strict": True, "skipinitialspace": skips_spaces}
    notes = []
    try:
        body = list(_rows(name, text, **options))[start:]
    except InputError:
        if delimiter != "\t":
            raise
        body = list(_rows(name, text, **options, quoting=csv.QUOTE_NONE))[start:]
        notes.append(f"The quotation marks in {name} do not enclose cells, and were kept as text.")
    body = [(number, cells) for number, cells in body if not all(map(is_empty, cells))]
    later_cells = (cell for _, cells in body for cell in cells[1:])
    if header_is_spaced and not skips_spaces and any(cell.startswith(" ") for cell in later_cells):
        notes.append(
            f"The header of {name} has a space after each {delimiter!r}, and its first row does "
            "not. Spaces at the start of a cell were kept as part of it."
        )
    return body, notes


def _refuse_joined_rows(
    name: str, text: str, body: list[NumberedRow], start: int, columns: int
) -> None:
    """Raise if a quoted cell of a TSV file has several lines that are whole rows as they stand."""
    multiline = (number for number, cells in body if any("\n" in cell for cell in cells))
    number = next(multiline, None)
    if number is None or columns < 2:
        return
    lines = [line for line in text.split("\n")[start:] if line.strip()]
    if all(line.count("\t") == columns - 1 for line in lines):
        raise InputError(
            f"Row {number} of {name} has a quoted cell with tabs and line breaks in it, or else a "
            "stray quotation mark has joined several rows. Save the table as CSV or JSON Lines."
        )
