"""Two real processes against one. Run as a script, this file is what each of them does."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import intervene as iv
from tests.support import zoo
from tests.support.helpers import align, tensor_examples, text_examples, train, wrap

SITE = iv.Site("block_output", layer=1, token=-2)


def spread(logits, labels):
    """Not a mean over examples, so it is right only if every process sees the whole batch."""
    return torch.nn.functional.cross_entropy(logits, labels, reduction="none").logsumexp(0)


def jobs(out, wrapper=lambda net: net):
    texts = text_examples(11)
    texts[3] = iv.Example(texts[3].base, texts[3].sources, " red dog")
    held_out = text_examples(5, seed=1)
    mlp = iv.IntervenableModel(wrapper(zoo.mlp()))
    apart = iv.Alignment(
        {iv.Site.module(p): iv.Rotation(16, {n: 2}, seed=0) for p, n in ("1X", "3Y")}
    )
    fits = {
        "validated": train(wrap("gpt2"), align(SITE), texts, validation=held_out, epochs=3),
        "custom": train(wrap("llama"), align(SITE), texts, loss=spread, replay=False),
        "reft": iv.train(
            wrap("gpt2"),
            iv.LoReFT(SITE, 16, seed=0),
            [iv.Example(text, {}, " red dog") for text in zoo.TEXTS + zoo.OTHERS],
            **{"epochs": 2, "batch_size": 2, "accumulation": 2, "progress": False},
            out=out and out.with_name("reft"),
        ),
        "idle": train(mlp, apart, tensor_examples(), batch_size=1),
    }
    options = {"seeds": [0, 1], "epochs": 2, "batch_size": 4, "progress": False, "out": out}
    sweep = iv.sweep_das(wrap("gpt2"), texts, held_out, **options)
    fits |= {f"cell {index}": fit for index, fit in enumerate(sweep.fits)}
    return {
        "fits": {
            name: (fit.intervention.state_dict(), fit.losses, fit.history)
            for name, fit in fits.items()
        },
        "bytes": {name: fit.plan.cache_bytes for name, fit in fits.items()},
        "rows": sweep.rows,
    }


def work(folder):
    import accelerate

    found = {"early": train(wrap("gpt2"), align(SITE), text_examples()).plan.cache_bytes}
    accelerator = accelerate.Accelerator(cpu=True)
    rank = accelerator.process_index
    found |= jobs(folder / "sweep", accelerator.prepare)
    model, differing = wrap("gpt2"), text_examples(seed=rank)
    try:
        train(model, align(SITE), differing)
    except iv.InputError as error:
        found["error"] = str(error)
    found["own"] = train(model, align(SITE), differing, distributed=False).losses
    torch.manual_seed(rank)
    unseeded = iv.Alignment({SITE: iv.Rotation(16, {"X": 2, "Y": 2})})
    found["unseeded"] = train(model, unseeded, text_examples()).alignment.state_dict()
    torch.save(found, folder / f"{rank}.pt")
    accelerator.end_training()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("processes")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    # accelerate's launcher for several GPUs is also the one that needs no MPI on CPUs.
    launch = "-m accelerate.commands.launch --multi_gpu --num_processes 2 --num_machines 1"
    launch += f" --main_process_ip 127.0.0.1 --main_process_port {port} -m {__name__}"
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *launch.split(), folder]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2], env=environment, timeout=300)
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.slow
def test_two_processes_match_one_and_each_caches_a_part(ranks):
    alone = jobs(None)
    assert_close(ranks[0]["fits"], ranks[1]["fits"], atol=0, rtol=0)
    assert_close(ranks[0]["fits"], alone["fits"], atol=1e-4, rtol=1e-4)
    early = train(wrap("gpt2"), align(SITE), text_examples()).plan.cache_bytes
    for of_rank in ranks:
        assert of_rank["rows"] == [pytest.approx(row, abs=1e-4) for row in alone["rows"]]
        assert of_rank["early"] < 0.7 * early
        assert of_rank["bytes"]["validated"] < 0.7 * alone["bytes"]["validated"]
    assert ranks[0]["bytes"]["cell 0"] != ranks[0]["bytes"]["cell 2"]


@pytest.mark.slow
def test_one_process_resumes_the_sweep_of_two(ranks, folder):
    assert jobs(folder / "sweep")["rows"] == ranks[0]["rows"]


@pytest.mark.slow
def test_different_jobs_are_refused_unless_they_run_apart(ranks):
    for rank, of_rank in enumerate(ranks):
        assert "differ in train examples. " in of_rank["error"]
        alone = train(wrap("gpt2"), align(SITE), text_examples(seed=rank))
        assert_close(of_rank["own"], alone.losses, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_all_begin_from_the_start_of_the_first(ranks):
    assert_close(ranks[0]["unseeded"], ranks[1]["unseeded"], atol=0, rtol=0)


def unseeded_fit(seed):
    model = iv.IntervenableModel(zoo.mlp())
    torch.manual_seed(seed)
    start = iv.Alignment({iv.Site.module("1"): iv.Rotation(16, {"X": 2, "Y": 2})})
    return train(model, start, tensor_examples()).losses


def work_in_own_group(rank, folder):
    store = (folder / "store").as_uri()
    torch.distributed.init_process_group(init_method=store, rank=rank, world_size=2)
    torch.save(unseeded_fit(rank), folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_a_group_with_no_launcher_shares_one_fit(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    torch.multiprocessing.spawn(work_in_own_group, (tmp_path,), nprocs=2)
    for rank in range(2):
        assert_close(torch.load(tmp_path / f"{rank}.pt"), unseeded_fit(0), atol=1e-4, rtol=1e-4)


if __name__ == "__main__":
    work(Path(sys.argv[1]))
