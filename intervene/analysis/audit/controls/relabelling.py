"""The same examples with other labels. Where it can, an executor keeps its cache for them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch

from intervene.data.dataset import EncodedDataset
from intervene.data.examples import Example
from intervene.data.labels import Labels
from intervene.data.values import info_keys
from intervene.execution.executor import Executor
from intervene.methods.base import Method
from intervene.utils.activations import Ints


def keeps_inputs(data: EncodedDataset) -> bool:
    """Whether labels can change alone. Longer answers are part of the input, as are choices."""
    return bool(data.labels.counts.max() == 1 and not data.answers)


class Relabelling(Protocol):
    """A change of labels, which can be made to encoded examples or to those that a user gave."""

    def of_data(self, data: EncodedDataset, splits: Iterable[str]) -> EncodedDataset:
        """`data`, with other labels in at least `splits`. `keeps_inputs` must hold for it."""

    def of_examples(self, examples: Iterable[Example], split: str) -> list[Example]:
        """The examples of `split`, with other labels."""


@dataclass(frozen=True)
class ShuffledLabels:
    """Deals out the labels of each split at random."""

    random: np.random.Generator

    def of_data(self, data: EncodedDataset, splits: Iterable[str]) -> EncodedDataset:
        order = np.arange(len(data))
        for examples in data.splits.values():
            order[examples] = self.random.permutation(examples)
        labels = Labels.one_each(data.labels.values[torch.from_numpy(order)])
        base_label_offsets = data.base_labels.offsets[order].tolist()
        base_labels = Labels.one_each(data.base_labels.values[base_label_offsets])
        return replace(data, labels=labels, base_labels=base_labels, changes=data.changes[order])

    def of_examples(self, examples: Iterable[Example], split: str) -> list[Example]:
        examples = list(examples)
        donors = [examples[index] for index in self.random.permutation(len(examples))]
        return [
            replace(example, label=donor.label, base_label=donor.base_label, choices=donor.choices)
            for example, donor in zip(examples, donors, strict=True)
        ]


@dataclass(frozen=True)
class NewLabels:
    """Gives each example a chosen label and base label.

    Attributes:
        by_split: For each split, `[2, examples]`: the labels, and the base labels or -1 for none.
    """

    by_split: Mapping[str, Ints]

    def of_data(self, data: EncodedDataset, splits: Iterable[str]) -> EncodedDataset:
        # The other splits are dropped, so that their answers do not compete with the new ones.
        kept_splits = {name: data.splits[name] for name in splits}
        old_base_labels = data.base_labels.values.numpy()[data.base_labels.offsets]
        both = np.stack([data.labels.values, old_base_labels])
        for name, examples in kept_splits.items():
            both[:, examples] = self.by_split[name]
        labels, base_labels = both
        return replace(
            data,
            splits=kept_splits,
            labels=Labels.one_each(torch.from_numpy(labels)),
            base_labels=Labels.one_each(torch.from_numpy(base_labels)),
            changes=np.where(base_labels < 0, -1, labels != base_labels),
        )

    def of_examples(self, examples: Iterable[Example], split: str) -> list[Example]:
        # An example that has choices gets all of the new labels as its choices.
        every_label = np.concatenate(list(self.by_split.values()), axis=1)
        choices = np.setdiff1d(every_label, [-1]).tolist()
        pairs = self.by_split[split].T.tolist()
        return [
            replace(
                example,
                label=label,
                base_label=None if base_label < 0 else base_label,
                choices=choices if example.choices else example.choices,
            )
            for example, (label, base_label) in zip(examples, pairs, strict=True)
        ]


def shuffled_values(executor: Executor, method: Method, random: np.random.Generator) -> Executor:
    """`executor`, with any values of the variables that `method` learns from dealt at random."""
    classes_by_variable = method.facts(executor)
    if classes_by_variable is None:
        return executor
    data = executor.data
    examples = list(executor.splits["train"])
    for variable, classes in zip(data.sources, classes_by_variable, strict=True):
        base_key, source_key = info_keys(variable)
        pairs = random.permutation(classes).reshape(-1, 2).tolist()
        for index, (base, source) in zip(data.swapping(variable, "train"), pairs, strict=True):
            info = {**examples[index].info, base_key: base, source_key: source}
            examples[index] = replace(examples[index], info=info)
    return executor.with_data(data, executor.config, {"train": examples})
