"""The two networks that the DAS paper works through by hand, with their exact IIA."""

import itertools
import math

import pytest
import torch
from torch import nn

import intervene as iv

CONJUNCTION = iv.CausalModel(
    ["x1", "x2"], {"V1": lambda x1: x1, "V2": lambda x2: x2, "V3": lambda V1, V2: V1 and V2}
)
EQUALITY = iv.CausalModel(
    ["w", "x", "y", "z"],
    {"L": lambda w, x: w == x, "R": lambda y, z: y == z, "same": lambda L, R: L == R},
)
OBJECTS = (0.23, 0.91, -0.11)


def linear(weight, bias):
    layer = nn.Linear(len(weight[0]), len(weight))
    layer.weight.data = torch.as_tensor(weight, dtype=torch.float32)
    layer.bias.data = torch.tensor(bias, dtype=torch.float32)
    return layer


def turn(degrees):
    c, s = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return torch.tensor([[c, -s], [s, c]])


def every_swap(causal, values, variables, to_input):
    rows = list(itertools.product(values, repeat=len(causal.inputs)))
    bases, *sources = zip(
        *itertools.product(range(len(rows)), repeat=1 + len(variables)), strict=True
    )
    pool = [dict(zip(causal.inputs, row, strict=True)) for row in rows]
    sources = dict(zip(variables, sources, strict=True))
    return iv.Counterfactuals(causal, pool, bases, sources, to_input=to_input)


def iia(model, site, basis, data):
    return iv.evaluate(model, iv.Alignment({site: basis}), data, batch_size=999, progress=False).iia


def conjunction():
    net = nn.Sequential(linear(turn(20), [0, 0]), linear([[0, 0], [1, 1]], [0, -1.8]))
    return iv.IntervenableModel(net), iv.Site.module("0")


def boolean_swaps(*variables):
    return every_swap(
        CONJUNCTION, (False, True), variables, lambda x1, x2: torch.tensor([x1, x2]).float()
    )


def test_section_3_interventions():
    assert CONJUNCTION.run({"x1": True, "x2": False})["V3"] is False
    assert CONJUNCTION.run({"x1": False, "x2": True}, {"V1": True})["V3"] is True
    model, site = conjunction()
    x = torch.tensor([[0.0, 1.0]])
    result = model(x, read={"h": site})
    assert result.reads["h"][0].tolist() == pytest.approx([-0.34, 0.94], abs=0.005)
    assert result.output[0, 1].item() == pytest.approx(-1.2, abs=0.005)
    held = model(x, [iv.Set(iv.Site.module("0", dims=0), 1.34)]).output
    assert held[0, 1].item() == pytest.approx(0.48, abs=0.005)


@pytest.mark.parametrize(
    ("variables", "neurons"), [("1", 15 / 16), ("2", 15 / 16), ("12", 15 / 16)]
)
def test_section_3_needs_the_rotation(variables, neurons):
    model, site = conjunction()
    data, sizes = boolean_swaps(*(f"V{n}" for n in variables)), {"V1": 1, "V2": 1}
    # The one miss takes h1 from (1, 1) and h2 from (0, 1): 0.60 + 0.94 is under 1.8.
    assert iia(model, site, iv.Neurons(2, sizes), data) == neurons
    # Features are x @ matrix, so the matrix is the transpose of the turn by -20 degrees.
    assert iia(model, site, iv.Rotation.from_matrix(turn(-20).T, sizes), data) == 1


def test_das_finds_the_rotation_of_section_3():
    model, site = conjunction()
    model.net[1].weight.data *= 50
    model.net[1].bias.data *= 50
    data = [*boolean_swaps("V1"), *boolean_swaps("V2")]
    start = iv.Alignment({site: iv.Rotation.from_matrix(torch.eye(2), {"V1": 1, "V2": 1})})
    fit = iv.train_das(model, start, data, epochs=80, progress=False)
    assert iv.evaluate(model, fit.alignment, data, progress=False).iia == 1
    assert fit.alignment[site].angles().tolist() == pytest.approx([20, 20], abs=3)


def equality():
    """Each pair's difference in both signs, then whether it is zero, then whether those agree."""
    differences = [[1, -1, 0, 0], [-1, 1, 0, 0], [0, 0, 1, -1], [0, 0, -1, 1]]
    steps = [[4, 4, 0, 0], [4, 4, 0, 0], [0, 0, 4, 4], [0, 0, 4, 4]]
    net = nn.Sequential(
        *(linear(differences, [0] * 4), nn.ReLU()),
        *(linear(steps, [0, -1, 0, -1]), nn.ReLU()),
        *(linear([[1, -1, -1, 1], [-1, 1, 1, -1]], [0, 0]), nn.ReLU()),
        linear([[1, 1], [0, 0]], [0, 0.5]),
    )
    return iv.IntervenableModel(net), iv.Site.module("1")


def equality_swaps(variable):
    return every_swap(EQUALITY, OBJECTS, [variable], lambda w, x, y, z: torch.tensor([w, x, y, z]))


@pytest.mark.slow
@pytest.mark.parametrize("variable", ["L", "R"])
def test_appendix_a_alignments(variable):
    (model, site), data = equality(), equality_swaps(variable)
    within = torch.block_diag(turn(45), turn(-45))
    assert iia(model, site, iv.Neurons(4, {"L": 2, "R": 2}), data) == 1
    assert iia(model, site, iv.Rotation.from_matrix(within, {"L": 2, "R": 2}), data) == 1
    # With the sides exchanged, the network gives (base's own) == (source's other), which is right
    # when base and source have the same answer. That answer is true for 5 inputs in 9.
    crossed = iv.Neurons(4, {"R": 2, "L": 2})
    assert iia(model, site, crossed, data) == pytest.approx((5 / 9) ** 2 + (4 / 9) ** 2)


def test_appendix_a_baselines():
    (model, site), data = equality(), equality_swaps("R")[::7]
    shape = iv.Alignment({site: iv.Rotation(4, {"L": 2, "R": 2}, seed=0)})
    found = iv.brute_force(model, shape, data, batch_size=999, progress=False)
    assert found.alignment[site].indices == {"L": [0, 1], "R": [2, 3]}
    assert [row["iia"] == 1 for row in found.rows] == [True, False]
