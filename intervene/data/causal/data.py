"""Counterfactual examples, held as indices into a pool of inputs."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self, SupportsIndex, overload

import numpy as np
import torch
from torch import Tensor

from intervene.data.causal import columns
from intervene.data.causal.columns import Column
from intervene.data.causal.infos import DrawnInfo
from intervene.data.causal.model import CausalModel
from intervene.data.causal.pool import Pool
from intervene.data.examples import Example
from intervene.data.values import Values, numbered, value_key
from intervene.errors import InputError
from intervene.utils.activations import Ints
from intervene.utils.warn import warn


class Counterfactuals(Sequence[Example]):
    """Examples that a causal model has labelled. An index gives an `Example`.

    `iv.counterfactuals` draws them. Build one yourself to choose the source of each base. An
    example's `info` has the value of each variable `X` in its base, and `source_X` if it swaps `X`.

    Args:
        model: The causal model that labels the examples.
        inputs: A list of records or a mapping of columns, with a field for each of `model.inputs`.
        bases: The row of `inputs` that is each example's base.
        sources: For each variable, the row that is each example's source, or -1 for no swap.
        to_input: Makes the network's input from the fields that its parameters name. The default
            is the value of the causal model's only input.

    Attributes:
        bases: `[examples]`: each base's row, as a read-only NumPy array.
        sources: For each variable, such an array of the sources' rows.
    """

    bases: Ints
    sources: Mapping[str, Ints]

    def __init__(
        self,
        model: CausalModel,
        inputs: Any,
        bases: Sequence[int] | Tensor | Ints,
        sources: Mapping[str, Sequence[int] | Tensor | Ints],
        *,
        to_input: Callable[..., Any] | None = None,
    ) -> None:
        pool = Pool(model, inputs, to_input)
        pool.first  # noqa: B018 (computing it checks the network's inputs)
        if not isinstance(sources, Mapping):
            raise InputError("sources must map variables to rows, as in {'X': [3, 0, -1]}.")
        rows = _rows(bases, "bases", 0, pool.size)
        swaps = {}
        for name, indices in sources.items():
            swaps[model._require(name)] = _rows(indices, f"sources[{name!r}]", -1, pool.size)
            if len(swaps[name]) != len(rows):
                raise InputError(
                    f"sources[{name!r}] has {len(swaps[name])} rows, and bases has {len(rows)}."
                )
        self._assign(pool, rows, swaps, pool.outputs(rows, swaps))
        known = columns.defined(self._labels)
        if not known.all():
            raise InputError(f"{model.output!r} is None after example {known.argmin()}'s swaps.")

    def _assign(self, pool: Pool, bases: Ints, sources: dict[str, Ints], labels: Column) -> Self:
        pool.require_one_kind(labels)
        self._pool = pool
        self._labels = labels
        self._base_labels = columns.take(pool.values[pool.model.output], bases)
        self.bases = _read_only(bases)
        self.sources = {name: _read_only(rows) for name, rows in sources.items()}
        return self

    @property
    def labels(self) -> np.ndarray:
        """`[examples]`: the output after each example's swaps, as a read-only array."""
        return _read_only(self._labels)

    @property
    def base_labels(self) -> np.ndarray:
        """`[examples]`: the output with no swap, as a read-only array."""
        return _read_only(self._base_labels)

    def __add__(self, other: Iterable[Example]) -> list[Example]:
        return [*self, *other]

    def __radd__(self, other: Iterable[Example]) -> list[Example]:
        return [*other, *self]

    @classmethod
    def _of(cls, pool: Pool, bases: Ints, sources: dict[str, Ints], labels: Column) -> Self:
        return cls.__new__(cls)._assign(pool, bases, sources, labels)

    def __len__(self) -> int:
        return len(self.bases)

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice | Sequence[int] | Tensor | np.ndarray) -> Self: ...
    def __getitem__(self, index: Any) -> Example | Self:
        """One example, or for a slice, a mask or a list of indices, those examples."""
        index = index.cpu().numpy() if isinstance(index, Tensor) else index
        if not isinstance(index, SupportsIndex) or np.ndim(index):  # type: ignore[arg-type]
            is_whole = isinstance(index, np.ndarray) and index.shape == (len(self),)
            if is_whole and index.dtype != bool and len(self) > 2 and np.isin(index, (0, 1)).all():
                raise InputError("The index could be a mask or rows. For a mask, use booleans.")
            kept = np.arange(len(self))[index]
            sources = {name: rows[kept] for name, rows in self.sources.items()}
            return self._of(self._pool, self.bases[kept], sources, columns.take(self._labels, kept))
        index = int(index)
        input_at = self._pool.network_input
        label = columns.plain(self._labels[index])
        base_label = columns.plain(self._base_labels[index])
        swapped = {
            name: input_at(int(rows[index]))
            for name, rows in self.sources.items()
            if rows[index] >= 0
        }
        base = input_at(int(self.bases[index]))
        return Example(base, swapped, label, base_label=base_label, info=self._info.of(index))

    @cached_property
    def _info(self) -> DrawnInfo:
        return DrawnInfo(self._pool.values, self.bases, self.sources)

    def _values(self, variable: str) -> Values:
        """What `read_values` gives, with no object for each example."""
        swaps = self.sources[variable] >= 0
        rows = np.stack([self.bases[swaps], self.sources[variable][swaps]])
        column = self._pool.values[variable]
        if isinstance(column, Tensor):
            by_row = columns.first_equal(column)
        else:
            _, by_row = numbered(column)
        _, classes = numbered(by_row[rows.ravel()].tolist())
        return Values(classes.reshape(2, -1), are_labels=False)

    def compare(
        self, variables: Mapping[str, str] | None = None, *, model: CausalModel | None = None
    ) -> "Comparison":
        """How often a rival hypothesis gives the same labels. Warns if it always does.

        Args:
            variables: For any swapped variable, the one that the rival swaps in its place.
            model: The rival's causal model, if it is another one. It runs on the same inputs.

        Returns:
            The share of labels that agree, and the examples on which they differ.
        """
        if not len(self):
            raise InputError("There are no examples to compare on.")
        if not isinstance(variables, Mapping | None) or (not variables and model is None):
            raise InputError("Name a rival: compare({'X': 'Y'}), or compare(model=other).")
        for name in variables or {}:
            if name not in self.sources:
                raise InputError(f"No example swaps {name!r}. They swap {list(self.sources)}.")
        pool = self._pool if model is None else Pool(model, self._pool.fields, None)
        ours = _label_keys(self._pool)
        theirs = _label_keys(pool)
        if not ours & theirs:
            raise InputError(
                f"The two causal models share no label: one gives {ours.pop()!r}, and the other "
                f"{theirs.pop()!r}. Write their outputs in the same way."
            )
        differs = self._differs(pool, variables or {})
        comparison = Comparison(agreement=1 - float(differs.mean()), differing=self[differs])
        if not differs.any():
            warn(str(comparison))
        return comparison

    def _differs(self, pool: Pool, renamed: Mapping[str, str]) -> np.ndarray:
        """Which examples get another label from `pool`'s model, with the swaps renamed."""
        sources: dict[str, Ints] = {}
        for name, rows in self.sources.items():
            rival = pool.model._require(renamed.get(name, name))
            if rival in sources and ((sources[rival] >= 0) & (rows >= 0)).any():
                raise InputError(f"The rival's interventions overlap: {rival!r} is set twice.")
            sources[rival] = np.maximum(rows, sources.get(rival, -1))
        return columns.differ(self._labels, pool.outputs(self.bases, sources))

    def _distinct(self) -> int:
        """The number of examples, without repeats."""
        first = np.append(self._pool.first, -1)
        table = torch.from_numpy(first[np.stack([self.bases, *self.sources.values()], axis=1)])
        return len(np.unique(columns.first_equal(table)))

    def __repr__(self) -> str:
        if not len(self):
            return "Counterfactuals(no examples)"
        rows = np.concatenate([self.bases, *self.sources.values()])
        inputs = len(np.unique(self._pool.first[rows[rows >= 0]]))
        counts = Counter(map(value_key, self.labels.tolist()))
        labels = dict(counts.most_common()) if len(counts) <= 6 else f"{len(counts)} different"
        swaps = {name: int((source_rows >= 0).sum()) for name, source_rows in self.sources.items()}
        changed = columns.differ(self._labels, self._base_labels).mean()
        return (
            f"Counterfactuals({len(self)} examples ({self._distinct()} distinct) over {inputs} "
            f"inputs; swaps {swaps}; labels {labels}; {changed:.0%} change the label)"
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class Comparison:
    """Two hypotheses on the same swaps.

    Attributes:
        agreement: The share of examples to which they give the same label. A network that follows
            the rival exactly gets this IIA.
        differing: The other examples, which alone can decide between them.
    """

    agreement: float
    differing: Counterfactuals = field(repr=False)

    def __str__(self) -> str:
        if not len(self.differing):
            return "The two hypotheses give the same labels: this data cannot tell them apart."
        return (
            f"The two hypotheses give the same label to {self.agreement:.1%} of the examples. "
            f"The other {len(self.differing)} tell them apart."
        )


def _label_keys(pool: Pool) -> set[Hashable]:
    """The distinct outputs of the pool's causal model on its inputs."""
    return {value_key(label) for label in pool.values[pool.model.output].tolist()}


def _read_only(values: Tensor | np.ndarray) -> np.ndarray:
    view = (values.detach().cpu().numpy() if isinstance(values, Tensor) else values).view()
    view.flags.writeable = False
    return view


def _rows(indices: Any, what: str, lowest: int, size: int) -> Ints:
    rows = np.asarray(indices.cpu() if isinstance(indices, Tensor) else indices)
    if rows.ndim != 1 or rows.dtype.kind not in "iu":
        raise InputError(f"{what} must be a non-empty list of row numbers, not {indices!r:.60}.")
    bad = np.flatnonzero((rows < lowest) | (rows >= size))
    if len(bad):
        raise InputError(f"{what}[{bad[0]}] is {rows[bad[0]]}, but there are {size} inputs.")
    return rows.astype(np.int64)
