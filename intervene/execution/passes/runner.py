"""One step: from a batch of examples to the model's output at their labels.

`prepare` does the host's half, which depends on the examples alone. `forward` does the device's
half, which depends on the interventions' parameters too.
"""

import itertools
import math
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
    groups_with_equal,
    in_batches,
    pass_cost,
    sees_padding,
)
from intervene.execution.memory import SHARED_TOKENS, bytes_per_token
from intervene.execution.passes.cache import ActivationCache
from intervene.execution.passes.float32_head import float32_head, float32_linear
from intervene.execution.passes.forward import CachedPass, PlainPass
from intervene.execution.passes.readouts import Outputs, read_logits
from intervene.hooks.monkeypatch import Override, overridden
from intervene.inputs.tables import has_images
from intervene.interventions.bases.basis import BoundBases, bind_all
from intervene.interventions.intervention import Intervention
from intervene.metrics.readouts import Readout
from intervene.sites import Locations
from intervene.utils.activations import Ints, on_device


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
        places_by_length: dict[int, list[int]] = {}
        for place, locations in enumerate(planned):
            places_by_length.setdefault(self._longest(locations), []).append(place)
        groups = []
        for length, places in self._merge_lengths(places_by_length, rows):
            copies_per_pass = max(1, self._shared_tokens // length // rows)
            by_depth = sorted(places, key=lambda place: depths[place])
            parts = np.array_split(by_depth, math.ceil(len(places) / copies_per_pass))
            groups += [part.tolist() for part in parts]
        return groups

    def capacity(self, intervention: Intervention) -> int:
        """About how many rows one pass can take with `intervention`."""
        if self.cache is None:
            return 0
        return self._shared_tokens // self._longest(self.planned(intervention.locations))

    def planned(self, locations: Locations) -> Locations:
        """The group of locations that the cache serves `locations` from. The latest costs least."""
        if self.cache is None or locations in self._groups:
            return locations
        covering = [group for group in self._groups if set(locations) <= set(group)]
        if covering:
            return covering[-1]
        raise InputError(f"The executor was not opened for an intervention at {locations}.")

    def prepare(
        self, examples: ExampleBatch, interventions: Sequence[Intervention], *, extras: bool = True
    ) -> PreparedStep:
        """The host's half of a step. `interventions` are one of `groups`, or a part in order.

        Args:
            extras: Whether the extra examples run too, which score other answers than the label.
        """
        batch = examples.with_extras() if extras else examples
        planned = [self.planned(intervention.locations) for intervention in interventions]
        starts = self._starts(planned, batch.indices)
        parts = self._parts(batch.indices, starts, len(planned))
        most_rows = max(self.batch_size, len(examples))
        if len(batch) > most_rows:
            parts = in_batches(parts, most_rows)
        passes: list[PlainPass | CachedPass] = []
        for part in parts:
            rows = batch.select(part)
            if self.cache:
                passes.append(CachedPass(self.cache, rows, starts[part], interventions, planned))
            else:
                passes.append(PlainPass(self.network, rows, *interventions))
        order = None
        if len(parts) > 1:
            places = np.concatenate(parts)
            owners = np.repeat(places, self.data.labels.counts[batch.indices[places]])
            order = on_device(owners.argsort(kind="stable"), self._device)
        copies = examples.select(np.tile(np.arange(len(examples)), len(planned)))
        return PreparedStep(examples, copies, interventions, passes, order)

    def forward(
        self, step: PreparedStep, readouts: Iterable[Readout], bound: BoundBases | None = None
    ) -> list[Outputs]:
        """The device's half of a step: each of `readouts`, for each intervention.

        Steps that are given the same `bound` evaluate each basis once.
        """
        readouts = list(dict.fromkeys(readouts))
        results = self.run(step, {} if bound is None else bound)
        copies, copy_count = step.copies, len(step.interventions)
        if copy_count > 1 and len(results) > len(copies.owners):
            # A readout expects the rows of all extra examples after those of all the others.
            by_copy = results.unflatten(0, (copy_count, -1))
            label_rows = len(copies.owners) // copy_count
            main, extra = by_copy[:, :label_rows], by_copy[:, label_rows:]
            results = torch.cat([main.flatten(0, 1), extra.flatten(0, 1)])
        head = self._head()
        if head is not None and all(readout.fuses_with(head, copies) for readout in readouts):
            of_all_copies = {
                readout: readout.from_hidden(head, results, copies).to(self._device)
                for readout in readouts
            }
        else:
            of_all_copies = read_logits(readouts, self._logits_of(results), copies)
        outputs: list[Outputs] = [{} for _ in step.interventions]
        for readout, values in of_all_copies.items():
            for output, part in zip(outputs, values.chunk(copy_count), strict=True):
                output[readout] = part
        return outputs

    def logits(self, indices: Ints, *interventions: Intervention) -> Tensor:
        """The logits at the labels, for one intervention after another."""
        step = self.prepare(self.batch(indices), interventions or [Intervention()], extras=False)
        return self._logits_of(self.run(step, {}))

    def run(self, step: PreparedStep, bound: BoundBases) -> Tensor:
        """The logits at the labels, or the head's input if the plan ends passes there."""
        edits = itertools.chain.from_iterable(one_pass.edits for one_pass in step.passes)
        bind_all((edit_rows.edit.subspace for edit_rows in edits), bound)
        with overridden(self.float32_head):
            results = [one_pass.run(bound) for one_pass in step.passes]
        if step.order is None:
            return results[0].flatten(0, 1)
        if results[0].ndim == 4:
            # The model gives an output for each token, which is 0 at padding.
            longest = max(result.shape[2] for result in results)
            results = [
                functional.pad(result, (0, 0, 0, longest - result.shape[2])) for result in results
            ]
        joined = torch.cat(results, dim=1)
        return joined.index_select(1, step.order.to(joined.device)).flatten(0, 1)

    @cached_property
    def float32_head(self) -> dict[nn.Module, Override]:
        """What makes a 16-bit model give its logits in float32."""
        return float32_head(self.network, self.data.table)

    @cached_property
    def sees_padding(self) -> bool:
        """Whether only inputs of one length may share a pass."""
        return sees_padding(self.network, self.data)

    def _merge_lengths(
        self, places_by_length: dict[int, list[int]], rows: int
    ) -> list[tuple[int, list[int]]]:
        """Let interventions join a longer pass, where the padding costs less than another pass.

        Returns:
            The length of each remaining pass, with the places of its interventions.
        """
        merged: list[tuple[int, list[int]]] = []
        for length, places in sorted(places_by_length.items(), reverse=True):
            if merged:
                longer, members = merged[-1]
                has_room = (len(members) + len(places)) * rows * longer <= self._shared_tokens
                # On average, a copy goes through half of the blocks.
                wasted_tokens = len(places) * rows * (longer - length) / 2
                if has_room and wasted_tokens <= self._pass_cost:
                    members.extend(places)
                    continue
            merged.append((length, places))
        return merged

    def _parts(self, examples: Ints, starts: Ints, copies: int) -> list[Ints]:
        """The places of the `examples` that run in each pass."""
        data = self.data
        if self.sees_padding:
            inputs = [data.bases] if self.cache else [data.bases, *data.sources.values()]
            return groups_with_equal(starts, *(data.lengths[rows[examples]] for rows in inputs))
        if starts.any() and not starts.all() and has_images(data.table):
            # A model that lets an image's tokens see one another does not expect a cache with them.
            return groups_with_equal(starts == 0)
        if not self._groups_by_length:
            return [np.arange(len(examples))]
        lengths = data.lengths[data.bases[examples]] - starts
        # On average, half of the copies go through a block.
        copies_in_a_block = math.ceil(copies / 2)
        return by_length(lengths * copies_in_a_block, self._pass_cost)

    def _logits_of(self, results: Tensor) -> Tensor:
        head = self._head()
        if head is None:
            return results
        return float32_linear(results, head.weight, head.bias)

    def _head(self) -> nn.Linear | None:
        """The output head, if passes end before it."""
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
    def _shared_tokens(self) -> int:
        """The most in a shared pass. If every pass fetches the weights, the budget decides."""
        if self.cache is None or not self.network.fetches_weights:
            return SHARED_TOKENS
        memory = self.cache.workload.memory
        room = memory.limit(self._device) - memory.used.get(self._device, 0)
        per_token = bytes_per_token(self.network).total() or math.inf
        return max(SHARED_TOKENS, int(min(room, 1e15) / per_token))

    @cached_property
    def _pass_cost(self) -> int:
        return pass_cost(self.network)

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
