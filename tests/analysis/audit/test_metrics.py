"""Audits by metrics other than accuracy, and of methods other than DAS."""

import dataclasses

import pytest
import torch
from torch import nn

import intervene as iv
from tests.support.planted import (
    MIX,
    SITE,
    WIDTH,
    audit,
    examples,
    fitted,
    network,
    reading,
    two_classes,
    unmixed,
)

CONTINUOUS = ["log_odds", "probability_difference", "probability", "cross_entropy", "kl"]


def at(*columns):
    return iv.Alignment({SITE: iv.Rotation.from_matrix(MIX[:, columns], {"X": len(columns)})})


def names(report):
    return {flag.name for flag in report.flags}


def with_base_labels(count, seed):
    """Pairs whose label changes, on the network that reads the planted variable."""
    model = network(lambda x: x, reading(1.0))
    every = [
        dataclasses.replace(e, base_label=int(model.net(e.base[None]).argmax()))
        for e in examples(count, seed)
    ]
    return model, [e for e in every if e.label != e.base_label]


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["log_odds", "logit_difference", "probability", "cross_entropy"])
def test_a_true_subspace_passes_and_a_random_one_does_not(metric):
    (model, train), (_, test) = with_base_labels(300, 0), with_base_labels(200, 1)
    options = {"metric": metric, "progress": False}
    result = iv.sweep_das(
        model, train, test, sites=[SITE], methods=["das", "mean", "random"], lr=0.05, **options
    )
    reports = {
        row["method"]: audit(model, fit, test)
        for row, fit in zip(result.rows, result.fits, strict=True)
    }
    for row in result.rows:
        assert reports[row["method"]].value == pytest.approx(row[metric], abs=1e-4)
    assert reports["das"].flags == reports["mean"].flags == []
    assert any("not clearly better" in flag.lower() for flag in reports["random"].flags)
    assert "IIA" not in str(reports["das"])


@pytest.mark.slow
@pytest.mark.parametrize("metric", CONTINUOUS)
def test_each_fault_is_flagged_under_a_continuous_metric(metric):
    def flags(model, alignment, test):
        return names(audit(model, alignment, test, metric=metric))

    def two_copies(x):
        return torch.cat([x[:, :1].sign() * 0.3, x[:, :1].sign(), x[:, 2:]], dim=1)

    test = examples(300, 1)
    assert flags(network(lambda x: x, reading(1.0)), at(0), test) == set()
    assert flags(network(lambda x: x, reading(1.0)), at(3), test) == {"no_better"}
    assert "poor_task" in flags(network(lambda x: x, reading(1.0, 2.0)), at(0), test)
    weak = flags(network(two_copies, reading(1.0, 1.0)), at(0), test)
    assert weak >= {"weak_cause", "not_necessary"}
    partly = network(lambda x: x, *unmixed(lambda h: two_classes(9 * h[:, 0] * (h[:, 1] + 1))))
    test = examples(400, 1, lambda x: x[0] * (x[1] + 1) > 0, lambda b, s: s[0] * (b[1] + 1) > 0)
    assert flags(partly, at(0), test) == set()
    assert "not_isolated" in flags(partly, at(0, 1), test)


def test_the_task_is_scored_by_probability_where_the_metric_cannot():
    model, test = network(lambda x: x, reading(1.0)), examples(100, 1)
    report = audit(model, at(0), test, metric="log_odds")
    chances = torch.stack([(8 * e.base[0].abs()).sigmoid() for e in test])
    torch.testing.assert_close(report.scores["task"], chances)
    assert report.controls["ablated"].value == pytest.approx(0.5, abs=0.1)
    assert "the task's probability, with no swap" in str(report)


def test_kl_has_the_refits_that_need_no_labels():
    model = network(lambda x: x, reading(1.0))
    report = audit(model, fitted(model, epochs=4), examples(200, 1), metric="kl")
    assert report.flags == []
    assert report.skipped.keys() == {"majority", "shuffled_labels", "arbitrary_labels"}


def test_a_regression_is_audited_by_its_squared_error():
    def data(count, seed):
        """The output is feature 0 plus feature 1. A third of the swaps leave feature 0 alone."""
        pairs = torch.randn(count, 2, WIDTH, generator=torch.Generator().manual_seed(seed))
        pairs[::3, 1, 0] = pairs[::3, 0, 0]
        return [
            iv.Example(b, {"X": s}, float(s[0] + b[1]), base_label=float(b[0] + b[1]))
            for b, s in pairs
        ]

    model, test = network(lambda x: x, *unmixed(lambda h: h[:, 0] + h[:, 1])), data(300, 1)
    fit = fitted(model, data=data, loss="squared_error", metric="squared_error", epochs=5)
    report = audit(model, fit, test)
    assert report.flags == []
    variance = torch.tensor([e.label for e in test]).var(correction=0).item()
    assert report.controls["majority"].value == pytest.approx(variance, rel=1e-4)
    assert report.excess.interval[0] < 1 < report.excess.interval[1]
    assert report.skipped["arbitrary_labels"] == "the labels are not classes"
    leaning = MIX[:, :2] @ torch.tensor([[0.92], [0.392]])
    leaning = iv.Alignment({SITE: iv.Rotation.from_matrix(leaning / leaning.norm(), {"X": 1})})
    assert names(audit(model, leaning, test, metric="squared_error")) == {"not_isolated"}


def test_a_metric_of_a_single_logit_needs_no_classes():
    model = iv.IntervenableModel(nn.Sequential(nn.Identity(), nn.Linear(WIDTH, 1, bias=False)))
    model.net[1].weight.data = torch.eye(WIDTH)[:1]

    def is_right(logits, labels):
        return ((logits[:, 0] > 0) == labels).float()

    first = iv.Alignment({SITE: iv.Neurons(WIDTH, {"X": [0]})})
    report = audit(model, first, examples(100, 1), metric=is_right)
    assert (report.value, report.excess.value, report.flags) == (1, 1, [])


def test_a_breakdown_keeps_to_the_bounds_of_a_users_metric():
    class Gain(iv.Metric):
        bounds = (0.0, 2.0)

        def __call__(self, output, batch):
            return 2 * (output.argmax(1) == batch.labels)

    model = network(lambda x: x, reading(1.0, 0.2))
    test = [
        dataclasses.replace(example, info={"part": index % 8})
        for index, example in enumerate(examples(80, 1))
    ]
    by_part = audit(model, at(0), test, metric=Gain()).by("part")
    expected = iv.evaluate(model, at(0), test, metric=Gain(), progress=False).by("part")
    assert any(score.value < 2 == score.interval[1] for score in by_part.values())
    for part, score in by_part.items():
        assert score.interval == pytest.approx(expected[part].interval)
