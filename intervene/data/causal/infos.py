"""The `info` of drawn examples, each made only when it is read."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from intervene.data.causal.columns import Column, defensive_copy
from intervene.data.values import info_keys
from intervene.utils.activations import Ints


class CausalValues(dict[str, Any]):
    """An example's `info` that a causal model gave, and not the user."""


class DrawnInfo:
    """The value of each variable in the bases of one set, and of the swapped ones in the sources.

    A variable that is a tensor of several numbers, such as an image, is kept only if it is swapped.
    """

    def __init__(
        self, values: Mapping[str, Column], bases: Ints, sources: Mapping[str, Ints]
    ) -> None:
        self.bases, self.sources = bases, sources
        self.columns: dict[str, Any] = {}
        for name, column in values.items():
            if isinstance(column, Tensor) and column.ndim == 1:
                column = column.detach().cpu()
                # NumPy gives single numbers much faster, but lacks the narrow floats.
                exact = column.double() if column.is_floating_point() else column
                self.columns[name] = exact.numpy()
            elif name in sources or not isinstance(column, Tensor):
                self.columns[name] = column

    def of(self, example: int) -> CausalValues:
        """The `info` of one example."""
        base = self.bases[example]
        info = CausalValues((name, _entry(column, base)) for name, column in self.columns.items())
        for name, rows in self.sources.items():
            if rows[example] >= 0:
                info[info_keys(name)[1]] = _entry(self.columns[name], rows[example])
        return info


class DrawnInfos(Mapping[int, Mapping[str, Any]]):
    """The `info` of each example of several sets, which are numbered one after another."""

    def __init__(self, sets: Sequence[DrawnInfo]) -> None:
        self._sets = sets

    def __getitem__(self, example: int) -> Mapping[str, Any]:
        place = example
        for part in self._sets:
            if 0 <= place < len(part.bases):
                return part.of(place)
            place -= len(part.bases)
        raise KeyError(example)

    def __len__(self) -> int:
        return sum(len(part.bases) for part in self._sets)

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))


def _entry(column: Any, row: Any) -> Any:
    value = column.item(row) if isinstance(column, np.ndarray) else column[row]
    return value if isinstance(value, int | float | str) else defensive_copy(value)
