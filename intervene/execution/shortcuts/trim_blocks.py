"""Running the end of a block on only those tokens whose result is used."""

import functools
from dataclasses import replace

from intervene.execution.batching.token_subsets import only_on
from intervene.execution.shortcuts.base import Shortcut
from intervene.execution.shortcuts.plan import ExecutionPlan, PassInfo
from intervene.execution.shortcuts.workload import Workload
from intervene.hooks.core import Hook
from intervene.utils.activations import length_mask


class TrimBlocks(Shortcut):
    """Assumes that after its attention, a block treats each token apart."""

    name = "trim_blocks"
    summary = "the last block that runs skips the tokens whose result is unused"
    requires = ("reuse_prefix",)

    def saves_work(self, workload: Workload, plan: ExecutionPlan) -> bool:
        last_block = plan.blocks(workload.groups)[-1]
        return bool(workload.network.architecture.tokenwise_spans(last_block))

    def variants(self, workload: Workload, plan: ExecutionPlan) -> list[ExecutionPlan]:
        spans_of = functools.cache(workload.network.architecture.tokenwise_spans)

        def hooks(info: PassInfo) -> list[Hook]:
            if info.last_block is None:
                return []
            width = info.width
            wanted = length_mask(info.lengths, width) & ~length_mask(info.first_used, width)
            return only_on(spans_of(info.last_block, info.points), wanted, info.uploads)

        first_span, _ = spans_of(plan.blocks(workload.groups)[-1])
        after_attention, _ = first_span
        return [replace(plan, hooks=(*plan.hooks, hooks), prefix_end=after_attention)]
