"""Linear layers by oneDNN, against torch's own."""

from collections import defaultdict

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers.pytorch_utils import Conv1D

import intervene as iv
from intervene.execution.shortcuts.frozen_linear import frozen_layers
from intervene.execution.storage.budget import HOST, MemoryTracker
from intervene.kernels import onednn, race

pytestmark = pytest.mark.skipif(not onednn.handles(torch.ones(1)), reason="needs torch's x86 build")


@pytest.fixture(autouse=True)
def onednn_always_wins(monkeypatch):
    monkeypatch.setattr(race, "_LEAD", 0)
    monkeypatch.setattr(race, "_RACES", defaultdict(race.Race))


@pytest.mark.parametrize("rows", [1, 7, 200])
@pytest.mark.parametrize(
    "layer", [nn.Linear(256, 300), nn.Linear(300, 256, False), Conv1D(300, 256)]
)
def test_outputs_and_gradients_stay_the_same_before_and_after_packing(layer, rows):
    torch.manual_seed(rows)
    net = nn.ModuleList([layer, nn.Embedding(10_000, 64)]).requires_grad_(False)
    memory, width = MemoryTracker(iv.Budget()), getattr(layer, "in_features", 256)
    override = frozen_layers(net, memory)[layer]
    for _ in range(6):
        x = torch.randn(width, 1, rows).permute(2, 1, 0).requires_grad_()
        found, expected = override(None, x).mul_(2), layer(x) * 2
        assert_close(found, expected, atol=1e-5, rtol=1e-5)
        gradients = [torch.autograd.grad(y.sin().sum(), x) for y in (found, expected)]
        assert_close(*gradients, atol=1e-5, rtol=1e-5)
    assert memory.used[HOST] == 2 * layer.weight.nbytes


@pytest.mark.parametrize(
    ("rows", "trains", "host", "packed"),
    [(8, False, None, 10), (200, False, None, 0), (200, True, None, 3), (8, True, 6e5, 2)],
)
def test_packed_copies_take_only_their_share_of_memory(rows, trains, host, packed):
    net = nn.ModuleList(Conv1D(256, 256) for _ in range(10)).requires_grad_(False)
    overrides = frozen_layers(net, memory := MemoryTracker(iv.Budget(host=host)))
    for override in [*overrides.values()] * 5:
        override(None, torch.ones(rows, 256, requires_grad=trains))
    assert memory.used.get(HOST, 0) == packed * net[0].weight.nbytes


def test_no_more_is_packed_once_packing_has_lost(monkeypatch):
    monkeypatch.setattr(race, "_LEAD", 1e9)
    net = nn.ModuleList(Conv1D(256, 256) for _ in range(10)).requires_grad_(False)
    overrides = frozen_layers(net, memory := MemoryTracker(iv.Budget()))
    for override in [*overrides.values()] * 5:
        override(None, torch.ones(8, 256))
    assert memory.used[HOST] == 6 * net[0].weight.nbytes  # three turns of each kernel


def test_switching_onednn_off_leaves_the_layers_alone(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert not frozen_layers(nn.Linear(256, 256), MemoryTracker(iv.Budget()))
