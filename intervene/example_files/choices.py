"""The ways in which people write a list, and the choices of an example."""

import ast
import contextlib
import json
import re
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from intervene.data.examples import AnyOf, Example, forms_of, labels_of, with_answers
from intervene.errors import InputError
from intervene.example_files.answers import token_ids
from intervene.example_files.records import JSONNumber, is_answer, text_of

_QUOTED = r""""(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'"""
_LONGEST_LITERAL = 500_000  # Python's parser needs hundreds of bytes for each character
_BRACKETS = ("[]", "()", "{}")
_SEPARATORS = ("\n", "|", ";", ",", "/", " ")  # The first of these that occurs is used.


def written_list(text: str) -> list[Any] | None:
    """The list that JSON, Python or NumPy would write as `text`, if there is one."""
    text = text.strip()
    if text[:1] + text[-1:] not in ("[]", "()"):
        return None
    with contextlib.suppress(ValueError, RecursionError):
        return list(json.loads(text, parse_int=JSONNumber, parse_float=JSONNumber))
    # Python would join the texts of NumPy's [' is' ' are'], which has no comma.
    texts = _quoted_texts(text[1:-1]) if text[0] == "[" else None
    if texts:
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
        entries = json.loads(text, parse_int=str, parse_float=str)
        if isinstance(entries, list):
            return [json.dumps(entry) if isinstance(entry, bool) else entry for entry in entries]
    text = text[1:-1] if text[:1] + text[-1:] in _BRACKETS else value.rstrip()
    # Python writes [' is', ' are'], and NumPy writes the same with no comma.
    texts = _quoted_texts(text)
    if texts is not None:
        return texts
    separator = next((candidate for candidate in _SEPARATORS if candidate in text.strip()), "\n")
    entries = [entry.rstrip() for entry in text.split(separator) if entry.strip()]
    # A space after a separator is only layout, unless the first entry has one too.
    if all(entry.startswith(" ") for entry in entries):
        return entries
    return [entry.lstrip() for entry in entries]


def checked(entries: Sequence[Any], who: str, are_ids: bool) -> list[Any]:
    """`entries` as answers. An entry that is a list has the forms, or the token ids, of one."""

    def text(entry: Any) -> str:
        if not is_answer(entry):
            raise InputError(f"{who} has {entry!r:.60}, which is not an answer.")
        return text_of(entry)

    def answer(entry: Any) -> Any:
        is_list = isinstance(entry, list | tuple | AnyOf) and entry != [] and entry != ()
        parts = entry if isinstance(entry, list | tuple) and is_list else forms_of(entry)
        forms = [text(part) for part in parts]
        if not are_ids:
            return AnyOf(*forms) if is_list else forms[0]
        ids = token_ids(f"[{', '.join(forms)}]")
        if isinstance(entry, AnyOf) or not ids:
            raise InputError(f"{who} has {entry!r:.60}, which is not a token id or a list of them.")
        return ids if len(ids) > 1 else ids[0]

    answers = [answer(entry) for entry in entries]
    if len(answers) < 2:
        raise InputError(
            f"{who} must list two answers or more, as in is|are, but was read as {answers!r:.80}."
        )
    repeated, count = Counter(map(repr, answers)).most_common(1)[0]
    if count > 1:
        raise InputError(f"{who} has {repeated:.60} twice.")
    return answers


def is_among(answer: Any, choices: Sequence[Any]) -> bool:
    """Whether `answer` is one of `choices`, whatever their letter case and spaces."""
    keys = {_key(form) for choice in choices for form in forms_of(choice)}
    return any(_key(form) in keys for form in forms_of(answer))


def with_choices(example: Example, choices: list[Any]) -> Example:
    """`example` with `choices`. A leading space that only one side has is given to both."""
    for field in ("label", "base_label"):
        answer = getattr(example, field)
        if answer is not None and not is_among(answer, choices):
            raise InputError(
                f"The {field} in {example.origin} is {answer!r:.60}, which is not among its "
                f"choices, {choices!r:.200}."
            )
    example = replace(example, choices=choices)
    forms = {form for choice in choices for form in forms_of(choice) if isinstance(form, str)}
    absent = [
        label for label in labels_of(example) if isinstance(label, str) and label not in forms
    ]
    if any(f" {label}" in forms or label.removeprefix(" ") in forms for label in absent):
        return with_answers(example, lambda text: text if text[0].isspace() else f" {text}")
    return example


def _key(form: Any) -> str:
    return str(form).strip().casefold()
