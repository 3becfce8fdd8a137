"""Running pairs of inputs with edges patched, exactly or to first order."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from intervene.analysis.circuits.readers import ReaderGradients, patched_logits
from intervene.analysis.circuits.stream import NotASum, ResidualStream, require_one_stream
from intervene.analysis.circuits.traces import Trace, TracedTokens, head_changes
from intervene.analysis.mean_ablation import mean_features
from intervene.analysis.patching.pairs import as_pairs, counted_pairs
from intervene.architectures.network import Network
from intervene.data.encoding import checked_examples
from intervene.data.examples import Example
from intervene.errors import Argument, InputError
from intervene.execution.config import ExecutionConfig
from intervene.execution.executor import Executor
from intervene.execution.passes.hooked_batch import HookedBatch
from intervene.hooks.core import Hook
from intervene.inputs.tables import TokenTable
from intervene.interventions.builtin import Mean
from intervene.metrics import Metric
from intervene.sites import Location, Site
from intervene.utils.activations import Bools, Ints, at_least_float32, length_mask, on_device
from intervene.utils.tolerance import mismatch

# On a CPU, the products for this many tokens stay in the cache. A GPU wants more work at a time.
_TOKENS_AT_ONCE = {"cpu": 48}


def examples_for(examples: Iterable[Example], ablation: str | None) -> list[Example]:
    """The checked examples: with one source each, or for an ablation with none."""
    if ablation is None:
        return as_pairs(examples, " With ablation='mean' or 'zero', none is needed.")[0]
    if ablation not in ("mean", "zero"):
        raise InputError(Argument("ablation", ablation), " must be 'mean', 'zero' or None.")
    return [replace(example, sources={}) for example in checked_examples(examples, "examples")]


class EdgeRuns:
    """Pairs of one length each, on a model whose edges have been checked.

    Under an ablation, a source stands for the run in which every edge is ablated.

    Attributes:
        examples: The place of every example in the executor's dataset.
        counted: For each, whether it belongs in the mean of an effect.
        variable: The name of the sources, if there are any.
        constants: Under an ablation, what each writer gives, by its component and layer.
    """

    def __init__(self, executor: Executor, ablation: str | None, metric: Metric) -> None:
        self.executor = executor
        self.ablation = ablation
        self.metric = metric
        data = executor.data
        self.variable = next(iter(data.sources), None)
        self.examples = data.splits["examples"]
        self.counted = counted_pairs(data, self.examples, metric)
        bases = sources = data.bases[self.examples]
        if self.variable is not None:
            sources = data.sources[self.variable][self.examples]
        if isinstance(data.table, TokenTable):
            for example, base, source in zip(self.examples.tolist(), bases, sources, strict=True):
                base_length = data.table.rows[base].length
                source_length = data.table.rows[source].length
                if base_length != source_length:
                    raise InputError(
                        f"{data.name(example, 'base')} has {base_length} tokens and its source has "
                        f"{source_length}. An edge is patched token by token, so each pair needs "
                        "one length."
                    )
        # The model is checked on the shortest pair whose base and source differ.
        shortest = np.lexsort((data.lengths[bases], bases == sources))[:1]
        batch = executor.hooked_batch(self.examples[shortest])
        self.stream = ResidualStream(executor.network, batch.base)
        self.graph = self.stream.graph
        self.constants = self._constants() if ablation else {}
        _PairBatch(self, batch).require_every_path()

    @classmethod
    @contextlib.contextmanager
    def open(
        cls,
        network: Network,
        examples: Sequence[Example],
        ablation: str | None,
        metric: Metric,
        config: ExecutionConfig,
    ) -> Iterator["EdgeRuns"]:
        """Check the model, and hold it frozen within the block. `examples_for` gives `examples`."""
        require_one_stream(network.architecture)
        variable = next(iter(examples[0].sources), None)
        groups = [(Location(Site("embedding_output", across="mean"), variable),)]
        with Executor.open(
            network, {"examples": examples}, groups, config, [metric], cache_activations=False
        ) as executor:
            yield cls(executor, ablation, metric)

    def _constants(self) -> dict[tuple[str, int], Tensor]:
        """Each writer's zero, or its mean over the bases."""
        layers = range(len(self.stream.blocks))
        keys = [("block_input", 0), *itertools.product(("head_output", "mlp_output"), layers)]
        if self.ablation == "zero":
            return dict.fromkeys(keys, torch.zeros(()))
        edits = [Mean(Site(component, layer=layer)) for component, layer in keys]
        executor = self.executor
        bases = [example.base for example in executor.splits["examples"]]
        means = mean_features(executor.network, edits, bases, executor.config)
        return dict(zip(keys, means, strict=True))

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
            batch_scores = pairs.unpatched()
            batch_scores += [pairs.score(pairs.patched(mask)) for mask in masks]
            scores[:, places] = torch.stack(batch_scores).cpu().double()
        return scores

    def estimated(self, examples: Ints, steps: int | None) -> tuple[Tensor, Tensor]:
        """The sum over `examples` of every edge's estimate, by EAP-IG with `steps`, or else EAP.

        Returns:
            Those sums `[readers, writers]`, and the metric `[2, examples]` on the bases and on the
            sources.
        """
        totals = torch.zeros(self.graph.exists.shape, dtype=torch.float64)
        unpatched = torch.zeros(2, len(examples), dtype=torch.float64)
        for places, pairs in self._batches(examples, "attribution"):
            sums, scores = pairs.eap() if steps is None else pairs.eap_ig(steps)
            totals += sums.cpu()
            unpatched[:, places] = torch.stack(scores).cpu().double()
        if not totals.isfinite().all():
            raise InputError(
                "A gradient is NaN or infinite. Check the metric and the model's dtype."
            )
        return totals, unpatched

    def _batches(self, examples: Ints, title: str) -> Iterator[tuple[Ints, "_PairBatch"]]:
        size = self.stream.bytes_per_token
        for places, batch in self.executor.hooked_batches(examples, title, size):
            yield places, _PairBatch(self, batch)


class _TracedPass(NamedTuple):
    """What an unpatched pass has recorded, and its logits."""

    trace: Trace
    logits: Tensor


class _PairBatch:
    """One batch of bases with their sources."""

    def __init__(self, runs: EdgeRuns, batch: HookedBatch) -> None:
        self._stream = runs.stream
        self._metric = runs.metric
        self._batch = batch
        self._net = runs.executor.network.net
        self._variable = runs.variable
        self._constants = runs.constants
        self._tokens = self._affected_tokens(runs.variable)

    def score(self, logits: Tensor) -> Tensor:
        """The metric of each example."""
        return self._batch.score(logits, self._metric)[0]

    def unpatched(self) -> list[Tensor]:
        """The metric on the bases and on the sources."""
        return [self.score(self._base.logits), self.score(self._source_logits)]

    def patched(self, edges: Bools) -> Tensor:
        """The logits when `edges` `[readers, writers]` take the source's value."""
        readers = np.flatnonzero(edges.any(1))
        if not len(readers):
            return self._base.logits
        start = self._stream.graph.layer_of(readers[0])
        trace = Trace(self._stream, self._tokens, base=self._base.trace, start=start)
        changes = _EdgeChanges(trace, self._source_trace, edges)
        return patched_logits(self._batch, trace, readers, changes)

    def eap(self) -> tuple[Tensor, list[Tensor]]:
        """The sums of the edges' estimates, and what `unpatched` gives."""
        trace = Trace(self._stream, self._tokens)
        gradients = ReaderGradients(self._batch, self._metric, trace, [])
        totals = self._estimates(gradients, trace, trace)
        return totals, [gradients.scores, self.score(self._source_logits)]

    def eap_ig(self, steps: int) -> tuple[Tensor, list[Tensor]]:
        """The same, with gradients at `steps` inputs from the source's towards the base's."""
        unpatched = self.unpatched()
        base = self._base.trace
        input_change = base.change_to(self._source_trace, "block_input", 0)
        input_point = self._stream.blocks[0].points["block_input"]
        totals = []
        for step in range(steps):
            trace = Trace(self._stream, self._tokens)
            move = Hook(input_point, partial(self._tokens.add, (1 - step / steps) * input_change))
            gradients = ReaderGradients(self._batch, self._metric, trace, [move])
            totals.append(self._estimates(gradients, base, trace))
        return torch.stack(totals).mean(0), unpatched

    def require_every_path(self) -> None:
        """Raise unless patching every edge gives the source's logits, and skipping changes none."""
        self._base.trace.require_skippable(self._batch, self._base.logits)
        if self._variable is None:
            return
        if mismatch(self.patched(self._stream.graph.exists), self._source.logits, self._net):
            reason = (
                "patching every edge does not give the source's output, so something else carries "
                "the input, such as a hook, a mask or further embeddings"
            )
            raise NotASum(self._stream.architecture, reason)

    @cached_property
    def _base(self) -> _TracedPass:
        trace = Trace(self._stream, self._tokens, keeps_outputs=True)
        return _TracedPass(trace, self._batch.logits(trace.hooks, overrides=trace.overrides))

    @cached_property
    def _source(self) -> _TracedPass:
        trace = Trace(self._stream, self._tokens)
        sources = self._batch.source(self._variable or "", with_answers=True)
        return _TracedPass(trace, self._batch.logits(trace.hooks, sources))

    @cached_property
    def _source_trace(self) -> Trace:
        if self._variable is None:
            return self._base.trace.filled_with(self._constants)
        return self._source.trace

    @property
    def _source_logits(self) -> Tensor:
        if self._variable is None:  # with every edge ablated, only those to the logits matter
            edges = self._stream.graph.exists.copy()
            edges[:-1] = False
            return self.patched(edges)
        return self._source.logits

    def _affected_tokens(self, variable: str | None) -> TracedTokens:
        """The tokens that a patch can change. In a causal model, a shared prefix has none."""
        data, examples = self._batch.rows.data, self._batch.rows.indices
        if not isinstance(data.table, TokenTable):
            return TracedTokens()
        lengths = data.lengths[data.bases[examples]]
        starts = np.zeros_like(examples)
        if self._stream.architecture.is_causal and variable is not None:
            for row, example in enumerate(examples):
                base = data.table.rows[data.bases[example]]
                source = data.table.rows[data.sources[variable][example]]
                base_fields = np.array([field[: base.length] for field in base.fields.values()])
                source_fields = np.array([field[: base.length] for field in source.fields.values()])
                differing = np.flatnonzero((base_fields != source_fields).any(0))
                starts[row] = differing[0] if len(differing) else base.length - 1
        width = int(lengths.max())
        mask = length_mask(lengths, width) & ~length_mask(starts, width)
        return TracedTokens.where(mask, self._batch.rows.device)

    def _estimates(self, gradients: ReaderGradients, base: Trace, trace: Trace) -> Tensor:
        """`[readers, writers]`: each reader's gradient times each writer's change from `base`.

        Args:
            trace: That of the pass that gave `gradients`.
        """
        graph, device = self._stream.graph, self._batch.rows.device
        dtype = torch.promote_types(trace["block_input", 0].dtype, torch.float32)
        totals = torch.zeros(graph.exists.shape, dtype=dtype, device=device)
        size = _TOKENS_AT_ONCE.get(device.type, len(gradients))
        for start in range(0, len(gradients), size):
            tokens = slice(start, start + size)
            by_writer = [change.to(device) for change in self._writer_changes(base, trace, tokens)]
            changes = torch.cat(by_writer).flatten(1)
            for readers, gradient in gradients.of_readers(tokens):
                upstream = graph.upstream[readers][0]
                totals[readers, :upstream] += gradient.flatten(1).to(changes) @ changes[:upstream].T
        return totals

    def _writer_changes(self, base: Trace, trace: Trace, tokens: slice) -> Iterator[Tensor]:
        """What each writer would add to the stream of the pass of `trace`, to first order."""
        source = self._source_trace
        yield base.change_to(source, "block_input", 0, tokens)[None]
        for layer, block in enumerate(self._stream.blocks):
            heads = head_changes(base, source, layer, slice(None), tokens)
            if block.after_heads:
                total = trace["heads_sum", layer][tokens].expand_as(heads).contiguous()
                norm = block.after_heads.with_rules(self._batch.gradient_rules)
                _, heads = torch.autograd.functional.jvp(norm, total, heads.to(total))
            yield at_least_float32(heads)
            yield base.change_to(source, "mlp_output", layer, tokens)[None]


class _EdgeChanges:
    """What `edges` add to their readers' streams, as the pass that `trace` records goes on.

    Each writer's change is held once, however many edges it has.
    """

    def __init__(self, trace: Trace, source: Trace, edges: Bools) -> None:
        self._trace, self._source = trace, source
        self._graph = trace.stream.graph
        self._writers = np.flatnonzero(edges.any(0))
        self._edges = edges[:, self._writers]
        like = at_least_float32(source["block_input", 0])
        self._changes = like.new_empty(len(self._writers), *like.shape)
        self._filled = 0
        # The heads of these layers meet in a norm before they reach the stream.
        self._normed_layers = [
            (layer, block.after_heads, self._slots(self._graph.head_writers(layer)))
            for layer, block in enumerate(trace.stream.blocks)
            if block.after_heads
        ]

    def __call__(self, readers: Ints) -> Tensor:
        count = self._slots(slice(0, self._graph.upstream[readers[0]])).stop
        self._fill(count)
        changes = self._changes[:count]
        edges = on_device(self._edges[readers, :count], changes.device).to(changes.dtype)
        through_norms = None
        for layer, norm, heads in self._normed_layers:
            if not self._edges[readers, heads].any():
                continue
            before = self._trace["heads_sum", layer]
            moved = before + torch.tensordot(edges[:, heads], changes[heads], 1).to(before.device)
            change = (norm(moved.to(before.dtype)) - norm(before)).to(changes)
            through_norms = change if through_norms is None else through_norms + change
            edges[:, heads] = 0  # these heads must not be added directly as well
        direct: Tensor = torch.tensordot(edges, changes, 1)
        return direct if through_norms is None else direct + through_norms

    def _slots(self, writers: slice) -> slice:
        """Where a range of the graph's `writers` is among those that have an edge."""
        return slice(*np.searchsorted(self._writers, [writers.start, writers.stop]).tolist())

    def _fill(self, count: int) -> None:
        """Work out the changes of the first `count` writers, all of which have run by now."""
        trace, source, graph = self._trace, self._source, self._graph
        while self._filled < count:
            writer = self._writers[self._filled]
            layer = int(np.searchsorted(graph.first_writers, writer, side="right")) - 1
            if writer == 0:
                changes = trace.change_to(source, "block_input", 0)[None]
            elif writer == graph.mlp_writer(layer):
                changes = trace.change_to(source, "mlp_output", layer)[None]
            else:
                layer_heads = graph.head_writers(layer)
                heads = self._writers[self._slots(layer_heads)] - layer_heads.start
                changes = head_changes(trace, source, layer, heads)
            self._changes[self._filled : self._filled + len(changes)] = changes
            self._filled += len(changes)
