"""The memory and the time of one fit: in one process, in two shards, and offloaded to the disk.

Each placement runs in processes of its own, on CPUs. Memory is the most that a process holds
during the fit, less what it held before it loaded the model.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from typing import Any

import psutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.distributed.configuration_utils import DistributedConfig

import intervene as iv
from benchmarks import examples as data, jobs
from benchmarks.timing import now, watching_memory
from recipes import ioi

_TORCHRUN = "-m torch.distributed.run --standalone --local_addr=127.0.0.1 --nproc_per_node=2"
_PAIRS, _BATCH, _EPOCHS, _PLAIN_STEPS = 40, 20, 10, 2


def _load(name: str, placement: str, folder: str) -> iv.IntervenableModel:
    options: dict[str, Any] = {"dtype": "float32"}
    if placement == "shards":
        options["distributed_config"] = DistributedConfig(tp_plan="auto")
    elif placement == "offloaded":
        options |= {"device_map": "auto", "max_memory": {"cpu": 0}, "offload_folder": folder}
    net = AutoModelForCausalLM.from_pretrained(name, **options)
    return iv.IntervenableModel(net, tokenizer=AutoTokenizer.from_pretrained(name))


def _fit(model: iv.IntervenableModel, pairs: int, **options: Any) -> tuple[iv.Fit, float]:
    config: Any = model.net.config
    site = iv.Site("block_output", layer=config.num_hidden_layers * 2 // 3, token=-1)
    start = iv.Alignment({site: iv.Rotation(config.hidden_size, {"slot": 1}, seed=0)})
    examples = ioi.make_examples(ioi.TRAIN_NAMES, _PAIRS, _PAIRS // 2, seed=0)[:pairs]
    began = now()
    fit = iv.train_das(model, start, examples, batch_size=_BATCH, progress=False, **options)
    return fit, now() - began


def measure(name: str, placement: str) -> dict[str, Any]:
    """What one process takes for the fit. In shards, `replay=False` is timed too, and scaled."""
    _import_libraries(name)
    libraries = psutil.Process().memory_info().rss
    with tempfile.TemporaryDirectory() as folder:
        model = _load(name, placement, folder)
        with watching_memory() as samples:
            fit, seconds = _fit(model, _PAIRS, epochs=_EPOCHS)
        found = {"seconds": seconds, "bytes": max(samples) - libraries, "losses": fit.losses}
        found["weights"] = sum(4 * weight.numel() for weight in model.net.parameters())
        if placement == "shards":
            _, plain = _fit(model, _PLAIN_STEPS * _BATCH, epochs=1, replay=False)
            found["plain seconds"] = plain / _PLAIN_STEPS * len(fit.losses)
    return found


def _import_libraries(name: str) -> None:
    """Train in a tiny model of the same family, which imports all that the real one needs."""
    config = AutoConfig.for_model(AutoConfig.from_pretrained(name).model_type, **jobs.TINY)
    start = iv.Alignment({iv.Site("block_output", layer=0): iv.Rotation(16, {"X": 1}, seed=0)})
    model = iv.IntervenableModel(AutoModelForCausalLM.from_config(config))
    examples = data.random_prompts(config.vocab_size, lambda _: 4)[:4]
    iv.train_das(model, start, examples, epochs=1, distributed=False, progress=False)


def _apart(name: str, placement: str) -> dict[str, Any]:
    """`measure` in new processes. Of two shards, it gives the one that took more memory."""
    launcher = _TORCHRUN.split() if placement == "shards" else []
    command = [sys.executable, *launcher, "-m", __spec__.name, "--model", name, "--as", placement]
    threads = max(1, torch.get_num_threads() // (2 if launcher else 1))
    env = os.environ | {"OMP_NUM_THREADS": str(threads), "CUDA_VISIBLE_DEVICES": ""}
    printed = subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout
    found = [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
    return dict(max(found, key=lambda one: one["bytes"]))


def main(argv: list[str] | None = None) -> None:
    """Print the figures of one run."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.placement", description=__doc__)
    parser.add_argument("--model", default="EleutherAI/pythia-410m")
    parser.add_argument("--as", dest="placement", help=argparse.SUPPRESS)
    args = parser.parse_args(argv)
    if args.placement:
        sys.stdout.write(json.dumps(measure(args.model, args.placement)) + "\n")
        return
    whole = _apart(args.model, "whole")
    print(f"The weights are {whole['weights'] / 1e9:.2f} GB.")
    print(f"One process: {whole['seconds']:.1f} s, {whole['bytes'] / 1e9:.2f} GB.", flush=True)
    for placement, beside in ("shards", "bytes"), ("offloaded", "weights"):
        found = _apart(args.model, placement)
        gap = max(abs(a - b) for a, b in zip(found["losses"], whole["losses"], strict=True))
        share = f"{found['bytes'] / whole[beside]:.0%} of "
        share += "one process's" if beside == "bytes" else "the weights"
        text = f"{placement}: {found['seconds']:.1f} s, {found['bytes'] / 1e9:.2f} GB ({share})"
        if "plain seconds" in found:
            text += f", {found['plain seconds'] / found['seconds']:.1f} times replay=False's speed"
        print(f"{text}. The losses differ by at most {gap:.1g}.", flush=True)


if __name__ == "__main__":
    main()
