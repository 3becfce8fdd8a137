"""Rows of results as a CSV file."""

import csv
import io
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from intervene.saving.archive import replace_file


def write_csv(path: str | os.PathLike[str], rows: Sequence[Mapping[str, Any]]) -> None:
    """Write `rows`, which have the same keys. A key or text like a formula is escaped."""
    text = io.StringIO()
    writer = csv.writer(text)
    columns = list(rows[0])
    writer.writerow([_escaped(column) for column in columns])
    for row in rows:
        writer.writerow([_escaped(row.get(column)) for column in columns])
    # Excel takes a file with no byte-order mark for the system's own encoding.
    encoding = "utf-8" if text.getvalue().isascii() else "utf-8-sig"
    file = Path(path).expanduser()
    file.parent.mkdir(parents=True, exist_ok=True)
    replace_file(file, text.getvalue().encode(encoding))


def _escaped(value: object) -> object:
    if isinstance(value, str) and value.lstrip()[:1] in tuple("=+-@"):
        return f"'{value}"
    return list(value) if isinstance(value, tuple) else value
