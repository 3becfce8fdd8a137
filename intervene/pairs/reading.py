"""Examples from a table of prompt pairs."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from intervene.causal.examples import Example
from intervene.das import dataset
from intervene.das.slots import Slot
from intervene.engine.network import Network
from intervene.errors import InputError
from intervene.identity import identity_of
from intervene.inputs.batch import Batch, as_batch
from intervene.model import IntervenableModel
from intervene.pairs.answers import as_classes, with_spaces
from intervene.pairs.columns import ROLES, Columns, Prompt, checked_names, find_columns
from intervene.pairs.records import Records, is_empty, records_of
from intervene.sites import Site

_LIST = re.compile(r"""[\[(]\s*["'{].*["'}]\s*[\])]""", re.DOTALL)


def read_examples(
    source: Any,
    *,
    model: IntervenableModel | None = None,
    columns: Mapping[str, str] | None = None,
    spans: str | Iterable[str] = (),
    answer_space: bool | None = None,
) -> list[Example]:
    """Read a table with the columns `base`, `source` and `label`, and perhaps `base_label`.

    The variable of `source` is called `"X"`. For others, or for several, use a column `source_NAME`
    for each. What was changed or left out is logged as a warning to the logger `intervene`.

    Args:
        source: The path of a CSV, TSV, JSON Lines or JSON file; a pandas frame; a
            `datasets.Dataset`; or a list of dicts.
        model: If given, every row is checked against it, a classifier's labels become indices,
            and a language model's answers get the leading space that it expects. Without it,
            labels are the text in the table.
        columns: Your names for any of those columns, as in `{"base": "prompt"}`.
        spans: Names of spans. The text of `"subject"` is in the columns `base_subject` and
            `source_subject`, or else in the column `subject`.
        answer_space: Whether to put a space before answers that have none. By default, the
            model is asked.
    """
    if not isinstance(answer_space, bool | None):
        raise InputError(f"answer_space must be True, False or None, not {answer_space!r}.")
    if model is not None:
        identity_of(model)
    elif answer_space:
        raise InputError("answer_space needs model=.")
    pairs = read_pairs(source, columns, [spans] if isinstance(spans, str) else list(spans))
    if model is not None:
        pairs.check(model._network, [])
        pairs = pairs.suited_to(model._network, answer_space)
    for note in pairs.notes:
        logging.getLogger("intervene").warning(note)
    return pairs.examples


@dataclass(frozen=True)
class Pairs:
    """The examples of one table, and notes on how they were read."""

    name: str
    examples: list[Example]
    notes: list[str]

    def check(self, network: Network, sites: Sequence[Site]) -> dataset.Dataset:
        """Raise if a prompt does not suit the model or `sites`. This needs no weights."""
        return self._encoded(
            network, sites, [replace(e, label=0, base_label=None) for e in self.examples]
        )

    def suited_to(self, network: Network, answer_space: bool | None) -> "Pairs":
        """These pairs, with labels that the model takes."""
        architecture, examples, note = network.architecture, self.examples, ""
        if architecture.language_head is None:
            examples = as_classes(network, examples)
        elif not architecture.is_encoder_decoder:
            examples, note = with_spaces(network, examples, self.name, answer_space)
        self._encoded(network, [], examples)
        return Pairs(self.name, examples, [*self.notes, *filter(None, [note])])

    def _encoded(
        self, network: Network, sites: Sequence[Site], examples: list[Example]
    ) -> dataset.Dataset:
        variables = list(dict.fromkeys(name for example in examples for name in example.sources))
        slots = [Slot(site, name) for site in sites for name in variables]
        data = dataset.build(network, slots, {self.name: examples}, variables)
        # A model with rotary positions runs past its context without complaint.
        config = getattr(network.architecture.core, "config", None)
        limit = getattr(config, "max_position_embeddings", None)
        for row, name in data.prompts():
            if isinstance(limit, int) and 0 < limit < len(row):
                raise InputError(
                    f"The model takes at most {limit} tokens, and {name()} has {len(row)} tokens. "
                    "Shorten it."
                )
        return data


def read_pairs(source: Any, names: Mapping[str, str] | None, spans: Sequence[str]) -> Pairs:
    """All that can be read without a model."""
    names = checked_names(names)
    records = records_of(source, [*ROLES, *names.values()])
    if not (records.header or records.rows):
        raise InputError(f"{records.name} has no rows.")
    columns = find_columns(records, names, spans)
    if not records.rows:
        raise InputError(f"{records.name} has a header, but no rows.")
    if (at := columns.base_label) is not None and all(is_empty(x[at]) for _, x in records.rows):
        columns = replace(columns, base_label=None)
    examples = []
    for origin, values in records.rows:
        row = _Row(records, origin, values)
        base = row.prompt(columns.base)
        # With several variables, a row swaps those that it has a source for.
        swapped = {n: own for n, own in columns.sources.items() if not is_empty(values[own.text])}
        sources = {name: row.prompt(own) for name, own in (swapped or columns.sources).items()}
        label = row.text(columns.label)
        base_label = None if columns.base_label is None else row.text(columns.base_label)
        examples.append(Example(base, sources, label, base_label=base_label, origin=origin))

    return Pairs(records.name, examples, [*records.notes, *_notes(records, columns, examples)])


def _notes(records: Records, columns: Columns, examples: list[Example]) -> Iterator[str]:
    """What may not be as the user meant."""

    def rows(is_odd: Callable[[str], object]) -> str:
        found = [e.origin for e in examples if any(map(is_odd, _texts(e)))]
        return f"{found[0]}" + f" and {len(found) - 1} more" * (len(found) > 1) if found else ""

    used = columns.used
    if unused := [x for at, x in enumerate(records.header) if at not in used and x.strip()]:
        yield f"These columns of {records.name} are not used: {', '.join(map(repr, unused))}."
    if len(columns.sources) > 1:
        yield f"The variables of {records.name} are {', '.join(map(repr, columns.sources))}."
    if where := rows(lambda text: text != text.strip(" \xa0")):
        yield (
            f"Spaces around a prompt or after a label were kept as written, in {where}. They are "
            "tokens too."
        )
    if where := rows(_LIST.fullmatch):
        yield (
            f"Text that looks like a list was read as plain text, brackets and all, in {where}. "
            "Sentence pairs and conversations need real lists, as in JSON Lines."
        )


def _texts(example: Example) -> list[str]:
    prompts = [as_batch(own).inputs for own in (example.base, *example.sources.values())]
    return [own for own in (*prompts, example.label.lstrip()) if isinstance(own, str)]


@dataclass(frozen=True)
class _Row:
    records: Records
    origin: str
    values: Sequence[Any]

    def text(self, column: int) -> str:
        value, name = self.values[column], self.records.header[column].strip()
        if is_empty(value):
            hint = ""
            if self.records.name == "the frame":
                hint = " pandas reads text such as 'NA' as missing unless keep_default_na=False."
            raise InputError(f"The cell {name!r} is empty in {self.origin}.{hint}")
        if not isinstance(value, str | int | float):
            raise InputError(f"The cell {name!r} in {self.origin} is not text: {value!r:.60}.")
        return str(value)

    def prompt(self, prompt: Prompt) -> Any:
        value = self.values[prompt.text]
        value = value.tolist() if hasattr(value, "tolist") else value
        parts = list(value) if isinstance(value, list | tuple) else []
        if len(parts) == 2 and all(isinstance(part, str) for part in parts):
            value = tuple(parts)
        elif parts and all(isinstance(turn, Mapping) and "role" in turn for turn in parts):
            value = parts
        else:
            value = self.text(prompt.text)
        spans = {name: self.text(column).strip() for name, column in prompt.spans.items()}
        return Batch(value, spans=spans) if spans else value
