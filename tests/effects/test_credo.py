"""CREDO and the three effects, against closed forms."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st
from torch import nn
from torch.testing import assert_close

import intervene as iv

# These tests give the same mediators to every kind of effect.
pytestmark = pytest.mark.filterwarnings("ignore:mediators= has no effect")

# (t, z) with z = 2t + u, for (t, u) = (0, -1), (0, 1), (2, -1), (2, 1)
ROWS = torch.tensor([[0.0, -1], [0, 1], [2, 3], [2, 5]])
MEDIATORS = {1: lambda x: 2 * x[:, 0]}
SLOPES = {"controlled": [-2, 8, 18, 28], "natural": [-2, 8, -2, 8], "total": [6, 16, 46, 56]}


def f(x):
    return 3 * x[:, 0] + 4 * x[:, 1] + 5 * x[:, 0] * x[:, 1]


def penalty(prior, **options):
    return iv.credo_penalty(f, ROWS, {(0, 0): prior}, mediators=MEDIATORS, **options).item()


@pytest.mark.parametrize(
    ("effect", "expected"), [("controlled", 14), ("natural", 5), ("total", 31)]
)
def test_reference_values(effect, expected):
    assert penalty(0.0, effect=effect) == expected
    assert penalty(0.0, effect=effect, margin=1) == expected - 1
    slopes = iv.measure_effects(f, ROWS, 0, mediators=MEDIATORS).slopes[effect]
    assert slopes[:, 0].tolist() == SLOPES[effect]


def test_the_reference_moves_the_natural_effect():
    assert penalty(0, effect="natural", reference=2) == 23  # slopes 18, 28, 18, 28
    assert penalty(0, effect="natural", reference={0: 2}) == 23


def test_without_mediators_only_the_controlled_effect_is_given():
    found = iv.measure_effects(f, ROWS, 0)
    assert list(found.slopes) == ["controlled"]
    with pytest.raises(iv.InputError, match="total effect needs mediators="):
        _ = found.total


def test_the_three_curves():
    a = torch.tensor([0.0, 1, 3])
    found = iv.measure_effects(f, ROWS, 0, a, mediators=MEDIATORS, reference=1.5)
    assert_close(found.controlled[:, 0], (3 + 5 * 2) * (a - 1.5))
    assert_close(found.natural[:, 0], (3 + 5 * 3) * (a - 1.5))
    assert_close(found.total[:, 0], 11 * (a - 1.5) + 10 * (a**2 - 1.5**2))


@pytest.mark.parametrize("order", [(1, 2), (2, 1)])
def test_a_chain_of_mediators(order):
    equations = {1: lambda x: 2 * x[:, 0], 2: lambda x: 3 * x[:, 1:2] + x[:, :1]}
    mediators, x = {index: equations[index] for index in order}, torch.randn(5, 3)
    weights = torch.tensor([3.0, 4, 5])
    for feature, slope in [(0, 46), (1, 19), (2, 5)]:
        found = iv.credo_penalty(
            lambda x: x @ weights, x, {(0, feature): 0}, effect="total", mediators=mediators
        )
        assert found == slope


def test_a_threshold_hides_no_parent_from_the_natural_effect():
    mediators = {2: lambda x: 10.0 * (x[:, 1] > 0.5), 1: lambda x: x[:, 0]}
    x = torch.tensor([[1.0, 1, 11]])  # under t = 0, z1 is 0 and z2 is its noise, 1
    assert (
        iv.credo_penalty(
            lambda x: x[:, 0] * x[:, 2], x, {(0, 0): 0}, effect="natural", mediators=mediators
        )
        == 1
    )


@pytest.mark.parametrize(
    ("prior", "expected"),
    [
        (8, 10),
        (np.float32(8), 10),
        ("increasing", 0.5),
        ("decreasing", 13.5),
        (lambda x: 3 + 5 * x[:, 1], 0),
        (lambda x: 3 + 5 * x[:, 1:], 0),
        (torch.tensor([-2.0, 8, 18, 24]), 1),
        (iv.PriorCurve(lambda t: 7 + 3 * t + 5 * t**2), 5),
    ],
)
def test_kinds_of_prior(prior, expected):
    assert penalty(prior) == expected


def test_the_margin_applies_to_the_sum_over_marked_entries():
    net = nn.Linear(2, 2)
    net.weight.data = torch.tensor([[1.0, 2], [3, 100]])
    assert iv.credo_penalty(net, ROWS, {(0, 0): 0, (0, 1): 4, (1, 0): 0}, margin=5) == 1


def curved(x, weights):
    return torch.tanh(x @ weights).square()


CURVED_MEDIATORS = {1: lambda x: x[:, 0].sin(), 2: lambda x: x[:, 0] * x[:, 1]}


@pytest.mark.parametrize("effect", SLOPES)
def test_gradcheck(effect):
    torch.manual_seed(0)
    x, weights = torch.randn(6, 3).double(), torch.randn(3, 2).double().requires_grad_()
    priors = {(0, 0): iv.PriorCurve(torch.sin), (1, 0): "increasing", (1, 1): 0.3}
    options = {"effect": effect, "mediators": CURVED_MEDIATORS, "margin": 0.1}
    assert torch.autograd.gradcheck(
        lambda w: iv.credo_penalty(lambda x: curved(x, w), x, priors, **options), [weights]
    )


@given(st.integers(0, 999))
@settings(max_examples=15, derandomize=True, deadline=None)
def test_slopes_equal_differences_through_the_structural_model(seed):
    torch.manual_seed(seed)
    (t, u, v), weights = torch.randn(3, 6).double(), torch.randn(3, 2).double()

    def world(direct, upstream):
        z = upstream.sin() + u
        return torch.stack([direct, z, upstream * z + v], dim=1)

    found = iv.measure_effects(
        lambda x: curved(x, weights),
        world(t, t),
        0,
        mediators=CURVED_MEDIATORS,
        reference=0.5,
        batch_size=4,
    )
    for effect, upstream in [("controlled", t), ("natural", 0 * t + 0.5), ("total", None)]:
        ahead, behind = (
            curved(world(s, s if upstream is None else upstream), weights)
            for s in (t + 1e-6, t - 1e-6)
        )
        assert_close(found.slopes[effect], (ahead - behind) / 2e-6, atol=1e-6, rtol=1e-5)


def test_batch_normalisation_gives_each_row_its_own_slope():
    net = nn.Sequential(nn.Linear(2, 1), nn.BatchNorm1d(1, eps=1e-12))
    found = iv.credo_penalty(lambda x: net(x), ROWS, {(0, 0): 0})
    assert_close(found, net[0].weight[0, 0].abs())
    assert not net[1].running_mean.any()
    (net(ROWS).sum() + found).backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_penalty_can_be_logged_without_gradients(mode):
    with mode():
        assert penalty(0, effect="total") == 31


def test_fitted_mediators():
    torch.manual_seed(0)
    t, w, u, v = torch.randn(4, 20_000)
    on = (w > 0).float()
    z = 100 + 2 * t + t * on + 0.1 * u
    x = torch.stack([t, on, z, 3 * z + t**2 + 0.1 * v], dim=1)
    mediators = iv.fit_mediators(x.numpy(), {3: [0, 2], 2: [0, 1]}, degree=2)
    slopes = iv.measure_effects(lambda x: x[:, 3], x[:50], 0, mediators=mediators).slopes["total"]
    assert_close(slopes[:, 0], (3 * (2 + on) + 2 * t)[:50], atol=0.05, rtol=0)


@pytest.mark.parametrize(
    ("data", "graph", "message"),
    [
        (ROWS, {0: [1], 1: [0]}, "cycle, through the columns . -> . -> ."),
        (ROWS, {1: [1]}, "cycle"),
        (ROWS, {1: 0}, "list of its parents"),
        (ROWS, {1: [2]}, "no feature 2"),
        (ROWS[:2], {1: [0]}, "Column 0 is constant"),
        (ROWS[:, [0, 0, 1]], {2: [0, 1]}, "collinear"),
        (ROWS.log(), {1: [0]}, "NaN"),
    ],
)
def test_bad_graphs(data, graph, message):
    with pytest.raises(iv.InputError, match=message):
        iv.fit_mediators(data, graph)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": ROWS.sqrt()}, "NaN or infinite values in 1 rows, first in row 0, feature 1"),
        ({"f": lambda x: f(x).detach()}, "f cannot be differentiated"),
        ({"f": lambda x: f(x.numpy())}, "f cannot be differentiated"),
        ({"mediators": {0: lambda x: x[:, 1], **MEDIATORS}}, "has a cycle"),
        ({"mediators": {1: lambda x: x.sum(1)}}, "cycle, through the columns 1 -> 1"),
        ({"mediators": {1: lambda x: x[:, 0] + torch.randn(4)}}, "equation is random"),
        ({"mediators": {1: lambda x: x[:, 0].detach()}}, "column 1 cannot be differentiated"),
        ({"mediators": {1: lambda x: x}}, "one value a row"),
        ({"mediators": {1: [0]}}, "fit_mediators"),
        ({"f": lambda x: f(x - x.mean(0))}, "treat rows apart"),
        ({"f": ROWS}, "module or a function"),
        ({"priors": {(0, 0): torch.sin}}, "iv.PriorCurve"),
        ({"mediators": None}, "needs mediators="),
        ({"effect": "direct"}, "is unknown"),
        ({"effect": "natural", "reference": {1: 0}}, "no value for feature 0"),
        ({"priors": {0: 1.0}}, r"\(output, feature\)"),
        ({"priors": {(1, 0): 1.0}}, "no output 1"),
        ({"priors": {(0, 0): "up"}}, "'increasing' or 'decreasing'"),
        ({"priors": {(0, 0): iv.PriorCurve(torch.log)}}, "infinite slope"),
        ({"margin": -1}, "must not be negative"),
    ],
)
def test_bad_arguments(options, message):
    defaults = {"f": f, "x": ROWS, "priors": {(0, 0): 0}, "effect": "total", "mediators": MEDIATORS}
    with pytest.raises(iv.InputError, match=message):
        iv.credo_penalty(**defaults | options)
