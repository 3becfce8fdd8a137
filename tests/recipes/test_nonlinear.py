"""A non-linear basis can succeed in an untrained network, and the audit catches it."""

import pytest
import torch
from torch import nn

import intervene as iv
from recipes import nonlinear
from tests.support.planted import SITE


def examples(count, seed):
    """The answer is whether the first of four inputs is in its outer half."""
    pairs = 2 * torch.rand(count, 2, 4, generator=torch.Generator().manual_seed(seed)) - 1
    answers = (pairs[..., 0].abs() > 0.5).long().tolist()
    return [
        iv.Example(base, {"X": source}, label, base_label=base_label)
        for (base, source), (base_label, label) in zip(pairs, answers, strict=True)
    ]


@pytest.mark.slow
def test_the_audit_catches_a_high_iia_in_an_untrained_network():
    torch.manual_seed(0)
    model = iv.IntervenableModel(nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2)))
    train, test = examples(2000, seed=0), examples(500, seed=1)
    linear, fit = (
        iv.train_das(
            model, iv.Alignment({SITE: basis}), train, batch_size=100, lr=0.05, progress=False
        )
        for basis in (iv.Rotation(16, {"X": 2}, seed=0), iv.Invertible(16, {"X": 2}, seed=0))
    )
    report = iv.audit(model, fit, test, refit=["random_model"], progress=False)
    assert iv.evaluate(model, linear.alignment, test, progress=False).iia < 0.65
    assert min(report.iia, report.controls["random_model"].iia) > 0.85
    assert {"random_model", "poor_task"} <= {flag.name for flag in report.flags}


def test_every_refit_of_the_audit_takes_it_or_says_why_not():
    torch.manual_seed(0)
    model = iv.IntervenableModel(nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2)))
    start = iv.Alignment({SITE: iv.Invertible(8, {"X": 2}, layers=2, hidden=4, seed=0)})
    fit = iv.train_das(model, start, examples(60, seed=0), epochs=1, progress=False)
    report = iv.audit(model, fit, examples(60, seed=1), progress=False)
    assert {"random", "ablated", "shuffled_labels", "other_seeds"} <= set(report.controls)
    assert {"complement", "row_space", "null_space"} <= set(report.skipped)
    assert report.divergence
    assert not report.angles


@pytest.mark.slow
def test_the_recipe_prints_a_row_for_each_network_and_basis(monkeypatch, capsys):
    monkeypatch.setattr(nonlinear, "EXAMPLES", (256, 64, 256))
    monkeypatch.setattr(nonlinear, "EPOCHS", 1)
    monkeypatch.setattr(nonlinear, "TASK_STEPS", 200)
    nonlinear.main([])
    table, verdict = capsys.readouterr().out.split("\n\n")
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]
    assert [(row[0], row[1], "poor_task" in row[-1]) for row in rows] == [
        ("untrained", "Rotation", True),
        ("untrained", "Invertible", True),
        ("trained", "Rotation", False),
        ("trained", "Invertible", False),
    ]
    assert "no evidence" in verdict
