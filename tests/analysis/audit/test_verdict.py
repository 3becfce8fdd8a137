"""The verdict, the names of flags, and what a saved audit can still tell."""

import ast
import copy
import json
import pickle
from dataclasses import fields, replace
from pathlib import Path

import pytest
import torch

import intervene as iv
from intervene.analysis.audit import flags, verdict
from intervene.analysis.audit.limits import Limits
from tests.support.planted import MIX, SITE, WIDTH, audit, examples, fitted, network, reading

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def sound():
    model = network(lambda x: x, reading(1.0))
    fit = fitted(model, epochs=4)
    return model, fit, audit(model, fit, examples(300, 1))


@pytest.fixture(scope="module")
def diverging():
    """A fit that stays where it began: half in a direction that rarely varies."""
    scales = torch.full((WIDTH,), 0.02).index_fill(0, torch.tensor([0]), 1)
    model = network(lambda x: x * scales, reading(1.0, 1.0))
    leaning = iv.Rotation.from_matrix(MIX[:, :2].sum(1, keepdim=True) / 2**0.5, {"X": 1})
    return audit(model, fitted(model, leaning, epochs=1, lr=1e-6), examples(300, 1), refit=False)


def test_a_sound_result_is_trusted_only_with_its_refits(sound):
    model, fit, report = sound
    found, trust, _ = report.verdict.splitlines()
    assert f"IIA of {report.iia:.2f}" in found
    assert f"{report.controls['none'].value:.2f} with no swap" in found
    assert "good evidence" in trust
    partly = audit(model, fit, examples(300, 1), refit=False).verdict
    assert "good evidence" not in partly
    assert "the refits that did not run" in partly
    assert "refit=True" in partly


def test_a_subspace_with_no_effect_is_no_evidence(sound):
    useless = iv.Alignment({SITE: iv.Rotation.from_matrix(MIX[:, 3:4], {"X": 1})})
    _, trust, advice = audit(sound[0], useless, examples(100, 1)).verdict.splitlines()
    assert "no evidence" in trust
    assert "Sweep other layers" in advice


def test_the_whole_vector_is_no_evidence_of_a_variable(sound):
    test = examples(100, 1)
    grid = iv.sweep_das(
        sound[0], examples(9, 0), test, sites=[SITE], methods="full", progress=False
    )
    assert "singles out no variable" in audit(sound[0], grid.fit(), test, refit=False).verdict


def test_divergence_suggests_natural_to_a_fit_that_did_not_use_it(diverging):
    assert [flag.name for flag in diverging.flags] == ["divergence"]
    assert ["divergence" in diverging.flags, "leakage" in diverging.flags] == [True, False]
    assert "Do not yet" in diverging.verdict
    assert "Next: Train again with natural=True" in diverging.verdict
    used = replace(diverging, _evidence=replace(diverging._evidence, natural=True))
    assert "natural=True" not in used.verdict
    assert "larger weight" in used.verdict


def test_the_verdict_leads_the_text_and_the_notebook_view(diverging):
    text, page = " ".join(str(diverging).split()), diverging._repr_html_()
    assert text.index(" ".join(diverging.verdict.split())) < text.index("learned")
    assert page.index("Next: ") < page.index("<table>")


def test_every_flag_has_words_in_the_verdict_and_a_row_in_the_docs():
    calls = ast.walk(ast.parse(Path(flags.__file__).read_text()))
    made = [x.args[1] for x in calls if isinstance(x, ast.Call) and ast.unparse(x.func) == "Flag"]
    named = {*verdict._DOUBTS, *verdict._SHORTFALLS}
    assert {name.value for name in made if isinstance(name, ast.Constant)} == named
    docs = (ROOT / "docs" / "reference" / "audit.md").read_text()
    assert [name for name in named if f"| `{name}` |" not in docs] == []
    assert [limit.name for limit in fields(Limits) if f"`{limit.name}`" not in docs] == []


def test_a_flag_is_a_string_that_keeps_its_name(diverging, tmp_path):
    diverging.to_json(tmp_path / "audit.json")
    loaded = iv.Audit.from_json(tmp_path / "audit.json")
    for other in (loaded, copy.deepcopy(diverging), pickle.loads(pickle.dumps(diverging))):
        assert [(flag, flag.name) for flag in other.flags] == [(diverging.flags[0], "divergence")]
        assert str(other) == str(diverging)
    assert json.loads((tmp_path / "audit.json").read_text())["flags"] == diverging.flags


def test_scores_for_each_example_are_kept_exactly(sound, tmp_path):
    model, fit, _ = sound
    test = examples(40, 1)
    report = audit(model, fit, test, metric="probability", refit=False)
    report.to_json(tmp_path / "audit.json")
    scores = iv.Audit.from_json(tmp_path / "audit.json").scores
    torch.testing.assert_close(scores, report.scores, atol=0, rtol=0, equal_nan=True)
    plain = iv.evaluate(model, fit.alignment, test, metric="probability", progress=False)
    torch.testing.assert_close(scores["learned"], plain.scores)
    assert scores["cause"].isnan().tolist() == [e.label == e.base_label for e in test]
    for name, control in report.controls.items():
        assert scores[name].nanmean().item() == pytest.approx(control.value, abs=1e-5)


def test_other_limits_can_be_tried_on_a_saved_audit(sound, tmp_path):
    sound[2].to_json(tmp_path / "audit.json")
    loaded = iv.Audit.from_json(tmp_path / "audit.json")
    strict = loaded.with_limits(divergence=0.5, excess=0.5, angle=0, ablated_probability=0)
    assert {flag.name for flag in strict.flags} == {"divergence", "excess", "unstable_direction"}
    assert "not the usual ones: ablated_probability=0, angle=0" in str(strict)
    assert loaded.flags == strict.with_limits().flags == []
    with pytest.raises(iv.InputError, match="no limit 'divergense'.*divergence"):
        loaded.with_limits(divergense=3)
    with pytest.raises(iv.InputError, match="must be a number"):
        loaded.with_limits(divergence="3")


def test_a_file_with_no_scores_for_each_example_still_has_a_verdict():
    old = iv.Audit.from_json(ROOT / "tests" / "fixtures" / "format-2" / "audit.json")
    assert (old.scores, old.excess, old.flags[0].name) == ({}, None, "")
    assert "Trust: Read the flags" in str(old)
    with pytest.raises(iv.InputError, match="Run iv.audit again"):
        old.with_limits()


def test_a_file_with_damaged_scores_is_refused(diverging, tmp_path):
    diverging.to_json(file := tmp_path / "audit.json")
    record = json.loads(file.read_text())
    record["evidence"]["learned"]["values"].pop()
    file.write_text(json.dumps(record))
    with pytest.raises(iv.StorageError, match="300 entries"):
        iv.Audit.from_json(file)
