"""Running the end of a block on only those tokens whose result is used."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from intervene.architectures import HookPoint
from intervene.execution.batching.uploads import Uploads
from intervene.execution.shortcuts.base import Shortcut
from intervene.execution.shortcuts.plan import ExecutionPlan, PassInfo
from intervene.execution.shortcuts.workload import Workload
from intervene.hooks.core import Hook
from intervene.utils.activations import Bools, length_mask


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

        (after_attention, _), _ = spans_of(plan.blocks(workload.groups)[-1])
        return [replace(plan, hooks=(*plan.hooks, hooks), prefix_end=after_attention)]


def only_on(
    spans: Sequence[tuple[HookPoint, HookPoint]], wanted: Bools, uploads: Uploads
) -> list[Hook]:
    """Hooks that take only the `wanted` `[rows, tokens]` through each span, and give others zeros.

    The batch may be several copies of the rows, one after another.
    """
    if wanted.all():
        return []
    places, size = uploads.add(wanted.ravel().nonzero()[0]), wanted.size
    open_spans: list[torch.Size] = []

    def gather(x: Tensor) -> Tensor:
        open_spans.append(x.shape[:-1])
        taken = x.reshape(-1, size, x.shape[-1]).index_select(1, places.on(x.device))
        return taken.flatten(0, 1)[(None,) * (x.ndim - 2)]

    def scatter(y: Tensor) -> Tensor:
        taken = y.reshape(-1, len(places.array), y.shape[-1])
        blank = y.new_zeros(len(taken), size, y.shape[-1])
        return blank.index_copy_(1, places.on(y.device), taken).view(*open_spans.pop(), -1)

    return [hook for start, end in spans for hook in (Hook(start, gather), Hook(end, scatter))]
