"""Four processes as 2 x 2, and two machines of which one dies. Run as a script, this is one."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
import warnings
from pathlib import Path

import psutil
import pytest
import torch
import transformers
from torch.testing import assert_close

import intervene as iv
from tests.execution.test_sharded import QUIET, SHAPE, by_torch, pairs, whole

pytestmark = pytest.mark.slow
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--local_addr=127.0.0.1"]
ROOT = Path(__file__).parents[2]
HEAD = iv.Site("head_output", layer=0, head=3, token=-2)


def loss(logits, labels):
    """Counts its steps in a file. With `TROUBLE`, the second process meets that in epoch 3."""
    if logits.requires_grad and "STEPS" in os.environ:
        file = Path(os.environ["STEPS"] + os.environ.get("RANK", ""))
        with file.open("a") as steps:
            steps.write(".")
        if os.environ.get("RANK") == "1" and file.stat().st_size == 5:
            if os.environ.get("TROUBLE") == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if os.environ.get("TROUBLE") == "error":
                raise ZeroDivisionError("the loss broke")
    return torch.nn.functional.cross_entropy(logits, labels)


def sweep(net, out, **options):
    sites = [HEAD, iv.Site("block_output", layer=0, token=-2)]
    options |= {"epochs": 4, "batch_size": 6, "metric": "probability", "out": out, **QUIET}
    return iv.sweep_das(
        iv.IntervenableModel(net), pairs(12, 0), pairs(6, 1), sites=sites, **options
    )


def results(net, out):
    model, train, test = iv.IntervenableModel(net), pairs(12, 0), pairs(6, 1)
    start = iv.Alignment({HEAD: iv.Rotation(8, {"X": 2})})
    fit = iv.train_das(model, start, train, validation=test, epochs=2, batch_size=6, **QUIET)
    fit.alignment.save_pretrained(out / "saved by all")
    grid = sweep(net, out / "sweep")
    options = {"epochs": 2, "ranks": [1, 2], "metric": "probability", **QUIET}
    located = iv.locate(model, train, test, out=out / "search", **options)
    rows = grid.rows + located.screen.rows + located.rows + located.audits["natural"].rows
    numbers = {"losses": fit.losses, "values": [row["value"] for row in rows]}
    numbers["saved"] = iv.Alignment.from_pretrained(out / "saved by all").state_dict()
    return {"numbers": numbers, "cached": fit.plan.cache_bytes}


def two_by_two(folder):
    from torch.distributed.device_mesh import init_device_mesh

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards"))
    rank = torch.distributed.get_rank()
    net = by_torch(folder / "model", mesh["shards"])
    torch.manual_seed(rank)
    found = results(net, folder / "out")
    # Only the first process's folder is used, so the others need not see it.
    sweep(net, folder / f"disk of {rank}")
    sweep(net, folder / f"disk of {rank}")
    torch.save(found, folder / f"{rank}.pt")


def in_trouble(folder):
    """Sweeps, and stays alive after an error, as a notebook or a script that catches it would."""
    rank = torch.distributed.get_rank()
    try:
        sweep(whole(folder / "model"), folder / "out", loss=loss)
    except Exception as error:
        (folder / str(rank)).write_text(f"{type(error).__name__}: {error}")
        (folder / str(rank)).rename(folder / f"error of {rank}")
    while rank and not (folder / "error of 0").exists():
        time.sleep(0.1)


def stop(launcher):
    """A launcher would wait for minutes for the other machine's."""
    for process in (*psutil.Process(launcher.pid).children(), launcher):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.fixture
def folder(tmp_path):
    torch.manual_seed(0)
    net = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SHAPE))
    net.save_pretrained(tmp_path / "model")
    return tmp_path


def test_two_replicas_of_two_shards_give_what_one_process_gives(folder):
    command = [
        *TORCHRUN,
        "--standalone",
        "--nproc_per_node=4",
        "-m",
        __name__,
        "two_by_two",
        folder,
    ]
    done = subprocess.run(
        command, env=ENVIRONMENT, cwd=ROOT, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr[-6000:]
    net = whole(folder / "model")
    torch.manual_seed(0)
    expected = results(net, folder / "alone")
    for rank in range(4):
        found = torch.load(folder / f"{rank}.pt")
        assert_close(found["numbers"], expected["numbers"], atol=1e-3, rtol=1e-3)
        assert found["cached"] < 0.6 * expected["cached"]
    assert [path.name for path in folder.glob("disk of *")] == ["disk of 0"]
    resumed = sweep(net, folder / "out/sweep")
    assert [row["value"] for row in resumed.rows] == found["numbers"]["values"][:2]


@pytest.mark.parametrize(
    ("trouble", "message"),
    [("kill", "Process 1 was killed"), ("error", "failed with ZeroDivisionError: the loss broke")],
)
def test_one_of_two_machines_fails_and_the_job_resumes(folder, trouble, message, monkeypatch):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launcher = [*TORCHRUN, "--nnodes=2", "--master_addr=127.0.0.1", f"--master_port={port}"]
    environment = ENVIRONMENT | {"TROUBLE": trouble, "STEPS": str(folder / "steps")}
    with contextlib.ExitStack() as stack:
        for node in range(2):
            command = [*launcher, f"--node_rank={node}", "-m", __name__, "in_trouble", folder]
            process = stack.enter_context(subprocess.Popen(command, env=environment, cwd=ROOT))
            stack.callback(stop, process)
        for _ in range(3000):
            if (folder / "error of 0").exists():
                break
            time.sleep(0.1)
    error = (folder / "error of 0").read_text()
    assert error.startswith("ProcessError: Process 1 ")
    assert message in error

    net = whole(folder / "model")
    expected = sweep(net, None, loss=loss)
    monkeypatch.setenv("STEPS", str(folder / "steps left"))
    resumed = sweep(net, folder / "out", loss=loss)
    assert (folder / "steps left").stat().st_size == 8  # two cells, two epochs of two steps
    assert resumed.rows == [pytest.approx(row, abs=1e-4) for row in expected.rows]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.distributed.init_process_group("gloo")
    {"two_by_two": two_by_two, "in_trouble": in_trouble}[sys.argv[1]](Path(sys.argv[2]))
