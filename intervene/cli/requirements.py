"""What the metrics, methods and choices of a command need of its files."""

from collections.abc import Collection, Iterator, Sequence

from intervene.data.examples import Example
from intervene.errors import InputError, suggest
from intervene.example_files.reading import Pairs
from intervene.example_files.records import column_key
from intervene.methods import METHODS
from intervene.methods.supervised import Supervised
from intervene.metrics import METRICS

_MOST_GROUPS = 50


def check_metrics(names: Sequence[str], files: Collection[Pairs]) -> None:
    """Raise unless each metric is known, and each file has what it compares."""
    known = [name for name in METRICS if name != "squared_error"]
    for name in names:
        if name == "squared_error":
            raise InputError("squared_error needs labels that are floats. Use the Python library.")
        if name not in known:
            raise InputError(f"--metric has {name!r}, which is unknown. {suggest(name, known)}")
        for pairs in files if METRICS[name].readout.scores_base_labels else ():
            if pairs.examples[0].base_label is None:
                raise InputError(f"The metric {name} needs a column base_label in {pairs.name}.")


def check_methods(names: Sequence[str], train: Pairs | None) -> None:
    """Raise unless each method is known, and the rows have the values that it learns from."""
    for name in names:
        if name not in METHODS:
            raise InputError(f"--methods has {name!r}, which is unknown. {suggest(name, METHODS)}")
    if train is None or not (learning := _supervised(names)):
        return
    variables = {name for example in train.examples for name in example.sources}
    given = {key.removeprefix("source_") for example in train.examples for key in example.info}
    for example in train.examples:
        for name in example.sources:
            if name in given:
                is_known = {name, f"source_{name}"} <= example.info.keys()
            else:
                is_known = example.base_label is not None and len(example.sources) == 1
            if not is_known:
                raise InputError(
                    f"The method {learning[0]} needs the value of {name} in the base and the "
                    f"source of {example.origin}. Fill {_value_columns(name, variables)}"
                    + ", or if the labels are the values, a column base_label"
                    * (name not in given and len(example.sources) == 1)
                    + "."
                )


def breakdown_columns(names: Sequence[str], pairs: Pairs) -> list[str]:
    """The key in the examples' `info` of each column of --by, which must have few enough values."""
    keys = {column_key(key): key for example in pairs.examples for key in example.info}
    for name in names:
        if (key := keys.get(column_key(name))) is None:
            known = suggest(name, keys.values()) if keys else "It has no such columns."
            raise InputError(
                f"--by takes a column of {pairs.name} that is not a prompt, a span or a label, and "
                f"{name!r} is not one. {known}"
            )
        values = [example.info.get(key) for example in pairs.examples]
        if not all(isinstance(value, str | None) for value in values):
            raise InputError(f"--by needs text or numbers, and {key!r} in {pairs.name} has lists.")
        if (count := len({*values})) > _MOST_GROUPS:
            raise InputError(
                f"The column {key!r} of {pairs.name} has {count} different values, and --by takes "
                f"at most {_MOST_GROUPS}. Add a column with coarser groups."
            )
    return [keys[column_key(name)] for name in names]


def notes(
    methods: Sequence[str], metrics: Sequence[str], train: Sequence[Example], ranks: Sequence[int]
) -> Iterator[str]:
    """Notes where a method or a metric of a sweep may not do what the user expects."""
    if metrics[0] == "kl":
        yield (
            "kl comes first, so the best cell is the one whose swap changes the output least. To "
            "find a variable, put another metric first."
        )
    if not (learning := " and ".join(_supervised(methods))):
        return
    variables = dict.fromkeys(name for example in train for name in example.sources)
    for name in variables:
        examples = [example for example in train if name in example.sources]
        if name not in examples[0].info:
            count = len({repr(x) for e in examples for x in (e.label, e.base_label)})
            if count - 1 > min(ranks):
                yield (
                    f"For {learning}, the {count} distinct labels are taken for the values of "
                    f"{name}. If they are not, add {_value_columns(name, variables)}."
                )
        else:
            count = len({e.info[key] for e in examples for key in (name, f"source_{name}")})
        if 1 < count <= max(ranks):
            yield f"For {learning}, the rank of {name} is only {count - 1}: it has {count} values."


def _supervised(methods: Sequence[str]) -> list[str]:
    return [name for name in methods if isinstance(METHODS[name], Supervised)]


def _value_columns(variable: str, variables: Collection[str]) -> str:
    name = f"{variable}_value" if len(variables) > 1 else "value"
    return f"the columns base_{name} and source_{name}"
