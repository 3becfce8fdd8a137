"""The score of each test example under one control, and means over groups of examples."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from intervene.utils.activations import Bools


@dataclass(frozen=True)
class Scores:
    """A control's score for each test example.

    Attributes:
        among: The examples that count. The default is all of them.
        details: More figures, which are printed beside the mean.
    """

    values: Tensor
    among: Bools | None = None
    details: dict[str, float] = field(default_factory=dict)

    @property
    def kept(self) -> Tensor:
        """The values of the examples that count."""
        return self.values if self.among is None else self.values[torch.from_numpy(self.among)]

    @property
    def mean(self) -> float:
        """The mean of the examples that count."""
        return self.kept.double().mean().item()


@dataclass(frozen=True, kw_only=True)
class DetailedScores(Scores):
    """Scores, with two more measures from the same passes. Flags use those whatever the metric is.

    Attributes:
        closeness: How close each answer is to its label, if that can be told. Higher is closer.
        accuracy: Whether each answer is its label, if the labels are classes.
    """

    closeness: Tensor | None = None
    accuracy: Tensor | None = None


def closeness_of(by_name: Mapping[str, Scores]) -> dict[str, Tensor]:
    """The closeness of each of these scores that has one."""
    return {
        name: scores.closeness
        for name, scores in by_name.items()
        if isinstance(scores, DetailedScores) and scores.closeness is not None
    }


def accuracy_of(by_name: Mapping[str, Scores]) -> dict[str, Tensor]:
    """The accuracy of each of these scores that has one."""
    return {
        name: scores.accuracy
        for name, scores in by_name.items()
        if isinstance(scores, DetailedScores) and scores.accuracy is not None
    }


def swaps_any(swaps: Mapping[str, Bools]) -> Bools:
    """The examples that swap at least one variable."""
    return np.asarray(np.any(list(swaps.values()), axis=0))


def swaps_only(swaps: Mapping[str, Bools], variable: str) -> Bools:
    """The examples that swap `variable` and no other."""
    swap_counts = np.sum(list(swaps.values()), axis=0)
    return np.asarray(swaps[variable] & (swap_counts == 1))


def by_variable(swaps: Mapping[str, Bools], scores: Tensor, among: Bools) -> dict[str, float]:
    """The mean for each variable, on the examples that swap it alone if there are any."""
    means = {}
    for variable, is_swapped in swaps.items():
        alone = swaps_only(swaps, variable) & among
        examples = alone if alone.any() else is_swapped & among
        if examples.any():
            means[variable] = Scores(scores, examples).mean
    return means


def extreme_mean(scores: Tensor, *, is_highest: bool) -> dict[str, float]:
    """The highest or the lowest mean of `scores` `[draws, examples]`, under that name."""
    means = scores.double().mean(1)
    return {"highest": means.max().item()} if is_highest else {"lowest": means.min().item()}
