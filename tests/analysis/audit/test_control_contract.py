"""Every registered control must pass these."""

import gc
import weakref
from pathlib import Path

import pytest
from torch.testing import assert_close

import intervene as iv
from intervene.analysis.audit.audit_set import AuditSet, Unavailable
from intervene.analysis.audit.controls import CONTROLS, ControlEntry
from intervene.analysis.audit.scores import Scores
from intervene.execution.config import ExecutionConfig
from intervene.metrics import METRICS
from tests.support.planted import audit, examples, fitted, network, reading

MODEL = network(lambda x: x, reading(1.0))
TEST = examples(30, 1)
REFERENCE = Path(__file__).parents[3] / "docs" / "reference" / "audit.md"


@pytest.fixture(scope="module")
def fit():
    return fitted(MODEL, data=lambda count, seed: examples(40, seed), epochs=2)


@pytest.fixture(scope="module")
def whole_audit(fit):
    return audit(MODEL, fit, TEST, metric="accuracy")


@pytest.mark.parametrize("name", CONTROLS)
def test_alone_it_gives_what_it_gives_in_an_audit(name, fit, whole_audit):
    arguments = MODEL._network, fit.alignment, TEST, METRICS["accuracy"]
    config = ExecutionConfig(batch_size=32)
    with AuditSet.open(*arguments, config, run=fit._run, refits=[name]) as audited:
        scores = CONTROLS[name].measure(audited)
    in_audit = whole_audit.scores[name]
    assert_close(scores.kept, in_audit[~in_audit.isnan()])
    assert scores.details == pytest.approx(whole_audit.controls[name].details)


@pytest.mark.parametrize("name", CONTROLS)
def test_the_reference_defines_it(name):
    first_cells = [line.partition(" | ")[0] for line in REFERENCE.read_text().splitlines()]
    assert any(cell.startswith("| ") and f"`{name}`" in cell for cell in first_cells)


def test_a_new_control_is_one_function_and_one_entry(fit, monkeypatch, tmp_path):
    def half_swap(audited):
        return Scores(audited.scores([audited.alignment.scaled(0.5)])[0])

    def never(audited):
        raise Unavailable("it never applies")

    monkeypatch.setitem(CONTROLS, "half", ControlEntry(half_swap, "half of the swap", row=17))
    monkeypatch.setitem(CONTROLS, "never", ControlEntry(never, "", row=18, is_refit=True))
    report = audit(MODEL, fit, TEST, refit=["never"])
    expected = iv.evaluate(MODEL, fit.alignment.scaled(0.5), TEST, progress=False)
    assert (report.rows[-1]["control"], report.rows[-1]["value"]) == ("half", expected.value)
    assert "half of the swap" in str(report)
    assert report.skipped["never"] == "it never applies"
    report.to_json(tmp_path / "audit.json")
    assert str(iv.Audit.from_json(tmp_path / "audit.json")) == str(report)


def test_what_controls_share_is_freed_without_the_garbage_collector(monkeypatch):
    references = []

    def watch(audited):
        references.append(weakref.ref(audited))
        raise Unavailable("it only watches")

    monkeypatch.setitem(CONTROLS, "watch", ControlEntry(watch, "", row=17))
    start = iv.Alignment({iv.Site.module("1"): iv.Neurons(2, {"X": 1})})
    gc.disable()
    try:
        assert "row_space" in audit(MODEL, start, TEST).skipped
        assert references[0]() is None
    finally:
        gc.enable()
