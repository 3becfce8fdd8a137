"""Circuits: faithfulness, its curve, and the saved form."""

import contextlib
import csv
import json
import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import intervene as iv
from tests.support import circuits_by_hand as by_hand, families
from tests.support.pairs import QUIET, pairs

FORMAT_2 = Path(__file__).parents[2] / "fixtures/format-2/circuit"


def differences(net, examples, which):
    inputs = [e.base if which == "base" else e.sources["X"] for e in examples]
    logits = [net(ids[None]).logits[0, -1] for ids in inputs]
    return torch.stack([by_hand.difference(*pair) for pair in zip(logits, examples, strict=True)])


@pytest.fixture(scope="module")
def scored():
    model = iv.IntervenableModel(by_hand.build("gpt2"))
    return model, iv.patch_edges(model, pairs(4), **QUIET)


@pytest.mark.parametrize("name", ["gpt2", "gptj", "llama", "phi3", "gemma2"])
def test_all_edges_give_the_model_none_the_source_and_all_but_a_head_its_patch(name):
    net, examples = by_hand.build(name), pairs()
    model = iv.IntervenableModel(net)
    every = iv.patch_edges(model, examples, method="eap", check=0, **QUIET)
    for circuit, which, share in (every, "base", 1), (every.top(0), "source", 0):
        result = circuit.evaluate(model, examples, **QUIET)
        expected = differences(net, examples, which).double()
        torch.testing.assert_close(result.scores, expected, atol=1e-4, rtol=0)
        assert (result.faithfulness, result.random) == pytest.approx((share, share), abs=1e-3)

    hand, expected = by_hand.Model(name, net), []
    for example in examples:
        with contextlib.ExitStack() as stack:
            values = [hand.at("head_output", n, example.sources["X"]) for n in (0, 1)]
            for layer, value in enumerate(values):

                def patch(x, value=value):
                    x[:, :, 2] = value[:, :, 2]

                stack.enter_context(families.hooked(hand.place("head_output", layer), patch, 1))
            expected.append(differences(hand.net, [example], "base"))
    kept = iv.Circuit(edge for edge in every if not edge.startswith(("a0.h2-", "a1.h2-")))
    found = kept.evaluate(model, examples, **QUIET).scores
    torch.testing.assert_close(found, torch.cat(expected).double(), atol=1e-4, rtol=0)


def test_the_number_of_edges(scored):
    _, edges = scored
    # Layer n has 1 + 5n writers before it, for 12 inputs of heads; its MLP has 4 more.
    assert len(edges) == sum(13 * (1 + 5 * n) + 4 for n in range(3)) + 16


@pytest.mark.parametrize("seed", range(3))
def test_pruning_changes_nothing(scored, seed):
    model, edges = scored
    circuit = iv.Circuit(random.Random(seed).sample(list(edges), 45) + list(edges.top(8)))
    pruned = circuit.pruned()
    assert 0 < len(pruned) < len(circuit)
    whole, part = (tested.evaluate(model, pairs(), **QUIET).scores for tested in (circuit, pruned))
    torch.testing.assert_close(whole, part, atol=1e-4, rtol=0)


def test_top_by_size_and_by_sign(scored):
    _, edges = scored
    sizes = [abs(score) for score in edges.scores.values()]
    assert sizes == sorted(sizes, reverse=True)
    assert list(edges.top(7)) == list(edges)[:7]
    toward = 1 if edges.source > edges.base else -1
    best = sorted(toward * score for score in edges.scores.values())[-7:]
    assert sorted(toward * x for x in edges.top(7, signed=True).scores.values()) == best


def test_the_curve_is_made_of_circuits_and_its_areas_of_trapezoids(scored):
    (model, edges), examples = scored, pairs(5, seed=1)
    curve = edges.curve(model, examples, **QUIET)
    assert [row["edges"] for row in curve.rows] == [0, 0, 1, 2, 5, 13, 26, 52, 131, 262]
    row = curve.rows[7]
    for key in ("by_size", "signed"):
        result = edges.top(52, signed=key == "signed").evaluate(model, examples, **QUIET)
        assert (row[key], row["random"]) == pytest.approx((result.faithfulness, result.random))
        assert result.interval[0] < result.faithfulness < result.interval[1]
    steps = list(zip(curve.rows, curve.rows[1:], strict=False))

    def area(height):
        return sum((b["share"] - a["share"]) * (height(a) + height(b)) / 2 for a, b in steps)

    assert curve.cpr == pytest.approx(area(lambda row: row["signed"]))
    assert curve.cmd == pytest.approx(area(lambda row: abs(1 - row["by_size"])))
    assert f"CMD {curve.cmd:.3f}" in repr(curve)
    assert len(curve.plot().axes[0].lines) == 4
    with pytest.raises(iv.InputError, match="ranks all 262 edges"):
        edges.top(100).curve(model, examples, **QUIET)


def test_sources_that_change_nothing_are_flagged(scored):
    model, edges = scored
    same = [replace(e, sources={"X": e.base}) for e in pairs()]
    result = edges.top(5).evaluate(model, same, **QUIET)
    assert result.faithfulness != result.faithfulness
    assert "no behaviour" in result.flags[0]
    assert "no behaviour" in iv.patch_edges(model, same, **QUIET).flags[0]


def test_a_model_that_gets_the_task_backwards_is_flagged(scored):
    model, edges = scored
    example, flags = pairs(1)[0], {}
    for label, other in (example.label, example.base_label), (example.base_label, example.label):
        result = edges.top(5).evaluate(
            model, [replace(example, label=label, base_label=other)], **QUIET
        )
        flags[result.source > result.base] = result.flags
    assert "little to restore" in flags[False][0]


def test_save_and_load(scored, tmp_path):
    model, edges = scored
    for circuit in (edges.top(30), iv.Circuit(["m0->logits", "input->m0"]), iv.Circuit([])):
        circuit.save_pretrained(tmp_path)
        loaded = iv.Circuit.from_pretrained(tmp_path)
        assert vars(loaded) | {"_call": None} == vars(circuit) | {"_call": None}
        assert (list(loaded), repr(loaded)) == (list(circuit), repr(circuit))
    edges.top(30).save_pretrained(tmp_path)
    other = iv.IntervenableModel(families.build("llama"))
    with pytest.raises(iv.ModelMismatchError, match="This circuit"):
        iv.Circuit.from_pretrained(tmp_path).evaluate(other, pairs())
    iv.Circuit(["m0->logits"]).save_pretrained(tmp_path / "by_hand", model=model)
    with pytest.raises(iv.ModelMismatchError, match="This circuit"):
        iv.Circuit.from_pretrained(tmp_path / "by_hand", model=other)
    with pytest.raises(iv.StorageError, match="iv.Circuit.from_pretrained"):
        iv.Alignment.from_pretrained(tmp_path)

    custom = iv.patch_edges(model, pairs(), metric=lambda x, y: x[:, 5], check=0, **QUIET).top(9)
    assert custom.evaluate(model, pairs(), **QUIET).base == pytest.approx(custom.base)
    custom.save_pretrained(tmp_path)
    with pytest.raises(iv.InputError, match="Pass it again as metric="):
        iv.Circuit.from_pretrained(tmp_path).evaluate(model, pairs())


def test_format_2_opens(scored):
    """The fixture's files must never be regenerated."""
    model, edges = scored
    loaded = iv.Circuit.from_pretrained(FORMAT_2)
    assert loaded.scores == pytest.approx(edges.top(12).scores, abs=1e-4)
    assert (loaded.method, loaded.agreement.examples) == ("eap-ig", 4)
    assert loaded.evaluate(model, pairs(4), **QUIET).base == pytest.approx(loaded.base, abs=1e-4)


def test_format_2_keeps_all_of_its_content_when_saved_again(tmp_path):
    loaded = iv.Circuit.from_pretrained(FORMAT_2)
    assert loaded.metric == "logit_difference"
    loaded.save_pretrained(tmp_path)
    old, new = (
        json.loads((folder / "intervene.json").read_text()) for folder in (FORMAT_2, tmp_path)
    )
    assert "measure" in old["content"]
    assert old["content"].pop("agreement").items() <= new["content"]["agreement"].items()
    assert old["content"].items() <= new["content"].items()
    assert old["tensors"] == new["tensors"]
    assert old["model"]["shape"] == new["model"]["shape"]


def test_a_circuit_goes_to_the_hub_and_back(scored, hub):
    model, edges = scored
    circuit = edges.top(12)
    commit = circuit.push_to_hub("me/circuit", token="secret")
    edges.top(3).push_to_hub("me/circuit", token="secret")
    assert len(iv.Circuit.from_pretrained("me/circuit")) == 3
    loaded = iv.Circuit.from_pretrained("me/circuit", model=model, revision=commit)
    assert vars(loaded) | {"_call": None} == vars(circuit) | {"_call": None}
    card = hub.files("me/circuit", commit)["README.md"].decode()
    assert "A circuit of 12 edges" in card
    assert "iv.Circuit.from_pretrained('me/circuit', model=model)" in card
    assert "loaded.evaluate(model, examples)" in card
    with pytest.raises(iv.ModelMismatchError, match="This circuit"):
        iv.Circuit.from_pretrained(
            "me/circuit", model=iv.IntervenableModel(families.build("llama"))
        )

    custom = iv.patch_edges(model, pairs(1), metric=lambda x, y: x[:, 5], check=0, **QUIET)
    custom.push_to_hub("me/custom", token="secret")
    assert "examples, metric=metric)" in hub.files("me/custom")["README.md"].decode()


def test_the_table_and_the_diagram(scored, tmp_path):
    circuit = scored[1].top(12)
    circuit.to_csv(tmp_path / "edges.csv")
    rows = list(csv.DictReader((tmp_path / "edges.csv").read_text().splitlines()))
    assert {row["edge"]: float(row["score"]) for row in rows} == circuit.scores
    (ax,) = circuit.plot().axes
    assert (len(ax.patches), [text.get_text() for text in ax.texts][-1]) == (12, "logits")
    assert {text.get_text() for text in ax.texts} == set(circuit.nodes)
    assert len(iv.Circuit(["input->logits"]).plot().axes[0].patches) == 1
    with pytest.raises(iv.InputError, match="no scores"):
        iv.Circuit(["input->logits"]).top(1)


def test_a_folder_that_only_holds_a_save_points_to_it(tmp_path):
    iv.Circuit(["m0->logits"]).save_pretrained(tmp_path / "best")
    with pytest.raises(iv.StorageError, match="There is a save at .*best"):
        iv.Circuit.from_pretrained(tmp_path)


@pytest.mark.parametrize("metric", ["cross_entropy", "logit_difference"])
def test_scores_from_elsewhere_give_the_same_curve_whichever_sign_they_use(scored, metric):
    model, options = scored[0], {"metric": metric, **QUIET}
    edges = iv.patch_edges(model, pairs(4), check=0, **options)
    expected = edges.curve(model, pairs(4), **options).cpr
    for sign in (1, -1):
        imported = iv.Circuit({name: sign * score for name, score in edges.scores.items()})
        assert imported.curve(model, pairs(4), **options).cpr == pytest.approx(expected)


def test_a_signed_ranking_of_scores_from_elsewhere_needs_their_direction():
    circuit = iv.Circuit({"input->m0": 0.5, "m0->logits": -2.0})
    with pytest.raises(iv.InputError, match="which sign helps"):
        circuit.top(1, signed=True)
    circuit.base, circuit.source = 0.0, 1.0
    assert list(circuit.top(1, signed=True)) == ["input->m0"]
    losses = iv.Circuit({"input->m0": -0.5, "m0->logits": -2.0})
    assert list(losses.top(1, signed=True)) == ["m0->logits"]
