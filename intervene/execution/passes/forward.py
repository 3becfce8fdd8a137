"""One call of the model on some examples, in full or from the cache.

Making a pass is the host's work, which depends on the examples alone. Its `run` is the device's,
and gives `[interventions, label tokens, ...]`: the logits, or the head's input if passes end there.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from intervene.architectures.network import Network
from intervene.data.example_batch import ExampleBatch
from intervene.execution.batching.edit_rows import EditRows, edits_in, filled_sources
from intervene.execution.batching.graph_capture import NEEDS_STACKED_SWAPS
from intervene.execution.batching.label_positions import LabelPositions
from intervene.execution.batching.uploads import Uploads
from intervene.execution.passes.cache import ActivationCache
from intervene.execution.passes.label_output import LabelOutput
from intervene.execution.passes.stacked_swaps import StackedSwap, can_stack, stack_swaps
from intervene.execution.shortcuts.plan import PassInfo
from intervene.execution.storage.poison import require_unpoisoned
from intervene.execution.storage.resume import BatchCopy
from intervene.hooks.containers import logits_of
from intervene.hooks.core import Hook, forward
from intervene.hooks.monkeypatch import overridden
from intervene.hooks.run import edit_hook, run
from intervene.inputs import Inputs
from intervene.interventions.bases.basis import BoundBases, bind_all
from intervene.interventions.edit import Edit
from intervene.interventions.intervention import Intervention
from intervene.sites import AnyLocation, Locations, Site
from intervene.utils.activations import Activations, Bools, Ints


class PlainPass:
    """Runs the sources and the bases in full, by the same code as a user's own call."""

    def __init__(self, network: Network, batch: ExampleBatch, intervention: Intervention) -> None:
        self.edits = edits_in(intervention, batch)
        self._network = network
        table = batch.data.table
        self._sources: dict[AnyLocation, Inputs] = {}
        # Variables with the same sources get the same object, so that they share one run.
        inputs_by_rows: dict[bytes, Inputs] = {}
        for location, rows, has_source in _source_rows(batch, self.edits):
            key = rows.tobytes()
            if key not in inputs_by_rows:
                inputs_by_rows[key] = table.batch(filled_sources(rows, has_source))
            self._sources[location] = inputs_by_rows[key]
        self._inputs = table.batch(batch.data.bases[batch.indices])
        uploads = Uploads(batch.device)
        self._labels = LabelPositions(network.architecture, batch, self._inputs.layout, uploads)

    def run(self, bound: BoundBases) -> Tensor:
        """The output at the labels, with the bases' parameters as in `bound`."""
        output, _ = run(self._network, self._inputs, self._for_a_call(bound))
        return self._labels.select(logits_of(output))[None]

    def read(self, sites: Sequence[Site], bound: BoundBases) -> list[Activations]:
        """The edited activations at `sites`, from a pass that goes no further than it must."""
        edits = self._for_a_call(bound)
        return run(self._network, self._inputs, edits, sites, stop_early=True)[1]

    def _for_a_call(self, bound: BoundBases) -> list[Edit]:
        subspaces = bind_all((edit_rows.edit.subspace for edit_rows in self.edits), bound)
        edits = []
        for (edit, location, _, rows), subspace in zip(self.edits, subspaces, strict=True):
            changes: dict[str, Any] = {"subspace": subspace, "rows": _unless_all(rows)}
            if location in self._sources:
                changes["source"] = self._sources[location]
            edits.append(edit._with(**changes))
        return edits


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
        plan, workload = cache.plan, cache.workload
        data = batch.data
        self._cache = cache
        self._planned = tuple(planned)
        self._device = batch.device
        self._edits_by_copy = [edits_in(intervention, batch) for intervention in interventions]
        self.edits = [edit for edits in self._edits_by_copy for edit in edits]
        self._is_stacked = bool(self.edits) and all(can_stack(cache, edit) for edit in self.edits)

        rows = data.bases[batch.indices]
        self._uploads = uploads = Uploads(batch.device)
        bucketed = self._is_stacked and workload.pads_freely and batch.device.type != "cpu"
        self._inputs = cache.inputs(rows, starts, uploads, bucketed=bucketed)
        layout = self._inputs.layout
        self._labels = LabelPositions(workload.network.architecture, batch, layout, uploads)
        resumes = [plan.resume_points[group] for group in planned if group in plan.resume_points]
        # Each copy has its resume point, and a function that reads the cached activation there.
        self._resumed = [
            (resume, cache.base(resume, rows, starts, layout.length, uploads)) for resume in resumes
        ]

        last_block = None
        if cache.prefixes and resumes[0].blocks[-1] not in resumes[0].skipped:
            last_block = resumes[0].blocks[-1]
        info = PassInfo(
            points=frozenset(point for group in planned for point in workload.points_of(group)),
            last_block=last_block,
            width=layout.length or 1,
            lengths=data.lengths[rows] - starts,
            first_used=data.ends[batch.indices] - starts,
            gives_output=True,
            uploads=uploads,
            rows=rows,
            layout=layout,
            edits=self.edits,
        )
        self._shortcut_hooks = plan.hooks_for(info)

        self._swaps: Sequence[StackedSwap] = ()
        self._sources: dict[AnyLocation, Activations] = {}
        if self._is_stacked:
            self._swaps = stack_swaps(cache, batch, layout, self._edits_by_copy, uploads)
        else:
            for location, source_rows, has_source in _source_rows(batch, self.edits):
                self._sources[location] = cache.source(
                    location.source_site, source_rows, has_source
                )

    def run(self, bound: BoundBases) -> Tensor:
        """The output at the labels, with the bases' parameters as in `bound`."""
        graphs = self._cache.plan.graphs if torch.is_grad_enabled() else None
        if not self._is_stacked:
            if graphs and self.edits and not graphs.problem:
                graphs.stop(NEEDS_STACKED_SWAPS)
            hooks_by_copy = [self._edit_hooks(edits, bound) for edits in self._edits_by_copy]
            return self._forward(hooks_by_copy, [])
        directions = [swap.directions(bound) for swap in self._swaps]
        rotations = [tensor for tensor in directions if tensor is not None]
        if graphs and len(rotations) == len(directions):
            hooked_points = tuple(hook.point for hook in self._shortcut_hooks)
            form = self._planned, hooked_points, tuple(swap.form for swap in self._swaps)
            return graphs.run(form, self._uploads, self._stacked_forward, rotations)
        return self._stacked_forward(directions)

    def _stacked_forward(self, directions: Sequence[Tensor | None]) -> Tensor:
        """The pass as a function of `directions` and the uploaded indices, and of nothing else."""
        hooks = [
            Hook(swap.point, partial(swap.apply, swap_directions), tokens=swap.tokens)
            for swap, swap_directions in zip(self._swaps, directions, strict=True)
        ]
        return self._forward([[] for _ in self._edits_by_copy], hooks)

    def _edit_hooks(self, edits: Sequence[EditRows], bound: BoundBases) -> list[Hook]:
        subspaces = bind_all((edit_rows.edit.subspace for edit_rows in edits), bound)
        layout = self._inputs.layout
        hooks = []
        for (edit, location, _, rows), subspace in zip(edits, subspaces, strict=True):
            point = self._cache.workload.points[edit.site]
            source = self._sources.get(location)
            hooks.append(edit_hook(point, edit, subspace, source, layout, _unless_all(rows)))
        return hooks

    def _forward(self, hooks_by_copy: Sequence[list[Hook]], on_all_copies: list[Hook]) -> Tensor:
        plan = self._cache.plan
        network = self._cache.workload.network
        inputs = self._inputs.on(self._device)
        if plan.full_mask and inputs.layout.length:
            mask = plan.full_mask(inputs.kwargs["attention_mask"], inputs.layout.length)
            inputs = replace(inputs, kwargs={**inputs.kwargs, "attention_mask": mask})
        trimmed_head = network.architecture.language_head if plan.trims_head else None
        at_labels = LabelOutput(self._labels, trimmed_head, copies=len(hooks_by_copy))
        ends_before_head = plan.head is not None

        hooks = hooks_by_copy[0]
        with contextlib.ExitStack() as stack:
            stack.enter_context(overridden(plan.overrides))
            if plan.join and len(hooks_by_copy) > 1:
                copies = [
                    BatchCopy(resume, read(), copy_hooks)
                    for (resume, read), copy_hooks in zip(self._resumed, hooks_by_copy, strict=True)
                ]
                inputs, hooks = stack.enter_context(plan.join(inputs, copies))
            elif self._resumed:
                ((resume, read),) = self._resumed
                resume_hook = stack.enter_context(resume.skipping(inputs.layout, read()))
                hooks = [resume_hook, *hooks]
            hooks = [*hooks, *on_all_copies, *self._shortcut_hooks, *at_labels.hooks()]
            output = forward(network.net, inputs, hooks, stop_early=ends_before_head)
        if ends_before_head:
            return require_unpoisoned(at_labels.head_input)
        return at_labels.select(require_unpoisoned(logits_of(output)))


def _source_rows(
    batch: ExampleBatch, edits: Iterable[EditRows]
) -> Iterator[tuple[AnyLocation, Ints, Bools]]:
    """Each location that `edits` read, with every example's source there and whether it has one."""
    for location in dict.fromkeys(edit.location for edit in edits):
        if location.variable is not None:
            rows = batch.data.sources[location.variable][batch.indices]
            yield location, rows, rows >= 0


def _unless_all(rows: Bools) -> Bools | None:
    return None if rows.all() else rows
