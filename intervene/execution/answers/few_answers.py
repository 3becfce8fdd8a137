"""Tasks with a few answers, none of which is the model's top token.

After "The keys to the cabinet", a model may rank " are" far above " is" and still put " were"
first. Accuracy over the whole vocabulary is then near 0 with any swap, however well it works.
"""

import numpy as np

from intervene.architectures.network import Network
from intervene.data import encoding
from intervene.data.answers import Forms, can_be_choices
from intervene.data.dataset import EncodedDataset
from intervene.data.examples import AnyOf, Example
from intervene.errors import InputError
from intervene.execution.answers.sampling import odd_stride
from intervene.execution.batching.common_length import common_length
from intervene.execution.batching.length_groups import in_batches
from intervene.execution.passes.runner import Runner
from intervene.inputs.tables import TokenTable
from intervene.sites import Locations
from intervene.utils.activations import Ints

_MOST_ANSWERS = 10
# A first sample decides if all of its examples agree. Otherwise a larger one does.
_FIRST_TRIED = 8
_MOST_TRIED = 64


def mostly_gives_none(runner: Runner) -> bool:
    """Whether the unedited model gives none of the distinct answers on most of a sample."""
    data = runner.data
    examples = np.concatenate(list(data.splits.values()))
    tried = examples[:: odd_stride(len(examples), _MOST_TRIED)]
    first = tried[:: odd_stride(len(tried), _FIRST_TRIED)]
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
    choices = []
    choice_of: dict[tuple[int, ...], AnyOf] = {}
    for forms in data.distinct_answers:
        choices.append(AnyOf(*(list(form) for form in forms)))
        choice_of |= dict.fromkeys(forms, choices[-1])

    def example(index: int) -> Example:
        sources = {name: rows[index] for name, rows in data.sources.items() if rows[index] >= 0}
        return Example(
            table.rows[data.bases[index]].prompt(),
            {name: table.rows[place].prompt() for name, place in sources.items()},
            choice_of[data.labels.tokens_of(index)],
            choices=choices,
            origin=data.name(index),
        )

    parts = {
        name: [example(index) for index in part.tolist()] for name, part in data.splits.items()
    }
    return encoding.build(network, locations, parts, unplaced=list(data.sources))


def has_few_answers(network: Network, data: EncodedDataset) -> bool:
    """Whether a language model's examples have no choices, and share a few answers."""
    if not isinstance(data.table, TokenTable) or not data.labels.are_classes:
        return False
    if network.architecture.language_head is None and data.mask_tokens is None:
        return False
    if data.answers and data.answers.lists_choices:
        return False
    answers: list[Forms] = data.distinct_answers
    examples = np.concatenate(list(data.splits.values()))
    mentions = len(examples) + int((data.changes[examples] >= 0).sum())
    if not 2 <= len(answers) <= min(_MOST_ANSWERS, mentions // 2):
        return False
    answer_lengths = {len(form) for forms in answers for form in forms}
    if data.mask_tokens is not None and len(answer_lengths) > 1:
        return False  # No prompt has the right number of masks for all of the answers.
    return can_be_choices(answers)


def _gives_an_answer(runner: Runner, examples: Ints) -> list[bool]:
    """Whether the top tokens follow each label to its end, or leave it for another answer."""
    data = runner.data
    forms = [form for answer in data.distinct_answers for form in answer]
    beginnings = {form[: count + 1] for form in forms for count in range(len(form))}
    gives_one = []
    for batch in in_batches([examples], runner.batch_size):
        top_tokens = runner.logits(batch).argmax(-1).cpu()
        by_example = top_tokens.split(data.labels.counts[batch].tolist())
        for example, tokens in zip(batch.tolist(), by_example, strict=True):
            label = data.labels.tokens_of(example)
            written = tuple(tokens.tolist())
            agreed = common_length(written, label)
            gives_one.append(agreed == len(label) or written[: agreed + 1] in beginnings)
    return gives_one
