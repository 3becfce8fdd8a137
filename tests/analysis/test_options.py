"""Every option of an analysis has its effect, or says that it has none."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import intervene as iv
from intervene.execution.passes.hooked_batch import HookedBatch
from intervene.metrics.builtin import KL
from intervene.results.intervals import Clusters
from tests.support import circuits_by_hand as by_hand
from tests.support.families import VOCABULARY
from tests.support.pairs import QUIET, pairs

ONE_EDGE = partial(iv.patch_edges, edges=["m0->logits"])


@pytest.fixture(scope="module")
def model():
    return iv.IntervenableModel(by_hand.build("gpt2"))


@pytest.mark.parametrize(
    ("analysis", "options", "name"),
    [
        (ONE_EDGE, {"method": "eap", "steps": 5}, "steps"),
        (ONE_EDGE, {"method": "exact", "steps": 50}, "steps"),
        (ONE_EDGE, {"method": "exact", "check": 8}, "check"),
        (ONE_EDGE, {"check": 0, "seed": 1}, "seed"),
        (iv.patch_heads, {"layers": 0, "check": 2}, "check"),
        (iv.patch_heads, {"layers": 0, "seed": 2}, "seed"),
        (iv.patch_tokens, {"component": "embedding_output", "layers": 1, "tokens": -1}, "layers"),
    ],
)
def test_an_option_that_does_not_apply_is_named(model, analysis, options, name):
    with pytest.warns(UserWarning, match=f"{name}=.* has no effect"):
        analysis(model, pairs(2), **options, **QUIET)


def test_the_same_for_causal_effects():
    net, rows = torch.nn.Linear(2, 1), torch.tensor([[0.0, 1.0], [1.0, 3.0], [2.0, 2.0]])
    with pytest.warns(UserWarning, match="bounds= has no effect"):
        iv.ace(net, rows, 0, categorical=[0], bounds=(0, 1))
    with pytest.warns(UserWarning, match="mediators= has no effect"):
        iv.credo_penalty(net, rows, {(0, 0): 1.0}, mediators={1: lambda x: x[:, 0]})
    with pytest.warns(UserWarning, match="reference= has no effect"):
        iv.credo_penalty(net, rows, {(0, 0): 1.0}, reference=1.0)


def test_batch_size_bounds_every_call_of_measure_effects():
    sizes = []

    def f(x):
        sizes.append(len(x))
        return x.sum(1)

    iv.measure_effects(f, torch.arange(80.0).view(40, 2), 0, batch_size=8)
    assert max(sizes) == 8


def sizes_of_calls(monkeypatch, cls, name, size):
    sizes, original = [], getattr(cls, name)

    def recording(*args):
        sizes.append(size(*args))
        return original(*args)

    monkeypatch.setattr(cls, name, recording)
    return sizes


def test_attribution_shrinks_its_batches_to_the_budget(model, monkeypatch):
    patch = partial(iv.patch_heads, model, pairs(6), method="attribution", check=0, **QUIET)
    expected = patch().scores
    sizes = sizes_of_calls(monkeypatch, HookedBatch, "score", lambda batch, *_: len(batch.examples))
    assert_close(patch(budget=iv.Budget(host=1000)).scores, expected, atol=1e-4, rtol=1e-3)
    assert set(sizes) == {1}


def test_steering_holds_no_more_logits_than_the_budget(model, monkeypatch):
    texts = [*torch.randint(4, VOCABULARY, (12, 10), generator=torch.Generator().manual_seed(0))]
    sweep = partial(iv.sweep_steering, model, [texts[:2]], pairs(2), texts, strengths=1, **QUIET)
    expected, budget = sweep().rows, 40 * 5 * VOCABULARY * 4
    sizes = sizes_of_calls(
        monkeypatch, KL, "__call__", lambda _, output, batch: output.untyped_storage().nbytes()
    )
    for row, other in zip(sweep(budget=iv.Budget(host=budget)).rows, expected, strict=True):
        assert row == pytest.approx(other, abs=1e-4)
    assert 0 < max(sizes) <= budget / 4


def test_a_groups_interval_needs_only_that_groups_examples():
    random = np.random.default_rng(0)
    inputs, kept = random.integers(-1, 40, (3, 500)), np.arange(470, 500)
    inputs[0] = abs(inputs[0])
    inputs[inputs > 0] += 10_000
    group, scores = Clusters.of(inputs).among(kept), torch.from_numpy(random.normal(size=30))
    assert max(group.members.max(), group.input_sets.max()) <= inputs[:, kept].size
    expected = Clusters.of(inputs[:, kept]).interval(scores, is_share=False)
    assert group.interval(scores, is_share=False) == pytest.approx(expected)
