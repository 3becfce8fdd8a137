"""Timing a peer, in the training, testing and patching loops that its user has to write."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
import transformers
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

import intervene as iv
from benchmarks.examples import Prompt, from_end, ids_of
from benchmarks.jobs import Job
from benchmarks.peers import Batch, Peer, Token
from benchmarks.timing import Timing, now


def measure(job: Job, peer_at: Callable[[int], Peer]) -> Timing:
    """Time the peer that `peer_at` gives for a layer, on some cells and steps, and scale up."""
    seconds, values, odds = 0.0, {}, {}
    before, once = unedited_margin(job, lambda batch: job.net(**batch).logits)
    for index, cell in enumerate(job.timed_cells):
        peer, place = peer_at(cell[0]), cell[1]
        if not index:
            for _ in itertools.islice(_start(job, peer, place)[0], warm_up_steps(job)):
                pass
        (running, weight), began = _start(job, peer, place), now()
        values[cell] = torch.stack([next(running) for _ in range(job.timed_steps)]).tolist()
        seconds += (now() - began) / job.timed_steps * job.steps
        if job.test:
            began = now()
            odds[cell] = margin_after_swap(job, peer, place, _orthonormal(weight)) - before
            seconds += now() - began
    fits = len(job.cells) * len(job.seeds)
    return Timing(once + seconds / len(job.timed_cells) * fits, True, values, odds)


def warm_up_steps(job: Job) -> int:
    """One, or on a GPU all that are timed, since a kernel's first call on each shape is slow."""
    return job.timed_steps if job.net.device.type == "cuda" else 1


def _start(job: Job, peer: Peer, place: int | str) -> tuple[Iterator[Tensor], Tensor]:
    """The steps that are still to be taken, and the weight that they train, if any."""
    if not job.rank:
        return _patches(job, peer), torch.empty(0)
    weight = torch.nn.Parameter(job.start(0).matrix.detach().to(job.net.device))
    return _fit(job, peer, place, weight), weight


def _fit(job: Job, peer: Peer, place: int | str, weight: Tensor) -> Iterator[Tensor]:
    """The loss of each step of the first seed's fit."""
    optimizer, names = torch.optim.Adam([weight], lr=job.lr), list(job.start(0))
    schedule = transformers.get_scheduler(
        job.schedule, optimizer, round(job.warmup * job.steps), job.steps
    )
    # The library's limit on the length of a column, so that the losses can be compared.
    mean_lr = job.lr if job.schedule == "constant" else job.lr / 2
    longest = max(0.5, mean_lr * len(weight) ** 0.5 / 0.11)
    draw, count = torch.Generator().manual_seed(0), len(job.examples)
    while True:
        order = torch.randperm(count, generator=draw) if job.shuffle else torch.arange(count)
        for indices in order.split(job.batch_size):
            examples = [job.examples[index] for index in indices]
            subspaces = dict(zip(names, _orthonormal(weight).split(job.rank, 1), strict=True))
            logits = _swapped(job, peer, place, examples, subspaces)
            labels = torch.tensor([example.label for example in examples], device=logits.device)
            loss = functional.cross_entropy(logits.flatten(1).float(), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            with torch.no_grad():
                weight *= (longest / weight.norm(dim=0)).clamp(max=1)
            yield loss.detach()


def _orthonormal(weight: Tensor) -> Tensor:
    q, r = torch.linalg.qr(weight)
    matrix: Tensor = q * r.diagonal().sign()
    return matrix


def _swapped(
    job: Job, peer: Peer, place: int | str, examples: list[iv.Example], subspaces: dict[str, Tensor]
) -> Tensor:
    """The logits of the bases, once each variable's subspace has its source's value."""
    swaps = []
    for name, columns in subspaces.items():
        if rows := [at for at, example in enumerate(examples) if name in example.sources]:
            sources = [examples[at].sources[name] for at in rows]
            with torch.no_grad():
                swaps.append(
                    (rows, peer.read(padded(job, sources), token(sources, place)), columns)
                )
    bases = [example.base for example in examples]
    return peer.logits(padded(job, bases), token(bases, place), partial(_swap, swaps))


def _swap(swaps: list[tuple[list[int], Tensor, Tensor]], hidden: Tensor) -> Tensor:
    new = hidden.float().clone()
    for rows, source, columns in swaps:
        new[rows] += (source.float() - hidden[rows].float()) @ columns @ columns.T
    return new.to(hidden.dtype)


@torch.no_grad()
def unedited_margin(job: Job, forward: Callable[[Batch], Tensor]) -> tuple[float, float]:
    """The test examples' margin with no swap, and its seconds. One pass serves every cell."""
    if not job.test:
        return 0.0, 0.0
    began = now()
    logits = forward(padded(job, [example.base for example in job.test]))
    return _margin(logits, _labels(job, job.test)).item(), now() - began


@torch.no_grad()
def margin_after_swap(job: Job, peer: Peer, place: int | str, subspace: Tensor) -> float:
    """The test examples' margin with the swap. The log-odds are this less the unedited one."""
    logits = _swapped(job, peer, place, job.test, {"X": subspace})
    return _margin(logits, _labels(job, job.test)).item()


def _labels(job: Job, examples: Sequence[iv.Example]) -> Tensor:
    return torch.tensor([[e.label, e.base_label] for e in examples], device=job.net.device)


def _margin(logits: Tensor, labels: Tensor) -> Tensor:
    """The mean of the source label's logit less the base label's."""
    source, base = logits[:, -1].gather(1, labels).float().T
    return torch.mean(source - base)


def _patches(job: Job, peer: Peer) -> Iterator[Tensor]:
    """The mean logit difference for each token of one layer, from the last back.

    The sources run before the timing starts, as one pass could serve the whole grid.
    """
    base, labels = padded(job, [e.base for e in job.examples]), _labels(job, job.examples)
    with torch.no_grad():
        sources = peer.read(padded(job, [e.sources["X"] for e in job.examples]), slice(None))

    @torch.no_grad()
    def patch(column: int) -> Tensor:
        return _margin(peer.logits(base, column, lambda _: sources[:, column]), labels)

    return map(patch, reversed(range(job.steps)))


def token(prompts: Sequence[Prompt], place: int | str) -> Token:
    """Where a token or a region's end is, once `prompts` are padded."""
    return place if isinstance(place, int) else [from_end(prompt, place) for prompt in prompts]


def padded(job: Job, prompts: Sequence[Prompt]) -> Batch:
    """A causal model's rows are padded on the left, so that one column has every last token."""
    rows = [
        {**row, "attention_mask": torch.ones_like(row["input_ids"])} for row in map(ids_of, prompts)
    ]
    side = "left" if job.is_causal else "right"
    batch: Batch = {
        key: pad_sequence([row[key] for row in rows], True, padding_side=side).to(job.net.device)
        for key in rows[0]
    }
    if job.is_causal:
        positions = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
        batch |= {"position_ids": positions, "logits_to_keep": 1, "use_cache": False}
    return batch
