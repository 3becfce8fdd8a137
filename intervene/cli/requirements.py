"""What the metrics, methods and choices of a command need of its files."""

from collections.abc import Collection, Iterator, Sequence

from intervene.architectures import Architecture
from intervene.data.examples import Example
from intervene.data.values import info_keys, read_values
from intervene.errors import InputError, suggest
from intervene.example_files.reading import Pairs
from intervene.example_files.records import column_key
from intervene.methods import METHODS
from intervene.methods.supervised import Supervised
from intervene.metrics import METRICS
from intervene.metrics.readouts import Generated, Prediction

_MOST_GROUPS = 50


def check_metrics(names: Sequence[str], files: Collection[Pairs]) -> None:
    """Raise unless each metric is known, and each file has what it compares."""
    known = [name for name, metric in METRICS.items() if not isinstance(metric.readout, Prediction)]
    for name in names:
        if name not in METRICS:
            raise InputError(f"--metric has {name!r}, which is unknown. {suggest(name, known)}")
        if name not in known:
            raise InputError(f"{name} needs labels that are floats. Use the Python library.")
        for pairs in files:
            if METRICS[name].readout.scores_base_labels and pairs.examples[0].base_label is None:
                raise InputError(f"The metric {name} needs a column base_label in {pairs.name}.")


def check_generation(metrics: Sequence[str], architecture: Architecture) -> None:
    """Raise if one of `metrics` generates text, and the model cannot."""
    for name in metrics:
        if isinstance(METRICS[name].readout, Generated) and architecture.language_head is None:
            kind = "masked language model" if architecture.is_masked_lm else "classifier"
            raise InputError(f"{name} generates text, which a {kind} cannot. Use accuracy.")


def check_methods(names: Sequence[str], train: Pairs | None) -> None:
    """Raise unless each method is known, and the rows have the values that it learns from."""
    for name in names:
        if name not in METHODS:
            raise InputError(f"--methods has {name!r}, which is unknown. {suggest(name, METHODS)}")
    supervised = _supervised(names)
    if train is None or not supervised:
        return
    variables = _variables_of(train.examples)
    for variable in variables:
        examples = [example for example in train.examples if variable in example.sources]
        uses_labels = not any(
            key in example.info for example in examples for key in info_keys(variable)
        )
        for example in examples:
            if _has_values(example, variable, from_labels=uses_labels):
                continue
            advice = f"Fill {_value_columns(variable, variables)}"
            if uses_labels and len(example.sources) == 1:
                advice += ", or if the labels are the values, a column base_label"
            raise InputError(
                f"The method {supervised[0]} needs the value of {variable} in the base and the "
                f"source of {example.origin}. {advice}."
            )


def breakdown_columns(names: Sequence[str], pairs: Pairs) -> list[str]:
    """The key in the examples' `info` of each column of --by, which must have few enough values."""
    keys = {column_key(key): key for example in pairs.examples for key in example.info}
    for name in names:
        key = keys.get(column_key(name))
        if key is None:
            known = suggest(name, keys.values()) if keys else "It has no such columns."
            raise InputError(
                f"--by takes a column of {pairs.name} that is not a prompt, a span or a label, and "
                f"{name!r} is not one. {known}"
            )
        values = [example.info.get(key) for example in pairs.examples]
        if not all(isinstance(value, str | None) for value in values):
            raise InputError(f"--by needs text or numbers, and {key!r} in {pairs.name} has lists.")
        count = len(set(values))
        if count > _MOST_GROUPS:
            raise InputError(
                f"The column {key!r} of {pairs.name} has {count} different values, and --by takes "
                f"at most {_MOST_GROUPS}. Add a column with coarser groups."
            )
    return [keys[column_key(name)] for name in names]


def notes(
    methods: Sequence[str], metrics: Sequence[str], train: Sequence[Example], ranks: Sequence[int]
) -> Iterator[str]:
    """Notes where a method or a metric of a sweep may not do what the user expects."""
    if METRICS[metrics[0]].ignores_labels:
        yield (
            f"{metrics[0]} comes first, so the best cell is the one whose swap changes the output "
            "least. To find a variable, put another metric first."
        )
    supervised = " and ".join(_supervised(methods))
    if not supervised:
        return
    variables = _variables_of(train)
    for variable in variables:
        values = read_values(train, variable)
        count = int(values.classes.max()) + 1
        if values.are_labels and count - 1 > min(ranks):
            yield (
                f"For {supervised}, the {count} distinct labels are taken for the values of "
                f"{variable}. If they are not, add {_value_columns(variable, variables)}."
            )
        if 1 < count <= max(ranks):
            yield (
                f"For {supervised}, the rank of {variable} is only {count - 1}: it has {count} "
                "values."
            )


def _variables_of(examples: Sequence[Example]) -> list[str]:
    return list(dict.fromkeys(variable for example in examples for variable in example.sources))


def _has_values(example: Example, variable: str, *, from_labels: bool) -> bool:
    """Whether one row gives the variable's values, in its labels or else in their own columns."""
    try:
        return read_values([example], variable).are_labels == from_labels
    except InputError:
        return False


def _supervised(methods: Sequence[str]) -> list[str]:
    return [name for name in methods if isinstance(METHODS[name], Supervised)]


def _value_columns(variable: str, variables: Collection[str]) -> str:
    name = f"{variable}_value" if len(variables) > 1 else "value"
    return f"the columns base_{name} and source_{name}"
