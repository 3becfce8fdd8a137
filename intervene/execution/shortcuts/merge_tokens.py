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

from intervene.architectures import HookPoint
from intervene.execution.batching.edit_rows import EditRows
from intervene.execution.batching.token_subsets import Span, once_for_each_id
from intervene.execution.batching.uploads import Uploads
from intervene.execution.shortcuts.base import Shortcut, unknown_code
from intervene.execution.shortcuts.plan import ExecutionPlan, PassInfo
from intervene.execution.shortcuts.workload import Workload
from intervene.hooks.core import Hook
from intervene.inputs import Layout
from intervene.inputs.tables import has_images
from intervene.inputs.tokens import TokenRow
from intervene.utils.activations import Ints, length_mask

# Gathering and scattering the tokens pays only if it spares at least this share of them.
_LEAST_SAVING = 0.25


class MergeTokens(Shortcut):
    """Assumes that a token's activations depend only on the tokens and the edits up to it."""

    name = "merge_tokens"
    summary = "an edited beginning that the rows of a batch share runs once"
    requires = ("skip_upstream",)

    def saves_work(self, workload: Workload, plan: ExecutionPlan) -> bool:
        network, table = workload.network, workload.tokens
        if plan.prefixes or plan.join or workload.shared or not table or has_images(table):
            return False
        if any(location.variable is not None for group in workload.groups for location in group):
            return False  # Sources differ from row to row.
        # A GPU's step is bound by its launches, and this adds some.
        is_on_cpu = network.collator.device.type == "cpu"
        if not (is_on_cpu and network.architecture.is_causal and plan.blocks(workload.groups)):
            return False
        rows = [table.rows[row] for row in workload.data.bases[:32]]
        no_marks = np.zeros((len(rows), int(workload.data.lengths.max()), 0), dtype=np.int64)
        ids = token_ids(rows, no_marks)
        distinct_tokens = ids.max() + 1
        return bool(distinct_tokens < (1 - _LEAST_SAVING) * (ids >= 0).sum())

    def objection(self, workload: Workload) -> str | None:
        return unknown_code(workload.network)

    def variants(self, workload: Workload, plan: ExecutionPlan) -> list[ExecutionPlan]:
        architecture = workload.network.architecture
        blocks = list(plan.blocks(workload.groups))
        table_rows = workload.tokens.rows if workload.tokens else []
        spans_of = functools.cache(architecture.tokenwise_spans)
        projections_of = functools.cache(architecture.attention_projections)
        skipped = {block for resume in plan.resume_points.values() for block in resume.skipped}

        def hooks(info: PassInfo) -> list[Hook]:
            last = architecture.last_block_of(info.points)
            if info.gives_output:
                running = [block for block in blocks if block not in skipped]
            else:
                # The pass ends somewhere in the last block that it reads.
                running = blocks[: blocks.index(last)] if last in blocks else []
            spans_by_block = {}
            projections = []
            for block in running:
                spans = spans_of(block, info.points)
                if spans:
                    spans_by_block[block] = spans
                    projections += projections_of(block)
            rows = [table_rows[row] for row in info.rows]
            ids = token_ids(rows, _edit_marks(info.edits, info.layout, info.width))
            in_last_block = []
            if plan.trims_head and last in blocks[:-1] and blocks[-1] in spans_by_block:
                # After the last attention, only tokens that lead to a label matter.
                used_ids = np.where(length_mask(info.first_used, info.width), -1, ids)
                last_spans = spans_by_block.pop(blocks[-1])
                in_last_block = _merging_hooks(last_spans, used_ids, info.uploads)
            other_spans = [
                (HookPoint(linear, "input"), HookPoint(linear, "output")) for linear in projections
            ]
            other_spans += itertools.chain.from_iterable(spans_by_block.values())
            return in_last_block + _merging_hooks(other_spans, ids, info.uploads)

        return [replace(plan, hooks=(*plan.hooks, hooks))]


def token_ids(rows: Sequence[TokenRow], marks: Ints) -> Ints:
    """`[rows, tokens]`: one number for tokens that agree, as all before them do. Padding is -1.

    Args:
        marks: `[rows, tokens, any]`: what else must agree.
    """
    ids = np.full(marks.shape[:2], -1)
    id_of: dict[Hashable, int] = {}
    for row_number, row in enumerate(rows):
        # The marks go on into the padding, where the fields end.
        fields_by_token = zip(*row.fields.values(), strict=False)
        tokens = zip(fields_by_token, marks[row_number].tolist(), strict=False)
        token_id = -1
        for place, (fields, token_marks) in enumerate(tokens):
            # The id of the token before stands for all earlier tokens.
            key = token_id, *fields, *token_marks
            token_id = id_of.setdefault(key, len(id_of))
            ids[row_number, place] = token_id
    return ids


def _edit_marks(edits: Sequence[EditRows], layout: Layout, width: int) -> Ints:
    """`[rows, tokens, edits]`: 0 where an edit does not act, and equal where it acts alike."""
    marks = np.zeros((layout.size, width, len(edits)), dtype=np.int64)
    for number, (edit, _, _, is_edited) in enumerate(edits):
        columns, counts = layout.select(edit.site.token, width, is_edited, edit._edits_answers)
        rows, places = length_mask(counts, columns.shape[1]).nonzero()
        marks[rows, columns[rows, places], number] = 1 if edit._is_alike_in_all_rows else 1 + rows
    return marks


def _merging_hooks(spans: Sequence[Span], ids: Ints, uploads: Uploads) -> list[Hook]:
    """Hooks that run each span on one token of each id, or none if that would save too little."""
    distinct_tokens = len(np.unique(ids[ids >= 0]))
    if distinct_tokens > (1 - _LEAST_SAVING) * ids.size:
        return []
    return once_for_each_id(spans, ids, uploads)
