"""Inputs with named spans."""

import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from intervene.errors import InputError
from intervene.inputs.images.reading import is_image_prompt
from intervene.utils.indexing import normalise, to_python, whole_number


@dataclass(frozen=True, eq=False)
class Batch:
    """An input together with named spans of tokens, which a site selects with `token="name"`.

    The tokens of interest, such as a sentence's subject, often lie at a different position in each
    row. A span names them once, so that one site serves every row, in the base and in a source.

    Args:
        inputs: Text, a mapping of keywords, a tensor `[batch, ...]` or a tuple of positional
            arguments.
        spans: For each name, a list with one entry a row, or one entry for all rows. An entry is a
            substring, an `Occurrence` of one, a compiled regular expression, an index, a slice, a
            list of indices, or `None` where a row has no such span. For a sentence pair, a tuple
            gives a substring (or `None`) for each sentence.

    Example:
        Read token 0 of the first row and token 2 of the second. With text, the entries could be
        substrings, as in `iv.Batch(texts, spans={"subject": ["keys", "dog"]})`.

        >>> model = iv.IntervenableModel(torch.nn.Sequential(torch.nn.Identity()))
        >>> batch = iv.Batch(torch.arange(6.0).reshape(2, 3, 1), spans={"subject": [0, 2]})
        >>> site = iv.Site.module("0", token="subject")
        >>> model(batch, read={"h": site}).reads["h"].flatten()
        tensor([0., 5.])
    """

    inputs: Any
    _: KW_ONLY
    spans: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if isinstance(self.inputs, Batch):
            raise InputError("A Batch cannot hold another Batch. Give all spans to one.")
        if not isinstance(self.spans, Mapping) or not all(
            isinstance(name, str) for name in self.spans
        ):
            raise InputError(f"spans must map names to spans, not {self.spans!r}.")


@dataclass(frozen=True)
class Occurrence:
    """A span whose text occurs more than once, as it often does in a few-shot prompt.

    Args:
        text: The text to find.
        number: Which occurrence is meant: 1 for the first, 2 for the second, and -1 for the last.

    Example:
        >>> text = "France: Paris. Peru: Lima. France:"
        >>> iv.Batch(text, spans={"country": iv.Occurrence("France", -1)}).spans
        {'country': Occurrence(text='France', number=-1)}
    """

    text: str
    number: int

    def __post_init__(self) -> None:
        if not isinstance(self.text, str):
            raise InputError(f"text must be a string, not {self.text!r:.60}.")
        object.__setattr__(self, "number", whole_number(self.number, "number"))
        if self.number == 0:
            raise InputError("number must not be 0. The first occurrence is 1, and the last is -1.")


@dataclass(frozen=True)
class Characters:
    """A span that is given by ranges `(start, stop)` of a text's characters."""

    ranges: tuple[tuple[int, int], ...]


def as_batch(inputs: Any) -> Batch:
    """`inputs` as a `Batch`. A list of texts of which some have spans becomes one."""
    if isinstance(inputs, list) and any(isinstance(item, Batch) for item in inputs):
        return _joined([as_batch(item) for item in inputs])
    return inputs if isinstance(inputs, Batch) else Batch(inputs)


def _joined(batches: list[Batch]) -> Batch:
    texts: list[Any] = []
    by_row: list[dict[str, Any]] = []
    for index, batch in enumerate(batches):
        inputs = batch.inputs
        is_text = isinstance(inputs, tuple) and all(isinstance(part, str) for part in inputs)
        if not (is_text or isinstance(inputs, str | list) or is_image_prompt(inputs)):
            raise InputError(
                f"Entry {index} of the list is a {type(inputs).__name__}. Only texts and "
                "conversations can be listed: give tensors as one batch."
            )
        # A list of mappings is one conversation, and any other list holds several inputs.
        if isinstance(inputs, list) and not any(isinstance(item, Mapping) for item in inputs):
            new_texts = inputs
        else:
            new_texts = [inputs]
        texts += new_texts
        by_row += spans_by_row(batch.spans, len(new_texts))
    names = dict.fromkeys(name for row_spans in by_row for name in row_spans)
    spans = {name: [as_entry(row_spans.get(name)) for row_spans in by_row] for name in names}
    return Batch(texts, spans=spans)


def needs_text(item: Batch) -> bool:
    """Whether one input is a conversation or an image, which `Collator.with_text` has to see."""
    return isinstance(item.inputs, list) or is_image_prompt(item.inputs)


def as_entry(span: Any) -> Any:
    """A span from `spans_by_row`, as a user would give it."""
    return list(span) if isinstance(span, tuple) and not is_search(span) else span


def is_search(entry: Any) -> bool:
    """Whether a span entry has to be found in the text."""
    if isinstance(entry, tuple):
        return any(isinstance(part, str | re.Pattern | Occurrence) for part in entry)
    return isinstance(entry, str | re.Pattern | Occurrence | Characters)


def spans_by_row(spans: Mapping[str, Any], size: int) -> list[dict[str, Any]]:
    """The spans of each of `size` rows: token indices, or text that has yet to be searched for."""
    rows: list[dict[str, Any]] = [{} for _ in range(size)]
    for name, entries in spans.items():
        entries = to_python(entries)
        per_row = isinstance(entries, list)
        if per_row and size == 1 and all(hasattr(item, "__index__") for item in entries):
            per_row = False  # The list holds the indices of the only row.
        if per_row and len(entries) != size:
            raise InputError(
                f"Span {name!r} has {len(entries)} entries for {size} rows. "
                "A list gives one entry a row; each entry may itself be a list of indices."
            )
        for row, entry in zip(rows, entries if per_row else [entries] * size, strict=True):
            if is_search(entry):
                row[name] = entry
            elif isinstance(entry, tuple):
                raise InputError(
                    f"Span {name!r} is the tuple {entry}, which could be a range or indices. "
                    "Use slice(start, stop) or a list."
                )
            elif entry is not None:
                row[name] = normalise(entry, f"span {name!r}", InputError)
    return rows
