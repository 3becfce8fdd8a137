"""The shortcuts. To add one, subclass `Shortcut` and list it here, after those that it requires."""

from intervene.execution.shortcuts.base import Shortcut
from intervene.execution.shortcuts.cache_sources import CacheSources
from intervene.execution.shortcuts.cuda_graphs import CudaGraphs
from intervene.execution.shortcuts.fuse_kernels import FuseKernels
from intervene.execution.shortcuts.merge_tokens import MergeTokens
from intervene.execution.shortcuts.reuse_prefix import ReusePrefix
from intervene.execution.shortcuts.share_passes import SharePasses
from intervene.execution.shortcuts.share_prefixes import SharePrefixes
from intervene.execution.shortcuts.skip_upstream import SkipUpstream
from intervene.execution.shortcuts.stack_swaps import StackSwaps
from intervene.execution.shortcuts.trim_blocks import TrimBlocks
from intervene.execution.shortcuts.trim_logits import TrimLogits

SHORTCUTS: dict[str, Shortcut] = {
    shortcut.name: shortcut
    for shortcut in (
        CacheSources(),
        SkipUpstream(),
        ReusePrefix(),
        TrimLogits(),
        TrimBlocks(),
        SharePrefixes(),
        SharePasses(),
        MergeTokens(),
        FuseKernels(),
        StackSwaps(),
        CudaGraphs(),
    )
}
