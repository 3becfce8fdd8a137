"""Examples from a table of prompts and answers, with or without sources."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from intervene.architectures.network import Network
from intervene.data.dataset import EncodedDataset
from intervene.data.encoding import build
from intervene.data.examples import Example
from intervene.errors import Argument, InputError
from intervene.example_files import answers, notes
from intervene.example_files.choices import checked, split, with_choices
from intervene.example_files.columns import ROLES, checked_names, find_columns
from intervene.example_files.formats import read_records
from intervene.example_files.labels import LabelForm
from intervene.example_files.row import Row, occurrence_number
from intervene.inputs.batch import as_batch
from intervene.model import IntervenableModel
from intervene.saving.identity import identity_of
from intervene.sites import Location, Site


def read_examples(
    source: Any,
    *,
    model: IntervenableModel | None = None,
    columns: Mapping[str, str | None] | None = None,
    spans: str | Iterable[str] = (),
    answer_space: bool | None = None,
    labels_are_ids: bool = False,
    label_lists: str | None = None,
    choices: str | Sequence[Any] | None = None,
    prompts_are_ids: bool = False,
    images: bool | None = None,
    occurrence: int | str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
) -> list[Example]:
    """Read a table with the columns `base` and `label`, and perhaps `source` and `base_label`.

    `columns={"choices": NAME}` reads the answers that accuracy chooses among, from cells such as
    `is|are` or `[" is", " are"]`. A label that is a list of texts becomes an `AnyOf`.

    The variable of `source` is called `"X"`. For others, or for several, use a column `source_NAME`
    for each. With no source, the examples suit `train`, `evaluate` and steering. Other columns go
    to each example's `info`, as text. What was changed or left out is logged as a warning to the
    logger `intervene`.

    Args:
        source: The path of a CSV, TSV, JSON Lines, JSON, Excel or Parquet file; a pandas frame; a
            `datasets.Dataset`; or a list of dicts.
        model: If given, every row is checked against it, a classifier's labels become indices,
            and a language model's answers get the leading space that it expects. Without it,
            labels are the text in the table.
        columns: Your names for any of those columns, as in `{"base": "prompt"}`.
            `{"source": None}` says that a column called `source` holds no prompts.
        spans: Names of spans. The text of `"subject"` is in the columns `base_subject` and
            `source_subject`, or else in the column `subject`.
        answer_space: Whether to put a space before answers that have none. By default, the
            model is asked.
        labels_are_ids: Whether each label is a token id, such as `318`, or a list of them. By
            default, a number is an answer to be written in digits, or a classifier's class.
        label_lists: What a list in a label's cell is: `"alternatives"`, any of which is right; a
            `"sequence"` of token ids that spell one answer; or `"text"`, brackets and all. By
            default, texts are alternatives, and ids follow the column's name: `answers` holds
            alternatives, and `label` or `answer` a sequence. Any other list of numbers is refused.
        choices: The choices of every row, in place of a column: a list, or text as in a cell.
        prompts_are_ids: Whether a prompt such as `"[464, 8251]"` is token ids. A real list of
            numbers, as in JSON or Parquet, always is.
        images: Whether the columns `base_image` and `source_image`, or else `image`, have each
            prompt's image, by its path from the table's folder. By default they do if `model` has
            a processor. With `source_image` and no `source`, the source has the base's text.
        occurrence: Which one is meant where a span's text occurs several times: `"first"`,
            `"last"`, or a number from 1. A column such as `subject_occurrence` sets it for a row.
        encoding: That of a text file, such as `"shift-jis"`. By default a file is read as UTF-8,
            as UTF-16 if it has a byte-order mark, and otherwise as Windows-1252.
        sheet: The name of the sheet to read, where a workbook has examples on several.

    Returns:
        An example for each row, in order.

    Example:
        >>> rows = [{"base": "The keys", "source": "The key", "label": " is"}]
        >>> iv.read_examples(rows)
        [Example(base='The keys', sources={'X': 'The key'}, label=' is', base_label=None)]
    """
    if not isinstance(answer_space, bool | None):
        raise InputError(f"answer_space must be True, False or None, not {answer_space!r}.")
    for name, value in (("labels_are_ids", labels_are_ids), ("prompts_are_ids", prompts_are_ids)):
        if not isinstance(value, bool):
            raise InputError(f"{name} must be True or False, not {value!r}.")
    if model is not None:
        identity_of(model)
    elif answer_space:
        raise InputError("answer_space needs model=.")
    spans = [spans] if isinstance(spans, str) else list(spans)
    pairs = read_pairs(
        source,
        columns,
        spans,
        needs_source=False,
        labels_are_ids=labels_are_ids,
        label_lists=label_lists,
        prompts_are_ids=prompts_are_ids,
        with_images=bool(model and model.processor) if images is None else images,
        choices=choices,
        occurrence=occurrence,
        encoding=encoding,
        sheet=sheet,
    )
    if model is not None:
        pairs.check(model._network, [])
        pairs = pairs.with_model_labels(model._network, answer_space)
    elif not labels_are_ids:
        pairs.notes.extend(notes.answer_notes(pairs.examples))
        if answer_space is False:
            pairs = replace(pairs, examples=answers.as_written(pairs.examples))
    for note in pairs.notes:
        logging.getLogger("intervene").warning(note)
    return pairs.examples


@dataclass(frozen=True)
class Pairs:
    """The examples of one table, and notes on how they were read."""

    name: str
    examples: list[Example]
    notes: list[str]
    labels_are_ids: bool
    has_images: bool

    def check(self, network: Network, sites: Sequence[Site]) -> EncodedDataset:
        """Raise if a prompt does not suit the model or `sites`. This needs no weights."""
        self._require_one_form()
        prompts = [
            replace(example, label=0, base_label=None, choices=None) for example in self.examples
        ]
        data = self._encoded(network, sites, prompts)
        if self.labels_are_ids:
            answers.check_ids(network, self.examples)
        return data

    def with_model_labels(self, network: Network, answer_space: bool | None) -> "Pairs":
        """A copy whose labels are the model's class indices, or answers spaced as it expects."""
        examples, messages = self.examples, list(self.notes)
        if not self.labels_are_ids and answers.are_classes(network, examples):
            examples = answers.as_classes(network, examples)
        elif not self.labels_are_ids:
            messages += notes.answer_notes(examples)
            # The executor settles the space at the start of a decoder, unless the user has.
            if answer_space is not None or not network.architecture.is_encoder_decoder:
                examples, note = answers.with_spaces(network, examples, self.name, answer_space)
                if note:
                    messages.append(note)
        self._encoded(network, [], examples)
        return replace(self, examples=examples, notes=messages)

    def _require_one_form(self) -> None:
        id_origins, text_origins = [], []
        for example in self.examples:
            for prompt in (example.base, *example.sources.values()):
                if isinstance(as_batch(prompt).inputs, Tensor):
                    id_origins.append(example.origin)
                else:
                    text_origins.append(example.origin)
        if id_origins and text_origins:
            raise InputError(
                f"A prompt in {id_origins[-1]} is token ids, and one in {text_origins[-1]} is "
                "text. Use one form for all."
            )

    def _encoded(
        self, network: Network, sites: Sequence[Site], examples: list[Example]
    ) -> EncodedDataset:
        variables = list(dict.fromkeys(name for example in examples for name in example.sources))
        locations = [Location(site, name) for site in sites for name in variables]
        data = build(network, locations, {self.name: examples}, variables)
        # A model with rotary positions runs past its context without complaint.
        config = getattr(network.architecture.core, "config", None)
        limit = getattr(config, "max_position_embeddings", None)
        vocabulary = getattr(config, "vocab_size", None)
        are_ids = isinstance(as_batch(examples[0].base).inputs, Tensor)
        for row, name in data.prompts():
            largest = max(row.fields["input_ids"])
            if are_ids and isinstance(vocabulary, int) and largest >= vocabulary:
                raise InputError(
                    f"The model's token ids go up to {vocabulary - 1}, and {name()} has the id "
                    f"{largest}. Use the ids of this model's tokenizer."
                )
            if isinstance(limit, int) and 0 < limit < len(row):
                raise InputError(
                    f"The model takes at most {limit} tokens, and {name()} has {len(row)} tokens. "
                    "Shorten it."
                )
        return data


def read_pairs(
    source: Any,
    names: Mapping[str, str | None] | None,
    spans: Sequence[str],
    *,
    needs_source: bool = True,
    labels_are_ids: bool,
    label_lists: str | None = None,
    prompts_are_ids: bool,
    with_images: bool,
    choices: str | Sequence[Any] | None,
    occurrence: int | str | None,
    encoding: str | None,
    sheet: str | None,
) -> Pairs:
    """Read the table, with every check that needs no model."""
    roles = checked_names(names)
    form = LabelForm(labels_are_ids, label_lists)
    shared_choices = None
    if choices is not None:
        if roles.get("choices"):
            column = Argument("columns", {"choices": roles["choices"]})
            raise InputError("Give either ", Argument("choices"), " or ", column, ".")
        shared_choices = checked(split(choices), "The list of choices", labels_are_ids)
    number = None if occurrence is None else occurrence_number(occurrence, "occurrence")
    records = read_records(source, [*ROLES, *filter(None, roles.values())], encoding, sheet)
    if not (records.header or records.rows):
        raise InputError(f"{records.name} has no rows.")
    columns = find_columns(records, roles, spans, needs_source, with_images)
    if len({prompt.image is None for prompt in (columns.base, *columns.sources.values())}) > 1:
        raise InputError(
            f"{records.name} has an image for only some of a row's prompts. Give the columns "
            "base_image and source_image, or one column image for both."
        )
    if not records.rows:
        raise InputError(f"{records.name} has a header, but no rows.")
    if not any(columns.base_label in cells for _, cells in records.rows):
        columns = replace(columns, base_label=None)
    info_keys: dict[int, list[str]] = {}
    for key, place in (columns.others(records.header) | columns.values).items():
        info_keys.setdefault(place, []).append(key)
    examples = []
    for origin, values in records.rows:
        row = Row(records, origin, values)
        base = row.prompt(columns.base, prompts_are_ids, number)
        # With several variables, a row swaps those that it has a source for.
        swapped = {
            name: prompt for name, prompt in columns.sources.items() if prompt.text in values
        }
        sources = {
            name: row.prompt(prompt, prompts_are_ids, number)
            for name, prompt in (swapped or columns.sources).items()
        }
        label = row.label(columns.label, form)
        base_label = None if columns.base_label is None else row.label(columns.base_label, form)
        info = row.info(info_keys)
        example = Example(base, sources, label, base_label=base_label, info=info, origin=origin)
        row_choices = (
            row.choices(columns.choices, labels_are_ids) if columns.choices else shared_choices
        )
        examples.append(with_choices(example, row_choices) if row_choices else example)
    messages = [*records.notes, *notes.table_notes(records, columns, examples, form)]
    return Pairs(records.name, examples, messages, labels_are_ids, columns.base.image is not None)
