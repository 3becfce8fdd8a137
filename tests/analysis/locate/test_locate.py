"""`iv.locate` on networks whose answers are known."""

import itertools
import math

import pytest
import torch
from torch import nn

import intervene as iv
from intervene.analysis.locate import screening
from intervene.training.fit_group import FitGroup
from tests.support import planted, zoo
from tests.support.analyses import EXAMPLES, new_model
from tests.support.planted import MIX, WIDTH, Function, linear

QUIET = {"progress": False, "batch_size": 50, "lr": 0.03}


def locate(model, data=planted.examples, **options):
    return iv.locate(model, data(400, 0), data(200, 1), **QUIET | options)


def xor_examples(count, seed):
    return planted.examples(count, seed, rule=lambda x: x[0] * x[1] > 0)


def xor_network():
    """Only its second module holds the product of two features, in one direction."""

    def with_product(x):
        return torch.cat([(x[:, :1] * x[:, 1:2]).sign(), x[:, 2:], 0 * x[:, :1]], dim=1) @ MIX.T

    def examples(count, seed):
        def after(base, source):
            return (source[0] * source[1] > 0) == (base[2] > 0)

        return planted.examples(count, seed, rule=lambda x: after(x, x), after=after)

    def read(x):
        features = x @ MIX
        return planted.two_classes(3 * features[:, 0] * features[:, 1].sign())

    net = nn.Sequential(Function(lambda x: 0.1 * x), Function(with_product), Function(read))
    return iv.IntervenableModel(net), examples


@pytest.mark.parametrize("seed", [0, 1])
def test_it_finds_a_planted_direction_and_its_rank(seed):
    model, examples = xor_network()
    found = locate(model, examples, seeds=seed)
    site = iv.Site.module("1")
    assert (found.screen.chosen, found.best["rank"]) == (site, 1)
    assert planted.degrees(found.fit().alignment[site].matrix, MIX[:, :1]) < 10
    assert isinstance(found, iv.Sweep)
    assert found.best["iia"] > 0.95
    assert "holds the variable X in one direction of the output of the module 1" in found.verdict
    plain = iv.evaluate(model, found.natural.alignment, examples(200, 1), replay=False)
    assert found.audits["natural"].iia == pytest.approx(plain.iia)


def test_it_finds_the_smallest_rank_that_is_enough():
    def examples(count, seed):  # the largest of four features
        return planted.examples(count, seed, rule=lambda x: x[:4].argmax())

    model = iv.IntervenableModel(nn.Sequential(linear(MIX), linear(6 * MIX.T[:4])))
    found = locate(model, examples, ranks=range(1, 9))
    assert found.best["rank"] == 3  # only the differences of the four matter
    assert found.best["iia"] > 0.9


def test_a_variable_that_the_gradient_cannot_see_widens_the_search():
    def features(x):
        return torch.cat([2 * x[:, :1].sign(), x[:, 1:]], dim=1) @ MIX.T

    def read(x):  # it is flat wherever the model's own activations are
        return planted.two_classes(3 * (x @ MIX)[:, 0].clamp(-1, 1))

    found = locate(iv.IntervenableModel(nn.Sequential(Function(features), Function(read))))
    assert found.screen.rows[0]["value"] == 0
    assert "approximation" in found.flags
    assert found.best["iia"] > 0.95


def test_a_path_that_the_search_itself_has_built_gets_no_claim():
    model = planted.network(lambda x: x, planted.reading(0.0, 1.0))  # it ignores the variable
    assert "does not show that the model holds" in locate(model, epochs=2).verdict


def test_labels_that_no_swap_can_give_get_no_claim():
    def examples(count, seed):
        return planted.examples(count, seed, rule=lambda x: x[1] * x[2] > 0)

    model = planted.network(lambda x: x, planted.reading(1.0))
    assert locate(model, examples, epochs=2).verdict.startswith("No site was shown to hold")


def test_a_variable_with_no_effect_is_left_out_of_the_claim():
    def examples(count, seed):
        swaps = planted.examples(count, seed)
        idle = [
            iv.Example(x.base, {"Y": x.sources["X"]}, x.base_label, base_label=x.base_label)
            for x in planted.examples(count // 2, seed + 10)
        ]
        return swaps + idle

    found = locate(planted.network(lambda x: x, planted.reading(1.0)), examples, epochs=3)
    assert "the variable X" in found.verdict
    assert found.verdict.endswith("; nothing was shown of Y.")
    assert f"IIA of {found.audits[found.trusted].iia:.2f}" in found.verdict


def test_the_test_examples_choose_nothing():
    model, examples = xor_network()
    first, second = (
        iv.locate(model, examples(200, 0), test, epochs=2, **QUIET)
        for test in (examples(50, 1), xor_examples(70, 2))
    )
    assert [row["val_loss"] for row in first.rows] == pytest.approx(
        [row["val_loss"] for row in second.rows], abs=1e-5
    )
    assert (first.best["site"], first.best["rank"]) == (second.best["site"], second.best["rank"])


def test_an_interrupted_search_goes_on_to_the_same_result(tmp_path, monkeypatch):
    model, examples = xor_network()
    expected = locate(model, examples)
    step, steps = FitGroup.step, itertools.count()

    def interrupted(*args):
        if next(steps) == 20:
            raise KeyboardInterrupt
        step(*args)

    monkeypatch.setattr(FitGroup, "step", interrupted)
    with pytest.raises(KeyboardInterrupt):
        locate(model, examples, out=tmp_path)
    monkeypatch.delattr(screening.Screening, "run")
    resumed = locate(model, examples, out=tmp_path)
    monkeypatch.delattr(FitGroup, "step")
    for found in resumed, locate(model, examples, out=tmp_path):
        assert found.verdict == expected.verdict
        assert [x["loss"] for x in found.rows] == pytest.approx([x["loss"] for x in expected.rows])
    with pytest.raises(iv.StorageError, match="ranks"):
        locate(model, examples, out=tmp_path, ranks=[1])


def test_the_token_that_differs_is_on_the_path_and_is_not_the_finding():
    found = iv.locate(new_model(), EXAMPLES, EXAMPLES, epochs=1, progress=False)
    by_token = {row["token"]: row for row in found.screen.rows}
    assert {token: row["holds_input"] for token, row in by_token.items()} == {
        -3: True,
        -2: False,
        -1: False,
    }
    assert [row["word"] for row in by_token.values()] == ["cat", "sat", "on"]
    assert found.best["token"] != -3
    assert "input_token" not in found.flags
    labels = [label.get_text() for label in found.plot().axes[0].get_xticklabels()]
    assert labels == ["cat* (-3)", "sat (-2)", "on (-1)"]


def test_a_token_may_be_a_slice():
    tokens = [slice(1, 3), -1]
    found = iv.locate(new_model(), EXAMPLES, EXAMPLES, tokens=tokens, epochs=1, progress=False)
    assert [row["token"] for row in found.screen.rows[:2]] == tokens


def test_pairs_that_differ_only_in_their_last_token_are_flagged():
    words = ["cat", "dog", "bird", "mat"]
    pairs = itertools.permutations(words, 2)
    examples = [iv.Example(f"the {a}", {"X": f"the {b}"}, b, base_label=a) for a, b in pairs]
    found = iv.locate(new_model(), examples, examples, epochs=1, progress=False)
    assert "input_token" in found.flags
    assert "The evidence is" not in found.verdict


def test_prompts_of_unequal_length_are_lined_up_by_spans_and_by_their_difference():
    examples = []
    tails = ["sat on the {place}", "sat on a red {place}", "sat on the big blue {place}"]
    for (a, b), tail in itertools.product(itertools.permutations(["cat", "dog", "bird"], 2), tails):
        prompt = iv.Template(f"the {{}} {tail} on".replace("{}", a))
        source = iv.Template(prompt.text.replace(a, b))
        examples.append(iv.Example(prompt(place="mat"), {"X": source(place="mat")}, b))
    found = iv.locate(new_model(), examples, examples, layers=1, epochs=1, progress=False)
    words = {row["token"]: row["word"] for row in found.screen.rows}
    assert words["difference:first"] == "cat"
    assert (words["after_difference"], words["place:last"], words[-1]) == ("sat", "mat", "on")
    assert -2 not in words  # it is the span's token
    again = iv.evaluate(new_model(), found.fit().alignment, examples, replay=False)
    assert again.value == pytest.approx(found.best["value"])


@pytest.mark.slow
@pytest.mark.parametrize("family", zoo.FAMILIES)
def test_each_familys_rows_are_the_scores_of_its_fits(family):
    from tests.support.helpers import text_examples, wrap

    model, test = wrap(family), text_examples(6, seed=1)
    found = iv.locate(
        model, text_examples(18), test, epochs=2, metric="probability", progress=False
    )
    assert not found.fit().plan.fallbacks
    for row, fit in zip(found.rows, found.fits, strict=True):
        plain = iv.evaluate(model, fit.alignment, test, metric="probability", replay=False)
        assert row["value"] == pytest.approx(plain.value, abs=1e-5)
    assert all(math.isfinite(row["value"]) for row in found.screen.rows)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranks": WIDTH}, "leaves no room to rotate"),
        ({"sites": [planted.SITE], "layers": 0}, "either sites"),
        ({"refit": ["other"]}, "not a refit"),
        ({"metric": "kl"}, "cannot choose a site"),
        ({"loss": "kl"}, "gradient is zero"),
        ({"layer": 1}, "Did you mean 'layers'"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(iv.InputError, match=message):
        locate(planted.network(lambda x: x, planted.reading(1.0)), **options)
