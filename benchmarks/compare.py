"""Time our fits, sweeps and patching grids beside pyvene, nnsight, TransformerLens and hooks.

Each contender runs in a process of its own, one at a time. pyvene and nnsight come with the `bench`
extra. TransformerLens needs an older transformers; `make benchmark` builds an environment for it.
"""

import argparse
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch

from benchmarks import contenders, jobs, overhead, table
from benchmarks.contenders import GRAPHS, LENS, LIBRARIES, OURS, PLAIN, Result
from benchmarks.worker import Failure, Worker

T = TypeVar("T")


def _apart(function: Callable[..., T], *args: Any, python: str = sys.executable) -> T:
    with Worker(python) as worker:
        return worker.call(function, *args)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"])
    parser.add_argument(
        "--random",
        action=argparse.BooleanOptionalAction,
        help="random weights and prompts, which need no download (default: except on the CPU)",
    )
    parser.add_argument("--tiny", action="store_true", help="tiny random models, to try the code")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=[*jobs.NAMES, "overhead"],
        help="default: on a CPU, all but llama",
    )
    parser.add_argument(
        "--contenders",
        nargs="+",
        choices=list(contenders.TITLES),
        help="default: all that are installed; on a CPU, without cuda-graphs and replay=False",
    )
    parser.add_argument(
        "--transformer-lens",
        metavar="PYTHON",
        help="the Python of an environment that has TransformerLens (default: this one)",
    )
    for name, title in ("monli", "MoNLI"), ("causalgym", "CausalGym"):
        parser.add_argument(
            f"--{name}",
            type=Path,
            default=getattr(jobs.Setting, name),
            metavar="DIR",
            help=f"the folder of {title}'s files; those that it lacks are downloaded",
        )
    return parser


def lineup(name: str, device: str, peers: list[str]) -> list[str]:
    """Who runs the job `name` by default, of our paths, hooks and the installed `peers`."""
    our_paths = [OURS, GRAPHS, PLAIN] if torch.device(device).type == "cuda" else [OURS]
    if name == "smollm":
        return [*dict.fromkeys([*our_paths, PLAIN]), *(who for who in peers if who == LENS)]
    return [*our_paths, *peers, "hooks"]


def main(argv: list[str] | None = None) -> int:
    """Print the table. Returns 1 if a contender fails or disagrees, or a shortcut is off."""
    args = (parser := _parser()).parse_args(argv)
    is_cpu = torch.device(args.device).type == "cpu"
    is_random = args.tiny or (not is_cpu if args.random is None else args.random)
    setting = jobs.Setting(
        args.device, args.dtype, is_random, args.monli, args.causalgym, args.tiny
    )
    every = [name for name in jobs.NAMES if not (is_cpu and name.startswith("llama"))]
    names = [name for name in args.only or every if name != "overhead"]

    peers, pythons, extra = contenders.installed(), dict[str, str](), ""
    if (python := args.transformer_lens) and LENS in (args.contenders or [LENS]):
        if not shutil.which(python) or LENS not in _apart(contenders.installed, python=python):
            parser.error(f"{python} is not a Python that has TransformerLens")
        peers, pythons = [*dict.fromkeys([*peers, LENS])], {LENS: python}
        extra = "; " + " on ".join(_apart(contenders.versions, LENS, "transformers", python=python))
    missing = [who for who in LIBRARIES if who not in peers and who in (args.contenders or [who])]
    if missing:
        message = f"Not installed: {', '.join(missing)}. `make benchmark` installs every peer."
        if args.contenders:
            parser.error(message)
        print(message)

    layout, problems = _apart(table.Table.measured, setting, names), []
    layout.machine += extra
    print(*layout.header(), sep="\n", flush=True)
    for name in names:
        results: dict[str, Result | Failure] = {}
        for who in args.contenders or lineup(name, args.device, peers):
            try:
                python = pythons.get(who, sys.executable)
                results[who] = _apart(contenders.contend, name, setting, who, python=python)
            except Failure as failure:
                results[who] = failure
        print(*layout.rows(name, results), sep="\n", flush=True)
        problems += table.problems(name, results)
    print(*layout.footer(), *(f"Problem: {text}" for text in problems), sep="\n", flush=True)
    if not args.only or "overhead" in args.only:
        print(f"\n{_apart(overhead.report, setting)}")
    return int(bool(problems))
