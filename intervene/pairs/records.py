"""The rows of a file, a data frame or a data set, as they are written there."""

import csv
import io
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from intervene.errors import InputError

MOST_BYTES = 100_000_000
_MOST_TITLE_ROWS = 50
_SPACE = re.compile(r"\s*")


@dataclass
class Records:
    """A table.

    Attributes:
        name: What messages call it.
        header: The names of its columns, as written.
        rows: For each row that is not empty, what messages call it, and a value for each column.
        notes: What a user should know of how it was read.
    """

    name: str
    header: list[str]
    rows: list[tuple[str, Sequence[Any]]]
    notes: list[str] = field(default_factory=list)


def key_of(column: str) -> str:
    """A column's name, without regard to letter case and spacing."""
    return re.sub(r"[\s_-]+", "_", column.strip("\ufeff").strip()).casefold()


def is_empty(value: Any) -> bool:
    """Whether a cell has nothing in it."""
    return value is None or (isinstance(value, str) and not value.strip())


def records_of(source: Any, wanted: Iterable[str]) -> Records:
    """Read `source`. A file's header is the row that has most of the `wanted` columns."""
    if isinstance(source, str | os.PathLike):
        return _of_file(Path(source), {*map(key_of, wanted)})
    if hasattr(source, "itertuples"):
        values = source.astype(object).where(source.notna(), None).itertuples(name=None)
        rows = [(f"the row of the frame with index {at!r}", own) for at, *own in values]
        return _table("the frame", [*map(str, source.columns)], rows)
    if isinstance(source, Mapping) or not isinstance(source, Iterable):
        raise InputError(
            "source must be a path, a data frame, one split of a data set or a list of dicts, "
            f"not {type(source).__name__}."
        )
    plain = source.with_format(None) if hasattr(source, "with_format") else source
    found = _of_objects("the data", ((f"row {at} of the data", x) for at, x in enumerate(plain)))
    # A data set numbers its classes in an order of its own, which need not be the model's.
    for column, feature in (getattr(source, "features", None) or {}).items():
        if hasattr(feature, "int2str") and column in found.header:
            at, names = found.header.index(column), dict(enumerate(feature.names))
            found.rows = [(w, [*x[:at], names.get(x[at]), *x[at + 1 :]]) for w, x in found.rows]
    return found


def _table(name: str, header: list[str], rows: Iterable[tuple[str, Sequence[Any]]]) -> Records:
    return Records(name, header, [row for row in rows if not all(map(is_empty, row[1]))])


def _of_file(file: Path, wanted: set[str]) -> Records:
    from bs4.dammit import UnicodeDammit

    name = str(file)
    try:
        with file.expanduser().open("rb") as stream:
            data = stream.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror}.") from None
    if len(data) > MOST_BYTES:
        raise InputError(f"{name} is over the limit of {MOST_BYTES / 1e6:.0f} MB. Use fewer rows.")
    if not data.strip():
        raise InputError(f"{name} is empty.")
    decoded = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"])
    text, encoding = decoded.unicode_markup or "", decoded.original_encoding or "utf-8"
    is_known = encoding.startswith("utf") or encoding == "windows-1252"
    if "\0" in text or decoded.contains_replacement_characters or not is_known:
        raise InputError(
            f"{name} is not text in UTF-8, UTF-16 with a byte-order mark, or Windows-1252. "
            "Save it as CSV UTF-8."
        )
    if not text.strip():
        raise InputError(f"{name} is empty.")
    text, suffix = re.sub(r"\r\n?", "\n", text), file.suffix.lower()
    is_json = "json" in suffix or (suffix not in (".csv", ".tsv") and text.lstrip()[0] in "[{")
    found = _of_json(name, text) if is_json else _of_sheet(name, text, wanted)
    if encoding == "windows-1252":
        sample = re.findall(r".{0,10}[^\0-\x7f].{0,10}", text)[0]
        found.notes.append(
            f"{name} is not UTF-8, and was read as Windows-1252, as in {sample!r}. If that is "
            "garbled, save it as CSV UTF-8."
        )
    return found


def _of_sheet(name: str, text: str, wanted: set[str]) -> Records:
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

    def fit(candidate: tuple[str, int, list[str]]) -> tuple[int, int]:
        _, number, cells = candidate
        found = len(wanted & {*map(key_of, cells)})
        return found, -number if found else len(cells)

    delimiter, start, header = max(
        (
            (own, *row)
            for own in ",;\t|"
            for row in itertools.islice(_leniently(rows, own), _MOST_TITLE_ROWS)
        ),
        key=fit,
        default=(",", 1, []),
    )
    options: dict[str, Any] = {"delimiter": delimiter, "strict": True}
    below = (row for n, row in rows(delimiter=delimiter) if n > start and any(row))
    # As typed by hand: a space after each delimiter, in the header too.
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
    named = [at for at, column in enumerate(header) if column.strip()] or [0]
    usual = max(len(header), min((len(cells) for _, cells in body), default=0))
    kept = []
    for number, cells in body:
        if delimiter == "\t" and any("\n" in x and x.count("\t") >= named[-1] for x in cells):
            notes.append(
                f"Row {number} of {name} has a quoted cell with tabs and line breaks in it. If "
                "those are rows of their own, a stray quotation mark has joined them."
            )
        if len(cells) > usual or not all(map(is_empty, cells[named[-1] + 1 :])):
            if len(wanted & {*map(key_of, header)}) > 1:  # otherwise the header is at fault
                raise InputError(
                    f"Row {number} of {name} has more cells than the header. Put quotation marks "
                    f"around text that has {delimiter!r} in it."
                )
        elif [*map(key_of, cells[: len(header)])] == [*map(key_of, header)]:
            notes.append(f"Row {number} of {name} repeats the header, and was left out.")
        else:
            kept.append((f"row {number} of {name}", cells + [""] * (len(header) - len(cells))))
    return Records(name, header, list(kept), notes)


def _leniently(
    rows: Callable[..., Iterator[tuple[int, list[str]]]], delimiter: str
) -> Iterator[tuple[int, list[str]]]:
    """The rows for as long as `delimiter`, which may be the wrong one, makes sense of them."""
    try:
        yield from rows(delimiter=delimiter, skipinitialspace=True)
    except InputError:
        return


def _of_json(name: str, text: str) -> Records:
    # Numbers stay as written, as they would in a CSV file.
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)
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
    found = _of_objects(name, values)
    found.rows = [
        (where, [json.dumps(x) if isinstance(x, bool) else x for x in own])
        for where, own in found.rows
    ]
    return found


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


def _of_objects(name: str, objects: Iterable[tuple[str, Any]]) -> Records:
    header: dict[str, str] = {}
    rows = []
    for where, own in objects:
        if not isinstance(own, Mapping):
            raise InputError(f"{where} must map columns to values, but is {own!r:.60}.")
        keys = [key_of(str(column)) for column in own]
        if len({*keys}) < len(keys):
            raise InputError(f"{where} has a column twice, in other letter case or spacing.")
        for key, column in zip(keys, own, strict=True):
            header.setdefault(key, str(column))
        rows.append((where, dict(zip(keys, own.values(), strict=True))))
    return _table(name, [*header.values()], ((w, [*map(x.get, header)]) for w, x in rows))
