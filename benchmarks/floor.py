"""The least time that a job's matrix products could take on this machine.

Caching costs one forward pass of each distinct beginning of a prompt. A cell then costs the blocks
after its site, for the tokens that its edit can reach, and the head. Training doubles that. Each
part takes the longer of its arithmetic and of reading its weights. Attention, norms and all else
count as free.
"""

from collections.abc import Callable, Iterable

import torch

from benchmarks.jobs import Ids, Job
from benchmarks.timing import now


def rates(device: torch.device, dtype: torch.dtype) -> tuple[float, float]:
    """The most operations a second in a large matrix product, and bytes a second in a sum."""
    size = 2048 if device.type == "cpu" else 8192
    square = torch.randn(size, size, device=device, dtype=dtype)
    long = torch.ones(size * size * 16, device=device)
    return 2 * size**3 / _least(lambda: square @ square), long.nbytes / _least(long.sum)


def _least(work: Callable[[], object]) -> float:
    times = []
    for _ in range(8):
        began = now()
        work()
        times.append(now() - began)
    return min(times)


def seconds(job: Job) -> float:
    """The floor of `job`."""
    speed, bandwidth = rates(job.net.device, job.net.dtype)
    blocks = job.net.get_submodule(job.blocks)
    block = sum(weight.numel() for weight in blocks[0].parameters() if weight.ndim == 2)
    head = job.net.get_output_embeddings().weight.numel() if job.is_causal and job.rank else 0
    last, count = len(blocks) - 1, len(job.examples)

    bases = _tokens(job, (example.base for example in job.examples))
    sources = _tokens(job, (x for e in job.examples for x in e.sources.values())) - bases
    depth = max(job.layers) + 1
    caching = block * (
        len(bases) * (last if job.is_causal else depth) + len(sources) * min(depth, last)
    )

    length = sum(len(example.base["input_ids"]) for example in job.examples) / count
    reached = 1 if job.is_causal else length
    if not job.rank:
        reached = (length + 1) / 2
    # Only one token has to go through the last block.
    example = sum(
        block * (reached * max(last - layer - 1, 0) + (layer < last)) + head for layer in job.layers
    )
    read = (
        block * (last - min(job.layers)) * (2 if job.rank else 1) + head
    ) * job.net.dtype.itemsize
    runs = count * (job.epochs * 2 * len(job.seeds) if job.rank else job.steps)
    return float(
        2 * caching / speed + max(2 * runs * example / speed, job.steps * read / bandwidth)
    )


def _tokens(job: Job, inputs: Iterable[Ids]) -> set[tuple[int, int]]:
    """A key for each token that has an activation of its own."""
    rows = {tuple(ids["input_ids"].tolist()) for ids in inputs}
    return {
        (at, hash(row[: at + 1] if job.is_causal else row))
        for row in rows
        for at in range(len(row))
    }
