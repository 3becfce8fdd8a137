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
        match = _EDGE.fullmatch(name) if isinstance(name, str) else None
        if match is None:
            raise InputError(
                f"{name!r:.80} is not an edge's name. Names look like 'input->m0', "
                "'a9.h9->logits' and 'm0->a5.h5<k>', where an edge into a head ends in <q>, <k> "
                "or <v>."
            )
        writer, head, head_input, mlp_or_logits = match.groups()
        return Edge(writer, head or mlp_or_logits, head_input or "")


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
        self.writers = ["input"]
        self.readers: list[str] = []
        self.first_writers, self.first_readers = [1], [0]
        upstream = []
        for layer, head_count in enumerate(heads):
            head_names = [f"a{layer}.h{head}" for head in range(head_count)]
            before_layer = len(self.writers)
            for head_input in "qkv":
                for name in head_names:
                    self.readers.append(f"{name}<{head_input}>")
                    upstream.append(before_layer)
            self.readers.append(f"m{layer}")
            upstream.append(before_layer if is_parallel[layer] else before_layer + head_count)
            self.writers += [*head_names, f"m{layer}"]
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
        writers = {name: place for place, name in enumerate(self.writers)}
        readers = {name: place for place, name in enumerate(self.readers)}
        edges = []
        for name in names:
            writer, _, reader = name.partition("->")
            if writer not in writers or reader not in readers:
                raise InputError(
                    f"This model has no {reader if writer in writers else writer}, which the edge "
                    f"{name} names. Its last head is {self.writers[-2]}."
                )
            if writers[writer] >= self.upstream[readers[reader]]:
                message = (
                    f"This model has no edge {name}, as {writer} does not come before {reader}."
                )
                if writer.startswith(f"a{reader.removeprefix('m')}."):
                    message += " Its attention and its MLP run in parallel."
                raise InputError(message)
            edges.append((readers[reader], writers[writer]))
        places = np.array(edges, dtype=np.int64).reshape(-1, 2)
        return places[:, 0], places[:, 1]

    def mask(self, readers: Ints, writers: Ints) -> Bools:
        """`[readers, writers]`, which is true at those edges."""
        mask = np.zeros_like(self.exists)
        mask[readers, writers] = True
        return mask

    def layer_of(self, reader: int) -> int:
        """The layer of a reader. That of the logits is the number of layers."""
        return int(np.searchsorted(self.first_readers, reader, side="right")) - 1

    def head_writers(self, layer: int) -> slice:
        """The places of a layer's heads among the writers."""
        return slice(self.first_writers[layer], self.mlp_writer(layer))

    def mlp_writer(self, layer: int) -> int:
        """The place of a layer's MLP among the writers."""
        return self.first_writers[layer + 1] - 1

    def head_readers(self, layer: int) -> slice:
        """The places of a layer's queries, keys and values among the readers."""
        return slice(self.first_readers[layer], self.mlp_reader(layer))

    def mlp_reader(self, layer: int) -> int:
        """The place of a layer's MLP among the readers."""
        return self.first_readers[layer + 1] - 1

    @property
    def logits_reader(self) -> int:
        """The place of the logits among the readers."""
        return self.first_readers[-1]
