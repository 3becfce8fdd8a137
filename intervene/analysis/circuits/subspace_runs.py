"""What the swap of one subspace takes from each writer, and does to each reader."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from intervene.analysis.circuits.readers import ReaderGradients, patched_logits
from intervene.analysis.circuits.stream import ResidualStream
from intervene.analysis.circuits.traces import Tokens, Trace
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
    *("attention_input", "query_output", "key_output", "value_output", "attention_weights"),
    *("head_output", "attention_output"),
)
_MLP = ("mlp_input", "mlp_activation", "mlp_output")


class Entry:
    """Where a swap at `site` first changes the residual stream.

    Attributes:
        point: The tensor that changes: the stream itself, or the output of a branch.
        writers: Those that make up that tensor.
        readers: Those that come after it.
        is_direct: Whether `site` is that tensor, and not something from which it is computed.
    """

    def __init__(self, stream: ResidualStream, site: Site) -> None:
        name, graph = site.component, stream.graph
        if isinstance(site, ModuleSite) or name not in (*_STREAM, *_ATTENTION, *_MLP):
            raise SiteError(f"{site} is not the residual stream, or a named part of its branches.")
        self.layer = (site.layer or 0) % len(stream.blocks)
        first, after = graph.first_writers[self.layer : self.layer + 2]
        if name in _ATTENTION:
            name, self.writers = "attention_output", slice(first, after - 1)
        elif name in _MLP:
            name, self.writers = "mlp_output", slice(after - 1, after)
        elif name == "block_output":
            self.writers = slice(0, after)
        else:
            name, self.writers = "block_input", slice(0, first)
        self.point = stream.blocks[self.layer].points[name]
        self.readers: Ints = np.flatnonzero(graph.upstream >= self.writers.stop)
        self.is_direct = site.component in (name, "embedding_output")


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
        self._stream, self._batch, self._metric, self._sources = stream, batch, metric, sources
        self._site, self._entry = swap.site, Entry(stream, swap.site)
        point, layer = stream.architecture.locate(swap.site), self._entry.layer
        seen: list[Tensor] = []

        def keep(x: Tensor) -> Tensor:
            seen.append(at_least_float32(x).reshape(len(batch.rows), -1, x.shape[-1]).clone())
            return x

        self._source = Trace(stream, Tokens(), stop=layer + 1)
        capture = Capture(swap.site, point, sources.layout)
        batch.read([capture.hook, *self._source.hooks], sources)
        self._base = Trace(stream, Tokens(), keeps_outputs=True)
        hooks = [*self._base.hooks, Hook(self._entry.point, keep)]
        self.before = batch.score(batch.logits(hooks, overrides=self._base.overrides), metric)[0]
        self._swapped = Trace(stream, Tokens(), base=self._base, start=layer)
        arguments = swap, subspace, capture.activations, point.view, batch.base.layout, None
        hooks = [Hook(point, partial(apply, *arguments)), *self._swapped.hooks]
        hooks.append(Hook(self._entry.point, keep))
        self.after = batch.score(batch.logits(hooks, overrides=self._swapped.overrides), metric)[0]
        self.change = seen[1] - seen[0]
        if isinstance((data := batch.rows.data).table, TokenTable):  # padding changes too
            lengths = data.lengths[data.bases[batch.rows.indices]]
            self.change = Activations(self.change, lengths, True).zero_filled()
        changed = self.change.any(2).cpu().numpy()
        self._changed = Tokens.where(changed, self.change.device) if changed.any() else Tokens()

    def writers(self) -> Tensor:
        """For every writer, its output on the source less that on the base . `change`, summed."""
        change = self.change.clone()
        change[len(self._batch.examples) :] = 0  # extra rows repeat an example's prompt
        if self._entry.is_direct:
            theirs = self._along(self._source, self._at_source_tokens(change))
        else:  # the writers' outputs are those that the swap brings about
            theirs = self._along(self._swapped, change)
        totals = torch.zeros(len(self._stream.graph.writers), dtype=torch.float64)
        totals[self._entry.writers] = (theirs - self._along(self._base, change))[
            self._entry.writers
        ]
        return totals

    def readers(self) -> Tensor:
        """For every reader, `change` . its mean gradient along the swap, summed over examples."""
        totals = torch.zeros(len(self._stream.graph.readers), dtype=torch.float64)
        change, layer = self._changed.take(self.change), self._entry.layer
        for step in range(_STEPS):
            now = Trace(self._stream, self._changed, base=self._base, start=layer)
            part = Hook(
                self._entry.point, partial(self._changed.add, (step + 0.5) / _STEPS * change)
            )
            gradients = ReaderGradients(self._batch, self._metric, now, [part], layer)
            for readers, own in gradients.of_readers(slice(None)):
                totals[readers] += (own.flatten(1).to(change) @ change.flatten()).cpu() / _STEPS
        return totals * torch.from_numpy(np.isin(np.arange(len(totals)), self._entry.readers))

    def exact(self, reader: int) -> float:
        """The change in the metric when `reader` alone sees the swap, summed over examples."""
        if reader not in self._entry.readers:
            return 0.0
        change, start = self._changed.take(self.change)[None], self._stream.graph.layer_of(reader)
        now = Trace(self._stream, self._changed, base=self._base, start=start)
        logits = patched_logits(self._batch, now, np.array([reader]), lambda _: change)
        return float((self._batch.score(logits, self._metric)[0] - self.before).double().sum())

    def mean_change(self) -> Tensor:
        """`[examples, width]`: `change`, averaged over the tokens that it reaches."""
        change = self.change[: len(self._batch.examples)]
        return (change.sum(1) / change.any(2).sum(1, keepdim=True).clamp(min=1)).cpu()

    def _at_source_tokens(self, change: Tensor) -> Tensor:
        """`change`, moved to the tokens of each source that it was taken from."""
        rows, length, width = change.shape
        moved = change.new_zeros(rows, len(self._source["block_input", 0]) // rows, width)
        here, counts = self._batch.base.layout.select(self._site.token, length, None)
        there, others = self._sources.layout.select(self._site.token, moved.shape[1], None)
        if self._site.across == "mean":
            values = (change.sum(1) / on_device(others, change.device)[:, None])[:, None]
            values = values.expand(rows, there.shape[1], width)
        else:
            others = np.minimum(counts, others)
            values = change[np.arange(rows)[:, None], here]
        row, slot = length_mask(others, int(others.max())).nonzero()
        moved[row, there[row, slot]] = values[row, slot]
        return moved

    def _along(self, trace: Trace, direction: Tensor) -> Tensor:
        """The output of each writer, as far as the site's layer . `direction`."""
        parts = self._products(trace, direction.flatten(0, 1))
        return torch.cat([own.reshape(-1).cpu().double() for own in parts])

    def _products(self, trace: Trace, direction: Tensor) -> Iterator[Tensor]:
        tokens = direction.any(1).nonzero()[:, 0].cpu()
        direction = direction[tokens]

        def at(name: str, layer: int) -> Tensor:
            return trace[name, layer][tokens].to(direction)

        yield (at("block_input", 0) * direction).sum()
        for layer, block in enumerate(self._stream.blocks[: self._entry.layer + 1]):
            scaled = direction
            if block.after_heads:  # each head gets the scale that the norm gives their sum
                scale = at("attention_output", layer) / at("heads_sum", layer)
                scaled = direction * scale.nan_to_num(0, 0, 0)
            by_head = torch.einsum("td,hsd->ths", scaled, block.writing.to(direction))
            yield (by_head * at("head_output", layer).view_as(by_head)).sum((0, 2))
            yield (at("mlp_output", layer) * direction).sum()
