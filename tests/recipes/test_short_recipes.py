"""The recipes and benchmarks, as a user runs them."""

import re

import pytest
import torch

import intervene as iv
from benchmarks import ace as ace_benchmark, families, scale
from recipes import ace, credo, ioi, ioi_curve, ioi_heads, shapes, steering, tracing
from tests.support.helpers import wrap


def test_ioi_labels_follow_from_the_text():
    assert not set(ioi.TRAIN_NAMES) & set(ioi.TEST_NAMES)

    def parse(text):
        first, second, giver = (
            word for word in re.findall(r"\w+", text) if word in ioi.TRAIN_NAMES
        )
        return [first, second], int(giver == first)

    examples = ioi.make_examples(ioi.TRAIN_NAMES, count=40, flips=15, seed=0)
    for example in examples:
        (names, slot), (_, source_slot) = parse(example.base), parse(example.sources["slot"])
        assert (example.base_label, example.label) == (f" {names[slot]}", f" {names[source_slot]}")
    assert sum(example.label != example.base_label for example in examples) == 15
    assert len({len(example.base.split()) for example in examples}) == 4


@pytest.mark.pretrained
def test_ioi_finds_the_direction(tmp_path, capsys):
    ioi.main(["--compare", "--out", str(tmp_path)])
    printed = capsys.readouterr().out
    report = iv.Audit.from_json(tmp_path / "audit.json")
    assert report.controls["cause"].iia >= 0.65
    assert report.controls["random"].iia < report.controls["none"].iia + 0.05 < 0.4
    assert str(report) in printed
    natural = iv.Audit.from_json(tmp_path / "natural" / "audit.json")
    assert natural.controls["cause"].iia >= 0.5
    assert 4 * max(natural.divergence.values()) < max(report.divergence.values())
    assert ioi.side_by_side({"plain DAS": report, "natural=True": natural}) in printed
    before, after = re.findall(r"(?:before|after): +'(.*)'", printed)
    assert before != after
    assert iv.Alignment.from_pretrained(tmp_path).variables == ("slot",)

    ioi_curve.main(["--alignment", str(tmp_path), "--prompts", "8", "--out", str(tmp_path)])
    rows = re.findall(r"^ +-?[\d.]+  ([\d.]+) ([\d.]+) ", capsys.readouterr().out, flags=re.M)
    low, high = sorted(float(first) - float(second) for first, second in (rows[0], rows[-1]))
    assert low < -0.3 < 0.3 < high
    assert (tmp_path / "ioi-curve.png").exists()


def test_petals_matter_more_than_sepals():
    effects, accuracy = ace.iris(seed=0)
    strength = effects.strength.amax(1)
    assert accuracy > 0.9
    assert strength[2:].min() > strength[:2].max()


@pytest.mark.slow
def test_only_the_first_three_steps_have_an_effect():
    steps, accuracy, _ = ace.sequences(seed=0)
    strength = steps.strength.flatten()
    assert (accuracy, len(strength)) == (1, 14)
    assert strength[:3].min() > 10 * strength[3:].max()


@pytest.mark.parametrize("effect", ["controlled", "natural", "total"])
@pytest.mark.slow
def test_a_true_prior_cuts_the_error_fivefold_at_no_cost(effect):
    study = credo.synthetic(effect, seed=0)
    plain, guided = (credo.run(study, weight, 0, effect == "controlled") for weight in (0, 1))
    assert guided.error <= plain.error / 5
    assert guided.score >= plain.score - 1


@pytest.mark.slow
def test_the_effect_recipes_write_their_figures(tmp_path, monkeypatch, capsys):
    for recipe in (ace, credo):
        monkeypatch.setattr(recipe, "fit", lambda net, loss, *args, **options: loss().backward())
        recipe.main(["--seeds", "0", "--out", str(tmp_path)])
    assert {file.stem for file in tmp_path.glob("*.png")} == {"iris", "sequences", "credo"}
    assert "| diabetes | CREDO |" in capsys.readouterr().out


def test_the_ace_benchmarks_loop_computes_the_same_thing():
    net, data, values = ace_benchmark.mlp(4, 3, 0), torch.randn(30, 4), torch.tensor([-1.0, 2])
    found = iv.ace(net, data, 0, values, method="taylor").expectation
    torch.testing.assert_close(found, ace_benchmark.looped_taylor(net, data, values))


def test_the_scale_benchmark_runs_both_jobs():
    assert "6,400 examples: drawn in" in scale.examples(6400, "cpu")
    tiny = {"hidden_size": 12, "num_hidden_layers": 4, "intermediate_size": 8, "vocab_size": 9}
    assert "Rotation(1536, {'X': 8}) on 4 pairs" in scale.concat(4, "cpu", **tiny)


def test_the_survey_tells_right_from_refused_and_wrong(monkeypatch, capsys):
    assert families.main(["olmo2", "albert"]) == 1
    assert "'right': 2, 'refuses': 1, 'wrong': 0" in capsys.readouterr().out
    site = iv.Site
    monkeypatch.setattr(iv, "Site", lambda component, **options: site("mlp_output", **options))
    assert families.verdict("olmo2", "CausalLM")[0] == "wrong"


@pytest.mark.pretrained
def test_the_heads_are_those_of_wang_et_al(tmp_path, capsys):
    ioi_heads.main(["--layers", "9", "10", "11", "--prompts", "8", "--out", str(tmp_path)])
    helping, hindering = (
        re.findall(r"\d+\.\d+", line) for line in capsys.readouterr().out.splitlines()[-2:]
    )
    assert {"9.9", "9.6", "10.0"} <= set(helping[:4])
    assert set(hindering[:2]) == {"10.7", "11.10"}


def test_tracing_has_its_known_cells():
    model = wrap("gpt2")
    grid, answer, clean, noisy = tracing.trace(model, "the big cat sat on", "big cat sat", 3, 0)
    assert clean == pytest.approx(
        model.net(torch.tensor([[4, 20, 6, 9, 12]])).logits[0, -1].softmax(-1)[answer].item()
    )
    assert abs(noisy - clean) > 0.01
    # Restoring the token before the subject changes nothing, and the last state decides all.
    assert grid[0].tolist() == pytest.approx([noisy] * 3, abs=1e-5)
    assert grid[:, -1].tolist() == pytest.approx([noisy] * 4 + [clean], abs=1e-5)


@pytest.mark.pretrained
def test_steering_beats_its_control(capsys):
    steering.main(["--tokens", "20"])
    none, chance, steered = map(int, re.findall(r": (\d) of 6", capsys.readouterr().out))
    assert steered >= max(none, chance) + 3


def test_the_label_of_a_pair_of_shapes_is_the_sources_colour():
    def colour_of(conversation):
        pixels = conversation[0]["content"][0]["image"].getcolors()
        (drawn,) = {"#" + bytes(pixel).hex() for _, pixel in pixels} - {"#ffffff"}
        return next(f" {name}" for name, value in shapes.COLOURS.items() if value == drawn)

    for x in shapes.make_examples([3, 5], 20, copies=1, seed="0"):
        assert x.base_label == colour_of(x.base) != colour_of(x.sources["colour"]) == x.label


@pytest.mark.pretrained
def test_shapes_finds_the_colour(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(shapes, "SHAPES", {"train": (3, 4), "validation": (6,), "test": (5,)})
    monkeypatch.setattr(shapes, "PAIRS", {"train": 24, "validation": 12, "test": 12})
    shapes.main(["--copies", "1", "--out", str(tmp_path)])
    scores = dict(re.findall(r"^(learned|random) +([\d.]+)", capsys.readouterr().out, re.M))
    assert float(scores["learned"]) > 0.7 > 0.3 > float(scores["random"])
    assert iv.Alignment.from_pretrained(tmp_path / "alignment").variables == ("colour",)
