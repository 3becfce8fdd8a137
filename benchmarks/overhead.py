"""Small costs: one swap beside hand-written hooks, each metric, and a wide rotation's step."""

import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

import intervene as iv
from benchmarks.jobs import Job, Setting, build
from benchmarks.peers import Hooks
from benchmarks.timing import now


def report(setting: Setting) -> str:
    """A line for each measurement."""
    job = build("fit", setting)
    return "\n".join([one_swap(job), metrics(job), rotation_step(setting.device)])


def _timed(work: Callable[[], object]) -> float:
    began = now()
    work()
    return now() - began


@torch.no_grad()
def one_swap(job: Job, repeats: int = 60) -> str:
    """One prompt's last token is swapped, by turns with hooks and with `iv.Swap`."""
    example, layer = job.examples[0], job.layers[0]
    base: dict[str, Any]
    base, source = (
        {"input_ids": ids["input_ids"][None].to(job.net.device)}
        for ids in (example.base, example.sources["X"])
    )
    hooks, model = Hooks(job, layer), iv.IntervenableModel(job.net)

    def by_hand() -> Any:
        value = hooks.read(source, -1)
        return hooks.logits(base, -1, lambda _: value)

    def ours() -> Any:
        site = iv.Site("block_output", layer=layer, token=-1)
        return model(base, iv.Swap(site, source)).output.logits

    torch.testing.assert_close(ours(), by_hand())
    pairs = [(_timed(ours), _timed(by_hand)) for _ in range(repeats)]
    extra = statistics.median(a / b for a, b in pairs) - 1
    hand = statistics.median(b for _, b in pairs)
    return f"One swap: {extra:+.1%} beside hand-written hooks, which take {hand * 1e3:.1f} ms."


def metrics(job: Job, repeats: int = 5) -> str:
    """An evaluation by each built-in metric that does not generate, in turns with accuracy."""
    model, examples = iv.IntervenableModel(job.net), job.examples[:64]
    site = iv.Site("block_output", layer=job.layers[0], token=-1)
    alignment = iv.Alignment({site: iv.Rotation(job.net.config.hidden_size, {"X": 1}, seed=0)})
    names = "accuracy probability logit_difference probability_difference log_odds kl cross_entropy"
    numeric = [replace(e, label=1.0, base_label=None, choices=[1, 2]) for e in examples]
    tests = dict.fromkeys(names.split(), examples) | {"squared_error": numeric}
    times: dict[str, list[float]] = {name: [] for name in tests}
    for _ in range(repeats):
        for name, test in tests.items():
            work = partial(iv.evaluate, model, alignment, test, metric=name, progress=False)
            times[name].append(_timed(work))
    accuracy = min(times.pop("accuracy"))
    extras = ", ".join(
        f"{name} {min(seconds) / accuracy - 1:+.0%}" for name, seconds in times.items()
    )
    return f"Evaluating, beside {accuracy:.2f} s for accuracy: {extras}."


def rotation_step(device: str, repeats: int = 200) -> str:
    """The orthonormal matrix of a 4096 x 8 rotation and its gradient; then a whole step with it."""
    rotation = iv.Rotation(4096, {"X": 8}, seed=0).to(device)
    optimizer = torch.optim.Adam(rotation.parameters())
    model = iv.IntervenableModel(torch.nn.Sequential(torch.nn.Identity()))
    base, source = torch.randn(2, 32, 4096, device=device)
    swap, gradient = iv.Swap(iv.Site.module("0"), source, subspace=rotation["X"]), base[:8].T

    def alone() -> None:
        rotation.matrix.backward(gradient)

    def whole() -> None:
        optimizer.zero_grad()
        model(base, swap).output.backward(base)
        optimizer.step()

    rotation_time, total = (
        1e3 * statistics.median(_timed(work) for _ in range(repeats)) for work in (alone, whole)
    )
    return (
        f"A 4096 x 8 rotation: {rotation_time:.2f} ms for its matrix and gradient; "
        f"{total:.2f} ms for a whole step that swaps 32 rows, with Adam."
    )
