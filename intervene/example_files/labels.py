"""The answer that a cell holds: a text, token ids, or a list of alternatives."""

import re
from dataclasses import dataclass
from numbers import Number
from typing import Any

from intervene.data.examples import AnyOf
from intervene.errors import Argument, InputError
from intervene.example_files.answers import IDS_HINT, token_ids
from intervene.example_files.records import JSONNumber, is_answer, text_of

_READINGS = ("alternatives", "sequence", "text")
# The words by which a column's name says that it holds several answers, or one.
_SEVERAL = {"answers", "alternatives", "synonyms", "aliases", "candidates", "options"}
_ONE = {"answer", "label", "target", "output", "completion", "continuation", "response"}


@dataclass(frozen=True)
class LabelForm:
    """How labels are written: the options `labels_are_ids` and `label_lists`."""

    are_ids: bool
    lists: str | None

    def __post_init__(self) -> None:
        if self.lists not in (None, *_READINGS):
            raise InputError(Argument("label_lists"), f" must be one of {', '.join(_READINGS)}.")
        if self.lists == ("text" if self.are_ids else "sequence"):
            verb = " cannot be given with " if self.are_ids else " needs "
            option = Argument("label_lists", self.lists)
            raise InputError(option, verb, Argument("labels_are_ids"), ".")

    def of_text(self, text: str, cell: str, column: str) -> Any:
        """The answer in a cell that holds no real list. `cell` is what errors call it."""
        if not self.are_ids:
            return text
        ids = token_ids(text)
        if not ids:
            raise _not_ids(text, cell)
        return self.of_list(ids, cell, column)

    def of_list(self, entries: list[Any], cell: str, column: str) -> Any:
        """The answer that a list stands for.

        People write a list of ids both for alternatives and for one long answer. Unless the user
        says which, the name of the `column` must, as `answers_idx` and `answer_ids` do.
        """
        if not self.are_ids:
            return self._any_text(entries, cell)
        reading = self.lists or _reading_by_name(column)
        is_nested = any(isinstance(entry, list | tuple) for entry in entries)
        if is_nested or (reading == "alternatives" and entries):
            forms = [
                _ids(entry if isinstance(entry, list | tuple) else [entry], cell)
                for entry in entries
            ]
            return AnyOf(*forms) if len(forms) > 1 else forms[0]
        ids = _ids(entries, cell)
        if len(entries) > 1 and reading is None:
            raise InputError(
                f"{cell} has several token ids, {ids!r:.60}. If each is a right answer, give ",
                Argument("label_lists", "alternatives"),
                ". If they spell one answer, give ",
                Argument("label_lists", "sequence"),
                ".",
            )
        return ids

    def _any_text(self, entries: list[Any], cell: str) -> AnyOf:
        if not entries or not all(is_answer(entry) for entry in entries):
            raise InputError(f"{cell} is not text, or a list of texts: {entries!r:.60}.")
        if self.lists is None and all(isinstance(entry, Number | JSONNumber) for entry in entries):
            raise InputError(
                f"{cell} is a list of numbers. {IDS_HINT} If each is a right answer, to be "
                "written in digits, give ",
                Argument("label_lists", "alternatives"),
                ". If the answer is the whole text of the cell, give ",
                Argument("label_lists", "text"),
                ".",
            )
        return AnyOf(*map(text_of, entries))


def _reading_by_name(column: str) -> str | None:
    """What a list of ids stands for, if the name of its column says so."""
    words = set(re.findall("[a-z]+", column.casefold()))
    if words & _SEVERAL:
        return "alternatives"
    return "sequence" if words & _ONE else None


def _ids(entries: Any, cell: str) -> int | list[int]:
    text = f"[{', '.join(map(text_of, entries))}]"
    ids = token_ids(text)
    if not ids:
        raise _not_ids(text, cell)
    return ids if len(ids) > 1 else ids[0]


def _not_ids(text: str, cell: str) -> InputError:
    return InputError(
        f"{cell} is {text!r:.60}, which is not a token id, such as 318, or a list of them, such "
        "as [318, 257]."
    )
