"""The same examples with other labels. Where it can, an executor keeps its cache for them."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
import torch

from intervene.data.dataset import EncodedDataset
from intervene.data.examples import Example
from intervene.data.labels import Labels
from intervene.execution.executor import Executor
from intervene.methods.base import Method
from intervene.utils.activations import Ints


def keeps_inputs(data: EncodedDataset) -> bool:
    """Whether labels can change alone. Longer answers are part of the input, as are choices."""
    return bool(data.labels.counts.max() == 1 and not data.answers)


def shuffled_data(data: EncodedDataset, random: np.random.Generator) -> EncodedDataset:
    """`data`, with the labels of each split dealt out at random."""
    order = np.arange(len(data))
    for examples in data.splits.values():
        order[examples] = random.permutation(examples)
    labels = Labels.one_each(data.labels.values[torch.from_numpy(order)])
    base_labels = Labels.one_each(data.base_labels.values[data.base_labels.offsets[order].tolist()])
    return replace(data, labels=labels, base_labels=base_labels, changes=data.changes[order])


def shuffled_examples(given: Iterable[Example], random: np.random.Generator) -> list[Example]:
    """The same for examples that are yet to be encoded."""
    examples = list(given)
    others = [examples[at] for at in random.permutation(len(examples))]
    return [
        replace(example, label=other.label, base_label=other.base_label, choices=other.choices)
        for example, other in zip(examples, others, strict=True)
    ]


def shuffled_values(executor: Executor, method: Method, random: np.random.Generator) -> Executor:
    """`executor`, with any values of the variables that `method` learns from dealt at random."""
    if (values := method.facts(executor)) is None:
        return executor
    data, examples = executor.data, list(executor.splits["train"])
    for variable, classes in zip(data.sources, values, strict=True):
        pairs = random.permutation(classes).reshape(-1, 2).tolist()
        for at, (base, source) in zip(data.swapping(variable, "train"), pairs, strict=True):
            info = {**examples[at].info, variable: base, f"source_{variable}": source}
            examples[at] = replace(examples[at], info=info)
    other = executor.with_data(data, executor.config)
    other.splits = {"train": examples}
    return other


def relabelled_data(data: EncodedDataset, new: Mapping[str, Ints]) -> EncodedDataset:
    """`data`, with a label and a base label `[2, examples]` for some splits. -1 is none."""
    both = np.stack([data.labels.values, data.base_labels.values.numpy()[data.base_labels.offsets]])
    for name, own in new.items():
        both[:, data.splits[name]] = own
    labels, base_labels = map(Labels.one_each, torch.from_numpy(both))
    changes = np.where(both[1] < 0, -1, both[0] != both[1])
    splits = {name: data.splits[name] for name in new}  # the others' answers no longer compete
    return replace(data, splits=splits, labels=labels, base_labels=base_labels, changes=changes)


def relabelled_examples(given: Iterable[Example], new: Ints, choices: list[int]) -> list[Example]:
    """The same for examples that are yet to be encoded. Those that have choices get `choices`."""
    return [
        replace(e, label=label, base_label=None if own < 0 else own, choices=e.choices and choices)
        for e, (label, own) in zip(given, new.T.tolist(), strict=True)
    ]
