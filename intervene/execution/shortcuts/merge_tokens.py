"""Running a beginning that the rows of a batch share only once, although an edit lies inside it.

ReFT edits the first tokens of a prompt, so their keys and values change at every step and cannot be
cached. But within a batch, the tokens of a shared system prompt have the same activations in every
row. The MLPs and the attention's projections take one copy of them.
"""

import functools
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from intervene.architectures import HookPoint
from intervene.execution.batching.edit_rows import EditRows
from intervene.execution.batching.uploads import Uploads
from intervene.execution.shortcuts.base import Shortcut, unknown_code
from intervene.execution.shortcuts.plan import ExecutionPlan, PassInfo
from intervene.execution.shortcuts.workload import Workload
from intervene.hooks.core import Hook
from intervene.inputs import Layout
from intervene.inputs.tokens import TokenRow
from intervene.utils.activations import Ints, length_mask

_LEAST_SAVING = 0.25  # the share of the tokens that pays for gathering and scattering them


class MergeTokens(Shortcut):
    """Assumes that a token's activations depend only on the tokens and the edits up to it."""

    name = "merge_tokens"
    summary = "an edited beginning that the rows of a batch share runs once"
    requires = ("skip_upstream",)

    def saves_work(self, workload: Workload, plan: ExecutionPlan) -> bool:
        network, table = workload.network, workload.tokens
        if plan.prefixes or plan.join or workload.shared or not table:
            return False
        if any(location.variable is not None for group in workload.groups for location in group):
            return False  # sources differ from row to row
        # A GPU's step is bound by its launches, and this adds some.
        is_on_cpu = network.collator.device.type == "cpu"
        if not (is_on_cpu and network.architecture.is_causal and plan.blocks(workload.groups)):
            return False
        rows = [table.rows[row] for row in workload.data.bases[:32]]
        ids = token_ids(rows, np.zeros((len(rows), int(workload.data.lengths.max()), 0), int))
        return bool(ids.max() + 1 < (1 - _LEAST_SAVING) * (ids >= 0).sum())

    def objection(self, workload: Workload) -> str | None:
        return unknown_code(workload)

    def variants(self, workload: Workload, plan: ExecutionPlan) -> list[ExecutionPlan]:
        architecture, blocks = workload.network.architecture, list(plan.blocks(workload.groups))
        table_rows = workload.tokens.rows if workload.tokens else []
        spans_of = functools.cache(architecture.tokenwise_spans)
        projections_of = functools.cache(architecture.attention_projections)
        skipped = {block for resume in plan.resume_points.values() for block in resume.skipped}

        def hooks(info: PassInfo) -> list[Hook]:
            last = architecture.last_block_of(info.points)
            running = [block for block in blocks if block not in skipped]
            if not info.gives_output:  # the pass ends somewhere in the last block that it reads
                running = blocks[: blocks.index(last)] if last in blocks else []
            spans = {block: own for block in running if (own := spans_of(block, info.points))}
            before_attention = [
                (HookPoint(linear, "input"), HookPoint(linear, "output"))
                for block in spans
                for linear in projections_of(block)
            ]
            rows = [table_rows[row] for row in info.rows]
            ids = token_ids(rows, _edit_marks(info.edits, info.layout, info.width))
            found = []
            if plan.trims_head and last in blocks[:-1] and blocks[-1] in spans:
                # After the last attention, only tokens that lead to a label matter.
                used = np.where(length_mask(info.first_used, info.width), -1, ids)
                found = _once_for_each(spans.pop(blocks[-1]), used, info.uploads)
            others = [*before_attention, *itertools.chain(*spans.values())]
            return found + _once_for_each(others, ids, info.uploads)

        return [replace(plan, hooks=(*plan.hooks, hooks))]


def token_ids(rows: Sequence[TokenRow], marks: Ints) -> Ints:
    """`[rows, tokens]`: one number for tokens that agree, as all before them do. Padding is -1.

    Args:
        marks: `[rows, tokens, any]`: what else must agree.
    """
    ids, known = np.full(marks.shape[:2], -1), dict[Hashable, int]()
    for at, row in enumerate(rows):
        number = -1
        for place, token in enumerate(zip(*row.fields.values(), marks[at].tolist(), strict=False)):
            key = number, *token[:-1], *token[-1]
            ids[at, place] = number = known.setdefault(key, len(known))
    return ids


def _edit_marks(edits: Sequence[EditRows], layout: Layout, width: int) -> Ints:
    """`[rows, tokens, edits]`: 0 where an edit does not act, and equal where it acts alike."""
    marks = np.zeros((layout.size, width, len(edits)), dtype=np.int64)
    for at, (edit, _, _, acts) in enumerate(edits):
        columns, counts = layout.select(edit.site.token, width, acts, edit._edits_answers)
        rows, places = length_mask(counts, columns.shape[1]).nonzero()
        marks[rows, columns[rows, places], at] = 1 if edit._is_alike_in_all_rows else 1 + rows
    return marks


def _once_for_each(
    spans: Sequence[tuple[HookPoint, HookPoint]], ids: Ints, uploads: Uploads
) -> list[Hook]:
    """Hooks that take one token of each id through each span, and give the others its result."""
    found, firsts = np.unique(ids, return_index=True)
    found, firsts = found[found >= 0], firsts[found >= 0]
    if len(firsts) > (1 - _LEAST_SAVING) * ids.size:
        return []
    # A token of -1 is never used, so any finite result will do for it.
    kept, spread = uploads.add(firsts), uploads.add(np.searchsorted(found, ids.ravel()))
    shapes: list[tuple[int, ...]] = []

    def gather(x: Tensor) -> Tensor:
        shapes.append(x.shape[:-1])
        return x.flatten(0, -2).index_select(0, kept.on(x.device))[(None,) * (x.ndim - 2)]

    def scatter(y: Tensor) -> Tensor:
        return y.flatten(0, -2).index_select(0, spread.on(y.device)).view(*shapes.pop(), -1)

    return [hook for start, end in spans for hook in (Hook(start, gather), Hook(end, scatter))]
