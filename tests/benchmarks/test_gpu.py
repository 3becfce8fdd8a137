"""`make gpu` keeps what it has when a part fails. CI rehearses the whole command."""

import gzip
import json

import pytest

from benchmarks import contenders, gpu, jobs, large, profiles


@pytest.mark.slow
def test_a_profile_has_a_table_and_a_trace(tmp_path):
    profiles.write("llama-fit", jobs.Setting("cpu", "float32", True, tiny=True), tmp_path / "fit")
    assert "aten::mm" in (tmp_path / "fit.txt").read_text()
    trace = json.loads(gzip.decompress((tmp_path / "fit.json.gz").read_bytes()))
    assert "aten::mm" in {event.get("name") for event in trace["traceEvents"]}


@pytest.fixture
def rehearse(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # so that it is restored
    return lambda *args: gpu.main(["--device", "cpu", "--out", str(tmp_path), *args])


def test_running_out_of_time_fails_and_leaves_no_old_result(rehearse, tmp_path):
    (tmp_path / "table.md").write_text("of an earlier run")
    assert rehearse("--seconds", "0") == 1
    assert not (tmp_path / "table.md").exists()
    assert "profile-sweep: no time was left" in (tmp_path / "run.log").read_text()


@pytest.mark.slow
def test_a_failure_loses_no_other_result(rehearse, monkeypatch, tmp_path):
    monkeypatch.setattr(gpu, "TESTS", "tests/no_such_file.py")
    monkeypatch.setattr(gpu, "JOBS", ("llama-fit",))
    monkeypatch.setattr(gpu, "SEARCHES", [large.grid_of_fits])
    monkeypatch.setattr(gpu, "PROFILES", {"profile-fit": "llama-fit"})
    monkeypatch.setattr(contenders, "installed", lambda: ["unknown"])
    monkeypatch.setitem(contenders.TITLES, "unknown", "a peer that fails")
    assert rehearse() == 1
    table = (tmp_path / "table.md").read_text()
    assert "| a peer that fails | failed [1] |" in table
    assert "x the floor" in table
    assert "x ours" in table
    assert "no_such_file.py" in (tmp_path / "tests.log").read_text()
    assert "Problem: tests: pytest ended with status 4" in (tmp_path / "run.log").read_text()
    assert "32 fits of 1,792 steps" in (tmp_path / "searches.md").read_text()
    assert (tmp_path / "profile-fit.txt").exists()
