"""The cells of one row of a table, as prompts, spans, labels and choices."""

import datetime
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from numbers import Number
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from intervene.errors import InputError
from intervene.example_files import answers
from intervene.example_files.choices import checked, split, written_list
from intervene.example_files.columns import PromptColumns
from intervene.example_files.labels import LabelForm
from intervene.example_files.records import (
    Cells,
    FormattedNumber,
    JSONNumber,
    Records,
    is_answer,
    is_empty,
    text_of,
)
from intervene.inputs.batch import Batch, Occurrence
from intervene.inputs.images.reading import GivenImage


def occurrence_number(value: object, who: str) -> int:
    """The number of an `Occurrence`, from `first`, `last`, or a count from 1 or from -1."""
    text = text_of(value).strip().casefold()
    text = {"first": "1", "last": "-1"}.get(text, text)
    match = re.fullmatch(r"(-?[1-9]\d{0,8})(\.0)?", text, re.ASCII)
    if not match:
        raise InputError(
            f"{who} is {value!r:.60}, which is not an occurrence. Write first, last, or a number: "
            "1 is the first, and -1 the last."
        )
    return int(match[1])


@dataclass(frozen=True)
class Row:
    """The `values` of the row that messages call `origin`."""

    records: Records
    origin: str
    values: Cells

    def text(self, column: int) -> str:
        """A cell that must hold text. A number in a workbook is the text that its cell shows."""
        value = self.values[column]
        if not isinstance(value, FormattedNumber):
            return self._unformatted(column)
        if value.shown is None:
            raise InputError(
                f"{self._cell(column)} is the number {value}, in a format that shows it otherwise. "
                "Format the column as text, and type it as the model should read it."
            )
        return value.shown

    def _unformatted(self, column: int) -> str:
        value = self.values[column]
        if is_empty(value):
            name = self.records.header[column].strip()
            why = self.records.why_empty
            raise InputError(f"The cell {name!r} is empty in {self.origin}. {why}".strip())
        if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
            raise InputError(
                f"{self._cell(column)} is a date or a time, {value}, and how it was typed is lost. "
                "Format the column as text, and type it again."
            )
        if not isinstance(value, str | Number):
            raise InputError(f"{self._cell(column)} is not text: {value!r:.60}.")
        return text_of(value)

    def label(self, column: int, form: LabelForm) -> Any:
        """An answer: text, token ids, or any of several."""
        cell = self._cell(column)
        name = self.records.header[column]
        is_asked = form.are_ids or form.lists == "alternatives"
        entries = None if form.lists == "text" else self._list(column, is_asked)
        if entries is not None:
            is_real = not isinstance(self.values[column], str)
            if is_real or is_asked or (entries and all(map(is_answer, entries))):
                return form.of_list(entries, cell, name)
        text = self._unformatted(column) if form.are_ids else self.text(column)
        return form.of_text(text, cell, name)

    def choices(self, columns: Collection[int], are_ids: bool) -> list[Any]:
        """The choices that one cell lists, or that several cells hold."""
        if len(columns) > 1:
            cells = []
            for column in sorted(self.values.keys() & columns):
                value = self.values[column]
                if are_ids and str(value).strip().startswith("["):
                    value = split(value)
                elif not are_ids and isinstance(value, str):
                    value = self.text(column)
                cells.append(value)
            return checked(cells, f"The list of choices in {self.origin}", are_ids)
        (column,) = columns
        value = self.values[column]
        entries = split(value if isinstance(value, list | tuple) else self.text(column))
        return checked(entries, self._cell(column), are_ids)

    def info(self, keys: Mapping[int, list[str]]) -> dict[str, Any]:
        """The filled cells under their columns' keys. Numbers become text, as in a CSV file."""
        return {
            key: value if isinstance(value, list | tuple | Mapping) else text_of(value).strip()
            for column, value in sorted(self.values.items())
            for key in keys.get(column, ())
        }

    def prompt(self, prompt: PromptColumns, is_ids: bool, occurrence: int | None) -> Any:
        """Text, a sentence pair, a conversation or token ids, with any image and spans."""
        value: Any = self.values[prompt.text]
        parts = self._list(prompt.text) or []
        are_numbers = [isinstance(part, Number | JSONNumber) for part in parts]
        if prompt.image is not None and (is_ids or isinstance(value, list | tuple)):
            raise InputError(f"{self._cell(prompt.text)} must be text, since it has an image.")
        if is_ids or (parts and all(are_numbers) and not isinstance(value, str)):
            ids = torch.tensor(self._numbers(prompt.text, "token ids, such as [464, 8251]"))
            what = "token positions, such as 3 or [3, 4], which a prompt of token ids needs"
            places = {name: self._numbers(column, what) for name, column in prompt.spans.items()}
            return Batch(ids, spans=places) if places else ids
        if (
            len(parts) == 2
            and all(isinstance(part, str) for part in parts)
            and not all(are_numbers)
        ):
            value = tuple(map(str, parts))
        elif parts and all(isinstance(turn, Mapping) and "role" in turn for turn in parts):
            value = parts
        else:
            value = self.text(prompt.text)
        if prompt.image is not None:
            value = self.image(prompt.image), self.text(prompt.text)
        spans: dict[str, str | Occurrence] = {}
        for name, column in prompt.spans.items():
            text = self.text(column).strip()
            number = occurrence
            number_column = prompt.occurrences.get(name)
            if number_column is not None and not is_empty(self.values[number_column]):
                number = occurrence_number(self.values[number_column], self._cell(number_column))
            spans[name] = text if number is None else Occurrence(text, number)
        return Batch(value, spans=spans) if spans else value

    def image(self, column: int) -> GivenImage:
        """A cell that holds an image, or its path from the table's own folder."""
        value = self.values[column]
        if isinstance(value, Image.Image):
            return value
        path = self.records.folder / Path(self.text(column).strip()).expanduser()
        if not path.is_file():
            raise InputError(f"{self._cell(column)} names the image {path}, which is not a file.")
        return path

    def _list(self, column: int, is_asked: bool = False) -> list[Any] | None:
        """A cell's list. Text counts as one if `is_asked`, or if the format has no other way."""
        value = self.values[column]
        if isinstance(value, str) and (is_asked or not self.records.can_hold_lists):
            return written_list(value)
        return list(value) if isinstance(value, list | tuple) else None

    def _numbers(self, column: int, what: str) -> list[int]:
        value = self.values[column]
        is_list = isinstance(value, list | tuple)
        text = " ".join(map(text_of, value)) if is_list else self._unformatted(column)
        numbers = answers.token_ids(f"[{text.strip().strip('[]')}]")
        if not numbers:
            raise InputError(f"{self._cell(column)} is {text!r:.60}, and not {what}.")
        return numbers

    def _cell(self, column: int) -> str:
        return f"The cell {self.records.header[column].strip()!r} in {self.origin}"
