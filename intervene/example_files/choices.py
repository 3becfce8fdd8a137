"""The ways in which people write a list, and the choices of an example."""

import ast
import contextlib
import json
import re
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from numbers import Number
from typing import Any

from intervene.data.examples import AnyOf, Example, forms_of, labels_of, with_answers
from intervene.errors import InputError
from intervene.example_files.answers import token_ids
from intervene.example_files.records import JSONNumber, is_empty, text_of

_QUOTED = r""""(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'"""
_LONGEST_LITERAL = 500_000  # Python's parser needs hundreds of bytes for each character
_BRACKETS = ("[]", "()", "{}")
_SEPARATORS = ("\n", "|", ";", ",", "/", " ")  # the first that occurs parts the choices


def written_list(text: str) -> list[Any] | None:
    """The list that JSON, Python or NumPy would write as `text`, if there is one."""
    text = text.strip()
    if text[:1] + text[-1:] not in ("[]", "()"):
        return None
    with contextlib.suppress(ValueError, RecursionError):
        return list(json.loads(text, parse_int=JSONNumber, parse_float=JSONNumber))
    # Python would join the texts of NumPy's [' is' ' are'], which has no comma.
    if text[0] == "[" and (texts := _quoted_texts(text[1:-1])):
        return texts
    if len(text) <= _LONGEST_LITERAL:
        with contextlib.suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            with warnings.catch_warnings(action="ignore"):  # about unknown escapes
                value = ast.literal_eval(text)
            # A pair of numbers in round brackets is more often an answer, such as a point.
            if isinstance(value, list) or (type(value) is tuple and str in map(type, value)):
                return list(value)
    return None


def _quoted_texts(text: str) -> list[str] | None:
    if re.fullmatch(rf"(?:[ \n,;|]|{_QUOTED})*+", text):
        with contextlib.suppress(SyntaxError, ValueError):
            return [ast.literal_eval(entry) for entry in re.findall(_QUOTED, text)]
    return None


def split(value: Any) -> list[Any]:
    """The entries of a list, or of text such as `is|are`, `is, are` or `[" is", " are"]`."""
    if isinstance(value, list | tuple):
        return list(value)
    if not isinstance(value, str):
        return [value]
    text = value.strip()
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(entries := json.loads(text, parse_int=str, parse_float=str), list):
            return [json.dumps(x) if isinstance(x, bool) else x for x in entries]
    text = text[1:-1] if text[:1] + text[-1:] in _BRACKETS else value.rstrip()
    # Python writes [' is', ' are'], and NumPy writes the same with no comma.
    if (texts := _quoted_texts(text)) is not None:
        return texts
    separator = next((own for own in _SEPARATORS if own in text.strip()), "\n")
    entries = [entry.rstrip() for entry in text.split(separator) if entry.strip()]
    # A space after a separator is only layout, unless the first entry has one too.
    return entries if all(x[0] == " " for x in entries) else [x.lstrip() for x in entries]


def checked(entries: Sequence[Any], who: str, are_ids: bool) -> list[Any]:
    """`entries` as answers. An entry that is a list has the forms, or the token ids, of one."""

    def text(entry: Any) -> str:
        if is_empty(entry) or not isinstance(entry, str | Number):
            raise InputError(f"{who} has {entry!r:.60}, which is not an answer.")
        return text_of(entry)

    def answer(entry: Any) -> Any:
        is_list = isinstance(entry, list | tuple | AnyOf) and entry != [] and entry != ()
        forms = [text(form) for form in getattr(entry, "answers", entry if is_list else [entry])]
        if not are_ids:
            return AnyOf(*forms) if is_list else forms[0]
        if isinstance(entry, AnyOf) or not (ids := token_ids(f"[{', '.join(forms)}]")):
            raise InputError(f"{who} has {entry!r:.60}, which is not a token id or a list of them.")
        return ids if len(ids) > 1 else ids[0]

    found = [*map(answer, entries)]
    if len(found) < 2:
        raise InputError(
            f"{who} must list two answers or more, as in is|are, but was read as {found!r:.80}."
        )
    repeated, count = Counter(map(repr, found)).most_common(1)[0]
    if count > 1:
        raise InputError(f"{who} has {repeated:.60} twice.")
    return found


def is_among(answer: Any, choices: Sequence[Any]) -> bool:
    """Whether `answer` is one of `choices`, whatever their letter case and spaces."""
    keys = {_key(form) for choice in choices for form in forms_of(choice)}
    return any(_key(form) in keys for form in forms_of(answer))


def with_choices(example: Example, choices: list[Any]) -> Example:
    """`example` with `choices`. A leading space that only one side has is given to both."""
    for field in ("label", "base_label"):
        if (answer := getattr(example, field)) is not None and not is_among(answer, choices):
            raise InputError(
                f"The {field} in {example.origin} is {answer!r:.60}, which is not among its "
                f"choices, {choices!r:.200}."
            )
    example = replace(example, choices=choices)
    forms = {form for choice in choices for form in forms_of(choice) if isinstance(form, str)}
    absent = [x for x in labels_of(example) if isinstance(x, str) and x not in forms]
    if any(f" {label}" in forms or label.removeprefix(" ") in forms for label in absent):
        return with_answers(example, lambda text: text if text[0].isspace() else f" {text}")
    return example


def _key(form: Any) -> str:
    return str(form).strip().casefold()
