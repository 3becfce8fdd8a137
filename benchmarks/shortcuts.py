"""Measure what each shortcut saves, by turning it off: `python -m benchmarks.shortcuts`.

Each is timed on the job that it was made for, with random weights and tokens. A shortcut that is
off takes along those that build on it. Those for a GPU are judged by the kernels that a step
launches on the pretend device.
"""

import argparse
import contextlib
import functools
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from tabulate import tabulate

import intervene as iv
from benchmarks import counts, jobs
from benchmarks.timing import now
from intervene.execution.shortcuts import SHORTCUTS

RUNS = 3
TRAINING: dict[str, Any] = {"batch_size": 20, "progress": False}


def pairs(count: int, tokens: int, shared: int = 0) -> list[iv.Example]:
    """Pairs of random prompts, which all begin with the same `shared` tokens."""
    draw = torch.Generator().manual_seed(0)
    beginning = torch.randint(50, (shared,), generator=draw)
    examples = []
    for _ in range(count):
        base, source = torch.randint(50, (2, tokens - shared), generator=draw)
        examples.append(
            iv.Example(
                torch.cat([beginning, base]),
                {"X": torch.cat([beginning, source])},
                label=int(source[0]),
                base_label=int(base[0]),
            )
        )
    return examples


def _fit(model: iv.IntervenableModel, examples: list[iv.Example], epochs: int) -> iv.Plan:
    config: Any = model.net.config
    site = iv.Site("block_output", layer=2 * config.num_hidden_layers // 3, token=-1)
    alignment = iv.Alignment({site: iv.Rotation(config.hidden_size, {"X": 1}, seed=0)})
    return iv.train_das(model, alignment, examples, epochs=epochs, **TRAINING).plan


def fit(model: iv.IntervenableModel) -> iv.Plan:
    """A fit: 20 pairs of 18 tokens, 10 steps"""
    return _fit(model, pairs(20, 18), epochs=10)


def few_shot(model: iv.IntervenableModel) -> iv.Plan:
    """That fit, after 80 tokens that all prompts share"""
    return _fit(model, pairs(20, 98, shared=80), epochs=10)


def sweep(model: iv.IntervenableModel) -> iv.Plan:
    """A sweep of all layers with 3 seeds: 10 steps of 4 pairs"""
    examples = pairs(40, 18)
    options: dict[str, Any] = {"batch_size": 4, "epochs": 1, "progress": False}
    result = iv.sweep_das(model, examples, examples[:4], seeds=range(3), **options)
    return result.fit(result.rows[0]).plan


def grid(model: iv.IntervenableModel) -> iv.Plan:
    """Patching the last 4 layers at each of 32 tokens, on 4 pairs"""
    config: Any = model.net.config
    layers = range(config.num_hidden_layers)[-4:]
    return iv.patch_tokens(model, pairs(4, 32), layers=layers, progress=False).plan


def reft(model: iv.IntervenableModel) -> iv.Plan:
    """LoReFT in a system prompt: 4 steps of 20 prompts that share 24 of 36 tokens"""
    config: Any = model.net.config
    site = iv.Site("block_output", layer=2 * config.num_hidden_layers // 3, token=iv.Ends(7, 7))
    examples = [iv.Example(pair.base, {}, pair.label) for pair in pairs(20, 36, shared=24)]
    edit = iv.LoReFT(site, config.hidden_size, 4, seed=0)
    return iv.train(model, [edit], examples, epochs=4, **TRAINING).plan


Job = Callable[[iv.IntervenableModel], iv.Plan]
# For each shortcut that is timed, the model and the job.
TIMED: dict[str, tuple[str, Job]] = {
    "cache_sources": ("gpt2", fit),
    "skip_upstream": ("gpt2", fit),
    "reuse_prefix": ("gpt2", fit),
    "trim_logits": ("pythia", grid),
    "trim_blocks": ("pythia", grid),
    "share_prefixes": ("gpt2", few_shot),
    "share_passes": ("pythia", sweep),
    "merge_tokens": ("gpt2", reft),
}
COUNTED = ("fuse_kernels", "stack_swaps")


@contextlib.contextmanager
def turned_off(name: str) -> Iterator[None]:
    """Within the block, the planner leaves out one shortcut."""
    with mock.patch.object(SHORTCUTS[name], "saves_work", return_value=False):
        yield


def timed_row(name: str, model: iv.IntervenableModel, job: Job) -> list[Any]:
    """The median seconds with and without a shortcut, and their median ratio. The two alternate."""
    if name not in job(model).shortcuts:  # This is also the warm-up.
        raise RuntimeError(f"The job {job.__name__} does not use {name}.")
    with_it, without_it = [], []
    for _ in range(RUNS):
        began = now()
        job(model)
        with_it.append(now() - began)
        with turned_off(name):
            began = now()
            job(model)
            without_it.append(now() - began)
    ratios = [off / on for on, off in zip(with_it, without_it, strict=True)]
    seconds = [f"{statistics.median(times):.1f} s" for times in (with_it, without_it)]
    config: Any = model.net.config
    title = f"{job.__doc__} ({config.model_type})"
    return [f"`{name}`", title, *seconds, statistics.median(ratios)]


def counted_row(name: str, sizes: counts.Sizes) -> list[Any]:
    """The kernels of one step of a sweep, with and without a shortcut."""
    with_it = counts.measure("sweep", sizes).step.kernels.total()
    with turned_off(name):
        without_it = counts.measure("sweep", sizes).step.kernels.total()
    title = f"A step of a {sizes.cells}-cell sweep, on the pretend GPU"
    kernels = [f"{count:,} kernels" for count in (with_it, without_it)]
    return [f"`{name}`", title, *kernels, without_it / with_it]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shortcuts", description=__doc__)
    names = [*TIMED, *COUNTED]
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--tiny", action="store_true", help="try the code on tiny models")
    args = parser.parse_args(argv)

    @functools.cache
    def model_of(family: str) -> iv.IntervenableModel:
        net, _ = jobs.load(family, jobs.Setting("cpu", None, random=True, tiny=args.tiny))
        return iv.IntervenableModel(net)

    rows = []
    for name in args.only:
        if name in COUNTED:
            rows.append(counted_row(name, counts.Sizes(layers=2 if args.tiny else 8)))
        else:
            family, job = TIMED[name]
            rows.append(timed_row(name, model_of(family), job))
    headers = ["shortcut", "job", "on", "off", "ratio"]
    print(tabulate(rows, headers, tablefmt="github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
