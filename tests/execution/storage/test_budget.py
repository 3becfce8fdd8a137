"""A cache stays inside its budget, and gives the same results wherever it lies."""

import types

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings, strategies as st
from torch.testing import assert_close

import intervene as iv
from intervene.execution.storage import free_memory as memory
from intervene.execution.storage.budget import HOST, MemoryTracker
from intervene.execution.storage.store import Store
from tests.support.helpers import align, both_paths, text_examples, train, wrap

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


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A machine with 1000 bytes free, whose control groups are files in the returned folder."""
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(available=1000))
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_MOUNT", tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("membership", "files", "free"),
    [
        ("0::/", {"memory.max": 400, "memory.current": 100}, 300),
        ("0::/", {"memory.max": "max", "memory.current": 100}, 1000),
        ("0::/", {"memory.max": 400, "memory.current": 450}, 0),
        (
            "0::/job/step",
            {
                "job/step/memory.max": "max",
                "job/step/memory.current": 10,
                "job/memory.max": 600,
                "job/memory.current": 500,
                "job/memory.stat": "anon 200\ninactive_file 300",
            },
            400,
        ),
        (
            "5:cpu,cpuacct:/other\n4:memory:/docker/unseen\n0::/",
            {
                "memory/memory.limit_in_bytes": 800,
                "memory/memory.usage_in_bytes": 700,
                "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 100",
            },
            200,
        ),
    ],
)
def test_the_default_keeps_to_a_container_s_or_a_job_s_limit(machine, membership, files, free):
    for name, content in (files | {"cgroup": membership}).items():
        (machine / name).parent.mkdir(parents=True, exist_ok=True)
        (machine / name).write_text(f"{content}\n")
    assert MemoryTracker(iv.Budget()).limit(HOST) == free / 2


def test_mps_and_the_host_share_one_default(machine, monkeypatch):
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 700)
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: 100)
    mps, memory = torch.device("mps"), MemoryTracker(iv.Budget())
    assert [memory.reserve(mps, 100) for _ in range(6)] == [mps] * 3 + [HOST] * 2 + [None]
    memory = MemoryTracker(iv.Budget(device=200, host=200))
    assert [memory.reserve(mps, 200) for _ in range(3)] == [mps, HOST, None]


def test_a_shared_cache_counts_against_the_budget():
    model, cache, budget = wrap("bert"), iv.Cache(), iv.Budget(host=30_000)
    for layer in range(2):
        site = iv.Site("block_output", layer=layer, token=0)
        fit = both_paths(model, align(site), text_examples(30), cache=cache, budget=budget)
        assert 0 < cache.nbytes + fit.plan.placement["cpu"] <= budget.host


@given(st.lists(st.integers(1, 9), min_size=2, max_size=12), st.integers(0, 900))
@settings(max_examples=30, derandomize=True, deadline=None)
def test_a_store_grows_past_what_it_expected(counts, room):
    memory, counts = MemoryTracker(iv.Budget(host=room)), np.array(counts)
    store, values = Store(memory, np.ones_like(counts)), torch.randn(len(counts), 9, 2, 3)
    for rows in np.array_split(np.arange(len(counts)), 2):
        store.add(rows, values[rows], np.zeros_like(rows), counts[rows])
    rows = np.arange(len(counts))[::-1].copy()
    for row, found in zip(rows, store.take(rows), strict=True):
        assert torch.equal(found[: counts[row]], values[row, : counts[row]])
    assert memory.used.get(torch.device("cpu"), 0) <= room
    assert sum(memory.used.values()) == store.nbytes


@pytest.mark.parametrize(
    "options", [{"host": -1}, {"disk": "2GB"}, {"device": True}, {"folder": "absent"}]
)
def test_bad_budgets(options):
    with pytest.raises(iv.InputError, match=f"{next(iter(options))} must be"):
        iv.Budget(**options)
