"""Giving each reader a stream of its own: for a gradient there, or for a patch."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from intervene.analysis.circuits.stream import Norm, QKVProjection
from intervene.analysis.circuits.traces import Trace
from intervene.execution.passes.hooked_batch import Gradients, HookedBatch
from intervene.hooks.core import Hook
from intervene.metrics import Metric
from intervene.utils.activations import Ints, at_least_float32

# For some readers of one branch, what to add to the stream of each: `[readers, tokens, width]`.
Changes = Callable[[Ints], Tensor]


def patched_logits(batch: HookedBatch, trace: Trace, readers: Ints, changes: Changes) -> Tensor:
    """The logits of a pass that `trace` records, in which `readers` see `changes` to the stream."""
    graph = trace.stream.graph
    hooks, overrides = list(trace.hooks), dict(trace.overrides)
    for layer, block in enumerate(trace.stream.blocks):
        heads = graph.head_readers(layer)
        in_layer = readers[(readers >= heads.start) & (readers < heads.stop)] - heads.start
        if len(in_layer):
            hooks += block.ungrouping(overrides, {})
            for projection in block.projections:
                served = in_layer[np.isin(in_layer, projection.readers)]
                if len(served):
                    patch = partial(_patch_heads, trace, layer, projection, served, changes)
                    hooks.append(Hook(projection.point, patch))
        if graph.mlp_reader(layer) in readers:
            patch = partial(_patch_mlp, trace, layer, changes)
            hooks.append(Hook(block.points["mlp_input"], patch))
    if graph.logits_reader in readers:
        hooks.append(Hook(trace.stream.end, partial(_patch_logits, trace, changes)))
    return batch.logits(hooks, overrides=overrides)


def _patch_heads(
    trace: Trace,
    layer: int,
    projection: QKVProjection,
    readers: Ints,
    changes: Changes,
    projected: Tensor,
) -> Tensor:
    """The output of `projection`, patched for `readers`, which count from the layer's first."""
    block = trace.stream.blocks[layer]
    stream_changes = changes(trace.stream.graph.first_readers[layer] + readers)
    normed = _change_after_norm(block.attention_norm, trace["block_input", layer], stream_changes)
    is_all = len(readers) == len(block.reading)
    weights = block.reading if is_all else block.reading[readers]
    by_reader = (normed.to(weights) @ weights.mT).transpose(0, 1).flatten(1)
    change = by_reader.new_zeros(len(by_reader), projected.shape[-1])
    change[:, projection.places[readers - projection.readers.start].ravel()] = by_reader
    return trace.tokens.add(change, projected)


def _patch_mlp(trace: Trace, layer: int, changes: Changes, mlp_input: Tensor) -> Tensor:
    stream_changes = changes(np.array([trace.stream.graph.mlp_reader(layer)]))
    norm = trace.stream.blocks[layer].mlp_norm
    normed = _change_after_norm(norm, trace.mlp_stream(layer), stream_changes)
    return trace.tokens.add(normed[0], mlp_input)


def _patch_logits(trace: Trace, changes: Changes, stream: Tensor) -> Tensor:
    stream_changes = changes(np.array([trace.stream.graph.logits_reader]))
    return trace.tokens.add(stream_changes[0], stream)


def _change_after_norm(norm: Norm, stream: Tensor, changes: Tensor) -> Tensor:
    """How far each of `changes` to the stream moves the output of `norm`."""
    return norm((stream + changes.to(stream.device)).to(stream.dtype)) - norm(stream)


class ReaderGradients:
    """The gradient of a metric at the stream, as each reader from the layer `start` on sees it.

    One backward pass gives the gradients at the queries, keys and values. Those at the stream,
    which are as many times larger as there are heads, are made from them a few tokens at a time.

    Args:
        trace: Records the pass.
        edits: Hooks that change the pass. They run before any other.

    Attributes:
        scores: The metric of each example in that pass.
    """

    def __init__(
        self, batch: HookedBatch, metric: Metric, trace: Trace, edits: list[Hook], start: int = 0
    ) -> None:
        self._trace = trace
        self._start = start
        self._rules = batch.gradient_rules
        hooks, overrides = [*edits, *trace.hooks], dict(trace.overrides)
        points = [trace.stream.end]
        for block in trace.stream.blocks[start:]:
            hooks += block.ungrouping(overrides, self._rules)
            points.append(block.points["mlp_input"])
            points += [projection.point for projection in block.projections]
        gradients = Gradients(points)
        with torch.enable_grad():
            logits = batch.logits([*hooks, *gradients.hooks], overrides=overrides)
            scores = batch.score(logits, metric)[0]
            by_point = gradients.of(scores, metric)
        self.scores = scores.detach()
        self._by_point = {point: trace.tokens.take(whole) for point, whole in by_point.items()}

    def __len__(self) -> int:
        """The number of traced tokens."""
        return len(self._by_point[self._trace.stream.end])

    def of_readers(self, tokens: slice) -> Iterator[tuple[slice, Tensor]]:
        """Yields some readers, and their gradients `[readers, tokens, width]` at `tokens`."""
        trace, stream = self._trace, self._trace.stream
        for layer in range(self._start, len(stream.blocks)):
            block = stream.blocks[layer]
            at_outputs = [
                self._by_point[projection.point][tokens][:, projection.places]
                for projection in block.projections
            ]
            at_norm = torch.cat(at_outputs, 1).transpose(0, 1).to(block.reading) @ block.reading
            block_input = trace["block_input", layer][tokens]
            at_stream = self._before_norm(block.attention_norm, block_input, at_norm)
            yield stream.graph.head_readers(layer), at_stream

            at_norm = self._by_point[block.points["mlp_input"]][None, tokens]
            mlp_stream = trace.mlp_stream(layer)[tokens]
            mlp = stream.graph.mlp_reader(layer)
            yield slice(mlp, mlp + 1), self._before_norm(block.mlp_norm, mlp_stream, at_norm)
        at_end = self._by_point[stream.end][None, tokens]
        yield slice(stream.graph.logits_reader, None), at_least_float32(at_end)

    def _before_norm(self, norm: Norm, stream: Tensor, gradients: Tensor) -> Tensor:
        """Each of `gradients` at the output of `norm`, carried back to its input `stream`."""
        with torch.enable_grad():
            copies = stream.expand_as(gradients).contiguous().requires_grad_()
            normed = norm.with_rules(self._rules)(copies)
            return at_least_float32(torch.autograd.grad(normed, copies, gradients.to(normed))[0])
