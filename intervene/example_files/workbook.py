"""The rows of one sheet of an Excel workbook."""

import io
import warnings
import zipfile

import openpyxl

from intervene.errors import Argument, InputError, suggest
from intervene.example_files.records import (
    MOST_TITLE_ROWS,
    Cells,
    Records,
    SizeLimit,
    column_key,
    text_of,
)
from intervene.example_files.sheet import Sheet

_WHY_EMPTY = "A formula is empty if it shows an error, or if no spreadsheet program has run it."


def read_workbook(name: str, data: bytes, wanted: set[str], sheet: str | None) -> Records:
    """Read `sheet`, or else the one visible sheet whose header has most of the `wanted` columns."""
    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and other features
            sheets = _open_sheets(name, data, sheet)
    except InputError:
        raise
    except Exception as error:  # the errors of zip, XML and openpyxl share no base class
        raise InputError(
            f"{name} cannot be opened as an Excel workbook ({error}). Save it again as .xlsx, "
            "with no password."
        ) from None
    sheets = [candidate for candidate in sheets if candidate.rows]
    if not sheets:
        raise InputError(f"{name} is empty.")
    headers = {candidate: _find_header(candidate.rows, wanted) for candidate in sheets}
    chosen = max(sheets, key=lambda candidate: headers[candidate][0])
    matches, start = headers[chosen]
    enough = 3 if matches > 2 else 2  # a table with no source has only two of the columns
    usable = [candidate.title for candidate in sheets if headers[candidate][0] >= enough]
    if len(usable) > 1:
        raise InputError(
            f"The sheets {' and '.join(map(repr, usable))} of {name} each hold examples. Choose "
            "one with ",
            Argument("sheet", usable[0]),
            ".",
        )
    return _table(chosen, start, wanted)


def _open_sheets(name: str, data: bytes, title: str | None) -> list[Sheet]:
    """The sheet called `title`, or else the visible ones."""
    with zipfile.ZipFile(io.BytesIO(data)) as parts:
        SizeLimit(name).add(sum(part.file_size for part in parts.infolist()))
        if damaged := parts.testzip():
            raise zipfile.BadZipFile(f"its part {damaged} is damaged")
    book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    if title is not None and title not in sheets:
        raise InputError(f"{name} has no sheet {title!r}. {suggest(title, sheets)}")
    visible = [key for key, sheet in sheets.items() if sheet.sheet_state == "visible"]
    titles = [title] if title is not None else visible or list(sheets)
    limit = SizeLimit(name)
    return [
        Sheet(sheets[key], name if len(sheets) == 1 else f"sheet {key!r} of {name}", limit)
        for key in titles
    ]


def _find_header(rows: dict[int, Cells], wanted: set[str]) -> tuple[int, int]:
    """The most `wanted` columns that one of the first rows has, and the number of that row."""
    scores = {}
    for number in list(rows)[:MOST_TITLE_ROWS]:
        keys = [column_key(str(cell)) for cell in rows[number].values()]
        # Each variable may have a column of its own, such as source_verb.
        matches = sum(key in wanted or key.startswith("source_") for key in keys)
        scores[number] = (matches, 0 if matches else len(keys))
    best = max(scores, key=scores.__getitem__)
    return scores[best][0], best


def _table(sheet: Sheet, start: int, wanted: set[str]) -> Records:
    """The rows below row `start`, which is the header."""
    header_cells = sheet.rows[start]
    header = [text_of(header_cells.get(column, "")) for column in range(max(header_cells) + 1)]
    records = Records(sheet.name, header, [], why_empty=_WHY_EMPTY)
    wanted_columns = [column for column in header_cells if column_key(header[column]) in wanted]
    headings = (
        sheet.rows_merged_across(min(wanted_columns), max(wanted_columns))
        if len(wanted_columns) > 1
        else set()
    )
    sheet.fill_merged_cells(start + 1, sorted(header_cells))
    for number, cells in sheet.rows.items():
        where = f"row {number} of {sheet.name}"
        if number <= start:
            continue
        if cells == header_cells:
            records.notes.append(f"The header is repeated in {where}, which was left out.")
        elif number in headings:
            records.notes.append(f"The heading merged across {where} was left out.")
        else:
            records.rows.append((where, cells))
    if sheet.has_hidden_rows:
        records.notes.append(f"Hidden and filtered rows of {sheet.name} were read too.")
    return records
