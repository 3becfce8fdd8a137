"""The audit's flags and advice on right alignments, and on tests that cannot show them."""

from dataclasses import replace
from functools import partial

import pytest
import torch

import intervene as iv
from intervene.results.flags import Flag
from tests.support import planted
from tests.support.planted import MIX, SITE, WIDTH, examples, fitted, linear, network, reading

audit = partial(planted.audit, refit=False)
TRUE = iv.Alignment({SITE: iv.Rotation.from_matrix(MIX[:, :1], {"X": 1})})
SIGN = network(lambda x: x, reading(1.0))
# Its class is 2 * X + Y of the signs of the first two features, which are all that it reads.
CORNERS = 4 * torch.tensor([[-1.0, -1], [-1, 1], [1, -1], [1, 1]])
TWO_SIGNS = network(lambda x: x, linear(MIX[:, :2].T), linear(CORNERS))


def two_signs(count, seed):
    def rule(x, y):
        return 2 * (x[0] > 0) + (y[1] > 0)

    return examples(count, seed, lambda x: rule(x, x), lambda base, source: rule(source, base))


def advice(report):
    return report.verdict.splitlines()[-1]


@pytest.mark.parametrize("seed", range(4))
def test_spare_dimensions_of_a_right_fit_are_not_dormant(seed):
    fit = fitted(TWO_SIGNS, iv.Rotation(WIDTH, {"X": 2 + seed % 2}, seed=seed), two_signs)
    report = audit(TWO_SIGNS, fit, two_signs(300, 1))
    assert min(report.iia, report.controls["row_space"].iia) > 0.9
    assert "dormant" not in report.flags


def test_a_dormant_direction_is_flagged_beside_a_spare_one():
    """The model reads features 1 and 2. The first never varies, and the swap moves X into it."""
    keep = torch.arange(WIDTH) != 1
    readout = linear(MIX[:, 1:3].T), linear(torch.tensor([[-4.0, 0], [4, 1]]))
    columns = torch.stack([MIX[:, 0] + MIX[:, 1], 0.1 * MIX[:, 2] + MIX[:, 3]], 1)
    basis = iv.Rotation.from_matrix(columns / columns.norm(dim=0), {"X": 2})
    report = audit(
        network(lambda x: x * keep, *readout),
        iv.Alignment({SITE: basis}),
        [e for e in examples(300, 1) if e.label != e.base_label],
        metric="logit_difference",
    )
    assert report.controls["row_space"].value == pytest.approx(
        report.controls["none"].value, abs=0.3
    )
    assert "dormant" in report.flags
    assert "block_output" not in advice(report)  # where this check cannot run


@pytest.mark.parametrize("metric", ["accuracy", "logit_difference", "probability", "cross_entropy"])
def test_a_small_test_of_the_true_variable_asks_for_more_inputs(metric):
    test = [
        iv.Example(
            torch.full((WIDTH,), -x),
            {"X": torch.full((WIDTH,), x)},
            int(x > 0),
            base_label=int(x < 0),
        )
        for x in (0.02, -0.05, 2.0)
    ]
    assert advice(audit(SIGN, TRUE, test, metric=metric)) == "Next: Test on more distinct inputs."
    useless = iv.Alignment({SITE: iv.Rotation.from_matrix(MIX[:, 3:4], {"X": 1})})
    assert "Sweep other layers" in advice(audit(SIGN, useless, examples(100, 1), metric=metric))


def test_a_test_in_which_no_label_changes_asks_for_such_examples():
    report = audit(SIGN, TRUE, [e for e in examples(100, 1) if e.label == e.base_label])
    assert "untested" in report.flags
    assert advice(report).endswith("should change the answer.")


def test_many_examples_whose_label_stays_do_not_hide_a_true_variable():
    every = examples(1200, 1)
    test = [e for e in every if e.label == e.base_label]
    test += [e for e in every if e.label != e.base_label][:20]
    report = audit(SIGN, TRUE, test)
    assert report.iia - report.controls["none"].iia < 0.05
    assert "no_better" not in report.flags


def test_the_advice_never_both_raises_and_lowers_the_rank():
    report = audit(SIGN, TRUE, examples(100, 1))
    copy, impure = Flag("", "incomplete"), Flag("", "not_isolated")
    assert "higher rank" in advice(replace(report, flags=[copy]))
    assert "higher rank" not in advice(replace(report, flags=[copy, impure]))


def test_the_control_mean_gives_its_rank_where_that_is_lower():
    fit = fitted(SIGN, iv.Rotation(WIDTH, {"X": 3}, seed=0), epochs=1)
    report = audit(SIGN, fit, examples(100, 1), refit=["mean"])
    assert report.controls["mean"].details["rank"] == 1
    assert "means; rank 1;" in str(report)
