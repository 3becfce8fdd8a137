"""Count what a training step asks of a GPU, without one: `python -m benchmarks.counts`.

A GPU waits on Python when a step launches many small kernels, copies from the host or synchronizes.
These counts follow the depth of a model more than its width, so the model is a Llama with the 8B's
depth and heads at 1/64 of its width, on a pretend device. They are a proxy, and not timings:
`benchmarks.pretend_gpu` says what is counted. The sweep takes a few minutes.
"""

import argparse
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any

import torch
import transformers
from torch.optim.optimizer import register_optimizer_step_post_hook

import intervene as iv
from benchmarks.pretend_gpu import Counts, PretendGPU

JOBS = ("fit", "sweep", "plain")
# The last of these steps is the one reported. The first also creates the optimizer's state.
STEPS = 3


@dataclass(frozen=True)
class Sizes:
    """The model and the data. Prompts have four lengths, from `tokens - 3` to `tokens + 3`."""

    layers: int = 32
    width: int = 64
    mlp_width: int = 224
    heads: int = 32
    key_value_heads: int = 8
    vocabulary: int = 2004
    examples: int = 200
    batch_size: int = 20
    tokens: int = 18
    token: int = -1  # the position that is swapped
    rank: int = 1
    seeds: int = 3  # a sweep has this many cells at each layer

    @property
    def cells(self) -> int:
        return self.layers * self.seeds


@dataclass(frozen=True)
class Measurement:
    """The counts of a job's first `STEPS` steps. The first includes all that came before it."""

    steps: list[Counts]
    trained: int  # how many numbers the last step updated

    @property
    def step(self) -> Counts:
        return self.steps[-1]

    @property
    def setup_kernels(self) -> int:
        """The kernels up to the end of the first step, less those of an ordinary step."""
        return self.steps[0].kernels.total() - self.step.kernels.total()

    @property
    def attention_shapes(self) -> int:
        return len(sum(self.steps, Counts()).attention_shapes)


class _Finished(BaseException):
    """Stops a training run. No `except Exception` on the way takes it for a failure."""


def count_steps(gpu: PretendGPU, train: Callable[[], object]) -> Measurement:
    """Run `train` for `STEPS` steps, and count each.

    A step ends with the last of its optimizers' updates, and an optimizer's next update belongs to
    the next step. So it does not matter whether the fits have an optimizer each or share one.
    """
    steps: list[Counts] = []
    updated: list[list[torch.optim.Optimizer]] = []  # by step

    def after_update(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if not steps or optimizer in updated[-1]:
            steps.append(Counts())
            updated.append([])
        steps[-1] += gpu.reset()
        updated[-1].append(optimizer)
        if len(steps) == STEPS and updated[-1] == updated[-2]:
            raise _Finished

    gpu.reset()
    with register_optimizer_step_post_hook(after_update), suppress(_Finished):
        train()
        raise ValueError(
            f"Training ended without {STEPS} steps by the same optimizers. Give it more examples."
        )
    groups = [group for optimizer in updated[-1] for group in optimizer.param_groups]
    return Measurement(steps, sum(p.numel() for group in groups for p in group["params"]))


def build(sizes: Sizes) -> tuple[torch.nn.Module, list[iv.Example]]:
    """A random bfloat16 Llama and random pairs of prompts, on the CPU."""
    config: dict[str, Any] = {
        "vocab_size": sizes.vocabulary,
        "hidden_size": sizes.width,
        "intermediate_size": sizes.mlp_width,
        "num_hidden_layers": sizes.layers,
        "num_attention_heads": sizes.heads,
        "num_key_value_heads": sizes.key_value_heads,
    }
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        net = transformers.AutoModelForCausalLM.from_config(
            transformers.LlamaConfig(**config), dtype=torch.bfloat16
        )
        lengths = [sizes.tokens - 3 + 2 * (index % 4) for index in range(sizes.examples)]
        pairs = [torch.randint(sizes.vocabulary, (2, length)) for length in lengths]
    return net.eval(), [iv.Example(base, {"X": source}, int(source[0])) for base, source in pairs]


def measure(job: str, sizes: Sizes) -> Measurement:
    """Count one of `JOBS`. `"plain"` is `"fit"` with `replay=False`."""
    if job not in JOBS:
        raise ValueError(f"job must be one of {JOBS}, not {job!r}.")
    net, examples = build(sizes)
    options: dict[str, Any] = {"epochs": 1, "batch_size": sizes.batch_size, "progress": False}

    def fit() -> None:
        site = iv.Site("block_output", layer=2 * sizes.layers // 3, token=sizes.token)
        alignment = iv.Alignment({site: iv.Rotation(sizes.width, {"X": sizes.rank}, seed=0)})
        iv.train_das(model, alignment, examples, replay=job == "fit", **options)

    def sweep() -> None:
        axes: dict[str, Any] = {"tokens": sizes.token, "seeds": range(sizes.seeds)}
        test = examples[: sizes.batch_size]
        iv.sweep_das(model, examples, test, ranks=sizes.rank, **axes, **options)

    with PretendGPU() as gpu:
        model = iv.IntervenableModel(net.cuda())
        measurement = count_steps(gpu, sweep if job == "sweep" else fit)
    cells = measurement.trained // (sizes.width * sizes.rank)
    if job == "sweep" and cells < sizes.cells:
        raise ValueError(
            f"A step trained only {cells} of the sweep's {sizes.cells} cells, so its counts would "
            "be too low. Use fewer layers or seeds, or a smaller batch."
        )
    return measurement


def table(columns: Mapping[str, Measurement]) -> str:
    """A Markdown table with a column for each title."""
    rows: dict[str, Callable[[Measurement], int]] = {
        "host syncs per step": lambda measured: measured.step.syncs.total(),
        "host-to-device copies per step": lambda measured: measured.step.copies.total(),
        "kernels per step": lambda measured: measured.step.kernels.total(),
        f"attention shapes, set-up and {STEPS} steps": lambda measured: measured.attention_shapes,
        "kernels in set-up": lambda measured: measured.setup_kernels,
    }
    counts = {name: [*map(count, columns.values())] for name, count in rows.items()}
    return _markdown("count", [*columns], counts)


def origins(columns: Mapping[str, Measurement], limit: int = 16) -> str:
    """Markdown tables of where a step's work comes from, with each job's `limit` chief origins."""
    parts: dict[str, Callable[[Counts], Counter[str]]] = {
        "kernels": lambda step: step.kernels,
        "host syncs": lambda step: step.syncs,
        "host-to-device copies": lambda step: step.copies,
    }
    tables = []
    for name, part in parts.items():
        counters = [part(measured.step) for measured in columns.values()]
        chief = {origin for counter in counters for origin, _ in counter.most_common(limit)}
        order = [origin for origin, _ in sum(counters, Counter[str]()).most_common()]
        rows = {f"`{key}`": [counter[key] for counter in counters] for key in order if key in chief}
        rows["elsewhere"] = [
            counter.total() - sum(counter[key] for key in chief) for counter in counters
        ]
        tables.append(_markdown(f"{name} per step, from", [*columns], rows))
    return "\n\n".join(tables)


def _markdown(corner: str, titles: Sequence[str], rows: Mapping[str, Sequence[int]]) -> str:
    lines = [f"| {' | '.join([corner, *titles])} |", "|---|" + "--:|" * len(titles)]
    lines += [f"| {name} | {' | '.join(f'{n:,}' for n in row)} |" for name, row in rows.items()]
    return "\n".join(lines)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.counts", description=__doc__)
    add = parser.add_argument
    add("--jobs", nargs="+", choices=JOBS, default=JOBS, help="plain is a fit with replay=False")
    add("--origins", action="store_true", help="also say where a step's work comes from")
    for size in fields(Sizes):
        flag = "--" + size.name.replace("_", "-")
        add(flag, type=int, default=size.default, metavar="N", help="default: %(default)s")
    args = parser.parse_args(argv)
    sizes = Sizes(**{size.name: getattr(args, size.name) for size in fields(Sizes)})
    titles = {"fit": "one fit", "sweep": f"{sizes.cells}-cell sweep", "plain": "`replay=False`"}
    columns = {titles[job]: measure(job, sizes) for job in args.jobs}
    print(table(columns))
    if args.origins:
        print(f"\n{origins(columns)}")


if __name__ == "__main__":
    main()
