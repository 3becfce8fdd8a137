"""Corrected gradients, against models that are rewritten by hand to have them."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import intervene as iv
from intervene.results.agreement import Agreement, with_sums
from tests.support import circuits_by_hand, zoo
from tests.support.pairs import QUIET, pairs


def rewritten(name, net):
    """A copy that computes the same, and whose plain gradient is RelP's."""
    net = copy.deepcopy(net)

    def norm(module, x):
        x = x - x.mean(-1, keepdim=True) if isinstance(module, nn.LayerNorm) else x
        epsilon = getattr(module, "eps", None) or module.variance_epsilon
        x = x / (x.square().mean(-1, keepdim=True) + epsilon).sqrt().detach()
        return x * (module.weight + (name == "gemma2")) + getattr(module, "bias", 0)

    def through_origin(function, x):
        return x * (function(x) / x).detach()

    def gated(mlp, x):
        gate, up = through_origin(mlp.act_fn, mlp.gate_proj(x)), mlp.up_proj(x)
        return mlp.down_proj((gate * up.detach() + gate.detach() * up) / 2)

    for module in net.modules():
        if "Norm" in type(module).__name__:
            module.forward = functools.partial(norm, module)
        elif hasattr(module, "gate_proj"):
            module.forward = functools.partial(gated, module)
        elif hasattr(module, "c_fc"):
            module.act.forward = functools.partial(through_origin, module.act.forward)
    return net


@pytest.mark.parametrize("name", ["gpt2", "llama", "qwen3", "gemma2"])
def test_nodes_and_edges(name):
    net, examples = circuits_by_hand.build(name), pairs()
    model, by_hand = iv.IntervenableModel(net), iv.IntervenableModel(rewritten(name, net))
    before, options = zoo.state_of(net), {"check": 0, **QUIET}
    components = "block_input", "block_middle", "head_output", "mlp_input", "mlp_activation"
    sites = [iv.Site(component, layer=layer) for component in components for layer in (0, 2)]
    found, plain, expected = (
        iv.patch(wrapped, examples, sites, method="attribution", gradient=gradient, **options)
        for wrapped, gradient in [(model, None), (model, "plain"), (by_hand, "plain")]
    )
    assert_close(found.scores, expected.scores, atol=1e-3, rtol=1e-3)
    assert not torch.allclose(found.scores, plain.scores, atol=0.01)
    assert (found.base, found.source) == (plain.base, plain.source)

    edges = iv.patch_edges(model, examples, method="eap", gradient="relp", **options)
    expected_edges = iv.patch_edges(by_hand, examples, method="eap", gradient="plain", **options)
    assert edges.scores == pytest.approx(expected_edges.scores, abs=1e-3)
    assert zoo.state_of(net) == before
    assert not any("forward" in vars(module) for module in net.modules())


def test_the_screen_of_locate():
    net, examples = circuits_by_hand.build("llama"), pairs(24)
    options = {"layers": [0, 1], "tokens": [-1], "ranks": 1, "epochs": 1, **QUIET}
    found, expected = (
        iv.locate(iv.IntervenableModel(x), examples[:16], examples[16:], gradient=kind, **options)
        for x, kind in [(net, "relp"), (rewritten("llama", net), "plain")]
    )
    values = [[row["value"] for row in each.screen.rows] for each in (found, expected)]
    assert values[0] == pytest.approx(values[1], abs=1e-3)
    assert any(values[0])


def test_a_norm_over_several_axes_keeps_its_gradient():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Identity(), nn.LayerNorm((3, 4)), nn.Flatten(), nn.Linear(12, 2))
    examples = [iv.Example(torch.randn(3, 4), {"X": torch.randn(3, 4)}, 1, base_label=0)]
    model, options = iv.IntervenableModel(net), {"check": 0, **QUIET}
    corrected, plain = (
        iv.patch_features(model, examples, [iv.Site.module("0")], gradient=kind, **options).rows
        for kind in ("relp", "plain")
    )
    assert corrected == plain


def test_an_unknown_or_unused_gradient():
    model, sites = (
        iv.IntervenableModel(circuits_by_hand.build("gpt2")),
        [iv.Site("block_input", layer=1)],
    )
    with pytest.raises(iv.InputError, match="'plain' or 'relp'"):
        iv.patch(model, pairs(), sites, method="attribution", gradient="lrp")
    with pytest.warns(UserWarning, match="has no effect"):
        iv.patch(model, pairs(), sites, gradient="relp", **QUIET)


def test_a_wrong_sum_leads_to_the_effect_that_was_missed():
    estimates, true = torch.ones(2, 40, dtype=torch.float64).numpy()
    estimates[17], true[17] = 0, 9
    right = Agreement(approximate={"0": 1.0}, exact={"0": 1.0}, largest=1, examples=1)
    groups = {"all": torch.arange(40).numpy()}
    found = with_sums(right, groups, estimates, lambda sets: [true[x].sum() for x in sets], str)
    assert (found.missed, found.exact["17"], found.sums) == (["17"], 9, {"all": [39, 48]})
    assert "gives 0 for 17, whose exact effect is 9" in found.flags[0]
    found = with_sums(right, groups, true, lambda sets: [true[x].sum() for x in sets], str)
    assert (found.missed, found.flags) == ([], [])
