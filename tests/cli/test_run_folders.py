"""A command's output folder: resuming, and keeping runs apart."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import filelock
import pytest
import torch

import intervene as iv
from intervene.cli import main
from tests.support import zoo
from tests.support.command_errors import error_of
from tests.support.commands import (
    das,
    no_pictures,  # noqa: F401
    read_rows,
    rows,
    save_model,
    save_rows,
)

ROOT = Path(__file__).parents[2]
SMALL = ("--layers=0,1", "--no-refit")


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    return save_model(folder / "model"), save_rows(folder / "pairs.csv", rows())


@pytest.fixture(scope="module")
def finished(inputs, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    assert main(das(*inputs, out, *SMALL)) == 0
    return out


def contents(folder):
    return {f.relative_to(folder): f.read_bytes() for f in folder.rglob("[!.]*") if f.is_file()}


def assert_same_result(ours, theirs):
    for a, b in zip(*(read_rows(folder / "results.csv") for folder in (ours, theirs)), strict=True):
        for name in ("loss", "val_loss"):
            assert float(a.pop(name)) == pytest.approx(float(b.pop(name)), abs=1e-5)
        assert a == b
    a, b = (iv.Alignment.from_pretrained(folder / "best") for folder in (ours, theirs))
    torch.testing.assert_close(a[a.sites[0]].matrix, b[a.sites[0]].matrix)
    a, b = (repr(iv.Audit.from_json(folder / "best" / "audit.json")) for folder in (ours, theirs))
    assert a == b
    assert (ours / "report.html").read_text("utf-8").endswith("</html>")


@pytest.mark.slow
@pytest.mark.usefixtures("no_pictures")
def test_an_interruption_at_every_write(inputs, finished, tmp_path, monkeypatch):
    """Only a write changes what the next start finds, so these are all the states there are."""
    out, states, replace = tmp_path / "out", [], os.replace

    def copying(*args):
        if out.exists():  # with the scratch file, as a kill would leave it
            states.append(shutil.copytree(out, tmp_path / str(len(states))))
        replace(*args)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copying)
        assert main(das(*inputs, out, *SMALL)) == 0
    assert len(states) > 20
    for state in states:
        assert main(das(*inputs, state, *SMALL)) == 0
        assert_same_result(state, finished)


@pytest.mark.skipif(sys.platform == "win32", reason="it sends signals")
@pytest.mark.slow
def test_ctrl_c_and_a_kill(inputs, tmp_path, request):
    # A shell's background jobs ignore Ctrl-C, and their children would too.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    flags, out = (*SMALL, "--epochs=30"), tmp_path / "out"
    argv = [sys.executable, "-m", "intervene", *das(*inputs, out, *flags)]
    argv.remove("--quiet")
    for sent, status in ((signal.SIGINT, 130), (signal.SIGKILL, -9)):
        with subprocess.Popen(argv, stderr=subprocess.PIPE, text=True, cwd=ROOT) as process:
            next(x for x in process.stderr if "training 2 cells" in x and "<0" in x)  # time left
            process.send_signal(sent)
            told = process.stderr.read()
        assert process.returncode == status
        assert "Traceback" not in told
        assert ("Repeat the command" in told) == (status == 130)
    assert main(das(*inputs, out, *flags)) == main(das(*inputs, tmp_path / "whole", *flags)) == 0
    assert_same_result(out, tmp_path / "whole")


def test_a_finished_run_trains_no_more(inputs, finished, monkeypatch):
    before = contents(finished)
    monkeypatch.setattr(torch.autograd, "backward", lambda *a, **k: pytest.fail("It trained."))
    assert main(das(*inputs, finished, *SMALL)) == 0
    assert contents(finished) == before


@pytest.mark.usefixtures("no_pictures")
def test_refits_can_be_added_later(inputs, finished, tmp_path):
    out = shutil.copytree(finished, tmp_path / "out")
    for flags in (SMALL[:1], SMALL):
        assert main(das(*inputs, out, *flags)) == 0
        assert "complement" in iv.Audit.from_json(out / "best" / "audit.json").controls


def test_another_run_is_never_overwritten(inputs, finished, tmp_path, capsys):
    (model, train), before = inputs, contents(finished)
    other = save_rows(tmp_path / "other.csv", [*rows()[:-1], rows()[-1] | {"base_label": " a"}])
    for argv, cause in [
        (das(model, train, finished, *SMALL, "--epochs=3"), "epochs (then 2, now 3)"),
        (das(model, train, finished), "layers (then 0,1, now 0,1,2)"),
        (das(model, other, finished, *SMALL), " examples"),
        (das(model, train, finished, *SMALL, "--dtype=bfloat16"), "weights or dtype"),
        (["patch", str(model), f"--pairs={train}", f"--out={finished}"], "command (then das"),
    ]:
        assert main(argv) == 1
        error = capsys.readouterr().err.splitlines()[-1]
        assert "holds another run" in error
        assert cause in error
        assert contents(finished) == before


@pytest.mark.usefixtures("no_pictures")
def test_another_config_or_other_values_are_another_run(inputs, finished, tmp_path, capsys):
    model, before = shutil.copytree(inputs[0], tmp_path / "model"), contents(finished)
    told = [row | {"base_value": row["base_who"], "source_value": "a"} for row in rows()]
    assert main(das(inputs[0], save_rows(tmp_path / "told.csv", told), finished, *SMALL)) == 1
    assert "variables' values" in capsys.readouterr().err
    assert contents(finished) == before

    argv = ["patch", str(model), f"--pairs={inputs[1]}", f"--out={tmp_path / 'out'}", "--tokens=-1"]
    assert main(argv) == main(argv) == 0
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"layer_norm_epsilon": 0.5}))
    assert main(argv) == 1
    assert "config.layer_norm_epsilon" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["report.html", "results.csv", "run.json"])
def test_a_user_s_files_are_left_alone(inputs, tmp_path, name):
    (tmp_path / name).write_text("mine")
    assert main(das(*inputs, tmp_path)) == 1
    assert contents(tmp_path) == {Path(name): b"mine"}


@pytest.mark.usefixtures("no_pictures")
def test_a_failed_start_does_not_hold_the_folder(inputs, tmp_path, capsys):
    assert main(das(*inputs, tmp_path, *SMALL, f"--ranks={zoo.WIDTH}")) == 1
    assert "--ranks has 16" in capsys.readouterr().err
    assert main(das(*inputs, tmp_path, *SMALL)) == 0


def test_one_command_at_a_time(inputs, tmp_path, capsys):
    with filelock.FileLock(tmp_path / ".lock"):
        assert main(das(*inputs, tmp_path)) == 1
    assert "Another command is writing" in capsys.readouterr().err


@pytest.mark.usefixtures("no_pictures")
def test_a_run_in_format_1_goes_on(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/format-1/run", tmp_path / "run"))
    saved = read_rows(Path("out/results.csv"))
    assert main(["show", "out"]) == 0
    assert "Rotation(16, {'X': 1})" in capsys.readouterr().out
    monkeypatch.setattr(torch.autograd, "backward", lambda *a, **k: pytest.fail("It trained."))
    assert main(das("model", "pairs.csv", "out", "--layers=0", "--no-refit")) == 0
    for then, now in itertools.zip_longest(saved, read_rows(Path("out/results.csv"))):
        # Format 1 took the rows to be independent, so its interval is the narrower one.
        assert float(now["high"]) >= float(then.pop("high"))
        assert float(now["low"]) <= float(then.pop("low"))
        assert then.items() <= now.items()
    audits = [iv.Audit.from_json(f"out/best/{name}.json") for name in ("audit", "audit-format-1")]
    (row,) = read_rows(Path("out/results.csv"))
    assert audits[0].learned.value == float(row["accuracy_among_answers"])
    assert audits[1].iia == float(row["iia"])


@pytest.mark.usefixtures("no_pictures")
def test_a_patch_run_of_version_0_2_with_measure_goes_on_with_metric(tmp_path, monkeypatch, capsys):
    """The record is the one that 0.2.0 wrote for `--measure probability`."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/format-1/run", tmp_path / "run"))
    record = {
        "format_version": 2,
        "kind": "run",
        "command": "patch",
        "settings": {
            "model": "model",
            "components": ["block_output"],
            "layers": [0],
            "tokens": [-1],
            "stack": None,
            "across": "each",
            "answer-space": "auto",
            "labels-are-ids": None,
            "choices": None,
            "prompts-are-ids": None,
            "occurrence": None,
            "encoding": None,
            "sheet": None,
            "measure": "probability",
            "heads": None,
            "method": None,
        },
        "digests": {
            "paired examples": "c55f48087d3f110971100a0894a2935f135db5370fe8cadf811c4267d6845122",
            "weights or dtype": "ecf527a4a7520fe6f41c65308834b516238cf35b69069f59b8bd6a094f65eb37",
        },
    }
    out = Path("patched")
    out.mkdir()
    (out / "run.json").write_text(json.dumps(record))
    (out / "results.csv").write_text("value,measure\n0.0228,probability\n")
    argv = "patch model --pairs pairs.csv --out patched --layers 0 --tokens last --quiet".split()

    assert main(["show", "patched"]) == 0
    assert "metric: probability" in capsys.readouterr().out
    for flags, now in (["--metric=accuracy"], "accuracy"), ([], "the default"):
        assert f"metric (then probability, now {now})" in error_of([*argv, *flags], capsys)
    for _ in range(2):  # the first run rewrites the record, and the second reads that one
        assert main([*argv, "--device=cpu", "--metric=probability"]) == 0
    (row,) = read_rows(out / "results.csv")
    assert row["metric"] == "probability"
