"""`--placement`, and the commands under `torchrun`."""

import os
import subprocess
import sys

import pytest

from intervene.cli import main, placement
from tests.support.commands import das, read_rows, rows, save_model, save_rows

SWEEP = "--layers", "0,1", "--metric", "probability", "--no-refit", "--traceback"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), "llama")


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return save_rows(tmp_path_factory.mktemp("data") / "pairs.csv", rows())


def values(out):
    return [float(row["value"]) for row in read_rows(out / "results.csv")]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tensor", "fsdp", None])
def test_two_processes_write_once_what_one_writes(model, pairs, tmp_path, kind):
    flags = SWEEP if kind == "fsdp" else ("--ranks", "1", *SWEEP[2:])
    assert main(das(model, pairs, tmp_path / "one", *flags)) == 0
    launcher = "-m torch.distributed.run --standalone --local_addr=127.0.0.1 --nproc_per_node=2"
    arguments = das(
        model, pairs, tmp_path / "two", *flags, *(["--placement", kind] if kind else [])
    )
    command = [sys.executable, *launcher.split(), "-m", "intervene", *arguments]
    env = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-6000:]
    assert done.stdout.count("The report is") == 1
    assert values(tmp_path / "two") == pytest.approx(values(tmp_path / "one"), abs=1e-3)
    assert main(das(model, pairs, tmp_path / "two", *flags)) == 0  # it opens with no shards


def test_weights_that_do_not_fit_are_refused_and_can_be_offloaded(
    model, pairs, tmp_path, monkeypatch, capsys
):
    assert main(das(model, pairs, tmp_path / "whole", *SWEEP)) == 0
    size = (model / "model.safetensors").stat().st_size
    monkeypatch.setattr(placement, "free_bytes", lambda device: 0.8 * size)
    assert main(das(model, pairs, tmp_path / "run", *SWEEP[:-1])) == 1
    assert "Use --dtype bfloat16, or --placement offload." in capsys.readouterr().err
    assert main(das(model, pairs, tmp_path / "run", *SWEEP, "--placement", "offload")) == 0
    assert values(tmp_path / "run") == pytest.approx(values(tmp_path / "whole"), abs=1e-4)


def test_shards_need_a_launcher(model, pairs, tmp_path, capsys):
    assert main(das(model, pairs, tmp_path / "run", "--placement", "tensor")) == 1
    assert "torchrun --nproc-per-node 2" in capsys.readouterr().err
