"""The shortcut cuda_graphs, on the pretend GPU. test_cuda.py has real graphs."""

import gc

import pytest
import torch
from torch.testing import assert_close

import intervene as iv
from intervene.execution.batching import graph_capture
from intervene.execution.batching.uploads import Uploads
from intervene.execution.shortcuts import fuse_kernels
from tests.support.graph_fits import pairs, start
from tests.support.helpers import train, wrap
from tests.support.pretend_graphs import Graph, gpu_with_graphs

OPTIONS = {"epochs": 2, "batch_size": 4, "optimizer": torch.optim.SGD}


def on_both(model, alignment, **options):
    """Train plainly on the CPU, and with graphs. Gives the latter's plan and graphs."""
    expected = train(model, alignment, pairs(), replay=False, **OPTIONS)
    with gpu_with_graphs() as (_, graphs):
        model.net.cuda()
        fit = train(model, alignment, pairs(), cuda_graphs=True, **OPTIONS, **options)
    assert_close(fit.losses, expected.losses, atol=1e-4, rtol=1e-4)
    assert_close(fit.alignment.state_dict(), expected.alignment.state_dict(), atol=1e-4, rtol=1e-4)
    return fit.plan, graphs


@pytest.mark.parametrize("family", ["gpt2", "llama", "bert"])
def test_replayed_steps_give_the_plain_fit(family):
    plan, graphs = on_both(wrap(family), start())
    assert ("cuda_graphs" in plan.shortcuts, plan.fallbacks) == (True, {})
    # One graph each way. It runs once in its check, and then in all of the six steps but the first.
    assert [graph.replays for graph in graphs] == [6, 6]


def test_no_garbage_is_collected_during_a_capture():
    _, graphs = on_both(wrap("gpt2"), start())
    assert [graph.could_collect_garbage for graph in graphs] == [False, False]
    assert gc.isenabled()


def test_a_sweep_replays_all_of_its_cells_in_one_graph():
    model, options = wrap("llama"), {"seeds": [0, 1], "tokens": -2, "progress": False, **OPTIONS}
    expected = iv.sweep_das(model, pairs(), pairs(), replay=False, **options)
    with gpu_with_graphs() as (_, graphs):
        model.net.cuda()
        found = iv.sweep_das(model, pairs(), pairs(), cuda_graphs=True, **options)
    assert [graph.replays for graph in graphs] == [6, 6]
    assert_close(
        *([fit.losses for fit in result.fits] for result in (found, expected)), atol=1e-4, rtol=0
    )


def test_a_graph_that_keeps_the_captured_batch_is_caught(monkeypatch):
    read_from = Uploads.read_from

    def only_once(self, packed, start=0):
        return None if self._tensors and not start else read_from(self, packed, start)

    monkeypatch.setattr(Uploads, "read_from", only_once)
    plan, _ = on_both(wrap("gpt2"), start())
    assert "cuda_graphs" not in plan.shortcuts
    assert "outputs of a replayed pass differ" in plan.fallbacks["cuda_graphs"]


def test_a_graph_with_wrong_gradients_is_caught(monkeypatch):
    replay, order = Graph.replay, []

    def forward_only(self):
        order.append(self)
        return replay(self) if self is order[0] else None

    monkeypatch.setattr(Graph, "replay", forward_only)
    plan, _ = on_both(wrap("gpt2"), start())
    assert "gradients of a replayed pass differ" in plan.fallbacks["cuda_graphs"]


def test_a_model_that_waits_for_the_device_runs_without_graphs(caplog, monkeypatch):
    gelu = fuse_kernels._gelu
    monkeypatch.setattr(fuse_kernels, "_gelu", lambda old, x: gelu(old, x) if x.any() else x)
    plan, graphs = on_both(wrap("gpt2"), start())
    assert not graphs
    assert "synchronizing CUDA operation" in plan.fallbacks["cuda_graphs"]
    assert "Running without the shortcut cuda_graphs" in caplog.text


def test_each_obstacle_is_named():
    on_cpu = train(wrap("gpt2"), start(), pairs(), cuda_graphs=True).plan
    assert on_cpu.fallbacks == {"cuda_graphs": "the model is not on a CUDA device"}
    plain = train(wrap("gpt2"), start(), pairs(), cuda_graphs=True, replay=False).plan
    assert plain.fallbacks == on_cpu.fallbacks
    spilled, graphs = on_both(wrap("gpt2"), start(), budget=iv.Budget(device=0))
    assert (spilled.fallbacks, graphs) == (
        {"cuda_graphs": "part of the cache is not on the GPU"},
        [],
    )
    other_site, graphs = on_both(wrap("gpt2"), start(iv.Site.module("transformer.h.0", token=-2)))
    assert "a Rotation at named components" in other_site.fallbacks["cuda_graphs"]
    assert not graphs


def test_graphs_are_off_unless_asked_for():
    with gpu_with_graphs() as (_, graphs):
        (model := wrap("gpt2")).net.cuda()
        plan = train(model, start(), pairs(), **OPTIONS).plan
    assert ("cuda_graphs" in plan.shortcuts, plan.fallbacks, graphs) == (False, {}, [])


def test_forms_past_the_limit_run_normally(monkeypatch):
    monkeypatch.setattr(graph_capture, "_MOST_GRAPHS", 0)
    plan, graphs = on_both(wrap("gpt2"), start())
    assert (plan.fallbacks, graphs) == ({}, [])
