"""A variable's values in the training examples, and whether the labels can stand in for them."""

import math
import weakref
from dataclasses import replace

import numpy as np

from intervene.data.causal.data import Counterfactuals
from intervene.data.examples import Example
from intervene.data.values import Values, info_in_words, read_values
from intervene.errors import InputError
from intervene.execution.config import ExecutionConfig
from intervene.execution.executor import Executor
from intervene.interventions.intervention import Intervention
from intervene.metrics import METRICS
from intervene.utils.activations import Bools, Ints

_MOST_TRIED = 64  # the number of examples on which the model is asked
_MOST_CONFLICTS = 0.2  # the share of recurring inputs whose labels may be mistakes
_READ_BEFORE: "weakref.WeakKeyDictionary[Executor, dict[str, Values]]" = weakref.WeakKeyDictionary()


def training_values(executor: Executor, variable: str) -> Values:
    """The values of `variable`. Raises if there is only one, or if they are not known."""
    by_variable = _READ_BEFORE.setdefault(executor, {})
    if variable not in by_variable:
        by_variable[variable] = _read_and_check(executor, variable)
    return by_variable[variable]


def _read_and_check(executor: Executor, variable: str) -> Values:
    train = executor.splits["train"]
    if isinstance(train, Counterfactuals):
        values = train._values(variable)
    else:
        values = read_values(train, variable)
    if not values.classes.any():
        raise InputError(f"{variable!r} has one value in all training examples, so no direction.")
    if values.are_labels:
        for check in (_conflicting_labels, _labels_need_the_base):
            reason = check(executor, variable, values.classes)
            if reason is not None:
                raise InputError(
                    f"This method needs the values of {variable!r}, and the labels cannot stand in "
                    f"for them: {reason}. Give each example {info_in_words(variable)}, or in a "
                    "file the columns base_value and source_value."
                )
    return values


def _conflicting_labels(executor: Executor, variable: str, labels: Ints) -> str | None:
    """The reason to doubt `labels` `[2, examples]`, if inputs that recur bring different ones.

    A value belongs to one input, so it is the same wherever that input appears.
    """
    data = executor.data
    examples = data.swapping(variable, "train")
    inputs = np.stack([data.bases[examples], data.sources[variable][examples]]).ravel()
    _, first_of_distinct, numbers = np.unique(inputs, return_index=True, return_inverse=True)
    first_use = first_of_distinct[numbers]
    conflicts = labels.ravel() != labels.ravel()[first_use]
    repeats = len(inputs) - len(first_of_distinct)
    if conflicts.sum() <= max(1, _MOST_CONFLICTS * repeats):
        return None
    conflict = int(conflicts.argmax())
    earlier = data.name(examples[first_use[conflict] % len(examples)])
    later = data.name(examples[conflict % len(examples)])
    return f"inputs that recur have different labels, as in {earlier} and {later}"


def _labels_need_the_base(executor: Executor, variable: str, labels: Ints) -> str | None:
    """The reason to doubt `labels` `[2, examples]`, if the sources alone do not get them.

    If an answer is the value, the model gives it to a source as readily as to a base.
    """
    if not executor.data.labels.are_classes:
        return None
    changed = np.flatnonzero(labels[0] != labels[1])
    tried = np.random.default_rng(0).permutation(changed)[:_MOST_TRIED]
    train = list(executor.splits["train"])
    examples = [train[index] for index in executor.data.swapping(variable, "train")[tried]]
    if not examples:
        return None
    try:
        right_on_base, right_on_source = _prefers_its_answer(executor, variable, examples)
    except InputError:  # the answers do not fit after the sources, so the model cannot say
        return None

    # Each source is compared with the bases of its own answer, which the model may favour anyway.
    base_answers, source_answers = labels[:, tried]
    shortfalls = [
        right_on_base[base_answers == answer].mean() - is_right
        for answer, is_right in zip(source_answers, right_on_source, strict=True)
        if answer in base_answers
    ]
    # Chance seldom gives three standard errors of a difference between two shares.
    if not shortfalls or np.mean(shortfalls) <= 3 * math.sqrt(0.5 / len(shortfalls)):
        return None
    return (
        f"the model prefers the base_label in {right_on_base.mean():.0%} of the bases, but the "
        f"label in only {right_on_source.mean():.0%} of the sources, so the label depends on more "
        "than the source"
    )


def _prefers_its_answer(executor: Executor, variable: str, examples: list[Example]) -> Bools:
    """`[2, examples]`: whether each base prefers `base_label`, and each source prefers `label`."""
    bases, sources = [], []
    for example in examples:
        bases.append(Example(example.base, {}, example.base_label, base_label=example.label))
        sources.append(replace(example, base=example.sources[variable], sources={}, choices=None))
    metric = METRICS["logit_difference"]
    config = ExecutionConfig(batch_size=executor.config.batch_size, replay=False)
    with Executor.open(executor.network, {"": bases + sources}, [()], config, [metric]) as unedited:
        margins = unedited.score([Intervention()], unedited.data.splits[""], metric)
    return (margins > 0).numpy().reshape(2, -1)
