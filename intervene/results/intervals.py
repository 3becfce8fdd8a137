"""95% intervals for a mean score, which allow for examples that share a base or a source."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from torch import Tensor

from intervene.data.dataset import EncodedDataset
from intervene.inputs.tables import TokenTable
from intervene.utils.activations import Bools, Ints


@dataclass(frozen=True, eq=False)
class Clusters:
    """Which examples share an input. Each distinct input is a cluster of the examples that use it.

    Attributes:
        inputs: `[1 + variables, examples]`: a number for the base and for each source, or -1 where
            a variable is not swapped.
        members: The same, with -1 also where an example has an input for a second time.
        input_sets: For each example, a number for its set of inputs.
    """

    inputs: Ints
    members: Ints
    input_sets: Ints

    @classmethod
    def of(cls, inputs: Ints) -> Self:
        """The clusters of examples with these `inputs`."""
        members = inputs.copy()
        for role in range(1, len(inputs)):
            members[role, (inputs[:role] == inputs[role]).any(0)] = -1
        input_sets, *others = np.sort(members, axis=0) + 1
        for row in others:
            _, input_sets = np.unique(input_sets * (row.max() + 1) + row, return_inverse=True)
        return cls(inputs, members, input_sets)

    @classmethod
    def in_dataset(cls, data: EncodedDataset, examples: Ints) -> Self:
        """The clusters of some `examples` of `data`."""
        inputs = np.stack([rows[examples] for rows in (data.bases, *data.sources.values())])
        if isinstance(data.table, TokenTable):
            # One prompt has several rows in the table if its answers or its spans differ.
            first: dict[tuple[int, ...], int] = {}
            prompts = [first.setdefault(row.content, at) for at, row in enumerate(data.table.rows)]
            inputs = np.where(inputs < 0, -1, np.array(prompts)[inputs])
        return cls.of(inputs)

    def among(self, kept: Bools | Ints | None) -> "Clusters":
        """The clusters of the `kept` examples, given by a mask or by places. `None` keeps all."""
        if kept is None or (kept.dtype == bool and kept.all()):
            return self
        # The inputs are numbered again, so that a small group's interval costs little.
        inputs = self.inputs[:, kept]
        numbers = np.unique(inputs, return_inverse=True)[1].reshape(inputs.shape)
        members = np.where(self.members[:, kept] < 0, -1, numbers)
        input_sets = np.unique(self.input_sets[kept], return_inverse=True)[1]
        return Clusters(np.where(inputs < 0, -1, numbers), members, input_sets)

    def joined(self, other: "Clusters") -> "Clusters":
        """The clusters of the same bases, with the sources that either gives them."""
        if len(other.inputs) == 1 or np.array_equal(self.inputs, other.inputs):
            return self
        if len(self.inputs) == 1:
            return other
        sources = np.where(other.inputs[1:] < 0, -1, other.inputs[1:] + self.inputs.max() + 1)
        return Clusters.of(np.concatenate([self.inputs, sources]))

    def interval(self, scores: Tensor, *, is_share: bool) -> tuple[float, float]:
        """A 95% interval for the mean of `scores`, over new bases and new sources.

        The variance is multi-way cluster-robust (Cameron, Gelbach and Miller, 2011), with an input
        as one cluster whatever its role (Aronow, Samii and Assenova, 2015). The interval is
        Student's, or for a share Wilson's at the effective sample size (Korn and Graubard, 1998).
        """
        from scipy import special

        values = scores.double().numpy()
        mean, count = float(values.mean()), len(values)
        if self._fewest <= 1 or self._linked >= 1:
            return (0.0, 1.0) if is_share else (-math.inf, math.inf)
        # Residuals from the sample's own mean lack the share `_linked` of the variance.
        clustered = self._sum_over_pairs(values - mean) / count**2 / (1 - self._linked)
        variance = max(clustered, float(values.var(ddof=1)) / count)
        quantile = float(special.stdtrit(self._fewest - 1, 0.975))
        if not is_share:
            half = quantile * math.sqrt(variance)
            return mean - half, mean + half
        # The design effect is the variance over that of independent examples. A handful of misses
        # (or hits) says little about it, so one more is counted, as if whole clusters scored alike.
        misses = count * mean * (1 - mean)
        measured = max(misses, variance * count * (count - 1))
        design_effect = (measured + count / self._fewest) / (misses + 1)
        size = count / design_effect * (float(special.stdtrit(count - 1, 0.975)) / quantile) ** 2
        pull = float(special.ndtri(0.975)) ** 2 / size
        centre, half = mean + pull / 2, math.sqrt(pull * mean * (1 - mean) + pull**2 / 4)
        low, high = (centre - half) / (1 + pull), (centre + half) / (1 + pull)
        return min(mean, max(0.0, low)), max(mean, min(1.0, high))

    def _sum_over_pairs(self, values: np.ndarray) -> float:
        """The sum of `values[i] * values[j]` over the pairs of examples that share an input.

        Two examples with the same set of inputs count once. Other pairs count once for each input
        that they share, which makes the interval a little too wide.
        """
        by_input = np.bincount(self.members.ravel() + 1, np.tile(values, len(self.members)))
        by_input[0] = 0  # no input
        by_set = np.bincount(self.input_sets, values)
        linked = by_input[self.members + 1].sum(0) - self._extra_inputs * by_set[self.input_sets]
        return float((values * linked).sum())

    @cached_property
    def _extra_inputs(self) -> Ints:
        """How many distinct inputs each example has beyond its first."""
        return np.asarray((self.members >= 0).sum(0) - 1)

    @cached_property
    def _linked(self) -> float:
        """The share of all pairs of examples that share an input."""
        return self._sum_over_pairs(np.ones(len(self.input_sets))) / len(self.input_sets) ** 2

    @cached_property
    def _fewest(self) -> float:
        """The effective number of bases, or of one variable's sources if that is lower."""
        pairs = [
            np.square(np.bincount(row[row >= 0])).sum() + (row < 0).sum()
            for row in (*self.inputs, self.input_sets)
        ]
        return len(self.input_sets) ** 2 / int(max(pairs))
