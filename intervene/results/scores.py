"""Mean scores with their intervals, for all of a result's examples or for groups of them."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from intervene.data.dataset import EncodedDataset
from intervene.data.values import numbered
from intervene.errors import InputError, suggest
from intervene.inputs.tables import Table, TokenTable
from intervene.metrics import MetricFacts
from intervene.results.intervals import Clusters
from intervene.utils.activations import Bools, Ints

_SAMPLED_BASES = 64


@dataclass(frozen=True, eq=False, kw_only=True)
class Score:
    """The mean score of some examples, with its uncertainty.

    Attributes:
        value: The mean.
        interval: A 95% interval, which allows for examples that share a base or a source. If none
            do, it is Wilson's for scores of 0 and 1, and Student's for others.
        count: The number of examples.
        metric: The name of the metric.
    """

    value: float
    interval: tuple[float, float]
    count: int
    metric: str

    @property
    def iia(self) -> float:
        """The share of examples whose label the model gives: `value`, if the metric is accuracy."""
        if self.metric != "accuracy":
            raise AttributeError(
                f"iia is an accuracy, and this score is by {self.metric}. Use .value."
            )
        return self.value

    @property
    def columns(self) -> dict[str, float]:
        """Its `value`, `low` and `high`, as a row of a result has them."""
        low, high = self.interval
        return {"value": self.value, "low": low, "high": high}

    def __str__(self) -> str:
        low, high = self.interval
        return f"{self.value:.3f}  [{low:.3f}, {high:.3f}]  n={self.count}"


@dataclass(frozen=True, eq=False)
class _Infos(Sequence[Mapping[str, Any]]):
    """The `info` of some examples of a dataset. Those of drawn examples are made only if read."""

    by_example: Mapping[int, Mapping[str, Any]]
    examples: Ints

    def __getitem__(self, place: Any) -> Any:
        return self.by_example.get(int(self.examples[place]), {})

    def __len__(self) -> int:
        return len(self.examples)


@dataclass(frozen=True)
class Groups:
    """What a result keeps of its examples: which share an input, and their `info`.

    Attributes:
        sample_of_bases: A digest of some, which tells other examples or another order.
    """

    clusters: Clusters
    infos: Sequence[Mapping[str, Any]]
    sample_of_bases: str | None = None

    @staticmethod
    def of(data: EncodedDataset, examples: Ints) -> "Groups":
        """Those of some `examples` of `data`."""
        sampled = examples[:: max(1, len(examples) // _SAMPLED_BASES)]
        digest = _digest(data.table, data.bases[sampled])
        return Groups(Clusters.in_dataset(data, examples), _Infos(data.infos, examples), digest)

    def among(self, members: Ints) -> "Groups":
        """Those of the examples at these places, at a cost that depends only on their number."""
        infos = [self.infos[place] for place in members.tolist()]
        return Groups(self.clusters.among(members), infos)

    def members(self, key: str) -> dict[Any, Ints]:
        """For each value of `key`, the places of its examples. Those that lack it are `None`'s."""
        infos = list(self.infos)
        if key not in (keys := dict.fromkeys(name for info in infos for name in info)):
            raise InputError(f"No example has {key!r} in its info. {suggest(key, keys)}")
        values, numbers = numbered(info.get(key) for info in infos)
        ends = np.bincount(numbers).cumsum()[:-1]
        return dict(zip(values, np.split(numbers.argsort(kind="stable"), ends), strict=True))


@dataclass(frozen=True, eq=False)
class ExampleScores:
    """One metric's value for each of some examples."""

    values: Tensor
    metric: MetricFacts
    groups: Groups

    @cached_property
    def is_share(self) -> bool:
        """Whether the mean is a share of the examples. A graded metric may also be all 0s."""
        return self.metric.may_be_share and is_binary(self.values)

    def mean(self, among: Bools | Ints | None = None) -> Score:
        """The mean with its interval: of all examples, or of those at a mask or at some places."""
        kept = self.values if among is None else self.values[torch.from_numpy(among)]
        value = kept.double().mean().item()
        low, high = self.groups.clusters.among(among).interval(kept, is_share=self.is_share)
        if self.metric.bounds is not None:
            least, most = self.metric.bounds
            # Rounding can put the mean itself just outside the bounds.
            low, high = max(low, min(least, value)), min(high, max(most, value))
        return Score(value=value, interval=(low, high), count=len(kept), metric=self.metric.name)

    def by(self, key: str) -> dict[Any, Score]:
        """The mean for each value of `key` in the examples' `info`."""
        return {value: self.mean(members) for value, members in self.groups.members(key).items()}

    def minus(self, other: "ExampleScores") -> Score:
        """The mean difference from the scores that the same examples have in `other`."""
        if self.metric.name != other.metric.name:
            raise InputError(
                f"One result is by {self.metric.name}, and one by {other.metric.name}."
            )
        digest = self.groups.sample_of_bases
        is_same = digest is not None and digest == other.groups.sample_of_bases
        if not is_same or len(self.values) != len(other.values):
            raise InputError("A paired difference needs the same bases in the same order in both.")
        groups = Groups(self.groups.clusters.joined(other.groups.clusters), self.groups.infos)
        unbounded = replace(self.metric, bounds=(-math.inf, math.inf))
        differences = self.values - other.values
        score = ExampleScores(differences, unbounded, groups).mean()
        if not (self.is_share and other.is_share):
            return score
        wins, losses = (
            ExampleScores((differences == sign).double(), self.metric, groups).mean()
            for sign in (1, -1)
        )
        return replace(score, interval=_difference_of_shares(wins, losses))


def _difference_of_shares(wins: Score, losses: Score) -> tuple[float, float]:
    """The interval of `wins` less `losses`, joined from theirs as Newcombe (1998) does.

    Student's would have no width where every example wins, or none does.
    """
    neither = (1 - wins.value) * (1 - losses.value)
    # No example does both, so more of one means fewer of the other.
    correlation = -math.sqrt(wins.value * losses.value / neither) if neither > 0 else 0.0

    def reach(first: float, second: float) -> float:
        return math.sqrt(first**2 + second**2 - 2 * correlation * first * second)

    difference = wins.value - losses.value
    down = reach(wins.value - wins.interval[0], losses.interval[1] - losses.value)
    up = reach(wins.interval[1] - wins.value, losses.value - losses.interval[0])
    return max(-1.0, difference - down), min(1.0, difference + up)


def _digest(table: Table, rows: Ints) -> str:
    if isinstance(table, TokenTable):
        prompts = [table.rows[row] for row in rows]
        parts = [prompt.content for prompt in prompts]
    else:
        flat = [column[rows.tolist()].reshape(len(rows), -1) for column in table.columns.values()]
        parts = [values[:, :: max(1, values.shape[1] // 32)].tolist() for values in flat]
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def is_binary(scores: Tensor) -> bool:
    """Whether every score is 0 or 1."""
    return bool(((scores == 0) | (scores == 1)).all())
