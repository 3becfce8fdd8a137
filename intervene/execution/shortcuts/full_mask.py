"""Building the attention's mask once a pass.

Given a padding mask, transformers waits for the GPU to learn whether there is any padding, and each
layer converts the result again. It passes a mask with four axes through as it is.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from intervene.execution.shortcuts.workload import Workload


def mask_builder(workload: Workload) -> Callable[[Tensor, int], Tensor] | None:
    """A function from the padding mask and the number of queries to the mask, if one is known."""
    architecture = workload.network.architecture
    if workload.network.collator.device.type == "cpu" or not workload.tokens:
        return None
    if workload.data.lengths.max() > architecture.plain_mask_length or not workload.pads_freely:
        return None
    core: Any = architecture.core
    return partial(_full_mask, architecture.is_causal, core.dtype)


def _full_mask(is_causal: bool, dtype: torch.dtype, padding: Tensor, queries: int) -> Tensor:
    """`[rows, 1, queries, keys]`, to add to the scores. The queries are the last of the keys."""
    is_hidden = (padding == 0)[:, None, None].expand(-1, 1, queries, -1)
    if is_causal and queries > 1:
        keys = torch.arange(padding.shape[1], device=padding.device)
        is_hidden = is_hidden | (keys > keys[-queries:, None])
    zeros = torch.zeros(is_hidden.shape, dtype=dtype, device=padding.device)
    return zeros.masked_fill_(is_hidden, torch.finfo(dtype).min)
