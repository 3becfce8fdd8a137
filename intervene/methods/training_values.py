"""A variable's values in the training examples, and whether the labels can stand in for them."""

import math
import weakref
from dataclasses import replace

import numpy as np

from intervene.data.causal.data import Counterfactuals
from intervene.data.examples import Example
from intervene.data.values import Values, info_keys, read_values
from intervene.errors import InputError
from intervene.execution.config import ExecutionConfig
from intervene.execution.executor import Executor
from intervene.interventions.intervention import Intervention
from intervene.metrics import METRICS
from intervene.utils.activations import Ints

_MOST_TRIED = 64  # the examples on which the model is asked
_MOST_AT_ODDS = 0.2  # the share of labels that may be mistakes
_KNOWN: "weakref.WeakKeyDictionary[Executor, dict[str, Values]]" = weakref.WeakKeyDictionary()


def training_values(executor: Executor, variable: str) -> Values:
    """The values of `variable`. Raises if there is only one, or if they are not known."""
    known, train = _KNOWN.setdefault(executor, {}), executor.splits["train"]
    if variable not in known:
        if isinstance(train, Counterfactuals):
            values = train._values(variable)
        else:
            values = read_values(train, variable)
        if not values.classes.any():
            raise InputError(
                f"{variable!r} has one value in all training examples, so no direction."
            )
        if values.are_labels and (
            reason := _contradiction(executor, variable, values.classes)
            or _models_objection(executor, variable, values.classes)
        ):
            base_key, source_key = info_keys(variable)
            raise InputError(
                f"This method needs the values of {variable!r}, and the labels cannot stand in "
                f"for them: {reason}. Give each example info={{{base_key!r}: the base's value, "
                f"{source_key!r}: the source's}}, or in a file the columns base_value and "
                "source_value."
            )
        known[variable] = values
    return known[variable]


def _contradiction(executor: Executor, variable: str, labels: Ints) -> str | None:
    """A value belongs to one input, so an input that recurs must bring the same label."""
    data = executor.data
    examples = data.swapping(variable, "train")
    inputs = np.stack([data.bases[examples], data.sources[variable][examples]]).ravel()
    _, first, places = np.unique(inputs, return_index=True, return_inverse=True)
    at_odds = labels.ravel() != labels.ravel()[first[places]]
    if at_odds.sum() <= max(1, _MOST_AT_ODDS * (len(inputs) - len(first))):
        return None
    later = int(at_odds.argmax())
    one, other = (data.name(examples[at % len(examples)]) for at in (first[places[later]], later))
    return f"inputs that recur have different labels, as in {one} and {other}"


def _models_objection(executor: Executor, variable: str, labels: Ints) -> str | None:
    """If an answer is the value, the model gives it to a source as readily as to a base."""
    if not executor.data.labels.are_classes:
        return None
    train, changed = list(executor.splits["train"]), np.flatnonzero(labels[0] != labels[1])
    tried = np.random.default_rng(0).permutation(changed)[:_MOST_TRIED]
    examples = [train[at] for at in executor.data.swapping(variable, "train")[tried]]
    if not examples:
        return None
    bases = [Example(e.base, {}, e.base_label, base_label=e.label) for e in examples]
    sources = [replace(e, base=e.sources[variable], sources={}, choices=None) for e in examples]
    metric = METRICS["logit_difference"]
    config = ExecutionConfig(batch_size=executor.config.batch_size, replay=False)
    try:
        with Executor.open(
            executor.network, {"": bases + sources}, [()], config, [metric]
        ) as asked:
            margins = asked.score([Intervention()], asked.data.splits[""], metric)
    except InputError:  # the answers do not fit after the sources, so the model cannot say
        return None
    in_base, in_source = (margins > 0).numpy().reshape(2, -1)

    # Each source is compared with the bases of its own answer, which the model may favour anyway.
    of_base, of_source = labels[:, tried]
    shortfalls = [
        in_base[of_base == answer].mean() - is_given
        for answer, is_given in zip(of_source, in_source, strict=True)
        if answer in of_base
    ]
    # Chance seldom gives three standard errors of a difference between two shares.
    if not shortfalls or np.mean(shortfalls) <= 3 * math.sqrt(0.5 / len(shortfalls)):
        return None
    return (
        f"the model prefers the base_label in {in_base.mean():.0%} of the bases, but the label in "
        f"only {in_source.mean():.0%} of the sources, so the label depends on more than the source"
    )
