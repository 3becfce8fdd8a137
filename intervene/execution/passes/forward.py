"""One call of the model on some examples, in full or from the cache.

Making a pass is the host's work, which depends on the examples alone. Its `run` is the device's,
and gives `[interventions, label tokens, ...]`: the logits, or the head's input if passes end there.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from intervene.architectures import HookPoint
from intervene.architectures.network import Network
from intervene.data.example_batch import ExampleBatch
from intervene.execution.batching.edit_rows import EditRows, edits_in
from intervene.execution.batching.graph_capture import NEEDS_STACKED_SWAPS
from intervene.execution.batching.label_positions import LabelPositions
from intervene.execution.batching.uploads import Uploads
from intervene.execution.passes.cache import ActivationCache
from intervene.execution.passes.stacked_swaps import StackedSwap, can_stack, stack_swaps
from intervene.execution.shortcuts.plan import PassInfo
from intervene.execution.storage.poison import require_unpoisoned
from intervene.execution.storage.resume import BatchCopy
from intervene.hooks.containers import logits_of
from intervene.hooks.core import Hook, forward
from intervene.hooks.monkeypatch import overridden
from intervene.hooks.run import apply, run
from intervene.inputs import Inputs
from intervene.interventions.bases.basis import BoundBases, bind_all
from intervene.interventions.intervention import Intervention
from intervene.sites import Location, Locations
from intervene.utils.activations import Bools, Ints


class PlainPass:
    """Runs the sources and the bases in full, by the same code as a user's own call."""

    def __init__(self, network: Network, batch: ExampleBatch, intervention: Intervention) -> None:
        self.edits, self._network, table = edits_in(intervention, batch), network, batch.data.table
        self._sources: dict[Location, Inputs] = {}
        batches: dict[bytes, Inputs] = {}  # variables with the same sources share one run
        for location, rows, used in _source_rows(batch, self.edits):
            if (key := rows.tobytes()) not in batches:
                batches[key] = table.batch(np.where(used, rows, rows[used.argmax()]))
            self._sources[location] = batches[key]
        self._inputs = table.batch(batch.data.bases[batch.indices])
        layout, uploads = self._inputs.layout, Uploads(batch.device)
        self._labels = LabelPositions(network.architecture, batch, layout, uploads)

    def run(self, bound: BoundBases) -> Tensor:
        """The output at the labels, with the bases' parameters as in `bound`."""
        edits, subspaces = [], bind_all((own.edit.subspace for own in self.edits), bound)
        for own, subspace in zip(self.edits, subspaces, strict=True):
            changes: dict[str, Any] = {"subspace": subspace, "rows": _unless_all(own.rows)}
            if own.location in self._sources:
                changes["source"] = self._sources[own.location]
            edits.append(own.edit._with(**changes))
        output, _ = run(self._network, self._inputs, edits)
        return self._labels.select(logits_of(output))[None]


class CachedPass:
    """Runs a copy of the batch for each intervention, from the cache and as its plan says.

    Args:
        starts: The token from which each base runs.
        planned: For each intervention, the group of locations that the cache serves it from.
    """

    def __init__(
        self,
        cache: ActivationCache,
        batch: ExampleBatch,
        starts: Ints,
        interventions: Sequence[Intervention],
        planned: Sequence[Locations],
    ) -> None:
        plan, workload, data = cache.plan, cache.workload, batch.data
        self._cache, self._planned, self._device = cache, tuple(planned), batch.device
        self._copies = [edits_in(intervention, batch) for intervention in interventions]
        self.edits = [own for edits in self._copies for own in edits]
        self._is_stacked = bool(self.edits) and all(can_stack(cache, own) for own in self.edits)

        rows, uploads = data.bases[batch.indices], Uploads(batch.device)
        bucketed = self._is_stacked and workload.pads_freely and batch.device.type != "cpu"
        self._inputs = cache.inputs(rows, starts, uploads, bucketed=bucketed)
        layout, self._uploads = self._inputs.layout, uploads
        self._labels = LabelPositions(workload.network.architecture, batch, layout, uploads)
        resumes = [own for group in planned if (own := plan.resume_points.get(group))]
        self._resumed = [
            (at, cache.base(at, rows, starts, layout.length, uploads)) for at in resumes
        ]

        last_block = None
        if cache.prefixes and resumes[0].blocks[-1] not in resumes[0].skipped:
            last_block = resumes[0].blocks[-1]
        points = frozenset().union(*map(workload.points_of, planned))
        lengths, ends = data.lengths[rows] - starts, data.ends[batch.indices] - starts
        info = PassInfo(
            points,
            last_block,
            layout.length or 1,
            lengths,
            ends,
            True,
            uploads,
            rows,
            layout,
            self.edits,
        )
        self._shortcut_hooks = plan.hooks_for(info)

        self._swaps: Sequence[StackedSwap] = ()
        if self._is_stacked:
            self._swaps = stack_swaps(cache, batch, layout, self._copies, uploads)
        self._sources = {
            location: cache.source(location.site, source_rows, used)
            for location, source_rows, used in _source_rows(
                batch, [] if self._swaps else self.edits
            )
        }

    def run(self, bound: BoundBases) -> Tensor:
        """The output at the labels, with the bases' parameters as in `bound`."""
        graphs = self._cache.plan.graphs if torch.is_grad_enabled() else None
        if not self._is_stacked:
            if graphs and self.edits and not graphs.problem:
                graphs.stop(NEEDS_STACKED_SWAPS)
            return self._forward([self._edit_hooks(edits, bound) for edits in self._copies], [])
        directions = [swap.directions(bound) for swap in self._swaps]
        rotated = [own for own in directions if own is not None]
        if graphs and len(rotated) == len(directions):
            hooked = tuple(hook.point for hook in self._shortcut_hooks)
            form = self._planned, hooked, tuple(swap.form for swap in self._swaps)
            return graphs.run(form, self._uploads, self._stacked_forward, rotated)
        return self._stacked_forward(directions)

    def _stacked_forward(self, directions: Sequence[Tensor | None]) -> Tensor:
        """The pass as a function of `directions` and the uploaded indices, and of nothing else."""
        pairs = zip(self._swaps, directions, strict=True)
        hooks = [Hook(swap.point, partial(swap.apply, own)) for swap, own in pairs]
        return self._forward([[] for _ in self._copies], hooks)

    def _edit_hooks(self, edits: Sequence[EditRows], bound: BoundBases) -> list[Hook]:
        hooks, subspaces = [], bind_all((own.edit.subspace for own in edits), bound)
        for (edit, location, _, rows), subspace in zip(edits, subspaces, strict=True):
            point, source = self._cache.workload.points[edit.site], self._sources.get(location)
            arguments = edit, subspace, source, point.view, self._inputs.layout, _unless_all(rows)
            hooks.append(Hook(point, partial(apply, *arguments)))
        return hooks

    def _forward(self, by_copy: Sequence[list[Hook]], on_all_copies: list[Hook]) -> Tensor:
        plan, network, count = self._cache.plan, self._cache.workload.network, len(by_copy)
        inputs = self._inputs.on(self._device)
        if plan.full_mask and (length := inputs.layout.length):
            mask = plan.full_mask(inputs.kwargs["attention_mask"], length)
            inputs = replace(inputs, kwargs={**inputs.kwargs, "attention_mask": mask})
        at_labels: list[Tensor] = []

        def trim(hidden: Tensor) -> Tensor:
            copies = hidden.reshape(count, -1, hidden.shape[-1])
            at_labels.append(copies.index_select(1, self._labels.index(hidden)))
            return at_labels[0].flatten(0, 1)[None]

        hooks, last_hooks = by_copy[0], [*on_all_copies, *self._shortcut_hooks]
        if plan.trims_head:
            # The head's input is cut down, not the model's, so that a soft cap after it still runs.
            head = cast(nn.Module, network.architecture.language_head)
            last_hooks.append(Hook(HookPoint(head, "input"), trim))
        with contextlib.ExitStack() as stack:
            stack.enter_context(overridden(plan.overrides))
            if plan.join and count > 1:
                pairs = zip(self._resumed, by_copy, strict=True)
                copies = [BatchCopy(resume, read(), own) for (resume, read), own in pairs]
                inputs, hooks = stack.enter_context(plan.join(inputs, copies))
            elif self._resumed:
                ((resume, read),) = self._resumed
                hooks = [stack.enter_context(resume.skipping(inputs.layout, read())), *hooks]
            stop_early = plan.head is not None
            output = forward(network.net, inputs, hooks + last_hooks, stop_early=stop_early)
        if stop_early:
            return require_unpoisoned(at_labels[0])
        logits = require_unpoisoned(logits_of(output))
        if at_labels:
            return torch.unflatten(logits[0], 0, (count, -1))
        return torch.stack([self._labels.select(own) for own in logits.chunk(count)])


def _source_rows(
    batch: ExampleBatch, edits: Iterable[EditRows]
) -> Iterator[tuple[Location, Ints, Bools]]:
    """Each location that `edits` read, with every example's source there and whether it has one."""
    for location in dict.fromkeys(own.location for own in edits):
        if location.variable is not None:
            rows = batch.data.sources[location.variable][batch.indices]
            yield location, rows, rows >= 0


def _unless_all(rows: Bools) -> Bools | None:
    return None if rows.all() else rows
