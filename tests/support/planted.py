"""Small networks whose answers are known. Each has its site at module "0", scrambled by `MIX`."""

from functools import partial

import torch
from torch import nn

import intervene as iv

WIDTH, SITE = 12, iv.Site.module("0")
MIX = torch.linalg.qr(torch.randn(WIDTH, WIDTH, generator=torch.Generator().manual_seed(0))).Q
# These networks are so small that the number of batches decides how long an audit takes.
audit = partial(iv.audit, batch_size=600, progress=False)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def linear(weight):
    layer = nn.Linear(weight.shape[1], len(weight), bias=False)
    layer.weight.data = weight.clone().float()
    return layer


def reading(*weights, scale=4.0):
    """The sign of a weighted sum of the first features, read by a linear layer."""
    row = scale * MIX[:, : len(weights)] @ torch.tensor(weights)
    return linear(torch.stack([-row, row]))


def network(features, *after, mix=MIX):
    """`features(x)` turned by `mix`, and then `after`."""
    return iv.IntervenableModel(
        nn.Sequential(nn.Sequential(Function(features), linear(mix)), *after)
    )


def unmixed(function):
    """A readout that is any function of the features."""
    return linear(MIX.T), Function(function)


def two_classes(score):
    return torch.stack([-score, score], dim=-1)


def examples(count, seed, rule=lambda x: x[0] > 0, after=None):
    """Swaps of X. `rule` labels an input, and `after(base, source)` a swap."""
    pairs = torch.randn(count, 2, WIDTH, generator=torch.Generator().manual_seed(seed))
    swaps = []
    for base, source in pairs:
        label = after(base, source) if after else rule(source)
        swaps.append(iv.Example(base, {"X": source}, int(label), base_label=int(rule(base))))
    return swaps


def fitted(model, basis=None, data=examples, **options):
    start = iv.Alignment({SITE: iv.Rotation(WIDTH, {"X": 1}, seed=0) if basis is None else basis})
    options = {"epochs": 10, "batch_size": 40, "lr": 0.03, "progress": False} | options
    return iv.train_das(model, start, data(600, 0), **options)


def degrees(columns, expected):
    cosines = torch.linalg.svdvals(columns.detach().T @ expected)
    return float(cosines.min().clamp(max=1).acos().rad2deg())
