"""Edges under zero and mean ablation, against hand-written hooks."""

import re
from dataclasses import replace

import pytest
import torch

import intervene as iv
from tests.support import circuits_by_hand
from tests.support.pairs import QUIET, pairs

EDGES = ["input->a0.h1<q>", "input->m1", "a0.h2->a2.h3<k>", "m0->a1.h0<v>", "a1.h1->logits"]
EXAMPLES = [replace(pair, sources={}) for pair in pairs(4)]


class Ablated(circuits_by_hand.Model):
    def __init__(self, name, net, ablation):
        super().__init__(name, net)
        self.ablation = ablation

    def at(self, component, layer, ids):
        """No `ids` stand for the ablation's values."""
        if ids is not None:
            return super().at(component, layer, ids)
        values = torch.cat([self.at(component, layer, x.base) for x in EXAMPLES], 1)
        return values.mean(1, keepdim=True) * (self.ablation == "mean")


@pytest.mark.parametrize("ablation", ["zero", "mean"])
@pytest.mark.parametrize("name", ["gpt2", "llama", "gemma2"])
def test_exact_and_estimated_scores(name, ablation):
    net = circuits_by_hand.build(name)
    model, by_hand = iv.IntervenableModel(net), Ablated(name, net, ablation)
    unpaired = [replace(example, sources={"X": torch.zeros(0)}) for example in EXAMPLES]
    for example in unpaired:
        example.sources["X"] = None
    options = {"edges": EDGES, "ablation": ablation, **QUIET}
    exact = iv.patch_edges(model, EXAMPLES, method="exact", **options)
    estimated = iv.patch_edges(model, EXAMPLES, gradient="plain", check=0, **options)
    for found, score in (exact, by_hand.effect), (estimated, by_hand.slope):
        expected = {edge: sum(float(score(edge, x)) for x in unpaired) / 4 for edge in EDGES}
        assert found.scores == pytest.approx(expected, abs=2e-4, rel=1e-3)


def test_a_circuit_keeps_its_ablation(tmp_path):
    model = iv.IntervenableModel(circuits_by_hand.build("gpt2"))
    edges = iv.patch_edges(model, EXAMPLES, ablation="mean", check=2, **QUIET)
    edges.save_pretrained(tmp_path)
    loaded = iv.Circuit.from_pretrained(tmp_path)
    assert (loaded.ablation, loaded.gradient, loaded.agreement) == (
        "mean",
        edges.gradient,
        edges.agreement,
    )
    assert "mean-ablated" in re.sub(r"\s+", " ", str(loaded))
    whole, empty = (each.evaluate(model, EXAMPLES, **QUIET) for each in (loaded, loaded.top(0)))
    assert (whole.faithfulness, empty.faithfulness) == pytest.approx((1, 0), abs=1e-4)


def test_what_an_ablation_needs():
    model = iv.IntervenableModel(circuits_by_hand.build("gpt2"))
    with pytest.raises(iv.InputError, match="With ablation='mean' or 'zero', none is needed"):
        iv.patch_edges(model, EXAMPLES)
    with pytest.raises(iv.InputError, match="Use method='eap'"):
        iv.patch_edges(model, EXAMPLES, method="eap-ig", ablation="zero")
    with pytest.raises(iv.InputError, match="must be 'mean', 'zero' or None"):
        iv.patch_edges(model, EXAMPLES, ablation="resample")
