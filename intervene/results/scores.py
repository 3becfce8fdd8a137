"""Mean scores with their intervals, for all of a result's examples or for groups of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from intervene.data.dataset import EncodedDataset
from intervene.data.values import numbered
from intervene.errors import InputError, suggest
from intervene.metrics import AMONG_ANSWERS, METRICS
from intervene.results.intervals import Clusters
from intervene.utils.activations import Bools, Ints


@dataclass(frozen=True, eq=False, kw_only=True)
class Score:
    """The mean score of some examples, with its uncertainty.

    Attributes:
        iia: With the default metric, the share of examples whose label the model gives.
        interval: A 95% interval, which allows for examples that share a base or a source. If none
            do, it is Wilson's for scores of 0 and 1, and Student's for others.
        count: The number of examples.
    """

    iia: float
    interval: tuple[float, float]
    count: int

    @property
    def value(self) -> float:
        """The same as `iia`, by a name that suits any metric."""
        return self.iia

    def __str__(self) -> str:
        low, high = self.interval
        return f"{self.iia:.3f}  [{low:.3f}, {high:.3f}]  n={self.count}"


@dataclass(frozen=True, eq=False)
class _Infos(Sequence[Mapping[str, Any]]):
    """The `info` of some examples of a dataset. Those of drawn examples are made only if read."""

    by_example: Mapping[int, Mapping[str, Any]]
    examples: Ints

    def __getitem__(self, at: Any) -> Any:
        return self.by_example.get(int(self.examples[at]), {})

    def __len__(self) -> int:
        return len(self.examples)


@dataclass(frozen=True)
class Groups:
    """What a result keeps of its examples: which share an input, and their `info`."""

    clusters: Clusters
    infos: Sequence[Mapping[str, Any]]

    @staticmethod
    def of(data: EncodedDataset, examples: Ints) -> "Groups":
        """Those of some `examples` of `data`."""
        return Groups(Clusters.in_dataset(data, examples), _Infos(data.infos, examples))

    @staticmethod
    def of_nothing(count: int = 0) -> "Groups":
        """Those of `count` examples of which nothing is known."""
        return Groups(Clusters.of(np.arange(count)[None]), _Infos({}, np.arange(count)))

    def among(self, members: Ints) -> "Groups":
        """Those of the examples at these places, at a cost that depends only on their number."""
        inputs = self.clusters.inputs[:, members]
        renumbered = np.unique(inputs, return_inverse=True)[1].reshape(inputs.shape)
        clusters = Clusters.of(np.where(inputs < 0, -1, renumbered))
        return Groups(clusters, [self.infos[at] for at in members.tolist()])

    def members(self, key: str) -> dict[Any, Ints]:
        """For each value of `key`, the places of its examples. Those that lack it are `None`'s."""
        infos = list(self.infos)
        if key not in (keys := dict.fromkeys(name for info in infos for name in info)):
            raise InputError(f"No example has {key!r} in its info. {suggest(key, keys)}")
        values, numbers = numbered(info.get(key) for info in infos)
        ends = np.bincount(numbers).cumsum()[:-1]
        return dict(zip(values, np.split(numbers.argsort(kind="stable"), ends), strict=True))

    def masks(self, key: str) -> dict[Any, Bools]:
        """The same as a mask for each value."""
        every = np.arange(len(self.infos))
        return {value: np.isin(every, members) for value, members in self.members(key).items()}

    def scores(self, scores: Tensor, metric: str, key: str) -> dict[Any, Score]:
        """The mean of `scores` for each value of `key`."""
        shares, found = is_share(scores, metric), {}
        for value, members in self.members(key).items():
            kept = scores[torch.from_numpy(members)]
            interval = self.among(members).clusters.interval(kept, is_share=shares)
            mean = kept.double().mean().item()
            found[value] = Score(iia=mean, interval=interval, count=len(kept))
        return found


def title_of(metric: str) -> str:
    """What a table or a plot calls the scores of a metric."""
    return "IIA" if metric in ("accuracy", "metric") else metric


def may_be_share(metric: str) -> bool:
    """Whether 0 and 1 may be the ends of a metric's scale, as they may for a user's own."""
    shares = ("accuracy", AMONG_ANSWERS, "probability", "exact_match")
    return metric in shares or metric not in METRICS


def is_binary(scores: Tensor) -> bool:
    """Whether every score is 0 or 1."""
    return bool(((scores == 0) | (scores == 1)).all())


def is_share(scores: Tensor, metric: str) -> bool:
    """Whether the mean of `scores` is a share of the examples. A graded metric may be all 0s."""
    return may_be_share(metric) and is_binary(scores)


def score_of(scores: Tensor, metric: str, clusters: Clusters, among: Bools | None = None) -> Score:
    """The mean of `scores`, or of those `among` them, with its interval."""
    kept = scores if among is None else scores[torch.from_numpy(among)]
    interval = clusters.among(among).interval(kept, is_share=is_share(scores, metric))
    return Score(iia=kept.double().mean().item(), interval=interval, count=len(kept))
