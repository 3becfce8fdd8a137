"""Labels that divide the examples as the task does, but that the model has no reason to give.

They are CausalGym's control task (Arora et al., 2024). A method that makes the model give them can
make it give anything, so its success on the real labels says little about the model.
"""

import itertools
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping

import numpy as np

from intervene.analysis.audit.audit_set import AuditSet, Unavailable
from intervene.data.causal.infos import CausalValues
from intervene.data.dataset import EncodedDataset
from intervene.data.examples import Example
from intervene.data.values import value_key, values_in_info
from intervene.utils.activations import Ints

# For each split, the class of each label and then of each base label, or `None` if it has none.
Classes = dict[str, list[Hashable]]
_COMMON_TOKENS = 10_000  # most vocabularies list the commoner tokens first


def draw_arbitrary_labels(
    audited: AuditSet,
    training: EncodedDataset,
    splits: Mapping[str, Iterable[Example]],
    random: np.random.Generator,
) -> dict[str, Ints]:
    """For each of `splits`, `[2, examples]`: a new label and base label, or -1 for none.

    The classes are the values of the one variable if the examples give those, and otherwise the
    labels. Each gets an output that no label uses. With too few of those, labels change places.
    """
    if not audited.has_classes:
        raise Unavailable("the labels are not classes")
    by_label = {
        split: _label_classes(audited.data if split == "test" else training, split)
        for split in splits
    }
    spare_outputs = _spare_outputs(audited, by_label, random)

    by_value = _value_classes(audited, splits)
    if by_value is not None and len(_distinct(by_value)) <= len(spare_outputs):
        classes = by_value
    else:
        classes = by_label
    distinct = _distinct(classes)
    if len(distinct) <= len(spare_outputs):
        output_of = dict(zip(distinct, _words_first(audited, spare_outputs), strict=False))
    else:
        output_of = _exchanged_labels(distinct, random)

    if len(distinct) < 2:
        raise Unavailable("all examples have one label")
    trained_on = set(classes["train"])
    tested_on = classes["test"][: len(audited.test)]
    if 2 * sum(key in trained_on for key in tested_on) < len(tested_on):
        raise Unavailable(
            "most test labels are not in training, so give the variable's values in each "
            "example's info"
        )
    return {
        split: np.array([output_of.get(key, -1) for key in keys]).reshape(2, -1)
        for split, keys in classes.items()
    }


def _distinct(classes: Classes) -> list[Hashable]:
    return [key for key in dict.fromkeys(itertools.chain(*classes.values())) if key is not None]


def _label_classes(data: EncodedDataset, split: str) -> list[Hashable]:
    """The tokens of each label of `split`, and then those of each base label."""
    examples = data.splits[split]
    classes: list[Hashable] = []
    for labels in (data.labels, data.base_labels):
        tokens = labels.values.tolist()
        starts = labels.offsets[examples].tolist()
        counts = labels.counts[examples].tolist()
        for start, count in zip(starts, counts, strict=True):
            is_known = tokens[start] >= 0
            classes.append(tuple(tokens[start : start + count]) if is_known else None)
    return classes


def _value_classes(audited: AuditSet, splits: Mapping[str, Iterable[Example]]) -> Classes | None:
    """The value in each source and then in each base, if the user's `info` always has both."""
    if len(audited.swaps) > 1:
        return None
    (variable,) = audited.swaps
    classes = {}
    for split, examples in splits.items():
        of_bases, of_sources = [], []
        for example in examples:
            if not example.sources or isinstance(example.info, CausalValues):
                return None
            values = values_in_info(example, variable)
            if values is None:
                return None
            of_bases.append(values[0])
            of_sources.append(values[1])
        # Each value goes in a tuple, since `None` is a value too.
        classes[split] = [value_key((value,), by_identity=True) for value in of_sources + of_bases]
    return classes


def _spare_outputs(audited: AuditSet, by_label: Classes, random: np.random.Generator) -> list[int]:
    """The classes, or the commoner tokens, that no label uses. They are in random order."""
    count = audited.executor.logits(audited.test[:1]).shape[-1]
    if not audited.network.architecture.classifies:
        count = min(count, _COMMON_TOKENS)
    used: set[int] = set()
    for tokens in _distinct(by_label):
        if isinstance(tokens, tuple):
            used.update(tokens)
    return [output for output in random.permutation(count).tolist() if output not in used]


def _exchanged_labels(labels: list[Hashable], random: np.random.Generator) -> dict[Hashable, int]:
    """For each label, the one that follows it in a random circle."""
    circle = [labels[index] for index in random.permutation(len(labels))]
    output_of = {}
    for label, following in zip(circle, circle[1:] + circle[:1], strict=True):
        if not isinstance(following, tuple) or len(following) > 1:
            raise Unavailable("the model has too few outputs to give each label another")
        output_of[label] = following[0]
    return output_of


def _words_first(audited: AuditSet, outputs: list[int]) -> Iterator[int]:
    """`outputs`, with a language model's whole words before its other tokens."""
    tokenizer = audited.network.collator.tokenizer
    has_words = tokenizer is not None and audited.network.architecture.language_head is not None
    not_words = []
    for output in outputs:
        twice = tokenizer.decode([output] * 2) if has_words and output < len(tokenizer) else ""
        # After another token, a whole word has a space before it in every kind of vocabulary.
        if re.fullmatch(r" ?([a-z]{3,}) \1", twice):
            yield output
        else:
            not_words.append(output)
    yield from not_words
