"""A small sweep, and the one saved in the fixtures."""

from pathlib import Path

import torch
from torch import nn

import intervene as iv
from tests.support.helpers import text_examples

QUICK = {"epochs": 2, "batch_size": 3, "progress": False}
FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-1" / "sweep"


def sweep(model, train=None, test=None, **options):
    train, test = train or text_examples(), test or text_examples(5, seed=1)
    return iv.sweep_das(model, train, test, **QUICK | options)


def saved_sweep(out):
    """The sweep of the fixture. Its weights and inputs are exact on any machine."""
    net = nn.Sequential(nn.Embedding(9, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 4))
    for weight in net.parameters():
        weight.data = (torch.arange(weight.numel()).view_as(weight) * 7 % 11 - 5) / 8
    ids = [{"input_ids": torch.tensor([i, i * 4 % 9])} for i in range(9)]
    data = [iv.Example(ids[i], {"X": ids[(i + 2) % 9]}, i % 4) for i in range(9)]
    sites = [iv.Site.module(path, token=-1) for path in "13"]
    options = {"sites": sites, "validation": data[:4], "out": out}
    return sweep(iv.IntervenableModel(net), data, data[4:], **options)
