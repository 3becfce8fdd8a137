"""Steps that do not die away, and a natural fit that leaves its random start."""

import pytest
import torch
from torch import nn

import intervene as iv
from tests.support import planted

WIDTH = 200


def wide_network():
    """The variable is one direction among many of larger and smaller variance."""
    generator = torch.Generator().manual_seed(0)
    mix = torch.linalg.qr(torch.randn(WIDTH, WIDTH, generator=generator)).Q
    scales = torch.cat([torch.ones(1), torch.logspace(0.2, -0.2, WIDTH - 1)])
    readout = planted.linear(2 * torch.stack([-mix[:, 0], mix[:, 0]]))
    pairs = torch.randn(600, 2, WIDTH, generator=generator)
    pairs[..., 0] = pairs[..., 0].sign()
    examples = [iv.Example(base, {"X": source}, int(source[0] > 0)) for base, source in pairs]
    net = nn.Sequential(planted.linear(mix * scales), readout)
    return iv.IntervenableModel(net), examples[:400], examples[400:]


@pytest.mark.parametrize("natural", [False, True])
def test_ten_seeds_agree(natural):
    model, train, test = wide_network()
    options = {"sites": [planted.SITE], "seeds": range(10), "natural": natural, "progress": False}
    scores = [row["iia"] for row in iv.sweep_das(model, train, test, **options).rows]
    assert min(scores) > 0.95


@pytest.mark.parametrize(
    ("options", "longest"),
    [({"lr": 1e-3}, 0.5), ({"lr": 0.011}, 0.1 * WIDTH**0.5), ({"schedule": "linear"}, 0.643)],
)
def test_a_column_grows_only_until_its_steps_are_small(options, longest):
    model, train, _ = wide_network()
    start = iv.Alignment({planted.SITE: iv.Rotation(WIDTH, {"X": 2}, seed=0)})
    start[planted.SITE].weight.data *= 3
    fit = iv.train_das(model, start, train[:64], epochs=1, progress=False, **options)
    lengths = fit.alignment[planted.SITE].weight.norm(dim=0)
    assert lengths.tolist() == pytest.approx([longest] * 2, rel=0.03)


def test_a_natural_fit_keeps_no_epoch_from_before_its_penalty_was_whole():
    model, train, test = wide_network()
    start = iv.Alignment({planted.SITE: iv.Rotation(WIDTH, {"X": 1}, seed=0)})
    calls = []

    def ever_worse(logits, labels):
        calls.append(1)
        return torch.full((len(labels),), -float(len(calls)))

    options = {"validation": test, "metric": ever_worse, "batch_size": 80, "progress": False}
    assert iv.train_das(model, start, train, **options).epoch == 1
    assert iv.train_das(model, start, train, natural=True, **options).epoch == 4
