"""Pairs whose label stays, and tokens that are not steered, change no mean effect."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import intervene as iv
from tests.support import circuits_by_hand as by_hand
from tests.support.families import VOCABULARY, WIDTH
from tests.support.pairs import QUIET, pairs

FLIPS = pairs(4)
STAYS = [replace(e, base_label=e.label) for e in pairs(3, seed=1)]
MIXED = [STAYS[0], *FLIPS[:2], *STAYS[1:], *FLIPS[2:]]
WORDS = "the 4 of 7 pairs whose label changes"
CONTRASTS = [(e.base, e.sources["X"]) for e in FLIPS]
ALIGNMENT = iv.Alignment(
    {iv.Site("block_output", layer=1, token=-1): iv.Rotation(WIDTH, {"X": 2}, seed=0)}
)


@pytest.fixture(scope="module")
def model():
    return iv.IntervenableModel(by_hand.build("gpt2"))


def printed(result):
    return " ".join(repr(result).split())


@pytest.mark.parametrize("method", ["exact", "attribution"])
@pytest.mark.parametrize("metric", ["logit_difference", "probability"])
def test_a_grid(model, method, metric):
    alone, mixed = (
        iv.patch_heads(model, examples, layers=1, method=method, metric=metric, **QUIET)
        for examples in (FLIPS, MIXED)
    )
    assert mixed.scores.shape[2] == 7
    assert_close(mixed.scores[..., mixed.counted], alone.scores, atol=1e-4, rtol=1e-3)
    assert_close(mixed.values, alone.values, atol=1e-4, rtol=1e-3)
    for row, expected in zip(mixed.rows, alone.rows, strict=True):
        assert row == pytest.approx(expected, abs=1e-3)
    if method == "attribution":
        assert mixed.agreement.exact == pytest.approx(alone.agreement.exact, abs=1e-4)
    assert WORDS in printed(mixed)


def test_each_group_of_a_grid(model):
    examples = [replace(e, info={"late": at > 2}) for at, e in enumerate(MIXED)]
    groups = iv.patch_heads(model, examples, layers=1, **QUIET).by("late")
    expected = iv.patch_heads(model, FLIPS[2:], layers=1, **QUIET)
    assert groups[True].count == 2
    for row, other in zip(groups[True].rows, expected.rows, strict=True):
        assert row == pytest.approx(other, abs=1e-3)


@pytest.mark.parametrize("method", ["exact", "eap", "eap-ig"])
def test_edges(model, method, tmp_path):
    names = ["m0->logits", "input->a1.h0<v>"]
    alone, mixed = (
        iv.patch_edges(model, examples, method=method, edges=names, **QUIET)
        for examples in (FLIPS, MIXED)
    )
    assert mixed.scores == pytest.approx(alone.scores, abs=1e-5)
    assert (mixed.base, mixed.source) == pytest.approx((alone.base, alone.source), abs=1e-5)
    mixed.save_pretrained(tmp_path)
    assert WORDS in printed(iv.Circuit.from_pretrained(tmp_path))


def test_faithfulness_and_its_curve(model):
    options = {"metric": "probability", **QUIET}
    edges = iv.patch_edges(model, FLIPS, method="eap", check=0, **options)
    alone, mixed = (edges.top(40).evaluate(model, x, **QUIET) for x in (FLIPS, MIXED))
    for name in ("value", "faithfulness", "interval", "random"):
        assert getattr(mixed, name) == pytest.approx(getattr(alone, name), rel=1e-3)
    assert len(mixed.scores) == 7
    assert WORDS in printed(mixed)
    alone, mixed = (edges.curve(model, x, **QUIET) for x in (FLIPS, MIXED))
    assert (mixed.cpr, mixed.cmd) == pytest.approx((alone.cpr, alone.cmd), rel=1e-3)
    assert WORDS in printed(mixed)


def test_an_explanation(model):
    alone, mixed = (iv.explain(model, ALIGNMENT, x, **QUIET) for x in (FLIPS, MIXED))
    assert mixed.effect == pytest.approx(alone.effect, abs=1e-5)
    assert mixed.readers["X"] == pytest.approx(alone.readers["X"], abs=1e-5)
    assert mixed.writers["X"] == pytest.approx(alone.writers["X"], abs=1e-5)
    assert WORDS in printed(mixed)
    assert "label that changes" in iv.explain(model, ALIGNMENT, STAYS, **QUIET).skipped["X"]


@pytest.mark.parametrize("patch", [iv.patch_heads, iv.patch_edges])
def test_a_difference_of_equal_labels_is_refused_but_their_probability_is_not(model, patch):
    with pytest.raises(iv.InputError, match="logit_difference is always 0"):
        patch(model, STAYS, **QUIET)
    assert patch(model, STAYS, metric="probability", **QUIET).count == 3


def steering_row(model, examples, neutral, **options):
    sweep = iv.sweep_steering(
        model, CONTRASTS, examples, neutral, layers=1, strengths=2, **options, **QUIET
    )
    return sweep.rows[0], 2 * sweep.vectors[1].edits[0].vector


def test_the_effect_of_steering(model):
    alone, mixed = (steering_row(model, x, [FLIPS[0].base])[0] for x in (FLIPS, MIXED))
    assert mixed == pytest.approx(alone, abs=1e-4)


@pytest.mark.parametrize(("token", "prompt"), [(-1, 8), (-2, 8), ([0, -1], 8), (slice(1, 3), 3)])
def test_the_damage_of_steering_that_ends_in_the_prompt_is_that_of_the_next_token(
    model, token, prompt
):
    text = torch.randint(4, VOCABULARY, (16,), generator=torch.Generator().manual_seed(0))
    row, vector = steering_row(model, FLIPS, [text], token=token)

    def add(module, args, output):
        hidden = output[0] if isinstance(output, tuple) else output
        hidden[:, token] += vector

    with torch.no_grad():
        plain = model.net(text[None, :prompt]).logits[0, -1].log_softmax(0)
        with model.net.transformer.h[1].register_forward_hook(add):
            steered = model.net(text[None, :prompt]).logits[0, -1].log_softmax(0)
    assert row["kl"] == pytest.approx(float(plain.exp() @ (plain - steered)), rel=1e-2, abs=1e-6)
