"""A cache stays inside its budget, and gives the same results wherever it lies."""

import types

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import intervene as iv
from intervene.engine.budget import Ledger
from intervene.engine.store import Store
from tests.helpers import align, both_paths, text_examples, train, wrap

LAST = iv.Site("block_output", layer=0, token=-1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("share", [0, 0.5])
def test_what_memory_cannot_hold_goes_to_disk(share, dtype, tmp_path):
    model, examples = wrap("llama"), text_examples(30)
    model.net.to(dtype)
    whole = train(model, align(LAST), examples)
    assert list(whole.plan.placement) == ["cpu"]
    budget = iv.Budget(host=share * whole.plan.cache_bytes, folder=tmp_path)
    fit = train(model, align(LAST), examples, budget=budget)
    assert fit.plan.shortcuts == whole.plan.shortcuts
    assert fit.plan.placement.get("cpu", 0) <= budget.host
    assert fit.plan.cache_bytes == whole.plan.cache_bytes
    assert "disk" in str(fit.plan)
    assert_close(fit.losses, whole.losses, atol=1e-5 if dtype == torch.float32 else 0.05, rtol=0)
    assert not list(tmp_path.iterdir())


def test_what_fits_nowhere_is_recomputed():
    model, examples = wrap("gpt2"), text_examples(30)
    size, dropped = train(model, align(LAST), examples).plan.cache_bytes, []
    for name in ("reuse_prefix", "skip_upstream", "cache_sources"):
        fit = both_paths(model, align(LAST), examples, budget=iv.Budget(host=size - 1, disk=0))
        dropped.append(name)
        assert list(fit.plan.fallbacks) == dropped
        assert "over the budget" in fit.plan.fallbacks[name]
        assert fit.plan.cache_bytes < size
        size = fit.plan.cache_bytes
    assert size == 0


def test_the_default_is_half_of_the_free_memory(monkeypatch):
    model, examples = wrap("gpt2"), text_examples(60)
    size = train(model, align(LAST), examples, epochs=1).plan.cache_bytes
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(available=size))
    assert 0 < train(model, align(LAST), examples, epochs=1).plan.placement["cpu"] <= size / 2


def test_a_shared_cache_counts_against_the_budget():
    model, cache, budget = wrap("bert"), iv.Cache(), iv.Budget(host=30_000)
    for layer in range(2):
        site = iv.Site("block_output", layer=layer, token=0)
        fit = both_paths(model, align(site), text_examples(30), cache=cache, budget=budget)
        assert 0 < cache.nbytes + fit.plan.placement["cpu"] <= budget.host


@given(st.lists(st.integers(1, 9), min_size=2, max_size=12), st.integers(0, 900))
@settings(max_examples=30, derandomize=True, deadline=None)
def test_a_store_grows_past_what_it_expected(counts, room):
    ledger, counts = Ledger(iv.Budget(host=room)), np.array(counts)
    store, values = Store(ledger, np.ones_like(counts)), torch.randn(len(counts), 9, 2, 3)
    for rows in np.array_split(np.arange(len(counts)), 2):
        store.add(rows, values[rows], np.zeros_like(rows), counts[rows])
    rows = np.arange(len(counts))[::-1].copy()
    for row, found in zip(rows, store.take(rows), strict=True):
        assert torch.equal(found[: counts[row]], values[row, : counts[row]])
    assert ledger.used.get(torch.device("cpu"), 0) <= room
    assert sum(ledger.used.values()) == store.nbytes


@pytest.mark.parametrize(
    "options", [{"host": -1}, {"disk": "2GB"}, {"device": True}, {"folder": "absent"}]
)
def test_bad_budgets(options):
    with pytest.raises(iv.InputError, match=f"{next(iter(options))} must be"):
        iv.Budget(**options)
