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
from intervene.data.values import info_keys, value_key
from intervene.utils.activations import Ints

# For each split, the class of each label and then of each base label, or `None` if it has none.
Classes = dict[str, list[Hashable]]
_COMMON_TOKENS = 10_000  # most vocabularies list the commoner tokens first


def arbitrary_labels(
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
    by_label = {x: _labels(audited.data if x == "test" else training, x) for x in splits}
    used = {token for key in _distinct(by_label) if isinstance(key, tuple) for token in key}
    order = [at for at in random.permutation(_outputs(audited)).tolist() if at not in used]
    for classes in filter(None, (_values(audited, splits), by_label)):
        keys = _distinct(classes)
        if len(outputs := [*itertools.islice(_words_first(audited, order), len(keys))]) == len(
            keys
        ):
            break
    else:
        keys = [keys[at] for at in random.permutation(len(keys))]
        outputs = [key[0] for key in keys[1:] + keys[:1] if isinstance(key, tuple) and not key[1:]]
        if len(outputs) < len(keys):
            raise Unavailable("the model has too few outputs to give each label another")
    if len(keys) < 2:
        raise Unavailable("all examples have one label")
    seen, tested = {*classes["train"]}, classes["test"][: len(audited.test)]
    if 2 * sum(key in seen for key in tested) < len(tested):
        raise Unavailable(
            "most test labels are not in training, so give the variable's values in each "
            "example's info"
        )
    new = dict(zip(keys, outputs, strict=True))
    return {
        name: np.array([new.get(key, -1) for key in own]).reshape(2, -1)
        for name, own in classes.items()
    }


def _distinct(classes: Classes) -> list[Hashable]:
    return [key for key in dict.fromkeys(itertools.chain(*classes.values())) if key is not None]


def _labels(data: EncodedDataset, split: str) -> list[Hashable]:
    found: list[Hashable] = []
    for labels in (data.labels, data.base_labels):
        values, examples = labels.values.tolist(), data.splits[split]
        places = zip(
            labels.offsets[examples].tolist(), labels.counts[examples].tolist(), strict=True
        )
        found += [tuple(values[at : at + n]) if values[at] >= 0 else None for at, n in places]
    return found


def _values(audited: AuditSet, splits: Mapping[str, Iterable[Example]]) -> Classes | None:
    """The value in each source and then in each base, if the user's `info` always has both."""
    variable, *others = audited.swaps
    keys = info_keys(variable)[::-1]
    if others or not all(
        e.sources and e.info.keys() >= {*keys} and not isinstance(e.info, CausalValues)
        for examples in splits.values()
        for e in examples
    ):
        return None
    # In a tuple, since `None` is a value too.
    return {
        name: [value_key((e.info[key],), by_identity=True) for key in keys for e in examples]
        for name, examples in splits.items()
    }


def _outputs(audited: AuditSet) -> int:
    """The number of classes, or of the commoner tokens."""
    count = audited.executor.logits(audited.test[:1]).shape[-1]
    return count if audited.network.architecture.classifies else min(count, _COMMON_TOKENS)


def _words_first(audited: AuditSet, outputs: list[int]) -> Iterator[int]:
    """`outputs`, with a language model's whole words before its other tokens."""
    tokenizer, others = audited.network.collator.tokenizer, []
    has_words = tokenizer is not None and audited.network.architecture.language_head is not None
    for output in outputs:
        text = tokenizer.decode([output] * 2) if has_words and output < len(tokenizer) else ""
        # After another token, a whole word has a space before it in every kind of vocabulary.
        if re.fullmatch(r" ?([a-z]{3,}) \1", text):
            yield output
        else:
            others.append(output)
    yield from others
