"""What the swap of one subspace takes from each writer, and does to each reader."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from intervene.analysis.circuits.readers import ReaderGradients, patched_logits
from intervene.analysis.circuits.stream import ResidualStream
from intervene.analysis.circuits.traces import Trace, TracedTokens
from intervene.errors import SiteError
from intervene.execution.passes.hooked_batch import HookedBatch
from intervene.hooks.core import Hook
from intervene.hooks.run import Capture, apply
from intervene.inputs import Inputs
from intervene.inputs.tables import TokenTable
from intervene.interventions.bases import Coordinates
from intervene.interventions.builtin import Swap
from intervene.metrics import Metric
from intervene.sites import ModuleSite, Site
from intervene.utils.activations import Activations, Ints, at_least_float32, length_mask, on_device

_STEPS = 5  # gradients along the swap
_STREAM = ("embedding_output", "block_input", "block_output")
_ATTENTION = (
    "attention_input",
    "query_output",
    "key_output",
    "value_output",
    "attention_weights",
    "head_output",
    "attention_output",
)
_MLP = ("mlp_input", "mlp_activation", "mlp_output")


class SwapEntryPoint:
    """Where a swap at `site` first changes the residual stream.

    Attributes:
        point: The tensor that changes: the stream itself, or the output of a branch.
        writers: Those that make up that tensor.
        readers: Those that come after it.
        is_direct: Whether `site` is that tensor, and not something from which it is computed.
    """

    def __init__(self, stream: ResidualStream, site: Site) -> None:
        component = site.component
        if isinstance(site, ModuleSite) or component not in (*_STREAM, *_ATTENTION, *_MLP):
            raise SiteError(f"{site} is not the residual stream, or a named part of its branches.")
        graph = stream.graph
        self.layer = (site.layer or 0) % len(stream.blocks)
        heads, mlp = graph.head_writers(self.layer), graph.mlp_writer(self.layer)
        if component in _ATTENTION:
            changed = "attention_output"
            self.writers = heads
        elif component in _MLP:
            changed = "mlp_output"
            self.writers = slice(mlp, mlp + 1)
        elif component == "block_output":
            changed = "block_output"
            self.writers = slice(0, mlp + 1)
        else:
            changed = "block_input"
            self.writers = slice(0, heads.start)
        self.point = stream.blocks[self.layer].points[changed]
        self.readers: Ints = np.flatnonzero(graph.upstream >= self.writers.stop)
        self.is_direct = component in (changed, "embedding_output")


class SwappedBatch:
    """One batch, with one subspace of one site swapped.

    Attributes:
        before: The metric of each example, with no swap.
        after: The same, with it.
        change: `[rows, tokens, width]`: what the swap adds to the stream.
    """

    def __init__(
        self,
        stream: ResidualStream,
        batch: HookedBatch,
        metric: Metric,
        swap: Swap,
        subspace: Coordinates | None,
        sources: Inputs,
    ) -> None:
        self._stream = stream
        self._batch = batch
        self._metric = metric
        self._sources = sources
        self._site = swap.site
        self._entry = SwapEntryPoint(stream, swap.site)
        point = stream.architecture.locate(swap.site)
        layer = self._entry.layer

        self._source = Trace(stream, TracedTokens(), stop=layer + 1)
        capture = Capture(swap.site, point, sources.layout)
        batch.read([capture.hook, *self._source.hooks], sources)

        self._base = Trace(stream, TracedTokens(), keeps_outputs=True)
        self.before, entry_before = self._run(self._base, [])

        self._swapped = Trace(stream, TracedTokens(), base=self._base, start=layer)
        swap_in = partial(
            apply, swap, subspace, capture.activations, point.view, batch.base.layout, None
        )
        self.after, entry_after = self._run(self._swapped, [Hook(point, swap_in)])

        self.change = entry_after - entry_before
        data = batch.rows.data
        if isinstance(data.table, TokenTable):  # a change to the padding does not count
            lengths = data.lengths[data.bases[batch.rows.indices]]
            self.change = Activations(self.change, lengths, True).zero_filled()
        is_changed = self.change.any(2).cpu().numpy()
        self._changed = TracedTokens()
        if is_changed.any():
            self._changed = TracedTokens.where(is_changed, self.change.device)

    def writers(self) -> Tensor:
        """For every writer, the product of `change` with its output's change, over all examples."""
        change = self.change.clone()
        change[len(self._batch.examples) :] = 0  # extra rows repeat an example's prompt
        if self._entry.is_direct:
            swapped_in = self._outputs_along(self._source, self._at_source_tokens(change))
        else:  # the writers' outputs are those that the swap brings about
            swapped_in = self._outputs_along(self._swapped, change)
        differences = swapped_in - self._outputs_along(self._base, change)
        totals = torch.zeros(len(self._stream.graph.writers), dtype=torch.float64)
        totals[self._entry.writers] = differences[self._entry.writers]
        return totals

    def readers(self) -> Tensor:
        """For every reader, `change` times its mean gradient along the swap, over all examples."""
        totals = torch.zeros(len(self._stream.graph.readers), dtype=torch.float64)
        change = self._changed.take(self.change)
        layer = self._entry.layer
        for step in range(_STEPS):
            trace = Trace(self._stream, self._changed, base=self._base, start=layer)
            share = (step + 0.5) / _STEPS
            partial_swap = Hook(self._entry.point, partial(self._changed.add, share * change))
            gradients = ReaderGradients(self._batch, self._metric, trace, [partial_swap], layer)
            for readers, gradient in gradients.of_readers(slice(None)):
                products = gradient.flatten(1).to(change) @ change.flatten()
                totals[readers] += products.cpu() / _STEPS
        is_downstream = np.isin(np.arange(len(totals)), self._entry.readers)
        return totals * torch.from_numpy(is_downstream)

    def exact(self, reader: int) -> float:
        """The change in the metric when `reader` alone sees the swap, summed over examples."""
        if reader not in self._entry.readers:
            return 0.0
        change = self._changed.take(self.change)[None]
        start = self._stream.graph.layer_of(reader)
        trace = Trace(self._stream, self._changed, base=self._base, start=start)
        logits = patched_logits(self._batch, trace, np.array([reader]), lambda _: change)
        changes = self._batch.score(logits, self._metric)[0] - self.before
        return float(changes.cpu().double().sum())

    def mean_change(self) -> Tensor:
        """`[examples, width]`: `change`, averaged over the tokens that it reaches."""
        change = self.change[: len(self._batch.examples)]
        return (change.sum(1) / change.any(2).sum(1, keepdim=True).clamp(min=1)).cpu()

    def _run(self, trace: Trace, edits: list[Hook]) -> tuple[Tensor, Tensor]:
        """Each example's metric, and the values `[rows, tokens, width]` at the entry point."""
        kept: list[Tensor] = []

        def keep(values: Tensor) -> Tensor:
            shape = len(self._batch.rows), -1, values.shape[-1]
            kept.append(at_least_float32(values).reshape(shape).clone())
            return values

        hooks = [*edits, *trace.hooks, Hook(self._entry.point, keep)]
        logits = self._batch.logits(hooks, overrides=trace.overrides)
        return self._batch.score(logits, self._metric)[0], kept[0]

    def _at_source_tokens(self, change: Tensor) -> Tensor:
        """`change`, moved to the tokens of each source that it was taken from."""
        rows, base_length, width = change.shape
        source_length = len(self._source["block_input", 0]) // rows
        token = self._site.token
        base_positions, base_counts = self._batch.base.layout.select(token, base_length, None)
        source_positions, counts = self._sources.layout.select(token, source_length, None)
        if self._site.across == "mean":
            per_token = change.sum(1) / on_device(counts, change.device)[:, None]
            values = per_token[:, None].expand(rows, source_positions.shape[1], width)
        else:
            counts = np.minimum(base_counts, counts)
            values = change[np.arange(rows)[:, None], base_positions]
        row, slot = length_mask(counts, int(counts.max())).nonzero()
        moved = change.new_zeros(rows, source_length, width)
        moved[row, source_positions[row, slot]] = values[row, slot]
        return moved

    def _outputs_along(self, trace: Trace, direction: Tensor) -> Tensor:
        """The product of `direction` with each writer's output, as far as the site's layer."""
        direction = direction.flatten(0, 1)
        tokens = direction.any(1).nonzero()[:, 0].cpu()
        direction = direction[tokens]

        def traced(name: str, layer: int) -> Tensor:
            return trace[name, layer][tokens].to(direction)

        products = [(traced("block_input", 0) * direction).sum()]
        for layer, block in enumerate(self._stream.blocks[: self._entry.layer + 1]):
            scaled = direction
            if block.after_heads:  # each head gets the scale that the norm gives their sum
                scale = traced("attention_output", layer) / traced("heads_sum", layer)
                scaled = direction * scale.nan_to_num(0, 0, 0)
            by_head = torch.einsum("td,hsd->ths", scaled, block.writing.to(direction))
            products.append((by_head * traced("head_output", layer).view_as(by_head)).sum((0, 2)))
            products.append((traced("mlp_output", layer) * direction).sum())
        return torch.cat([product.reshape(-1).cpu().double() for product in products])
