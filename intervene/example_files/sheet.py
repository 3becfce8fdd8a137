"""The cells of one sheet of a workbook, as the sheet shows them."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from decimal import ROUND_HALF_UP, Decimal, localcontext
from typing import Any

from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.worksheet._reader import WorkSheetParser

from intervene.example_files.records import (
    BYTES_PER_VALUE,
    Cells,
    FormattedNumber,
    SizeLimit,
    is_empty,
    text_of,
)

# Number formats such as 000, 0.00, #,##0 and 0.0%.
_SIMPLE_FORMAT = re.compile(r"(?P<commas>#,##)?(?P<digits>0+)(\.(?P<places>0+))?(?P<percent>%?)")


class Sheet:
    """The values of openpyxl's read-only `sheet`. Their size counts towards `limit`.

    Attributes:
        name: What messages call it.
        rows: The rows that are not empty, in order, by their number.
    """

    def __init__(self, sheet: Any, name: str, limit: SizeLimit) -> None:
        self.title = str(sheet.title)
        self.name = name
        self._limit = limit
        self.rows: dict[int, Cells] = {}
        book = sheet.parent
        # openpyxl's public ways to read build every cell up to the farthest that has a format, and
        # every cell of a merged range. Its parser gives only those that the file holds.
        with sheet._get_source() as source:
            parser = WorkSheetParser(
                source, sheet._shared_strings, True, book.epoch, book._date_formats
            )
            for number, cells in parser.parse():
                for cell in cells:
                    value = _value(ReadOnlyCell(sheet, **cell))
                    if not is_empty(value):
                        # The file stores a repeated text once, so its size does not show this.
                        limit.add(_size(value))
                        self.rows.setdefault(number, Cells())[cell["column"] - 1] = value
        self.rows = dict(sorted(self.rows.items()))
        self._merged = list(parser.merged_cells.mergeCell) if parser.merged_cells else []
        dimensions = parser.row_dimensions.values()
        self.has_hidden_rows = any(row.get("hidden") in ("1", "true") for row in dimensions)

    def rows_merged_across(self, first: int, last: int) -> set[int]:
        """The rows in which one cell covers the columns from index `first` to `last`."""
        return {
            area.min_row
            for area in self._merged
            if area.min_col <= first + 1 and last < area.max_col
        }

    def fill_merged_cells(self, first_row: int, columns: Sequence[int]) -> None:
        """Copy each merged cell's value to those of `columns` and of the rows that it covers."""
        numbers = list(self.rows)
        fills = []
        for area in self._merged:
            value = self.rows.get(area.min_row, Cells())[area.min_col - 1]
            if area.min_row >= first_row and value is not None:
                down = _between(numbers, area.min_row, area.max_row)
                across = _between(columns, area.min_col - 1, area.max_col - 1)
                self._limit.add(len(down) * max(1, len(across)) * _size(value))
                fills.append((down, dict.fromkeys(across, value)))
        for down, values in fills:
            for number in down:
                self.rows[number].update(values)


def _between(ordered: Sequence[int], first: int, last: int) -> Sequence[int]:
    return ordered[bisect_left(ordered, first) : bisect_right(ordered, last)]


def _size(value: Any) -> int:
    return BYTES_PER_VALUE + (len(value) if isinstance(value, str) else 0)


def _value(cell: Any) -> Any:
    """A cell's value, as close as possible to what a CSV export would have."""
    value = cell.value
    if cell.data_type == "e":
        return None
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, str):
        has_returns = "\r" in value or "_x000D_" in value
        return re.sub(r"(?:_x000D_|\r)\n?", "\n", value) if has_returns else value
    if not isinstance(value, int | float):
        return value
    if cell.number_format.casefold() in ("general", "@"):
        return text_of(value)
    number = FormattedNumber(text_of(value))
    number.shown = _shown(Decimal(number), cell.number_format)
    return number


def _shown(number: Decimal, number_format: str) -> str | None:
    """The text that a simple format makes of `number`."""
    # A format's first section is for positive numbers, and _ and * only align them.
    section = number_format.partition(";")[0] if number > 0 else number_format
    parts = _SIMPLE_FORMAT.fullmatch(re.sub(r"[_*].", "", section))
    if not parts:
        return None
    if parts["percent"]:
        number *= 100
    places = len(parts["places"] or "")
    width = len(parts["digits"])
    if number < 0:
        width += len("-")
    if places:
        width += len(".") + places
    commas = "," if parts["commas"] else ""
    with localcontext(rounding=ROUND_HALF_UP):
        return f"{number:0{width}{commas}.{places}f}{parts['percent']}"
