"""A table of examples as an Excel workbook."""

import io

import openpyxl

from tests.support.example_files import HEADER, ROWS


def workbook(change=None, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        for cell in (cell for row in sheet.iter_rows() for cell in row if cell.value == "=1+1"):
            cell.data_type = "s"
    if change:
        change(book)
    book.save(stream := io.BytesIO())
    return stream.getvalue()


TABLE = [HEADER, *ROWS]
