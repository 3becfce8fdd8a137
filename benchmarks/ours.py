"""Timing this library: one call for each job, with its self-checks and cache filling."""

import contextlib
import logging.handlers
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import intervene as iv
from benchmarks.jobs import Cell, Job
from benchmarks.timing import Timing, now


def tuned(job: Job, **options: Any) -> Timing:
    """Time the shortcuts, after a warm-up. `options` go to the library's call."""
    warm_up(job, **options)
    logger, log = logging.getLogger("intervene"), logging.handlers.BufferingHandler(1000)
    logger.addHandler(log)
    try:
        if job.our_steps is None:
            timing = whole(job, **options)
        elif job.net.device.type == "cuda":
            timing = first_epoch(job, **options)
        else:
            timing = _first_steps(job, job.cells[0], job.our_steps, **options)
    finally:
        logger.removeHandler(log)
    messages = (record.getMessage() for record in log.buffer)
    return replace(timing, fallbacks=tuple(text for text in messages if "shortcut" in text))


def plain(job: Job) -> Timing:
    """Time `replay=False` at the cells where a peer is timed."""
    warm_up(job, replay=False)

    def time(cell: Cell) -> Timing:
        if job.rank and job.timed_steps < job.steps:
            return _first_steps(job, cell, job.timed_steps, replay=False)
        regions = (str(cell[1]),) if job.regions else ()
        return whole(replace(job, layers=cell[:1], regions=regions, seeds=(0,)), replay=False)

    if job.net.device.type == "cuda":  # a kernel's first call on each shape must not be scaled up
        time(job.timed_cells[0])
    parts = [time(cell) for cell in job.timed_cells]
    seconds = sum(part.seconds for part in parts) / len(parts) * len(job.cells) * len(job.seeds)
    values = {cell: losses for part in parts for cell, losses in part.values.items()}
    odds = {cell: mean for part in parts for cell, mean in part.odds.items()}
    return Timing(seconds, True, values, odds)


def warm_up(job: Job, **options: Any) -> None:
    """Run three examples at one layer, so that imports and first calls are not timed."""
    few = replace(job, examples=job.examples[:3], test=job.test[:3])
    whole(replace(few, epochs=1, layers=job.layers[-2:][:1]), **options)


def whole(job: Job, **options: Any) -> Timing:
    """Time all of `job`."""
    model, began = iv.IntervenableModel(job.net), now()
    if not job.rank:
        options |= {"batch_size": job.batch_size, "progress": False}
        grid = iv.patch_tokens(model, job.examples, layers=job.layers, **options)
        values = dict(zip(job.cells, grid.values.flip(1).tolist(), strict=True))
        return Timing(now() - began, False, values)
    options |= _training(job)
    if len(job.seeds) == 1 and not job.test:
        (cell,) = job.cells
        losses = iv.train_das(model, _start(job, cell), job.examples, **options).losses
        return Timing(now() - began, False, {cell: losses})

    # A sweep always tests. The peers are spared that where the job has no test examples.
    test = job.test or job.examples[: job.batch_size]
    if job.test:
        options |= {"tokens": job.regions, "metric": "log_odds"}
    sweep = iv.sweep_das(model, job.examples, test, layers=job.layers, seeds=job.seeds, **options)
    seconds = now() - began
    rows = {(row["layer"], row["token"]): row for row in sweep.rows if row["seed"] == 0}
    odds = {cell: row["log_odds"] for cell, row in rows.items() if job.test}
    return Timing(seconds, False, {cell: sweep.fit(row).losses for cell, row in rows.items()}, odds)


def first_epoch(job: Job, **options: Any) -> Timing:
    """For a GPU, where a loss that reads the clock could not be part of a CUDA graph."""
    timing = whole(replace(job, epochs=1), **options)
    note = (
        f"A whole call with one epoch, times {job.epochs}. That counts the set-up {job.epochs} "
        "times, so the real time is shorter."
    )
    return replace(timing, seconds=timing.seconds * job.epochs, is_scaled=True, note=note)


class _Enough(Exception):
    pass


def _first_steps(job: Job, cell: Cell, steps: int, **options: Any) -> Timing:
    """One fit is set up and cached in full, and then stopped after `steps` steps.

    The comparison of losses with a peer's shows that each call of the loss is one step.
    """
    losses, times = list[Tensor](), list[float]()

    def loss(logits: Tensor, labels: Tensor) -> Tensor:
        losses.append((value := functional.cross_entropy(logits.float(), labels)).detach())
        if len(losses) in (1, steps + 1):
            times.append(now())
        if len(losses) > steps:
            raise _Enough
        return value

    model, began = iv.IntervenableModel(job.net), now()
    with contextlib.suppress(_Enough):
        iv.train_das(model, _start(job, cell), job.examples, loss=loss, **options, **_training(job))
    first, last = times
    note = (
        f"The whole set-up took {first - began:.1f} s. Then {steps} of {job.steps:,} steps were "
        "timed, through a custom cross-entropy that reads the clock and stops the fit."
    )
    seconds = first - began + (last - first) / steps * job.steps
    return Timing(seconds, True, {cell: torch.stack(losses).tolist()}, note=note)


def _start(job: Job, cell: Cell) -> iv.Alignment:
    return iv.Alignment({iv.Site("block_output", layer=cell[0], token=cell[1]): job.start(0)})


def _training(job: Job) -> dict[str, Any]:
    names = "epochs", "batch_size", "lr", "schedule", "warmup", "shuffle"
    return {name: getattr(job, name) for name in names} | {"progress": False}
