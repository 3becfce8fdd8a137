"""Filling a cache: each distinct input runs once, and only as far as it is needed."""

import contextlib
from collections.abc import Hashable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from tqdm.auto import tqdm

from intervene.architectures import HookPoint
from intervene.execution.batching.length_groups import (
    by_length,
    pass_cost,
    sees_padding,
    with_equal,
)
from intervene.execution.batching.uploads import Uploads
from intervene.execution.config import BATCHES_AT_ONCE
from intervene.execution.passes.cache import ActivationCache
from intervene.execution.shortcuts.plan import ExecutionPlan, PassInfo
from intervene.execution.shortcuts.workload import Workload
from intervene.execution.storage.prefix_kv import PrefixKeysValues
from intervene.execution.storage.resume import ResumePoint
from intervene.hooks.core import Hook, forward, unchanged
from intervene.hooks.monkeypatch import overridden
from intervene.hooks.run import Capture
from intervene.inputs import Layout
from intervene.inputs.tables import TokenTable
from intervene.utils.activations import Bools, Ints

# The most tokens in one pass. On a CPU, more would only spill from its caches.
_TOKENS_ON_CPU, _TOKENS_ELSEWHERE = 1024, 8192
# A point from which a pass can start, and the activations that an earlier call left there.
_HeadStart = tuple[ResumePoint, dict[Hashable, Tensor]]


def fill(workload: Workload, plan: ExecutionPlan, batch_size: int, show: bool) -> ActivationCache:
    """A cache with all that `workload` needs under `plan`. `show` asks for a progress bar."""
    cache = ActivationCache(workload, plan)
    filler, needs = _Filler(cache, batch_size), workload.needs
    bases = needs.bases & bool(cache.resume_points)
    sources = np.any([np.zeros_like(bases), *needs.sources.values()], axis=0) & ~bases
    total = int(bases.sum() + sources.sum())
    bar = tqdm(total=total, desc="caching", unit="input", leave=False, disable=not show)
    with bar, torch.no_grad(), overridden(plan.overrides):
        if cache.prefixes:
            filler.run_shared_prefixes(cache.prefixes)
        for wanted, as_base in ((bases, True), (sources, False)):
            for rows, head_start in filler.by_head_start(wanted):
                for batch in filler.batches(rows, filler.lengths[rows], filler.starts[rows]):
                    filler.run_rows(batch, as_base, head_start)
                    bar.update(len(batch))
    if cache.prefixes:
        cache.prefixes.forget_early_layers()
    return cache


class _Filler:
    def __init__(self, cache: ActivationCache, batch_size: int) -> None:
        self.cache, self.batch_size = cache, batch_size
        self.device = cache.workload.network.collator.device
        self.workload, self.plan, self.network = cache.workload, cache.plan, cache.workload.network
        self.sees_padding = sees_padding(self.network, self.workload.data)
        self.lengths, prefixes = self.workload.data.lengths, self.plan.prefixes
        self.starts = prefixes.lengths if prefixes else np.zeros_like(self.lengths)
        self.rows = self.workload.tokens.rows if self.workload.tokens else []
        is_in_blocks = cache.resume_points and cache.resume_points[0].blocks
        self.shared = self.workload.shared if is_in_blocks else None
        self.stop_after_keys = [Hook(end, unchanged) for end in [self.plan.prefix_end] if end]

    def by_head_start(self, wanted: Bools) -> Iterator[tuple[Ints, _HeadStart | None]]:
        """The wanted rows, grouped by the layer up to which an earlier call has run them."""
        rows = wanted.nonzero()[0]
        for point, kept in self.shared.before(self.cache.resume_points[0]) if self.shared else ():
            is_kept = np.array([self.rows[row].tokens in kept for row in rows], dtype=bool)
            yield rows[is_kept], (point, kept)
            rows = rows[~is_kept]
        yield rows, None

    def batches(self, rows: Ints, lengths: Ints, starts: Ints) -> Iterator[Ints]:
        """Like lengths share a batch. The longest go first, so a lack of memory shows early."""
        order = np.argsort(starts - lengths, kind="stable")
        rows, lengths = rows[order], (lengths - starts)[order]
        if not len(rows):
            return
        if self.sees_padding or not (self.rows and self.network.architecture.is_padding_invariant):
            groups, size = [np.arange(len(rows))], self.batch_size
            if self.sees_padding:
                groups = with_equal(-lengths, starts[order])
            for group in groups:
                yield from (rows[group[at : at + size]] for at in range(0, len(group), size))
            return
        tokens = _TOKENS_ON_CPU if self.device.type == "cpu" else _TOKENS_ELSEWHERE
        for group in by_length(lengths, pass_cost(self.device)):
            size = max(1, tokens // (int(lengths[group[0]]) + int(starts.max()) // 8))
            size = min(size, BATCHES_AT_ONCE * self.batch_size)
            yield from np.array_split(rows[group], -(-len(group) // size))

    def run_shared_prefixes(self, prefixes: PrefixKeysValues) -> None:
        """Keep the keys and values of each beginning that rows share."""
        table = TokenTable(self.network.collator, prefixes.shared.rows)
        every = np.arange(len(table))
        for batch in self.batches(every, table.lengths(every), np.zeros_like(every)):
            rows, uploads = batch + len(self.rows), Uploads(self.device)
            inputs = table.batch(batch)  # with no earlier tokens, nothing is left to upload
            inputs = prefixes.attach(rows, np.zeros_like(rows), inputs, uploads, records=True)
            forward(self.network.net, inputs, self.stop_after_keys, stop_early=True)
            prefixes.keep(rows, inputs)

    def run_rows(self, rows: Ints, as_base: bool, head_start: _HeadStart | None) -> None:
        """Keep all that is needed of `rows`."""
        cache, starts, needs = self.cache, self.starts[rows], self.workload.needs
        prefixes = cache.prefixes if as_base else None
        uploads = Uploads(self.device)
        inputs = cache.inputs(rows, starts, uploads, records=prefixes is not None).on(self.device)
        captures = [
            Capture(site, self.workload.points[site], inputs.layout, wanted[rows])
            for site, wanted in needs.sources.items()
            if wanted[rows].any()
        ]
        hooks = [capture.hook for capture in captures]
        for resume in cache.resume_points if as_base else ():
            keep = partial(self._keep_base, resume.point, rows, inputs.layout.length)
            hooks.append(Hook(resume.point, keep))
        points = frozenset(hook.point for hook in hooks)
        last_block = self._last_block(points, needs_every_block=prefixes is not None)
        lengths, first_used = self.lengths[rows] - starts, needs.first_used[rows] - starts
        info = PassInfo(
            points,
            last_block,
            int(lengths.max()),
            lengths,
            first_used,
            False,
            uploads,
            rows,
            inputs.layout,
        )
        hooks += self.plan.hooks_for(info)
        hooks += self.stop_after_keys if prefixes else []
        with contextlib.ExitStack() as stack:
            if self.shared:
                share = partial(self._share, rows, inputs.layout)
                hooks.insert(0, Hook(cache.resume_points[0].point, share))
            if head_start:
                resume, kept = head_start
                x = pad_sequence([kept[self.rows[row].tokens] for row in rows], batch_first=True)
                hooks.insert(0, stack.enter_context(resume.skipping(inputs.layout, x)))
            forward(self.network.net, inputs, hooks, stop_early=True)
        if prefixes:
            prefixes.keep(rows, inputs)
        for capture in captures:
            read = capture.activations
            cache.has_tokens[capture.site] = read.has_tokens
            cache.sources[capture.site].add(rows, read.values, np.zeros_like(rows), read.counts)

    def _last_block(
        self, points: frozenset[HookPoint], *, needs_every_block: bool
    ) -> nn.Module | None:
        """The `last_block` of a pass that reads `points`. A shared cache needs every token."""
        if self.shared or not self.cache.prefixes:
            return None
        block = self.network.architecture.last_block_of(points)
        if needs_every_block and block is not self.cache.resume_points[0].blocks[-1]:
            return None
        runs_to_its_end = any((point.module, point.side) == (block, "output") for point in points)
        return block if runs_to_its_end else None

    def _share(self, rows: Ints, layout: Layout, x: Tensor) -> Tensor:
        if self.shared and x.shape[:-1] == (layout.size, layout.length):
            tokens = [self.rows[row] for row in rows]
            self.shared.keep(self.cache.resume_points[0], tokens, x, self.workload.memory)
        return x

    def _keep_base(self, point: HookPoint, rows: Ints, length: int | None, x: Tensor) -> Tensor:
        if len(x) != len(rows):
            raise ValueError(f"the activation {list(x.shape)} does not have one entry a row")
        cache, starts = self.cache, self.starts[rows]
        cache.has_tokens[point] = bool(self.rows) and x.shape[1:-1] == (length,)
        if cache.has_tokens[point]:
            first, stop = cache.first_kept[rows] - starts, self.lengths[rows] - starts
            cache.resumed[point].add(rows, x, first, stop)
        else:
            cache.resumed[point].add(rows, x[:, None], np.zeros_like(rows), np.ones_like(rows))
        return x
