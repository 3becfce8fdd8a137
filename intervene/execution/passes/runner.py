"""One step: from a batch of examples to the model's output at their labels.

`prepare` does the host's half, which depends on the examples alone. `forward` does the device's
half, which depends on the interventions' parameters too.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from intervene.architectures.network import Network
from intervene.data.dataset import EncodedDataset
from intervene.data.example_batch import ExampleBatch
from intervene.errors import InputError
from intervene.execution.batching.graph_capture import GraphedPasses
from intervene.execution.batching.length_groups import (
    by_length,
    pass_cost,
    sees_padding,
    with_equal,
)
from intervene.execution.passes.cache import ActivationCache
from intervene.execution.passes.float32_head import float32_head, float32_linear
from intervene.execution.passes.forward import CachedPass, PlainPass
from intervene.hooks.monkeypatch import Override, overridden
from intervene.interventions.bases.basis import BoundBases, bind_all
from intervene.interventions.intervention import Intervention
from intervene.metrics.readouts import Readout
from intervene.sites import Locations
from intervene.utils.activations import Ints, on_device

Outputs = dict[Readout, Tensor]
# The most tokens in a shared pass. More would gain no speed, and training keeps their activations.
_SHARED_TOKENS = 2048


@dataclass(frozen=True)
class PreparedStep:
    """What `prepare` gives.

    Attributes:
        copies: The batch, repeated once for each intervention.
        order: Puts the rows of the passes' outputs back in the batch's order, if there are several.
    """

    batch: ExampleBatch
    copies: ExampleBatch
    interventions: Sequence[Intervention]
    passes: Sequence[PlainPass | CachedPass]
    order: Tensor | None


@dataclass(frozen=True)
class Runner:
    """Runs steps: from `cache` as its plan says, or with no cache every input in full.

    Attributes:
        batch_size: The most rows in a pass, unless a step is given more examples than that.
    """

    network: Network
    data: EncodedDataset
    cache: ActivationCache | None = None
    batch_size: int = field(kw_only=True)
    _longest_by_group: dict[Locations, int] = field(default_factory=dict, init=False)

    @property
    def graphs(self) -> GraphedPasses | None:
        """What replays training passes as CUDA graphs, if the plan has that shortcut."""
        return self.cache.plan.graphs if self.cache else None

    def batch(self, indices: Ints, offset: int = 0) -> ExampleBatch:
        """The examples `indices`, which come after `offset` others."""
        return ExampleBatch(self.data, indices, np.arange(len(indices)) + offset, self._device)

    def groups(self, interventions: Sequence[Intervention], rows: int) -> list[list[int]]:
        """The places of the interventions that can share a step, on batches of `rows` examples."""
        if not (self.cache and self.cache.plan.join):
            return [[index] for index in range(len(interventions))]
        planned = [self.planned(intervention.locations) for intervention in interventions]
        depths = [self.cache.plan.resume_points[locations].depth for locations in planned]
        alike: dict[int, list[int]] = {}
        for index, locations in enumerate(planned):
            alike.setdefault(self._longest(locations), []).append(index)
        # Those that need fewer tokens join a longer pass, where that costs less than their own.
        merged: list[tuple[int, list[int]]] = []
        for length, members in sorted(alike.items(), reverse=True):
            longest, earlier = merged[-1] if merged else (_SHARED_TOKENS + 1, [])
            fits = (len(earlier) + len(members)) * rows * longest <= _SHARED_TOKENS
            wasted = len(members) * rows * (longest - length) / 2  # a copy is in half of the blocks
            if fits and wasted <= pass_cost(self._device):
                earlier += members
            else:
                merged.append((length, members))
        return [
            part.tolist()
            for length, members in merged
            for part in np.array_split(
                sorted(members, key=depths.__getitem__),
                -(-len(members) // max(1, _SHARED_TOKENS // length // rows)),
            )
        ]

    def capacity(self, intervention: Intervention) -> int:
        """About how many rows one pass can take with `intervention`."""
        if self.cache is None:
            return 0
        return _SHARED_TOKENS // self._longest(self.planned(intervention.locations))

    def planned(self, locations: Locations) -> Locations:
        """The group of locations that the cache serves `locations` from. The latest costs least."""
        if self.cache is None or locations in (groups := self._groups):
            return locations
        if covering := [group for group in groups if {*locations} <= {*group}]:
            return covering[-1]
        raise InputError(f"The executor was not opened for an intervention at {locations}.")

    def prepare(
        self, given: ExampleBatch, interventions: Sequence[Intervention], *, extras: bool = True
    ) -> PreparedStep:
        """The host's half of a step. `interventions` are one of `groups`, or a part in order."""
        batch = given.with_extras() if extras else given
        planned = [self.planned(intervention.locations) for intervention in interventions]
        starts = self._starts(planned, batch.indices)
        parts = self._parts(batch.indices, starts, len(planned))
        if len(batch) > (most := max(self.batch_size, len(given))):
            parts = [part[at : at + most] for part in parts for at in range(0, len(part), most)]
        passes = [
            CachedPass(self.cache, batch.select(part), starts[part], interventions, planned)
            if self.cache
            else PlainPass(self.network, batch.select(part), *interventions)
            for part in parts
        ]
        order = None
        if len(parts) > 1:
            moved = np.concatenate(parts)
            owners = np.repeat(moved, self.data.labels.counts[batch.indices[moved]])
            order = on_device(owners.argsort(kind="stable"), self._device)
        copies = given.select(np.tile(np.arange(len(given)), len(planned)))
        return PreparedStep(given, copies, interventions, passes, order)

    def forward(
        self, step: PreparedStep, readouts: Iterable[Readout], bound: BoundBases | None = None
    ) -> list[Outputs]:
        """The device's half of a step: each of `readouts`, for each intervention.

        Steps that are given the same `bound` evaluate each basis once.
        """
        bound, readouts = {} if bound is None else bound, dict.fromkeys(readouts)
        head, results, count = self._head(), self.run(step, bound), len(step.interventions)
        if count > 1 and len(results) > len(step.copies.owners):  # the extra examples go last
            by_copy, rows = results.unflatten(0, (count, -1)), len(step.copies.owners) // count
            results = torch.cat([by_copy[:, :rows].flatten(0, 1), by_copy[:, rows:].flatten(0, 1)])
        if head is not None and all(readout.fuses_with(head, step.copies) for readout in readouts):
            reduced = {own: own.from_hidden(head, results, step.copies) for own in readouts}
        else:
            logits = self._logits_of(results)
            reduced = {own: own.from_logits(logits, step.copies) for own in readouts}
        parts = {own: x.to(self._device).chunk(count) for own, x in reduced.items()}
        return [{own: x[index] for own, x in parts.items()} for index in range(count)]

    def logits(self, indices: Ints, *interventions: Intervention) -> Tensor:
        """The logits at the labels, for one intervention after another."""
        step = self.prepare(self.batch(indices), interventions or [Intervention()], extras=False)
        return self._logits_of(self.run(step, {}))

    def run(self, step: PreparedStep, bound: BoundBases) -> Tensor:
        """The logits at the labels, or the head's input if the plan ends passes there."""
        bind_all((own.edit.subspace for one in step.passes for own in one.edits), bound)
        with overridden(self.float32_head):
            results = [one.run(bound) for one in step.passes]
        if step.order is not None:
            if results[0].ndim == 4:  # an output for each token, which is 0 at padding
                longest = max(result.shape[2] for result in results)
                results = [functional.pad(x, (0, 0, 0, longest - x.shape[2])) for x in results]
            results = [torch.cat(results, 1).index_select(1, step.order.to(results[0].device))]
        return results[0].flatten(0, 1)

    @cached_property
    def float32_head(self) -> dict[nn.Module, Override]:
        """What makes a 16-bit model give its logits in float32."""
        return float32_head(self.network, self.data.table)

    @cached_property
    def sees_padding(self) -> bool:
        """Whether only inputs of one length may share a pass."""
        return sees_padding(self.network, self.data)

    def _parts(self, examples: Ints, starts: Ints, copies: int) -> list[Ints]:
        """The places of the `examples` that run in each pass."""
        data = self.data
        if self.sees_padding:
            inputs = [data.bases] if self.cache else [data.bases, *data.sources.values()]
            return with_equal(starts, *(data.lengths[rows[examples]] for rows in inputs))
        if not self._groups_by_length:
            return [np.arange(len(examples))]
        lengths = data.lengths[data.bases[examples]] - starts
        copies_in_a_block = -(-copies // 2)  # on average
        return by_length(lengths * copies_in_a_block, pass_cost(self._device))

    def _logits_of(self, results: Tensor) -> Tensor:
        if (head := self._head()) is None:
            return results
        return float32_linear(results, head.weight, head.bias)

    def _head(self) -> nn.Linear | None:
        return self.cache.plan.head if self.cache else None

    def _starts(self, planned: Sequence[Locations], examples: Ints) -> Ints:
        """The token from which each base runs, in a pass that serves all of `planned`."""
        if self.cache and self.cache.prefixes:
            return self.data.starts(tuple(itertools.chain(*planned)), examples)
        return np.zeros_like(examples)

    def _longest(self, locations: Locations) -> int:
        """The most tokens that a base runs with, for an intervention at `locations`."""
        if locations not in self._longest_by_group:
            starts = self._starts([locations], np.arange(len(self.data)))
            lengths = self.data.lengths[self.data.bases] - starts
            self._longest_by_group[locations] = int(lengths.max())
        return self._longest_by_group[locations]

    @cached_property
    def _groups(self) -> dict[Locations, None]:
        return dict.fromkeys(self.cache.workload.groups if self.cache else ())

    @cached_property
    def _device(self) -> torch.device:
        return self.network.collator.device

    @cached_property
    def _groups_by_length(self) -> bool:
        """Whether examples of like length run together, where padding would cost more."""
        return bool(self.cache and self.cache.workload.pads_freely) and self._device.type == "cpu"
