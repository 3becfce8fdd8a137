"""Steering from contrast pairs, against hand-written hooks."""

import pytest
import torch
from torch.testing import assert_close

import intervene as iv
from tests.support import zoo
from tests.support.helpers import wrap

PAIRS = list(zip(zoo.TEXTS, zoo.OTHERS, strict=True))
EXAMPLES = [iv.Example(text, {}, " red", base_label=" blue") for text in zoo.TEXTS]
NEUTRAL = ["a bird sat on the big tree", "the dog ran"]
RED, BLUE = (zoo.WORDS.index(word) for word in ("red", "blue"))


def vector_by_hand(model, layer, read=lambda x: x[-1]):
    where = zoo.place(model.net, "block_output", layer)
    positive, negative = (
        torch.stack(
            [
                read(zoo.activation(model.net, where, model.tokenizer(x, return_tensors="pt"))[0])
                for x in texts
            ]
        )
        for texts in (zoo.TEXTS, zoo.OTHERS)
    )
    return (positive - negative).mean(0).detach()


def steered(model, layer, vector, text, start):
    def add(x):
        return torch.cat([x[:, :start], x[:, start:] + vector], 1)

    with torch.no_grad(), zoo.hooked(*zoo.place(model.net, "block_output", layer), add):
        return zoo.call(model.net, model.tokenizer(text, return_tensors="pt"))[0].log_softmax(-1)


def test_the_vector_is_the_mean_difference():
    model, site = wrap("llama"), iv.Site("block_output", layer=1, token=slice(-1, None))
    (edit,) = iv.steer(model, PAIRS, site, progress=False).edits
    assert (type(edit), edit.site) == (iv.SteeringVector, site)
    assert_close(edit.vector.detach(), vector_by_hand(model, 1))
    (edit,) = iv.steer(model, PAIRS, site, read_at=None, progress=False).edits
    assert_close(edit.vector.detach(), vector_by_hand(model, 1, lambda x: x.mean(0)))


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_sweep_has_each_effect_and_its_damage(family, tmp_path):
    model = wrap(family)
    sweep = iv.sweep_steering(model, PAIRS, EXAMPLES, NEUTRAL, strengths=[0, -1, 2], progress=False)
    assert [(row["layer"], row["strength"]) for row in sweep.rows[2:4]] == [(0, 2), (1, 0)]
    for row in sweep.rows:
        layer, effects, damages = row["layer"], [], []
        vector = row["strength"] * vector_by_hand(model, layer)
        for text in zoo.TEXTS:
            logs = steered(model, layer, vector, text, -1)[-1]
            effects.append(logs[RED] - logs[BLUE])
        for text, start in zip(NEUTRAL, (2, 0), strict=True):
            plain, edited = (steered(model, layer, x, text, start)[start:-1] for x in (0, vector))
            damages.append((plain.exp() * (plain - edited)).sum(1).mean())
        expected = [torch.stack(values).mean().item() for values in (effects, damages)]
        assert [row["effect"], row["kl"]] == pytest.approx(expected, abs=1e-4)
        assert (row["random_kl"] < 1e-6) == (row["strength"] == 0)
        assert row["no_intervention"] == pytest.approx(sweep.rows[0]["effect"], abs=1e-5)
    chosen = sweep.vectors[1].scaled(2)
    again = iv.evaluate(model, chosen, EXAMPLES, metric="logit_difference", progress=False)
    assert again.value == pytest.approx(sweep.rows[5]["effect"], abs=1e-4)
    sweep.to_csv(tmp_path / "rows.csv")
    summary, table = repr(sweep).split("\n\n")
    assert len((tmp_path / "rows.csv").read_text().splitlines()) == len(table.splitlines())
    assert "with no intervention" in summary
    assert [len(ax.lines) for ax in sweep.plot().axes] == [7, 6]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"pairs": zoo.TEXTS}, r"list of \(positive, negative\)"),
        ({"pairs": [("the cat", "the cat")]}, "so the vector is zero"),
        ({"neutral": "a dog"}, "list of texts"),
        ({"neutral": ["dog"]}, r"neutral\[0\] has one token"),
        ({"strengths": ["strong"]}, "strength must be a number"),
        ({"read_at": 5}, "The pairs.*out of range"),
    ],
)
def test_bad_input(changes, cause):
    arguments = {"pairs": PAIRS, "examples": EXAMPLES, "neutral": NEUTRAL} | changes
    with pytest.raises(iv.InterveneError, match=cause):
        iv.sweep_steering(wrap("gpt2"), **arguments, progress=False)


def test_a_layers_random_direction_depends_on_the_seed_and_not_on_the_other_layers():
    def control(layers, seed=0):
        options = {"layers": layers, "strengths": 2, "seed": seed, "progress": False}
        sweep = iv.sweep_steering(wrap("gpt2"), PAIRS, EXAMPLES, NEUTRAL, **options)
        return sweep.rows[-1]["random_effect"]

    assert control([0, 1]) == pytest.approx(control([1]), abs=1e-5)
    assert control([1], seed=1) != pytest.approx(control([1]), abs=1e-5)
