"""Holding some examples out, so that no input is on both sides."""

import random
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from scipy.sparse import coo_array, csgraph

from intervene.data.causal.data import Counterfactuals
from intervene.data.examples import Example
from intervene.inputs.batch import as_batch
from intervene.inputs.images.reading import with_digests
from intervene.inputs.images.rows import Pixels
from intervene.utils.indexing import to_python

Split = tuple[list[Example], list[Example]]
_VALIDATION, _FEWEST_TO_VALIDATE = 0.15, 10


def validation_split(examples: Sequence[Example] | Counterfactuals) -> tuple[Any, Any] | None:
    """Examples to train on and to validate on, or `None` if there are too few.

    The two share no input, if whole groups of examples can be held out.
    """
    if len(examples) < _FEWEST_TO_VALIDATE:
        return None
    if isinstance(examples, Counterfactuals):  # these may be very many, and are kept as arrays
        order = np.random.default_rng(0).permutation(len(examples))
        count = round(_VALIDATION * len(examples))
        return examples[np.sort(order[count:])], examples[np.sort(order[:count])]
    splitter = Splitter(examples)
    return splitter.by_component(_VALIDATION) or splitter.at_random(_VALIDATION)


class Splitter:
    """Splits examples into those that are kept and those that are held out, deterministically.

    It sees a graph whose nodes are inputs, in which an example links its base to its sources.
    """

    def __init__(self, examples: Sequence[Example]) -> None:
        node_of: dict[str, int] = {}
        self.examples = examples
        # For each example, the node of its base and then those of its sources.
        self.inputs: list[list[int]] = []
        for example in examples:
            keys = [_key(prompt) for prompt in (example.base, *example.sources.values())]
            self.inputs.append([node_of.setdefault(key, len(node_of)) for key in keys])
        links = np.array([(nodes[0], node) for nodes in self.inputs for node in nodes]).T
        shape = (len(node_of), len(node_of))
        self.graph = coo_array((np.ones(links.shape[1]), tuple(links)), shape=shape).tocsr()

    def by_component(self, share: float) -> Split | None:
        """Hold out whole connected components, about `share` of the examples, if possible."""
        _, group_of = csgraph.connected_components(self.graph, directed=False)
        groups: dict[int, list[int]] = {}
        for index, inputs in enumerate(self.inputs):
            groups.setdefault(group_of[inputs[0]], []).append(index)
        wanted = max(1, round(share * len(self.examples)))
        held_out: set[int] = set()
        for group in random.Random(0).sample(list(groups.values()), len(groups)):
            if len(held_out) < wanted and len(held_out) + len(group) <= 2 * wanted:
                held_out.update(group)
        return self._split(held_out) if wanted / 2 <= len(held_out) < len(self.examples) else None

    def by_input(self, share: float) -> Split | None:
        """Divide the inputs in two, and drop the examples that have an input on each side."""
        order = csgraph.reverse_cuthill_mckee(self.graph)  # it keeps linked inputs close together
        places = np.argsort(order)
        first, last = np.array(
            [(min(places[nodes]), max(places[nodes])) for nodes in self.inputs]
        ).T
        cuts = np.arange(1, len(places))
        held_out = np.sort(last).searchsorted(cuts)
        rest = len(first) - np.sort(first).searchsorted(cuts)
        possible = (held_out > 0) & (rest > 0)
        if not possible.any():
            return None
        share_error = np.abs(held_out - share * (held_out + rest)) / np.maximum(held_out + rest, 1)
        cut = cuts[np.where(possible, share_error, np.inf).argmin()]
        return (
            [example for example, place in zip(self.examples, first, strict=True) if place >= cut],
            [example for example, place in zip(self.examples, last, strict=True) if place < cut],
        )

    def at_random(self, share: float) -> Split:
        """Hold out `share` of the examples, whatever inputs they have."""
        count = len(self.examples)
        return self._split(set(random.Random(0).sample(range(count), round(share * count))))

    def _split(self, held_out: set[int]) -> Split:
        return (
            [example for index, example in enumerate(self.examples) if index not in held_out],
            [example for index, example in enumerate(self.examples) if index in held_out],
        )


def _key(prompt: object) -> str:
    """Letter case and spacing do not count, since some tokenizers do not see them."""
    inputs = with_digests(as_batch(prompt).inputs)
    # The repr of a long tensor leaves numbers out.
    if isinstance(inputs, Mapping):
        inputs = Pixels.of({name: torch.as_tensor(x) for name, x in inputs.items()}).digest
    inputs = to_python(inputs)
    return " ".join((inputs if isinstance(inputs, str) else repr(inputs)).casefold().split())
