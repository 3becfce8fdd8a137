"""The log-probabilities of answers that have several forms or several tokens."""

from collections import Counter

import numpy as np
import torch
from torch import Tensor

from intervene.data.answers import FIRST_OTHER_CHOICE, LABEL, Answers
from intervene.data.example_batch import ExampleBatch
from intervene.errors import InputError
from intervene.utils.activations import Ints, at_least_float32, on_device


def score_answers(logits: Tensor, batch: ExampleBatch, answers: Answers) -> tuple[Tensor, Tensor]:
    """The log-probability of each answer `[examples, answers]`, and whether the label is the top.

    An answer that an example lacks gets minus infinity. The label is the top if it is likelier than
    every other choice, or with no choices, if each token of one of its forms has the highest logit.

    Args:
        logits: A row for each label token of `batch`, and then of its extra examples.
    """
    every = batch.with_extras()
    counts = batch.data.labels.counts[every.indices]
    first_rows, extra = (counts.cumsum() - counts).tolist(), len(batch)
    by_token: list[tuple[int, int, int]] = []  # row, token, form
    by_form: list[tuple[int, int, int]] = []  # example, answer, place in the answer
    for at, example in enumerate(batch.indices.tolist()):
        runs = [example, *answers.extras[example]]
        place_of = dict(zip(runs, [at, *range(extra, extra + len(runs) - 1)], strict=True))
        extra += len(runs) - 1
        forms_so_far: Counter[int] = Counter()
        for answer, tokens, run in answers.candidates[example]:
            start = first_rows[place_of[run]]
            by_token += [(start + step, token, len(by_form)) for step, token in enumerate(tokens)]
            by_form.append((at, answer, forms_so_far[answer]))
            forms_so_far[answer] += 1
    token_table, form_table = np.array(by_token).T, np.array(by_form).T
    examples = batch.indices[form_table[0, token_table[2]]]
    require_known(token_table[1], examples, batch, logits.shape[1])
    rows, tokens, forms = on_device(token_table.copy(), logits.device)
    where = tuple(on_device(form_table.copy(), logits.device))
    logits = at_least_float32(logits)
    chosen = logits[rows, tokens] - logits.logsumexp(1)[rows]
    misses = (logits.argmax(1)[rows] != tokens).to(chosen)
    totals, missed = (x.new_zeros(len(by_form)).index_add(0, forms, x) for x in (chosen, misses))

    shape = len(batch), max(FIRST_OTHER_CHOICE, form_table[1].max()) + 1, form_table[2].max() + 1
    # The lowest number, not minus infinity, whose gradient in an empty answer would be NaN.
    lowest = torch.finfo(totals.dtype).min
    scores = totals.new_full(shape, lowest).index_put(where, totals).logsumexp(2)
    scores = scores.masked_fill(scores <= lowest, -torch.inf)
    is_greedy = (missed.new_ones(shape).index_put(where, missed)[:, LABEL] == 0).any(1)
    best_other = scores[:, FIRST_OTHER_CHOICE:].amax(1)
    has_others = np.bincount(form_table[0], form_table[1] >= FIRST_OTHER_CHOICE, len(batch)) > 0
    is_top = torch.where(
        on_device(has_others, logits.device), scores[:, LABEL] > best_other, is_greedy
    )
    return scores, is_top


def require_known(tokens: Ints, examples: Ints, batch: ExampleBatch, classes: int) -> None:
    """Raise unless each of `tokens`, from an answer of its entry of `examples`, is a class."""
    if (is_outside := (tokens < 0) | (tokens >= classes)).any():
        at = is_outside.argmax()
        raise InputError(
            f"{batch.data.name(examples[at])} has the answer {tokens[at]}, but the model has "
            f"{classes} classes, counted from 0."
        )
