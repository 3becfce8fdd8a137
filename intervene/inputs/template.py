"""Prompts that are made from a text with slots."""

import contextlib
import inspect
import re
import string
from collections.abc import Iterable
from typing import Any

from intervene.errors import InputError, suggest
from intervene.inputs.batch import Batch, Characters
from intervene.utils.indexing import to_python

_NAME = re.compile(r"(?!\d+$)\w[\w .-]*")


class Template:
    """A text with named slots. Filling it gives a prompt in which each slot is a span.

    A site then selects a slot with `token="name"`, or one of its tokens with `"name:first"` or
    `"name:last"`, wherever it lies in each prompt. A span has every token that overlaps the slot's
    text. A template also serves as the `to_input` of `counterfactuals`.

    Args:
        text: The prompt, with slots as in `str.format`. A slot may occur several times, and its
            span then has all of them. Write a brace that is part of the text twice.

    Example:
        >>> prompt = iv.Template("The {subject} near the {noun}")
        >>> filled = prompt(subject="keys", noun="keys")
        >>> filled.inputs, list(filled.spans)
        ('The keys near the keys', ['subject', 'noun'])
    """

    def __init__(self, text: str) -> None:
        try:
            self._parts = list(string.Formatter().parse(text))
        except (TypeError, ValueError) as error:
            raise InputError(f"{text!r:.80} is not a template: {error}.") from None
        self.text = text
        for _, name, form, conversion in self._parts:
            if name is not None and (not _NAME.fullmatch(name) or conversion or "{" in str(form)):
                raise InputError(
                    f"Each slot of {text!r:.80} needs a plain name, as in {{noun}}. Write a brace "
                    "that is part of the text twice."
                )
        # A causal model gives a function the values that its parameters name.
        with contextlib.suppress(ValueError):  # a name such as "a.b" can be no parameter's
            kind = inspect.Parameter.KEYWORD_ONLY
            parameters = [inspect.Parameter(slot, kind) for slot in self.slots]
            self.__signature__ = inspect.Signature(parameters)

    @property
    def slots(self) -> tuple[str, ...]:
        """The names of the slots, in order."""
        return tuple(dict.fromkeys(name for _, name, _, _ in self._parts if name))

    def __call__(self, /, **values: Any) -> Batch:
        """Fill the slots.

        Args:
            values: The text or number for each slot. Lists of one length give a prompt for each of
                their entries. A slot that is filled with `""` has no span.

        Returns:
            The prompt or prompts, with their spans.
        """
        for name in values:
            if name not in self.slots:
                raise InputError(f"{self!r} has no slot {name!r}. {suggest(name, self.slots)}")
        values = {name: to_python(value) for name, value in values.items()}
        lists = {
            name: value for name, value in values.items() if isinstance(value, list | tuple | range)
        }
        if not lists:
            text, spans = self._fill(values)
            return Batch(text, spans=spans)
        lengths = {name: len(entries) for name, entries in lists.items()}
        if len(set(lengths.values())) > 1 or 0 in lengths.values():
            raise InputError(f"The lists must have one length above 0, but they have {lengths}.")
        rows = [
            self._fill(values | dict(zip(lists, row, strict=True)))
            for row in zip(*lists.values(), strict=True)
        ]
        by_slot = {name: [spans.get(name) for _, spans in rows] for name in self.slots}
        return Batch([text for text, _ in rows], spans=by_slot)

    def _fill(self, values: dict[str, Any]) -> tuple[str, dict[str, Characters]]:
        if missing := [name for name in self.slots if values.get(name) is None]:
            raise InputError(f"{self!r} needs a value for {', '.join(map(repr, missing))}.")
        text = ""
        ranges: dict[str, list[tuple[int, int]]] = {}
        for literal, name, form, _ in self._parts:
            text += literal
            if name is None:
                continue
            value = self._written(name, values[name], form or "")
            if value:
                # A space at either end may belong to a neighbour's token, so the span omits it.
                word = value.strip() or value
                start = len(text) + value.index(word)
                ranges.setdefault(name, []).append((start, start + len(word)))
                text += value
        return text, {name: Characters(tuple(pairs)) for name, pairs in ranges.items()}

    def _written(self, name: str, value: Any, form: str) -> str:
        if isinstance(value, Iterable | Batch | Template) and not isinstance(value, str):
            raise InputError(f"The slot {name!r} takes text or a number, not {value!r:.60}.")
        try:
            return format(value, form)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"{self!r} cannot write {value!r:.60} in the format {form!r}: {error}."
            ) from None

    def __repr__(self) -> str:
        return f"Template({self.text!r})"
