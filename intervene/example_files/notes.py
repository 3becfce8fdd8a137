"""Notes that warn a user where a table may not say what its author meant."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence

from intervene.data.examples import AnyOf, Example, labels_of
from intervene.example_files.answers import IDS_HINT, plain_spelling, token_ids
from intervene.example_files.columns import Columns
from intervene.example_files.labels import LabelForm
from intervene.example_files.records import Records, text_of
from intervene.inputs.batch import as_batch
from intervene.inputs.images.reading import is_image_prompt

_MOST_LISTED = 12
_PLAIN_NUMBER = re.compile(r"-?\d+(\.\d*[1-9])?", re.ASCII)
_ANY_NUMBER = re.compile(r"[-\u2212(]?\d[\d.,\s]*([eE][-+]?\d+)?[-)]?")
_MISSING_NUMBER = re.compile(r"#[A-Z/0]+[!?]|#N/A|N/A|n/a|NaN|nan|<NA>|-?inf")


def table_notes(
    records: Records, columns: Columns, examples: Sequence[Example], form: LabelForm
) -> Iterator[str]:
    """The notes that hold whatever the model is."""

    def rows(is_odd: Callable[[str], object]) -> str:
        return _rows_of([example for example in examples if any(map(is_odd, _texts(example)))])

    used = columns.used
    unused = [
        column
        for index, column in enumerate(records.header)
        if index not in used and column.strip()
    ]
    if unused:
        use = " Results can be broken down by them." if columns.others(records.header) else ""
        yield (
            f"These columns of {records.name} are not part of the prompts or answers: "
            f"{_listed(unused)}.{use}"
        )
    if len(columns.sources) > 1:
        yield f"The variables of {records.name} are {_listed(list(columns.sources))}."
    used -= set(columns.values.values())
    if not isinstance(labels_of(examples[0])[0], str):
        used -= {columns.label, columns.base_label, *columns.choices}
    yield from _non_text_notes(records, used)
    where = rows(lambda text: text != text.strip(" \xa0"))
    if where:
        yield (
            f"Spaces around a prompt or after a label were kept as written, in {where}. They are "
            "tokens too."
        )
    bases = (as_batch(example.base).inputs for example in examples)
    if all(isinstance(base, str) and len(token_ids(base)) > 1 for base in bases):
        yield (
            f"The prompts of {records.name} are lists of numbers, and were read as text. If they "
            "are token ids, give prompts_are_ids=True in Python, or --prompts-are-ids to a command."
        )
    if form.lists is None:
        yield from _list_notes(records, examples, form.are_ids)
    where = rows(lambda text: not unicodedata.is_normalized("NFC", text))
    if where:
        yield (
            f"Text that is not in Unicode's usual form, NFC, was kept as written, in {where}. An "
            "accent that is stored apart from its letter can give other tokens."
        )


def _non_text_notes(records: Records, columns: set[int]) -> Iterator[str]:
    """A note on the first float or boolean in `columns`, if they have one."""
    for origin, cells in records.rows:
        for column, value in cells.items():
            if column in columns and isinstance(value, float | bool):
                yield (
                    f"The cell {records.header[column]!r} in {origin} is the "
                    f"{type(value).__name__} {value}, and was read as {text_of(value)!r}. To "
                    "choose how such cells are written, give them as text, as pandas.read_csv "
                    "does with dtype=str."
                )
                return


def _list_notes(records: Records, examples: Sequence[Example], are_ids: bool) -> Iterator[str]:
    """The notes that say how a cell in brackets was read."""

    def rows(kind: type) -> str:
        matching = [
            example
            for example in examples
            if isinstance(example.label, kind) or isinstance(example.base_label, kind)
        ]
        return _rows_of(matching)

    with_sequences = rows(list)
    with_alternatives = rows(AnyOf)
    if with_sequences:
        yield (
            f"A list of token ids is one answer of several tokens, in {with_sequences}. For "
            "alternatives, give label_lists='alternatives' in Python, or --label-lists to a "
            "command."
        )
    if are_ids and with_alternatives:
        yield (
            f"A list of token ids is several right answers, in {with_alternatives}. For one long "
            "answer, give label_lists='sequence' in Python, or --label-lists to a command."
        )
    pairs = [example for example in examples if isinstance(as_batch(example.base).inputs, tuple)]
    if pairs and not records.can_hold_lists and not is_image_prompt(as_batch(pairs[0].base).inputs):
        yield (
            f"A list of two texts is a sentence pair, in {_rows_of(pairs)}. For one prompt in "
            "brackets, use JSON Lines."
        )
    if not (are_ids or records.can_hold_lists) and with_alternatives:
        yield (
            f"A list of texts is several right answers, in {with_alternatives}. For one answer in "
            "brackets, give label_lists='text' in Python, or --label-lists to a command."
        )


def answer_notes(examples: Sequence[Example]) -> Iterator[str]:
    """The notes on labels that are kept as text, where each spelling is another answer."""
    labels = dict.fromkeys(label for example in examples for label in labels_of(example))
    # An id has no space before it. This note names no file, so a command gives it only once.
    if all(token_ids(label) and not label[0].isspace() for label in labels):
        yield f"The labels are whole numbers, and were read as text. {IDS_HINT}"
    label = next(filter(_is_reformatted, labels), None)
    if label:
        where = _rows_of(
            [example for example in examples if any(map(_is_reformatted, labels_of(example)))]
        )
        yield (
            f"Labels such as {label!r:.40} were kept as written, in {where}. Spreadsheets and "
            "pandas rewrite numbers, as from 7 to 7.0, so check that these are the answers that "
            "you mean."
        )
    spellings: dict[str, str] = {}
    for label in (text.strip() for text in labels):
        key = plain_spelling(label)
        first = spellings.setdefault(key, label)
        if key and first != label:
            where = _rows_of(
                [example for example in examples if label in map(str.strip, labels_of(example))]
            )
            yield f"The label {label!r:.40}, in {where}, is another answer than {first!r:.40}."
            break


def _is_reformatted(label: str) -> bool:
    """Whether `label` looks like a number as a program shows it, or like a missing one."""
    text = label.strip()
    if _ANY_NUMBER.fullmatch(text):
        return not _PLAIN_NUMBER.fullmatch(text)
    return bool(_MISSING_NUMBER.fullmatch(text))


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(f"{name!r:.60}" for name in names[:_MOST_LISTED]) + more


def _rows_of(examples: Sequence[Example]) -> str:
    """The origin of the first example and the number of others, or nothing if there are none."""
    if not examples:
        return ""
    more = f" and {len(examples) - 1} more" if len(examples) > 1 else ""
    return f"{examples[0].origin}{more}"


def _texts(example: Example) -> list[str]:
    prompts = [as_batch(text).inputs for text in (example.base, *example.sources.values())]
    labels = [text.lstrip() for text in labels_of(example) if isinstance(text, str)]
    return [text for text in (*prompts, *labels) if isinstance(text, str)]
