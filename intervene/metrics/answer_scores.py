"""The log-probabilities of answers that have several forms or several tokens."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from intervene.data.answers import FIRST_OTHER_CHOICE, LABEL, Answers
from intervene.data.example_batch import ExampleBatch
from intervene.errors import InputError
from intervene.utils.activations import Ints, at_least_float32, on_device


class _FormTables(NamedTuple):
    """Where to find each form of each answer of a batch. Forms are numbered through the batch.

    Attributes:
        by_token: `[3, tokens]`: each token's row of the logits, its id, and the number of its form.
        by_form: `[3, forms]`: each form's example, its answer, and which form of that answer it is.
    """

    by_token: Ints
    by_form: Ints


def score_answers(logits: Tensor, batch: ExampleBatch, answers: Answers) -> tuple[Tensor, Tensor]:
    """The log-probability of each answer `[examples, answers]`, and whether the label is the top.

    An answer that an example lacks gets minus infinity. The label is the top if it is likelier than
    every other choice, or with no choices, if each token of one of its forms has the highest logit.

    Args:
        logits: A row for each label token of `batch`, and then of its extra examples.
    """
    tables = _form_tables(batch, answers)
    _, token_ids, form_of_token = tables.by_token
    example_of_form, answer_of_form, place_of_form = tables.by_form
    example_of_token = batch.indices[example_of_form[form_of_token]]
    require_known(token_ids, example_of_token, batch, logits.shape[1])

    # Sum over the tokens of each form.
    rows, tokens, forms = on_device(tables.by_token, logits.device)
    logits = at_least_float32(logits)
    token_scores = logits[rows, tokens] - logits.logsumexp(1)[rows]
    token_misses = (logits.argmax(1)[rows] != tokens).to(token_scores)
    zeros = token_scores.new_zeros(len(example_of_form))
    form_scores = zeros.index_add(0, forms, token_scores)
    form_misses = zeros.index_add(0, forms, token_misses)

    # Combine the forms of each answer, in a grid `[examples, answers, forms]`.
    answer_count = max(FIRST_OTHER_CHOICE, answer_of_form.max()) + 1
    shape = len(batch), answer_count, place_of_form.max() + 1
    cells = tuple(on_device(tables.by_form, logits.device))
    # Empty cells get the lowest number, since minus infinity would give a gradient of NaN.
    lowest = torch.finfo(form_scores.dtype).min
    scores = form_scores.new_full(shape, lowest).index_put(cells, form_scores).logsumexp(2)
    scores = scores.masked_fill(scores <= lowest, -torch.inf)

    misses = form_misses.new_ones(shape).index_put(cells, form_misses)
    is_greedy = (misses[:, LABEL] == 0).any(1)
    beats_choices = scores[:, LABEL] > scores[:, FIRST_OTHER_CHOICE:].amax(1)
    is_other_choice = answer_of_form >= FIRST_OTHER_CHOICE
    has_choices = np.bincount(example_of_form, is_other_choice, len(batch)) > 0
    return scores, torch.where(on_device(has_choices, logits.device), beats_choices, is_greedy)


def _form_tables(batch: ExampleBatch, answers: Answers) -> _FormTables:
    label_lengths = batch.data.labels.counts[batch.with_extras().indices]
    first_rows = (label_lengths.cumsum() - label_lengths).tolist()
    next_extra = len(batch)  # the extra examples follow all of the batch's own
    by_token: list[tuple[int, int, int]] = []
    by_form: list[tuple[int, int, int]] = []
    for place, example in enumerate(batch.indices.tolist()):
        first_row_of = {example: first_rows[place]}
        for extra in answers.extras[example]:
            first_row_of[extra] = first_rows[next_extra]
            next_extra += 1
        forms_so_far: Counter[int] = Counter()
        for answer, tokens, run in answers.candidates[example]:
            for row, token in enumerate(tokens, start=first_row_of[run]):
                by_token.append((row, token, len(by_form)))
            by_form.append((place, answer, forms_so_far[answer]))
            forms_so_far[answer] += 1
    return _FormTables(np.array(by_token).T.copy(), np.array(by_form).T.copy())


def require_known(tokens: Ints, examples: Ints, batch: ExampleBatch, classes: int) -> None:
    """Raise unless each of `tokens`, from an answer of its entry of `examples`, is a class."""
    is_outside = (tokens < 0) | (tokens >= classes)
    if is_outside.any():
        first = is_outside.argmax()
        raise InputError(
            f"{batch.data.name(examples[first])} has the answer {tokens[first]}, but the model "
            f"has {classes} classes, counted from 0."
        )
