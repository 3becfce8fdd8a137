"""The interval of a paired difference of two shares."""

import numpy as np
import pytest
import torch

from intervene.metrics import METRICS
from intervene.results.intervals import Clusters
from intervene.results.scores import ExampleScores, Groups


def difference(first, second):
    groups = Groups(Clusters.of(np.arange(len(first))[None]), [], "the same bases")
    own, other = (
        ExampleScores(torch.tensor(x).double(), METRICS["accuracy"].facts, groups)
        for x in (first, second)
    )
    return own.minus(other)


def test_it_has_a_width_where_every_example_does_the_same():
    wilson = 1.96**2 / (12 + 1.96**2)  # the upper end for none of twelve
    low, high = difference([1] * 12, [0] * 12).interval
    assert (low, high) == pytest.approx((1 - 2**0.5 * wilson, 1), abs=1e-3)
    assert difference([1] * 12, [1] * 12).interval == pytest.approx((-wilson, wilson), abs=1e-3)


@pytest.mark.parametrize(("wins", "losses"), [(0.95, 0.0), (0.3, 0.2), (0.05, 0.02)])
def test_it_covers_the_truth(wins, losses):
    draws = np.random.default_rng(0).random((300, 30))
    intervals = np.array([difference(x < wins, x > 1 - losses).interval for x in draws])
    truth = wins - losses
    assert ((intervals[:, 0] <= truth) & (truth <= intervals[:, 1])).mean() > 0.92
