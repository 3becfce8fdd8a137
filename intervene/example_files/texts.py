"""Columns of plain text, from a table in any format."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from intervene.errors import InputError, suggest
from intervene.example_files.formats import read_records
from intervene.example_files.records import column_key, is_empty, text_of
from intervene.example_files.row import Row
from intervene.inputs.images.regions import IMAGE


def read_texts(
    file: Path,
    columns: Sequence[str],
    encoding: str | None,
    sheet: str | None,
    *,
    with_images: bool = False,
) -> tuple[list[tuple[Any, ...]], list[str]]:
    """Each row's texts in `columns`, and notes on how the file was read.

    With `with_images`, a text that has a column of images comes as an `(image, text)` pair.
    """
    records = read_records(file, columns, encoding, sheet)
    keys, places = [column_key(name) for name in records.header], []
    for name in columns:
        count = keys.count(column_key(name))
        if count > 1:
            raise InputError(f"{file} has {count} columns called {name!r}. Rename all but one.")
        if not count:
            raise InputError(f"{file} has no column {name!r}. {suggest(name, records.header)}")
        places.append(keys.index(column_key(name)))
    image_places = [_image_column(keys, name) if with_images else None for name in columns]
    rows = []
    for where, cells in records.rows:
        for name, place in zip(columns, places, strict=True):
            if is_empty(cells[place]) or isinstance(cells[place], list | dict):
                raise InputError(
                    f"The {name} in {where} is not a text. {records.why_empty}".strip()
                )
        row, prompts = Row(records, where, cells), list[Any]()
        for place, image_place in zip(places, image_places, strict=True):
            text = text_of(cells[place])
            prompts.append(text if image_place is None else (row.image(image_place), text))
        rows.append(tuple(prompts))
    if not rows:
        raise InputError(f"{file} has no rows.")
    return rows, list(records.notes)


def _image_column(keys: Sequence[str], text_column: str) -> int | None:
    candidates = column_key(f"{text_column}_{IMAGE}"), IMAGE
    return next((keys.index(key) for key in candidates if key in keys), None)
