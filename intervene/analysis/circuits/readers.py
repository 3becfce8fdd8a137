"""Giving each reader a stream of its own: for a gradient there, or for a patch."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from intervene.analysis.circuits.stream import Norm, Projection
from intervene.analysis.circuits.traces import Trace
from intervene.execution.passes.hooked_batch import Gradients, HookedBatch
from intervene.hooks.core import Hook
from intervene.metrics import Metric
from intervene.utils.activations import Ints, at_least_float32

# For some readers of one branch, what to add to the stream of each: `[readers, tokens, width]`.
Changes = Callable[[Ints], Tensor]


def patched_logits(batch: HookedBatch, now: Trace, readers: Ints, changes: Changes) -> Tensor:
    """The logits of a pass that `now` records, in which `readers` see the stream with `changes`."""
    graph, hooks, overrides = now.stream.graph, list(now.hooks), dict(now.overrides)
    for layer, block in enumerate(now.stream.blocks):
        first, mlp = graph.first_readers[layer], graph.first_readers[layer + 1] - 1
        if len(own := readers[(readers >= first) & (readers < mlp)] - first):
            hooks += block.ungrouping(overrides)
            for projection in block.projections:
                if len(served := own[np.isin(own, projection.readers)]):
                    change = partial(_patch_heads, now, layer, projection, served, changes)
                    hooks.append(Hook(projection.point, change))
        if mlp in readers:
            hooks.append(Hook(block.points["mlp_input"], partial(_patch_mlp, now, layer, changes)))
    if len(graph.readers) - 1 in readers:
        last = np.array([len(graph.readers) - 1])
        end = now.stream.blocks[-1].points["block_output"]
        hooks.append(Hook(end, lambda x: now.tokens.add(changes(last)[0], x)))
    return batch.logits(hooks, overrides=overrides)


def _patch_heads(
    now: Trace, layer: int, projection: Projection, readers: Ints, changes: Changes, x: Tensor
) -> Tensor:
    block, first = now.stream.blocks[layer], now.stream.graph.first_readers[layer]
    moved = _through(block.attention_norm, now["block_input", layer], changes(first + readers))
    is_all = len(readers) == len(block.reading)
    weights = block.reading if is_all else block.reading[readers]
    by_reader = (moved.to(weights) @ weights.mT).transpose(0, 1).flatten(1)
    change = by_reader.new_zeros(len(by_reader), x.shape[-1])
    change[:, projection.places[readers - projection.readers.start].ravel()] = by_reader
    return now.tokens.add(change, x)


def _patch_mlp(now: Trace, layer: int, changes: Changes, x: Tensor) -> Tensor:
    change = changes(np.array([now.stream.graph.first_readers[layer + 1] - 1]))
    moved = _through(now.stream.blocks[layer].mlp_norm, now.mlp_stream(layer), change)
    return now.tokens.add(moved[0], x)


def _through(norm: Norm, stream: Tensor, changes: Tensor) -> Tensor:
    """How far each of `changes` to the stream moves the output of `norm`."""
    return norm((stream + changes.to(stream.device)).to(stream.dtype)) - norm(stream)


class ReaderGradients:
    """The gradient of a metric at the stream, as each reader from the layer `start` on sees it.

    One backward pass gives the gradients at the queries, keys and values. Those at the stream,
    which are as many times larger as there are heads, are made from them a few tokens at a time.

    Args:
        now: Records the pass.
        first: Hooks that change the pass, before any other.

    Attributes:
        scores: The metric of each example in that pass.
    """

    def __init__(
        self, batch: HookedBatch, metric: Metric, now: Trace, first: list[Hook], start: int = 0
    ) -> None:
        self._now, self._start, blocks = now, start, now.stream.blocks
        self._end, overrides = blocks[-1].points["block_output"], dict(now.overrides)
        hooks, points = [*first, *now.hooks], [self._end]
        for block in blocks[start:]:
            hooks += block.ungrouping(overrides)
            points += [block.points["mlp_input"], *(own.point for own in block.projections)]
        gradients = Gradients(points)
        with torch.enable_grad():
            logits = batch.logits([*hooks, *gradients.hooks], overrides=overrides)
            scores = batch.score(logits, metric)[0]
            found = gradients.of(scores, metric)
        self.scores = scores.detach()
        self._at = {point: now.tokens.take(gradient) for point, gradient in found.items()}

    def __len__(self) -> int:
        return len(self._at[self._end])

    def of_readers(self, part: slice) -> Iterator[tuple[slice, Tensor]]:
        """Yields some readers, and their gradients `[readers, tokens, width]` at those tokens."""
        now, graph = self._now, self._now.stream.graph
        for layer, block in list(enumerate(now.stream.blocks))[self._start :]:
            first, mlp = graph.first_readers[layer], graph.first_readers[layer + 1] - 1
            outputs = [self._at[own.point][part][:, own.places] for own in block.projections]
            normed = torch.cat(outputs, 1).transpose(0, 1).to(block.reading) @ block.reading
            entry, at_mlp = now["block_input", layer], self._at[block.points["mlp_input"]]
            yield slice(first, mlp), _before(block.attention_norm, entry[part], normed)
            middle = now.mlp_stream(layer)[part]
            yield slice(mlp, mlp + 1), _before(block.mlp_norm, middle, at_mlp[None, part])
        yield (
            slice(graph.first_readers[-1], None),
            at_least_float32(self._at[self._end][None, part]),
        )


def _before(norm: Norm, stream: Tensor, gradients: Tensor) -> Tensor:
    """Each of `gradients` at the output of `norm`, carried back to its input `stream`."""
    with torch.enable_grad():
        copies = stream.expand_as(gradients).contiguous().requires_grad_()
        normed = norm(copies)
        return at_least_float32(torch.autograd.grad(normed, copies, gradients.to(normed))[0])
