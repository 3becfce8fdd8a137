"""Opening a table, by the reader for its format."""

import csv
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from intervene.errors import Argument, InputError
from intervene.example_files.delimited import read_delimited
from intervene.example_files.in_memory import read_table
from intervene.example_files.json_rows import read_json
from intervene.example_files.records import MOST_BYTES, Records, SizeLimit, column_key

_ZIP, _PARQUET = b"PK\3\4", b"PAR1"
_WORKBOOKS = (".xlsx", ".xlsm")
_EXPORT = "Save it as .xlsx or as CSV UTF-8 from a spreadsheet program."
_OTHER_FORMATS = {
    (".xlsb", ".xls"): ("an Excel workbook in a binary format", _EXPORT),
    _WORKBOOKS: ("a workbook with a password, or in an older format", _EXPORT),
    (".ods",): ("an OpenDocument workbook", _EXPORT),
    (".numbers",): ("a Numbers workbook", _EXPORT),
    (".arrow", ".feather"): ("an Arrow file", "Export its rows as Parquet, JSON Lines or CSV."),
    (".pkl", ".pickle", ".pt"): ("a pickle", "Export its rows as Parquet, JSON Lines or CSV."),
    (".zip", ".gz", ".bz2", ".xz", ".zst"): ("a compressed file", "Unpack it first."),
}
# A table that was copied from a chat or a README. The lines of its fence become empty lines.
_CODE_FENCE = re.compile(r"\A(\s*)```\w* *(\n.*\n) *```\s*\Z", re.DOTALL)


def read_records(
    source: Any, wanted: Iterable[str], encoding: str | None = None, sheet: str | None = None
) -> Records:
    """Read `source`. A file's header is the row that has most of the `wanted` columns."""
    if not isinstance(source, str | os.PathLike):
        return read_table(source)
    file = Path(source)
    records = _read_file(file, wanted, encoding, sheet)
    records.folder = file.expanduser().parent
    return records


def _read_file(
    file: Path, wanted: Iterable[str], encoding: str | None, sheet: str | None
) -> Records:
    name = str(file)
    suffix = file.suffix.lower()
    data = _read_bytes(file)
    keys = {column_key(column) for column in wanted}
    # The two binary formats' libraries are slow to import, and most files need neither.
    if data.startswith(_ZIP) and suffix in _WORKBOOKS:
        from intervene.example_files.workbook import read_workbook

        return read_workbook(name, data, keys, sheet)
    if data.startswith(_PARQUET) and (suffix in (".parquet", ".pq") or data.endswith(_PARQUET)):
        from intervene.example_files.parquet import read_parquet

        return read_parquet(name, data)

    text, used_encoding = _decode(file, data, encoding)
    text = _CODE_FENCE.sub(r"\1\2", re.sub(r"\r\n?", "\n", text))
    if not text.strip():
        raise InputError(f"{name} is empty.")
    is_json = "json" in suffix or (suffix not in (".csv", ".tsv") and text.lstrip()[0] in "[{")
    cell_limit = csv.field_size_limit(MOST_BYTES)  # allow cells of any length
    try:
        records = read_json(name, text) if is_json else read_delimited(name, text, keys)
    finally:
        csv.field_size_limit(cell_limit)
    if encoding is None and not used_encoding.startswith("utf"):
        records.notes.append(
            f"{file} is not UTF-8, and was read as {used_encoding.capitalize()}. For another "
            "encoding, give --encoding, or encoding= in Python."
        )
    return records


def _read_bytes(file: Path) -> bytes:
    try:
        with file.expanduser().open("rb") as stream:
            data = stream.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error.strerror}.") from None
    SizeLimit(str(file)).add(len(data))
    if not data.strip():
        raise InputError(f"{file} is empty.")
    return data


def _decode(file: Path, data: bytes, encoding: str | None) -> tuple[str, str]:
    """The file's text, and its encoding."""
    from bs4.dammit import UnicodeDammit

    expected = [str(encoding)] if encoding else ["utf-8", "windows-1252"]
    # Latin-1 fits any bytes, so the library never makes a guess of its own. If it got that far,
    # none of the expected encodings fits.
    decoded = UnicodeDammit(data, user_encodings=[*expected, "latin-1"])
    text = decoded.unicode_markup or ""
    if "\0" in text or len(decoded.tried_encodings) > len(expected):
        raise _not_text(file, data, encoding)
    return text, decoded.original_encoding or ""


def _not_text(file: Path, data: bytes, encoding: str | None) -> InputError:
    for suffixes, (kind, fix) in _OTHER_FORMATS.items():
        if file.suffix.lower() in suffixes:
            return InputError(f"{file} is {kind}, which cannot be read. {fix}")
    if data.startswith(_ZIP):
        return InputError(
            f"{file} is a workbook or a zip archive, whatever its name says. {_EXPORT}"
        )
    if data.count(b"\0") == 1:  # other encodings and binary files have many
        line = data.count(b"\n", 0, data.index(b"\0")) + 1
        return InputError(f"{file} has a NUL character in line {line}. Remove it.")
    if encoding:
        return InputError(f"{file} cannot be read with ", Argument("encoding", encoding), ".")
    return InputError(
        f"{file} is not text in UTF-8, UTF-16 with a byte-order mark, or Windows-1252. Save it as "
        "CSV UTF-8, or name its encoding, as in ",
        Argument("encoding", "shift-jis"),
        ".",
    )
