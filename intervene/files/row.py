"""The cells of one row of a table, as prompts, spans, labels and choices."""

import datetime
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any

import torch

from intervene.data.examples import AnyOf
from intervene.errors import InputError
from intervene.files import answers
from intervene.files.choices import checked, split
from intervene.files.columns import PromptColumns
from intervene.files.records import JSONNumber, Records, is_empty, text_of
from intervene.inputs.batch import Batch, Occurrence


def occurrence_number(value: object, who: str) -> int:
    """The number of an `Occurrence`, from `first`, `last`, or a count from 1 or from -1."""
    text = text_of(value).strip().casefold()
    text = {"first": "1", "last": "-1"}.get(text, text)
    if not (match := re.fullmatch(r"(-?[1-9]\d{0,8})(\.0)?", text, re.ASCII)):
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
    values: Sequence[Any]

    def text(self, column: int) -> str:
        """A cell that must hold text."""
        if is_empty(value := self.values[column]):
            name, why = self.records.header[column].strip(), self.records.why_empty
            raise InputError(f"The cell {name!r} is empty in {self.origin}. {why}".strip())
        if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
            raise InputError(
                f"{self._cell(column)} is a date or a time, {value}, and how it was typed is lost. "
                "Format the column as text, and type it again."
            )
        if not isinstance(value, str | Number):
            raise InputError(f"{self._cell(column)} is not text: {value!r:.60}.")
        return text_of(value)

    def label(self, column: int, is_ids: bool) -> str | int | list[int] | AnyOf:
        """An answer: text, any of several texts, or token ids."""
        value = self.values[column]
        is_list = isinstance(value, list | tuple)
        text = f"[{', '.join(map(text_of, value))}]" if is_list else self.text(column)
        if is_ids:
            if not (ids := answers.token_ids(text)):
                raise InputError(
                    f"{self._cell(column)} is {text!r:.60}, which is not a token id, such as 318, "
                    "or a list of them, such as [318, 257]."
                )
            return ids if len(ids) > 1 else ids[0]
        if is_list and value and all(type(form) is str and form.strip() for form in value):
            return AnyOf(*value)
        if is_list and answers.token_ids(text):
            raise InputError(f"{self._cell(column)} is a list of numbers. {answers.IDS_HINT}")
        return self.text(column) if is_list else text

    def choices(self, columns: Sequence[int], are_ids: bool) -> list[Any]:
        """The choices that one cell lists, or that several cells hold."""
        if len(columns) > 1:
            cells = [self.values[at] for at in columns if not is_empty(self.values[at])]
            cells = [split(x) if are_ids and str(x).strip()[0] == "[" else x for x in cells]
            return checked(cells, f"The list of choices in {self.origin}", are_ids)
        value = self.values[columns[0]]
        entries = split(value if isinstance(value, list | tuple) else self.text(columns[0]))
        return checked(entries, self._cell(columns[0]), are_ids)

    def info(self, columns: Mapping[str, int]) -> dict[str, Any]:
        """The cells that are not empty. Numbers become text, so every format gives the same."""
        cells = {key: self.values[at] for key, at in columns.items()}
        return {
            key: value if isinstance(value, list | tuple | Mapping) else text_of(value).strip()
            for key, value in cells.items()
            if not is_empty(value)
        }

    def prompt(self, prompt: PromptColumns, is_ids: bool, occurrence: int | None) -> Any:
        """Text, a sentence pair, a conversation or token ids, with its spans if it has any."""
        value = self.values[prompt.text]
        parts = list(value) if isinstance(value, list | tuple) else []
        if is_ids or (parts and all(isinstance(part, Number | JSONNumber) for part in parts)):
            ids = torch.tensor(self._numbers(prompt.text, "token ids, such as [464, 8251]"))
            what = "token positions, such as 3 or [3, 4], which a prompt of token ids needs"
            places = {name: self._numbers(at, what) for name, at in prompt.spans.items()}
            return Batch(ids, spans=places) if places else ids
        if len(parts) == 2 and all(isinstance(part, str) for part in parts):
            value = tuple(map(str, parts))
        elif parts and all(isinstance(turn, Mapping) and "role" in turn for turn in parts):
            value = parts
        else:
            value = self.text(prompt.text)
        spans: dict[str, str | Occurrence] = {}
        for name, column in prompt.spans.items():
            text, number, at = self.text(column).strip(), occurrence, prompt.occurrences.get(name)
            if at is not None and not is_empty(self.values[at]):
                number = occurrence_number(self.values[at], self._cell(at))
            spans[name] = text if number is None else Occurrence(text, number)
        return Batch(value, spans=spans) if spans else value

    def _numbers(self, column: int, what: str) -> list[int]:
        value = self.values[column]
        is_list = isinstance(value, list | tuple)
        text = " ".join(map(text_of, value)) if is_list else self.text(column)
        if not (numbers := answers.token_ids(f"[{text.strip().strip('[]')}]")):
            raise InputError(f"{self._cell(column)} is {text!r:.60}, and not {what}.")
        return numbers

    def _cell(self, column: int) -> str:
        return f"The cell {self.records.header[column].strip()!r} in {self.origin}"
