"""Hooks that run parts of a model on only some of a batch's tokens.

Each part is a span of the model that treats every token on its own, such as an MLP. A hook at its
start gathers the chosen tokens, and a hook at its end scatters their results back into the batch.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from intervene.architectures import HookPoint
from intervene.execution.batching.uploads import Indices, Uploads
from intervene.hooks.core import Hook
from intervene.utils.activations import Bools, Ints

# The points at which a part of the model starts and ends.
Span = tuple[HookPoint, HookPoint]


def only_on(spans: Sequence[Span], wanted: Bools, uploads: Uploads) -> list[Hook]:
    """Hooks that take only the `wanted` `[rows, tokens]` through each span, and give others zeros.

    The batch may be several copies of the rows, one after another.
    """
    if wanted.all():
        return []
    kept = uploads.add(wanted.ravel().nonzero()[0])

    def fill_with_zeros(results: Tensor) -> Tensor:
        zeros = results.new_zeros(len(results), wanted.size, results.shape[-1])
        return zeros.index_copy_(1, kept.on(results.device), results)

    return _subset_hooks(spans, kept, wanted.size, fill_with_zeros)


def once_for_each_id(spans: Sequence[Span], ids: Ints, uploads: Uploads) -> list[Hook]:
    """Hooks that take one token of each id through each span, and give the others its result.

    Args:
        ids: `[rows, tokens]`. The result of a token with -1 is never used, so it gets any other's.
    """
    distinct_ids, first_places = np.unique(ids, return_index=True)
    is_used = distinct_ids >= 0
    kept = uploads.add(first_places[is_used])
    result_places = uploads.add(np.searchsorted(distinct_ids[is_used], ids.ravel()))

    def repeat_results(results: Tensor) -> Tensor:
        return results.index_select(1, result_places.on(results.device))

    return _subset_hooks(spans, kept, ids.size, repeat_results)


def _subset_hooks(
    spans: Sequence[Span], kept: Indices, token_count: int, expand: Callable[[Tensor], Tensor]
) -> list[Hook]:
    """The gather and the scatter of each span.

    Args:
        kept: The places of the tokens that run, among the `token_count` of one copy of the batch.
        expand: Turns `[copies, kept tokens, width]` into `[copies, token_count, width]`.
    """
    batch_shapes: list[torch.Size] = []  # It has an entry for each span that is under way.

    def gather(hidden: Tensor) -> Tensor:
        batch_shapes.append(hidden.shape[:-1])
        width = hidden.shape[-1]
        subset = hidden.reshape(-1, token_count, width).index_select(1, kept.on(hidden.device))
        # The tokens become one row, with as many axes as the module expects.
        leading_axes = (1,) * (hidden.ndim - 2)
        return subset.view(*leading_axes, -1, width)

    def scatter(results: Tensor) -> Tensor:
        by_copy = results.reshape(-1, len(kept.array), results.shape[-1])
        return expand(by_copy).view(*batch_shapes.pop(), -1)

    hooks = []
    for start, end in spans:
        hooks += [Hook(start, gather, moves_tokens=True), Hook(end, scatter, moves_tokens=True)]
    return hooks
