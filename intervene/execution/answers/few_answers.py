"""Tasks with a few answers, none of which is the model's top token.

After "The keys to the cabinet", a model may rank " are" far above " is" and still put " were"
first. Accuracy over the whole vocabulary is then near 0 with any swap, however well it works.
"""

import math

import numpy as np
import torch

from intervene.architectures.network import Network
from intervene.data import encoding
from intervene.data.answers import Forms, can_be_choices
from intervene.data.dataset import EncodedDataset
from intervene.data.examples import AnyOf, Example
from intervene.errors import InputError
from intervene.execution.passes.runner import Runner
from intervene.inputs.batch import Batch, as_entry
from intervene.inputs.tables import TokenTable
from intervene.sites import Locations
from intervene.utils.activations import Ints

_MOST_ANSWERS = 10
_FIRST_TRIED, _MOST_TRIED = 8, 64


def mostly_gives_none(runner: Runner) -> bool:
    """Whether the unedited model gives none of the distinct answers on most of a sample."""
    data = runner.data
    examples = np.concatenate([*data.splits.values()])
    tried = _spread(examples, _MOST_TRIED)
    first = _spread(tried, _FIRST_TRIED)
    gives_one = _gives_an_answer(runner, first)
    if any(gives_one) and not all(gives_one):
        gives_one += _gives_an_answer(runner, np.setdiff1d(tried, first))
    return 2 * sum(gives_one) < len(gives_one)


def with_answers_as_choices(
    network: Network, data: EncodedDataset, locations: Locations
) -> EncodedDataset:
    """The same examples, each with all the distinct answers as its choices."""
    table = data.table
    if not isinstance(table, TokenTable):
        raise InputError("A label is an AnyOf, so give the examples choices, and use accuracy.")
    choices = [AnyOf(*map(list, forms)) for forms in data.distinct_answers]
    choice_of = {form: choice for choice in choices for form in map(tuple, choice.answers)}

    def prompt(place: int) -> Batch:
        row = table.rows[place]
        fields = {name: torch.tensor(ids[: row.length]) for name, ids in row.fields.items()}
        fields["attention_mask"] = torch.ones(row.length, dtype=torch.int64)
        return Batch(fields, spans={name: as_entry(span) for name, span in row.spans.items()})

    def example(index: int) -> Example:
        sources = {name: rows[index] for name, rows in data.sources.items() if rows[index] >= 0}
        return Example(
            prompt(data.bases[index]),
            {name: prompt(place) for name, place in sources.items()},
            choice_of[data.labels.tokens_of(index)],
            choices=choices,
            origin=data.name(index),
        )

    parts = {name: [*map(example, part.tolist())] for name, part in data.splits.items()}
    return encoding.build(network, locations, parts, unplaced=[*data.sources])


def has_few_answers(network: Network, data: EncodedDataset) -> bool:
    """Whether a language model's examples have no choices, and share a few answers."""
    if not isinstance(data.table, TokenTable) or not data.labels.are_classes:
        return False
    if network.architecture.language_head is None and data.mask_tokens is None:
        return False
    if data.answers and data.answers.lists_choices:
        return False
    answers: list[Forms] = data.distinct_answers
    examples = np.concatenate([*data.splits.values()])
    mentions = len(examples) + int((data.changes[examples] >= 0).sum())
    if not 2 <= len(answers) <= min(_MOST_ANSWERS, mentions // 2):
        return False
    if data.mask_tokens is not None and len({len(x) for forms in answers for x in forms}) > 1:
        return False  # no prompt has the masks for all of them
    return can_be_choices(answers)


def _spread(examples: Ints, count: int) -> Ints:
    # Use an odd stride, since the labels of a file often alternate.
    return examples[:: math.ceil(len(examples) / count) | 1]


def _gives_an_answer(runner: Runner, examples: Ints) -> list[bool]:
    """Whether the top tokens follow each label to its end, or leave it for another answer."""
    data, batch_size, found = runner.data, runner.batch_size, []
    forms = [form for answer in data.distinct_answers for form in answer]
    beginnings = {form[: count + 1] for form in forms for count in range(len(form))}
    for start in range(0, len(examples), batch_size):
        batch = examples[start : start + batch_size]
        top_tokens = runner.logits(batch).argmax(-1).cpu().split(data.labels.counts[batch].tolist())
        for example, top in zip(batch.tolist(), top_tokens, strict=True):
            label, written = data.labels.tokens_of(example), tuple(top.tolist())
            differs = [at for at in range(len(label)) if written[at] != label[at]]
            found.append(not differs or written[: differs[0] + 1] in beginnings)
    return found
