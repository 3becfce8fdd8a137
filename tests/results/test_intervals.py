"""Intervals against closed forms, and their coverage in simulations whose true mean is known."""

import numpy as np
import pytest
import torch
from scipy import stats

from intervene.results.intervals import Clusters

N = 300
EACH = np.arange(N)
# Each design gives the base and the sources of every example, as numbers of inputs.
DESIGNS = {
    "independent": lambda r: [EACH, N + EACH],
    "20 bases": lambda r: [EACH % 20, N + EACH],
    "10 sources": lambda r: [EACH, N + EACH % 10],
    "4 sources": lambda r: [EACH, N + EACH % 4],
    "20 bases crossed with 15 sources": lambda r: [EACH // 15, N + EACH % 15],
    "30 inputs in either role": lambda r: r.integers(30, size=(2, N)),
    "60 inputs, two variables": lambda r: [
        *r.integers(60, size=(2, N)),
        np.where(EACH % 2, r.integers(60, size=N), -1),
    ],
    "30 sources of unequal use": lambda r: [EACH, N + r.choice(30, N, p=ZIPF / ZIPF.sum())],
}
ZIPF = 1 / np.arange(1, 31)


def coverage(design, truth, draws):
    """How often the interval holds the truth: a share, or `None` for graded scores of mean 0."""
    random, hits = np.random.default_rng(0), 0
    inputs = np.array(DESIGNS[design](random))
    clusters = Clusters.of(inputs)
    # Each input adds an effect of its own to every example that uses it, and so does chance.
    uses = (inputs[:, :, None] == np.arange(2 * N)).sum(0)
    spread = np.sqrt(np.square(uses).sum(1) + 1)
    for _ in range(draws):
        effects = np.append(random.normal(size=2 * N), 0)
        latent = (effects[inputs].sum(0) + random.normal(size=N)) / spread
        scores = latent if truth is None else latent < stats.norm.ppf(truth)
        low, high = clusters.interval(torch.tensor(scores), is_share=truth is not None)
        hits += low <= (truth or 0) <= high
    return hits / draws


@pytest.mark.parametrize("truth", [0.7, 0.95, None])
@pytest.mark.parametrize("design", DESIGNS)
def test_coverage_is_near_95_percent(design, truth):
    assert 0.91 < coverage(design, truth, 500) < 0.995


def test_distinct_inputs_give_wilson_and_student():
    clusters = Clusters.of(np.arange(80).reshape(2, 40))
    for hits in (0, 13, 40):
        wilson = stats.binomtest(hits, 40).proportion_ci(method="wilson")
        assert clusters.interval(torch.arange(40) < hits, is_share=True) == pytest.approx(wilson)
    graded = torch.arange(40.0).sqrt()
    student = stats.ttest_1samp(graded.double(), 0).confidence_interval()
    assert clusters.interval(graded, is_share=False) == pytest.approx(student)


def test_repeated_sources_give_the_interval_of_their_means():
    noise = torch.randn(50, 6, generator=torch.Generator().manual_seed(0)).double()
    scores = noise + torch.arange(6)
    clusters = Clusters.of(np.stack([EACH, N + EACH % 6]))
    student = stats.ttest_1samp(scores.mean(0), 0).confidence_interval()
    assert clusters.interval(scores.flatten(), is_share=False) == pytest.approx(student)


def test_a_pair_and_its_reverse_are_one_cluster():
    scores, first, second = torch.arange(10.0).double(), np.arange(10), np.arange(10, 20)
    both_ways = Clusters.of(np.block([[first, second], [second, first]]))
    student = stats.ttest_1samp(scores, 0).confidence_interval()
    assert both_ways.interval(scores.repeat(2), is_share=False) == pytest.approx(student)


def test_one_source_says_nothing_of_other_sources():
    clusters = Clusters.of(np.stack([EACH, np.full(N, N)]))
    assert clusters.interval(torch.arange(N) % 2, is_share=True) == (0, 1)
    assert clusters.interval(torch.arange(N), is_share=False) == (-np.inf, np.inf)


if __name__ == "__main__":  # the table in docs/reference/metrics.md
    for name in DESIGNS:
        print(name, *(f"{coverage(name, p, 4000):.1%}" for p in (0.7, 0.95, None)), sep=" | ")
