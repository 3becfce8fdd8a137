"""The rows of CSV and TSV text."""

import contextlib
import csv
import io
import itertools
from collections.abc import Iterator
from typing import Any

from intervene.errors import InputError
from intervene.example_files.records import MOST_TITLE_ROWS, Records, column_key, is_empty, table_of


def read_delimited(name: str, text: str, wanted: set[str]) -> Records:
    """Read CSV or TSV text, finding its delimiter and its header row."""

    def rows(**options: Any) -> Iterator[tuple[int, list[str]]]:
        number = 0
        try:
            for number, cells in enumerate(csv.reader(io.StringIO(text), **options), start=1):
                yield number, cells
        except csv.Error as error:
            raise InputError(
                f"Row {number + 1} of {name} cannot be read ({error}). A quoted cell must end "
                "with a quotation mark, and have any others in it doubled."
            ) from None

    def header_score(candidate: tuple[str, int, list[str]]) -> tuple[int, int]:
        _, number, cells = candidate
        matches = len(wanted & {*map(column_key, cells)})
        return matches, -number if matches else len(cells)

    candidates = []  # any of the first rows may be the header, under any delimiter
    for delimiter in ",;\t|":
        with contextlib.suppress(InputError):  # a wrong delimiter may make later rows unreadable
            top_rows = rows(delimiter=delimiter, skipinitialspace=True)
            for number, cells in itertools.islice(top_rows, MOST_TITLE_ROWS):
                candidates.append((delimiter, number, cells))
    delimiter, start, header = max(candidates, key=header_score, default=(",", 1, []))
    options: dict[str, Any] = {"delimiter": delimiter, "strict": True}
    below = (row for n, row in rows(delimiter=delimiter) if n > start and any(row))
    # A file that was typed by hand may have a space after each delimiter, in the header too.
    top = next(row for n, row in rows(delimiter=delimiter) if n == start)
    options["skipinitialspace"] = all(x[:1] == " " for x in [*top[1:], *next(below, [])[1:]])
    notes = []
    try:
        body = list(rows(**options))[start:]
    except InputError:
        if delimiter != "\t":
            raise
        body = list(rows(**options, quoting=csv.QUOTE_NONE))[start:]
        notes.append(f"The quotation marks in {name} do not enclose cells, and were kept as text.")

    body = [(number, cells) for number, cells in body if not all(map(is_empty, cells))]
    is_spaced = not options["skipinitialspace"] and all(x[:1] == " " for x in top[1:])
    if is_spaced and any(x[:1] == " " for _, cells in body for x in cells[1:]):
        notes.append(
            f"The header of {name} has a space after each {delimiter!r}, and its first row does "
            "not. Spaces at the start of a cell were kept as part of it."
        )
    named = [at for at, column in enumerate(header) if column.strip()] or [0]
    most_cells = max(len(header), min((len(cells) for _, cells in body), default=0))
    keys, kept = [*map(column_key, header)], []
    is_header_right = len(wanted & {*keys}) > 1
    if delimiter == "\t":
        _refuse_joined_rows(name, text, body, start, len(header))
    for number, cells in body:
        if len(cells) > most_cells or not all(map(is_empty, cells[named[-1] + 1 :])):
            if is_header_right:
                raise InputError(
                    f"Row {number} of {name} has more cells than the header. Put quotation marks "
                    f"around text that has {delimiter!r} in it."
                )
        elif [*map(column_key, cells[: len(header)])] == keys:
            notes.append(f"Row {number} of {name} repeats the header, and was left out.")
        else:
            kept.append((f"row {number} of {name}", enumerate(cells)))
    records = table_of(name, header, kept)
    records.notes = notes
    return records


def _refuse_joined_rows(
    name: str, text: str, body: list[tuple[int, list[str]]], start: int, columns: int
) -> None:
    """Raise if a quoted cell of a TSV file has several lines that are whole rows as they stand."""
    number = next((n for n, cells in body if any("\n" in cell for cell in cells)), None)
    if number is None or columns < 2:
        return
    lines = [line for line in text.split("\n")[start:] if line.strip()]
    if all(line.count("\t") == columns - 1 for line in lines):
        raise InputError(
            f"Row {number} of {name} has a quoted cell with tabs and line breaks in it, or else a "
            "stray quotation mark has joined several rows. Save the table as CSV or JSON Lines."
        )
