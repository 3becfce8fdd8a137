"""Running pairs of inputs with edges patched, exactly or to first order."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from intervene.analysis.circuits.readers import ReaderGradients, patched_logits
from intervene.analysis.circuits.stream import NotASum, ResidualStream, require_one_stream
from intervene.analysis.circuits.traces import Tokens, Trace, head_changes
from intervene.analysis.patching.pairs import counted_pairs
from intervene.architectures.network import Network
from intervene.data.examples import Example
from intervene.errors import InputError
from intervene.execution.config import ExecutionConfig
from intervene.execution.executor import Executor
from intervene.execution.passes.hooked_batch import HookedBatch
from intervene.hooks.core import Hook
from intervene.inputs.tables import TokenTable
from intervene.metrics import Metric
from intervene.sites import Location, Site
from intervene.utils.activations import Bools, Ints, at_least_float32, length_mask, on_device
from intervene.utils.tolerance import mismatch

# On a CPU, the products for this many tokens stay in the cache. A GPU wants more work at a time.
_TOKENS_AT_ONCE = {"cpu": 48}


class EdgeRuns:
    """Pairs of one length each, on a model whose edges have been checked.

    Attributes:
        examples: The place of every example in the executor's dataset.
        counted: For each, whether it belongs in the mean of an effect.
    """

    def __init__(self, executor: Executor, variable: str, metric: Metric) -> None:
        self.executor, self.variable, self.metric = executor, variable, metric
        data = executor.data
        self.examples = data.splits["examples"]
        self.counted = counted_pairs(data, self.examples, metric)
        if isinstance(table := data.table, TokenTable):
            for at in self.examples.tolist():
                here, there = (
                    table.rows[x[at]].length for x in (data.bases, data.sources[variable])
                )
                if here != there:
                    raise InputError(
                        f"{data.name(at, 'base')} has {here} tokens and its source has {there}. "
                        "An edge is patched token by token, so each pair needs one length."
                    )
        differs = data.bases[self.examples] != data.sources[variable][self.examples]
        shortest = np.lexsort((data.lengths[data.bases[self.examples]], ~differs))[:1]
        batch = executor.hooked_batch(self.examples[shortest])
        self.stream = ResidualStream(executor.network, batch.base)
        self.graph = self.stream.graph
        _Pairs(self, batch).require_every_path()

    @classmethod
    @contextlib.contextmanager
    def open(
        cls,
        network: Network,
        examples: Sequence[Example],
        variable: str,
        metric: Metric,
        config: ExecutionConfig,
    ) -> Iterator["EdgeRuns"]:
        """Check the examples and the model, and hold the model frozen within the block."""
        require_one_stream(network.architecture)
        every = Location(Site("embedding_output", across="mean"), variable)
        with Executor.open(
            network, {"examples": examples}, [(every,)], config, [metric], cache_activations=False
        ) as executor:
            yield cls(executor, variable, metric)

    def exact(self, patched: Iterable[Bools], examples: Ints, count: int) -> Tensor:
        """The metric on the bases, on the sources, and then with each of `count` sets of edges.

        Args:
            patched: Masks `[readers, writers]` of the edges that take the source's value. It is
                gone through once for each batch.

        Returns:
            `[2 + count, examples]`.
        """
        scores = torch.zeros(2 + count, len(examples), dtype=torch.float64)
        show = self.executor.config.progress and count > 20
        for places, pairs in self._batches(examples, "patching edges"):
            masks = tqdm(patched, total=count, leave=False, disable=not show)
            found = [*pairs.unpatched(), *(pairs.score(pairs.patched(mask)) for mask in masks)]
            scores[:, places] = torch.stack(found).cpu().double()
        return scores

    def estimated(self, examples: Ints, steps: int) -> tuple[Tensor, Tensor]:
        """The sum over `examples` of every edge's estimate, by EAP-IG with `steps`, or EAP with 0.

        Returns:
            Those sums `[readers, writers]`, and the metric `[2, examples]` on the bases and on the
            sources.
        """
        totals = torch.zeros(self.graph.exists.shape, dtype=torch.float64)
        unpatched = torch.zeros(2, len(examples), dtype=torch.float64)
        for places, pairs in self._batches(examples, "attribution"):
            own, scores = pairs.eap_ig(steps) if steps else pairs.eap()
            totals += own.cpu()
            unpatched[:, places] = torch.stack(scores).cpu().double()
        if not totals.isfinite().all():
            raise InputError(
                "A gradient is NaN or infinite. Check the metric and the model's dtype."
            )
        return totals, unpatched

    def _batches(self, examples: Ints, title: str) -> Iterator[tuple[Ints, "_Pairs"]]:
        size = self.stream.bytes_per_token
        for places, batch in self.executor.hooked_batches(examples, title, size):
            yield places, _Pairs(self, batch)


class _Pairs:
    """One batch of bases with their sources."""

    def __init__(self, runs: EdgeRuns, batch: HookedBatch) -> None:
        self._stream, self._metric, self._batch = runs.stream, runs.metric, batch
        self._net = runs.executor.network.net
        self._sources = batch.source(runs.variable, with_answers=True)
        self._tokens = self._affected_tokens(runs.variable)

    def score(self, logits: Tensor) -> Tensor:
        """The metric of each example."""
        return self._batch.score(logits, self._metric)[0]

    def unpatched(self) -> list[Tensor]:
        """The metric on the bases and on the sources."""
        return [self.score(self._base[1]), self.score(self._source[1])]

    def patched(self, edges: Bools) -> Tensor:
        """The logits when `edges` `[readers, writers]` take the source's value."""
        readers = np.flatnonzero(edges.any(1))
        if not len(readers):
            return self._base[1]
        start = self._stream.graph.layer_of(readers[0])
        now = Trace(self._stream, self._tokens, base=self._base[0], start=start)
        return patched_logits(self._batch, now, readers, _Patches(now, self._source[0], edges))

    def eap(self) -> tuple[Tensor, list[Tensor]]:
        """The sums of the edges' estimates, and what `unpatched` gives."""
        now = Trace(self._stream, self._tokens)
        gradients = ReaderGradients(self._batch, self._metric, now, [])
        totals = self._products(gradients, now, now)
        return totals, [gradients.scores, self.score(self._source[1])]

    def eap_ig(self, steps: int) -> tuple[Tensor, list[Tensor]]:
        """The same, with gradients at `steps` inputs from the source's towards the base's."""
        unpatched, base, totals = self.unpatched(), self._base[0], []
        change = base.change_to(self._source[0], "block_input", 0)
        entry = self._stream.blocks[0].points["block_input"]
        for step in range(steps):
            now = Trace(self._stream, self._tokens)
            moved = Hook(entry, partial(self._tokens.add, (1 - step / steps) * change))
            gradients = ReaderGradients(self._batch, self._metric, now, [moved])
            totals.append(self._products(gradients, base, now))
        return torch.stack(totals).mean(0), unpatched

    def require_every_path(self) -> None:
        """Raise unless patching every edge gives the source's logits, and skipping changes none."""
        self._base[0].require_skippable(self._batch, self._base[1])
        if mismatch(self.patched(self._stream.graph.exists), self._source[1], self._net):
            reason = (
                "patching every edge does not give the source's output, so something else carries "
                "the input, such as a hook, a mask or further embeddings"
            )
            raise NotASum(self._stream.architecture, reason)

    @cached_property
    def _base(self) -> tuple[Trace, Tensor]:
        trace = Trace(self._stream, self._tokens, keeps_outputs=True)
        return trace, self._batch.logits(trace.hooks, overrides=trace.overrides)

    @cached_property
    def _source(self) -> tuple[Trace, Tensor]:
        trace = Trace(self._stream, self._tokens)
        return trace, self._batch.logits(trace.hooks, self._sources)

    def _affected_tokens(self, variable: str) -> Tokens:
        """Those that a patch can change. In a causal model, none before the first that differs."""
        data, indices = self._batch.rows.data, self._batch.rows.indices
        if not isinstance(data.table, TokenTable):
            return Tokens()
        lengths, starts = data.lengths[data.bases[indices]], np.zeros_like(indices)
        for row, at in enumerate(indices if self._stream.architecture.is_causal else ()):
            base, source = (data.table.rows[x[at]] for x in (data.bases, data.sources[variable]))
            here, there = (
                np.array([x[: base.length] for x in own.fields.values()]) for own in (base, source)
            )
            starts[row] = min([base.length - 1, *np.flatnonzero((here != there).any(0))])
        width = int(lengths.max())
        mask = length_mask(lengths, width) & ~length_mask(starts, width)
        return Tokens.where(mask, self._batch.rows.device)

    def _products(self, gradients: ReaderGradients, base: Trace, now: Trace) -> Tensor:
        """`[readers, writers]`: each writer's change from `base` . each reader's gradient."""
        graph, device = self._stream.graph, self._batch.rows.device
        totals = (
            at_least_float32(now["block_input", 0][:0]).new_zeros(graph.exists.shape).to(device)
        )
        size = _TOKENS_AT_ONCE.get(device.type, len(gradients))
        for start in range(0, len(gradients), size):
            part = slice(start, start + size)
            changes = torch.cat([x.to(device) for x in self._changes(base, now, part)]).flatten(1)
            for readers, own in gradients.of_readers(part):
                count = graph.upstream[readers][0]
                totals[readers, :count] += own.flatten(1).to(changes) @ changes[:count].T
        return totals

    def _changes(self, base: Trace, now: Trace, part: slice) -> Iterator[Tensor]:
        """What each writer would add to the stream of the pass `now`, to first order."""
        source = self._source[0]
        yield base.change_to(source, "block_input", 0, part)[None]
        for layer, block in enumerate(self._stream.blocks):
            heads = head_changes(base, source, layer, slice(None), part)
            if block.after_heads:
                total = now["heads_sum", layer][part].expand_as(heads).contiguous()
                heads = torch.autograd.functional.jvp(block.after_heads, total, heads.to(total))[1]
            yield at_least_float32(heads)
            yield base.change_to(source, "mlp_output", layer, part)[None]


class _Patches:
    """What `edges` add to their readers' streams, as the pass that `now` records goes on.

    Each writer's change is held once, however many edges it has.
    """

    def __init__(self, now: Trace, source: Trace, edges: Bools) -> None:
        self._now, self._source, self._graph = now, source, now.stream.graph
        self._writers = np.flatnonzero(edges.any(0))
        self._edges, self._filled = edges[:, self._writers], 0
        like = at_least_float32(source["block_input", 0])
        self._changes = like.new_empty(len(self._writers), *like.shape)
        # The heads of these layers meet in a norm before they reach the stream.
        layers = zip(now.stream.blocks, itertools.pairwise(self._graph.first_writers), strict=True)
        self._normed = [
            (layer, block.after_heads, self._among(first, after - 1))
            for layer, (block, (first, after)) in enumerate(layers)
            if block.after_heads
        ]

    def __call__(self, readers: Ints) -> Tensor:
        count = self._among(0, self._graph.upstream[readers[0]]).stop
        self._fill(count)
        changes = self._changes[:count]
        edges = on_device(self._edges[readers, :count], changes.device).to(changes.dtype)
        total = None
        for layer, norm, heads in self._normed:
            if self._edges[readers, heads].any():
                before = self._now["heads_sum", layer]
                moved = before + torch.tensordot(edges[:, heads], changes[heads], 1).to(
                    before.device
                )
                own = (norm(moved.to(before.dtype)) - norm(before)).to(changes)
                total, edges[:, heads] = own if total is None else total + own, 0
        direct: Tensor = torch.tensordot(edges, changes, 1)
        return direct if total is None else direct + total

    def _among(self, first: int, stop: int) -> slice:
        """Where the writers from `first` to before `stop` are among those that have an edge."""
        return slice(*np.searchsorted(self._writers, [first, stop]).tolist())

    def _fill(self, count: int) -> None:
        """Work out the changes of the first `count` writers, all of which have run by now."""
        now, source, firsts = self._now, self._source, self._graph.first_writers
        while self._filled < count:
            writer = self._writers[self._filled]
            layer = int(np.searchsorted(firsts, writer, side="right")) - 1
            if writer == 0:
                new = now.change_to(source, "block_input", 0)[None]
            elif writer == firsts[layer + 1] - 1:
                new = now.change_to(source, "mlp_output", layer)[None]
            else:
                heads = self._writers[self._among(writer, firsts[layer + 1] - 1)] - firsts[layer]
                new = head_changes(now, source, layer, heads)
            self._changes[self._filled : self._filled + len(new)] = new
            self._filled += len(new)
