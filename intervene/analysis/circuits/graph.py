"""The names of a model's nodes and edges."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from intervene.errors import InputError
from intervene.utils.activations import Bools, Ints

_NUMBER = r"(?:0|[1-9][0-9]*)"
_HEAD, _MLP = rf"a{_NUMBER}\.h{_NUMBER}", rf"m{_NUMBER}"
_EDGE = re.compile(rf"(input|{_HEAD}|{_MLP})->(?:({_HEAD})<([qkv])>|({_MLP}|logits))")


class Edge(NamedTuple):
    """The two nodes of an edge, and which input it goes to if the second is a head."""

    writer: str
    node: str
    input: str

    @staticmethod
    def named(name: object) -> "Edge":
        """The edge that a user's `name` means."""
        if not (match := _EDGE.fullmatch(name) if isinstance(name, str) else None):
            raise InputError(
                f"{name!r:.80} is not an edge's name. Names look like 'input->m0', "
                "'a9.h9->logits' and 'm0->a5.h5<k>', where an edge into a head ends in <q>, <k> "
                "or <v>."
            )
        return Edge(match[1], match[2] or match[4], match[3] or "")


class Graph:
    """The writers and readers of a model, each in the order of a forward pass.

    Args:
        heads: The number of query heads in each layer.
        is_parallel: For each layer, whether its MLP runs beside its attention and not after it.

    Attributes:
        exists: `[readers, writers]`, which is true where there is an edge.
        upstream: For each reader, how many of the writers come before it.
        first_writers: The place of each layer's first writer, and then the number of writers.
        first_readers: The place of each layer's first reader, and then that of the logits.
    """

    def __init__(self, heads: Sequence[int], is_parallel: Sequence[bool]) -> None:
        self.writers, self.readers, upstream = ["input"], list[str](), list[int]()
        self.first_writers, self.first_readers = [1], [0]
        for layer, count in enumerate(heads):
            names, before = [f"a{layer}.h{head}" for head in range(count)], len(self.writers)
            self.readers += [f"{name}<{kind}>" for kind in "qkv" for name in names] + [f"m{layer}"]
            upstream += [before] * (3 * count) + [before + count * (not is_parallel[layer])]
            self.writers += [*names, f"m{layer}"]
            self.first_writers.append(len(self.writers))
            self.first_readers.append(len(self.readers))
        self.readers.append("logits")
        self.upstream: Ints = np.array([*upstream, len(self.writers)])
        self.exists: Bools = np.arange(len(self.writers)) < self.upstream[:, None]

    def names(self, readers: Ints, writers: Ints) -> list[str]:
        """The names of the edges from each of `writers` to its entry of `readers`."""
        pairs = zip(writers.tolist(), readers.tolist(), strict=True)
        return [f"{self.writers[writer]}->{self.readers[reader]}" for writer, reader in pairs]

    def places(self, names: Iterable[str]) -> tuple[Ints, Ints]:
        """The reader and the writer of each named edge."""
        writers = {name: at for at, name in enumerate(self.writers)}
        readers = {name: at for at, name in enumerate(self.readers)}
        found = []
        for name in names:
            writer, _, reader = name.partition("->")
            if writer not in writers or reader not in readers:
                raise InputError(
                    f"This model has no {reader if writer in writers else writer}, which the edge "
                    f"{name} names. Its last head is {self.writers[-2]}."
                )
            if writers[writer] >= self.upstream[readers[reader]]:
                is_parallel = writer.startswith(f"a{reader.removeprefix('m')}.")
                raise InputError(
                    f"This model has no edge {name}, as {writer} does not come before {reader}."
                    + " Its attention and its MLP run in parallel." * is_parallel
                )
            found.append((readers[reader], writers[writer]))
        places = np.array(found, dtype=np.int64).reshape(-1, 2)
        return places[:, 0], places[:, 1]

    def mask(self, readers: Ints, writers: Ints) -> Bools:
        """`[readers, writers]`, which is true at those edges."""
        mask = np.zeros_like(self.exists)
        mask[readers, writers] = True
        return mask

    def layer_of(self, reader: int) -> int:
        """The layer of a reader. That of the logits is the number of layers."""
        return int(np.searchsorted(self.first_readers, reader, side="right")) - 1
