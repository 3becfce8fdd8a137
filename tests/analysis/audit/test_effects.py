"""Excess, selectivity and the difference of means, against closed forms and separate fits."""

import math
import random
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import intervene as iv
from tests.support import planted
from tests.support.helpers import sentence, wrap
from tests.support.planted import (
    MIX,
    SITE,
    WIDTH,
    examples,
    fitted,
    linear,
    network,
    reading,
    two_classes,
)

audit = partial(planted.audit, refit=False)
LEANING = torch.tensor([0.6, 0.8])


def names(report):
    return [flag.name for flag in report.flags]


def along(direction):
    columns = MIX[:, : len(direction)] @ direction[:, None]
    return iv.Alignment({SITE: iv.Rotation.from_matrix(columns, {"X": 1})})


def amplifier(read):
    """Feature 1 never varies but is read. Feature 0 is read by `read`, and also goes round."""

    class Bypassed(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x)) + two_classes((1 - read) * 4 * x[:, 0])

    keep = (torch.arange(WIDTH) != 1).float()
    return iv.IntervenableModel(Bypassed(*network(lambda x: x * keep, reading(read, 8.0)).net))


def test_excess_and_its_interval_equal_fiellers_closed_form():
    test = examples(200, 1)
    report = audit(network(lambda x: x, reading(1.0, 0.5)), along(LEANING), test)
    changing = [e for e in test if e.label != e.base_label]
    steps = torch.stack([(e.sources["X"] - e.base)[:2] * (2 * e.label - 1) for e in changing])
    read = 8 * torch.tensor([1.0, 0.5])
    ours, whole = (steps @ LEANING * (LEANING @ read)).numpy(), (steps @ read).numpy()
    means, count = np.array([ours.mean(), whole.mean()]), len(changing)
    form = np.outer(means, means) - stats.t.ppf(0.975, count - 1) ** 2 * np.cov(ours, whole) / count
    ends = sorted(np.roots([form[1, 1], -2 * form[0, 1], form[0, 0]]))
    assert report.excess.value == pytest.approx(means[0] / means[1], rel=1e-4)
    assert report.excess.interval == pytest.approx(ends, rel=1e-3)
    assert report.excess.count == count
    assert "excess" not in names(report)


@pytest.mark.parametrize("metric", ["accuracy", "probability", "log_odds"])
def test_excess_shows_where_the_whole_vector_is_already_always_right(metric):
    report = audit(amplifier(1.0), along(LEANING), examples(200, 1), metric=metric)
    assert report.excess.value == pytest.approx(0.6 * (0.6 + 0.8 * 8), rel=1e-4)
    assert "excess" in names(report)
    assert metric != "accuracy" or report.controls["full"].value == 1 >= report.iia


@pytest.mark.parametrize("read", [0.0, -0.5])
def test_a_whole_vector_that_does_nothing_or_the_opposite(read, tmp_path):
    report = audit(amplifier(read), along(LEANING), examples(200, 1))
    assert report.excess.value > 1e4
    assert report.excess.interval[0] > 1e4
    assert "excess" in names(report)
    report.to_json(tmp_path / "audit.json")
    assert "Infinity" not in (tmp_path / "audit.json").read_text()
    assert vars(iv.Audit.from_json(tmp_path / "audit.json").excess) == vars(report.excess)


def test_a_whole_vector_with_no_clear_effect_leaves_excess_no_upper_end():
    model = network(lambda x: x, reading(0.0, 1.0))  # it reads only what the labels ignore
    excess = audit(model, along(LEANING), examples(200, 1)).excess
    assert 1 < excess.interval[0] < excess.value <= excess.interval[1] == math.inf


def test_excess_says_why_it_is_missing():
    test = examples(50, 1)
    wrong = audit(network(lambda x: x, reading(-1.0)), along(LEANING), test)
    assert (wrong.excess, wrong.skipped["excess"][:7]) == (None, "neither")
    model = network(lambda x: x, reading(1.0))
    bare = audit(model, along(LEANING), [replace(e, base_label=None) for e in test])
    assert (bare.excess, bare.skipped["excess"]) == (None, "no test example has a base_label")


def test_excess_of_answers_of_several_tokens():
    model, rng = wrap("gpt2"), random.Random(0)
    site = iv.Site("block_output", layer=0, token=-1)
    test = [
        iv.Example(sentence(rng), {"X": sentence(rng)}, " red dog", base_label=" a big cat")
        for _ in range(12)
    ]
    part, whole = (iv.Alignment({site: iv.Neurons(16, {"X": size})}) for size in (9, 16))
    odds = [iv.evaluate(model, x, test, metric="log_odds", progress=False) for x in (part, whole)]
    if odds[1].value < 0:  # so that the ratio is defined
        test = [replace(e, label=e.base_label, base_label=e.label) for e in test]
    assert audit(model, part, test).excess.value == pytest.approx(
        odds[0].value / odds[1].value, rel=1e-3
    )


def with_spare_outputs(weight):
    """Outputs 2 and 3 are never the answer. They read a feature that never varies, by `weight`."""
    rows = torch.stack([-4 * MIX[:, 0], 4 * MIX[:, 0], -weight * MIX[:, 1], weight * MIX[:, 1]])
    return network(lambda x: x * (torch.arange(WIDTH) != 1), linear(rows))


@pytest.mark.parametrize(("weight", "is_flagged"), [(0.0, False), (40.0, True)])
def test_selectivity_is_the_odds_less_those_of_a_fit_on_unused_labels(weight, is_flagged):
    model, test = with_spare_outputs(weight), examples(200, 1)
    start = along(torch.tensor([1.0]))[SITE]
    fit = fitted(model, start, epochs=4, metric="log_odds")
    report = audit(model, fit, test, refit=["arbitrary_labels"])

    def control_odds(new):
        def data(count, seed):
            given = examples(count, seed)
            return [replace(e, label=new[e.label], base_label=new[e.base_label]) for e in given]

        control = fitted(model, start, data, epochs=4).alignment
        return iv.evaluate(model, control, data(200, 1), metric="log_odds", progress=False).value

    odds = report.controls["arbitrary_labels"].value
    assert any(odds == pytest.approx(control_odds(new), abs=1e-3) for new in ([2, 3], [3, 2]))
    assert report.selectivity.value == pytest.approx(report.value - odds, abs=1e-4)
    assert report.selectivity.interval[0] < report.selectivity.value
    assert ("not_selective" in names(report)) == is_flagged


def test_with_no_spare_output_the_labels_change_places():
    model = amplifier(0.0)
    report = audit(model, fitted(model, epochs=4), examples(200, 1), refit=["arbitrary_labels"])
    control = report.controls["arbitrary_labels"]
    assert control.details["none"] == pytest.approx(1 - report.controls["none"].value)


@pytest.mark.parametrize("choices", [False, True])
def test_arbitrary_labels_follow_the_variable_where_the_test_has_new_labels(choices):
    model, rng = wrap("gpt2"), random.Random(0)

    def data(labels, has_info):
        return [
            iv.Example(
                sentence(rng),
                {"X": sentence(rng)},
                labels[n % 2],
                base_label=labels[1 - n % 2],
                choices=labels if choices else None,
                info={"X": n % 2, "source_X": 1 - n % 2} if has_info else {},
            )
            for n in range(8)
        ]

    start = iv.Alignment({iv.Site("block_output", layer=1, token=-1): iv.Rotation(16, {"X": 1})})
    for has_info in (True, False):
        train, test = data([" cat", " dog"], has_info), data([" red", " blue"], has_info)
        fit = iv.train_das(model, start, train, epochs=1, progress=False)
        report = audit(model, fit, test, refit=["arbitrary_labels"])
        assert (report.selectivity is not None) == has_info
    assert "most test labels are not in training" in report.skipped["arbitrary_labels"]


def test_the_mean_control_swaps_along_the_training_examples_difference_of_means():
    model, test = network(lambda x: x, reading(1.0)), examples(200, 1)
    fit = fitted(model, epochs=1, metric="logit_difference")
    report = audit(model, fit, test, refit=["mean"])
    points = torch.stack([x for e in examples(600, 0) for x in (e.base, e.sources["X"])])
    direction = points[points[:, 0] > 0].mean(0) - points[points[:, 0] <= 0].mean(0)
    by_hand = audit(model, along(direction / direction.norm()), test, metric="logit_difference")
    torch.testing.assert_close(report.scores["mean"], by_hand.scores["learned"], atol=1e-3, rtol=0)
    divergence = pytest.approx(by_hand.divergence[repr(SITE)], rel=1e-3)
    assert report.controls["mean"].details == {"divergence": divergence}


def test_the_mean_control_says_how_to_give_the_values():
    model = network(lambda x: x, reading(1.0))
    fit = fitted(
        model, data=lambda *x: [replace(e, base_label=None) for e in examples(*x)], epochs=1
    )
    assert "'source_X'" in audit(model, fit, examples(20, 1), refit=["mean"]).skipped["mean"]


def test_a_basis_that_is_not_linear_has_the_controls_that_need_no_subspace():
    model = network(lambda x: x, reading(1.0))
    fit = fitted(model, iv.Invertible(WIDTH, {"X": 1}, layers=2, hidden=8, seed=0), epochs=3)
    report = audit(model, fit, examples(200, 1), refit=True)
    assert report.skipped.keys() == {"row_space", "null_space", "complement"}
    assert all("not linear" in reason for reason in report.skipped.values())
    assert report.iia > 0.85 > 0.65 > report.controls["shuffled_labels"].value


def test_divergence_sees_the_map_of_a_basis_that_is_not_linear():
    def divergence(basis):
        model = network(lambda x: x, reading(1.0))
        return audit(model, iv.Alignment({SITE: basis}), examples(200, 1)).divergence[repr(SITE)]

    flat, bent = (iv.Invertible(WIDTH, {"X": 1}, layers=2, seed=0) for _ in range(2))
    for basis, scale in ((flat, 0), (bent, 100)):
        for coupling in basis.couplings:
            coupling.weight_out.data *= scale
    assert divergence(flat) == pytest.approx(divergence(flat.rotation), rel=1e-3)
    assert divergence(bent) > 5 * divergence(flat)


def test_a_fit_that_does_as_well_in_an_untrained_model_is_flagged():
    net = nn.Sequential(nn.Identity(), nn.Linear(WIDTH, 2, bias=False))
    net[1].weight.data = 4 * torch.stack([-torch.eye(WIDTH)[0], torch.eye(WIDTH)[0]])
    model = iv.IntervenableModel(net)
    fit = fitted(model, iv.Invertible(WIDTH, {"X": 6}, layers=2, hidden=32, seed=0), epochs=8)
    report = audit(model, fit, examples(200, 1), refit=["random_model"], metric="log_odds")
    assert "random_model" in names(report)
    assert "untrained model" in report.verdict
