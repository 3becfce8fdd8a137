"""Filling a cache: each distinct input runs once, and only as far as it is needed."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from tqdm.auto import tqdm

from intervene.architectures import HookPoint
from intervene.execution.batching.length_groups import (
    by_length,
    groups_with_equal,
    in_batches,
    pass_cost,
    sees_padding,
)
from intervene.execution.batching.uploads import Uploads
from intervene.execution.config import BATCHES_AT_ONCE
from intervene.execution.passes.cache import ActivationCache
from intervene.execution.shortcuts.plan import ExecutionPlan, PassInfo
from intervene.execution.shortcuts.workload import Workload
from intervene.execution.storage.prefix_kv import PrefixKeysValues
from intervene.execution.storage.shared_cache import CachedLayerInput
from intervene.hooks.core import Hook, forward, unchanged
from intervene.hooks.monkeypatch import overridden
from intervene.hooks.run import Capture
from intervene.inputs import Layout
from intervene.inputs.tables import TokenTable
from intervene.utils.activations import Bools, Ints

# These are the most tokens in one pass. On a CPU, more would only spill from its caches.
_TOKENS_ON_CPU = 1024
_TOKENS_ELSEWHERE = 8192


def fill(
    workload: Workload, plan: ExecutionPlan, batch_size: int, shows_progress: bool
) -> ActivationCache:
    """A cache with all that `workload` needs under `plan`."""
    cache = ActivationCache(workload, plan)
    filler = _Filler(cache, batch_size)
    needs = workload.needs
    # Nothing is kept of a base unless passes resume from it.
    is_base = needs.bases if cache.resume_points else np.zeros_like(needs.bases)
    is_source = np.zeros_like(is_base)
    for is_read in needs.sources.values():
        is_source |= is_read
    total = int((is_base | is_source).sum())
    bar = tqdm(total=total, desc="caching", unit="input", leave=False, disable=not shows_progress)
    with bar, torch.no_grad(), overridden(plan.overrides):
        if cache.prefixes:
            filler.run_shared_prefixes(cache.prefixes)
        # A base's pass also reads whatever is needed of it as a source.
        for wanted, as_base in ((is_base, True), (is_source & ~is_base, False)):
            for rows, layer_input in filler.by_cached_input(wanted):
                for batch in filler.batches(rows, filler.lengths[rows], filler.starts[rows]):
                    filler.run_rows(batch, as_base, layer_input)
                    bar.update(len(batch))
    if cache.prefixes:
        cache.prefixes.forget_early_layers()
    return cache


class _Filler:
    """Runs rows of the dataset's table, and puts their activations into `cache`.

    Attributes:
        starts: The token from which each row runs, which is the first after any shared prefix.
        shared: What calls with the same `Cache` leave for one another, if this one can use it.
        stop_after_keys: A hook that keeps a pass going until the last keys and values are made.
    """

    def __init__(self, cache: ActivationCache, batch_size: int) -> None:
        workload, plan = cache.workload, cache.plan
        self.cache = cache
        self.workload = workload
        self.plan = plan
        self.batch_size = batch_size
        self.network = workload.network
        self.device = workload.network.collator.device
        self.sees_padding = sees_padding(workload.network, workload.data)
        self.lengths = workload.data.lengths
        self.starts = plan.prefixes.lengths if plan.prefixes else np.zeros_like(self.lengths)
        self.token_rows = workload.tokens.rows if workload.tokens else []
        self.shared = None
        if cache.resume_points and cache.resume_points[0].blocks:
            self.shared = workload.shared
        self.stop_after_keys = [Hook(plan.prefix_end, unchanged)] if plan.prefix_end else []

    def by_cached_input(self, wanted: Bools) -> Iterator[tuple[Ints, CachedLayerInput | None]]:
        """The wanted rows, grouped by the layer up to which an earlier call has run them."""
        rows = wanted.nonzero()[0]
        # A source that is read at another site may be needed before the point of any kept input.
        locations = itertools.chain(*self.workload.groups)
        if self.shared and all(at.source_site == at.site for at in locations):
            for layer_input in self.shared.before(self.cache.resume_points[0]):
                keys = [self.token_rows[row].tokens for row in rows]
                is_kept = np.array([key in layer_input.by_tokens for key in keys], dtype=bool)
                yield rows[is_kept], layer_input
                rows = rows[~is_kept]
        yield rows, None

    def batches(self, rows: Ints, lengths: Ints, starts: Ints) -> Iterator[Ints]:
        """Like lengths share a batch. The longest go first, so a lack of memory shows early."""
        if not len(rows):
            return
        order = np.argsort(starts - lengths, kind="stable")
        rows = rows[order]
        new_lengths = (lengths - starts)[order]
        if self.sees_padding:
            groups = [rows[places] for places in groups_with_equal(-new_lengths, starts[order])]
            yield from in_batches(groups, self.batch_size)
            return
        if not (self.token_rows and self.network.architecture.is_padding_invariant):
            yield from in_batches([rows], self.batch_size)
            return
        likes_few = self.device.type == "cpu" and not self.network.fetches_weights
        most_tokens = _TOKENS_ON_CPU if likes_few else _TOKENS_ELSEWHERE
        for group in by_length(new_lengths, pass_cost(self.network)):
            # A token of the shared prefix counts as an eighth of one that runs.
            tokens_per_row = int(new_lengths[group[0]]) + int(starts.max()) // 8
            size = min(max(1, most_tokens // tokens_per_row), BATCHES_AT_ONCE * self.batch_size)
            yield from np.array_split(rows[group], math.ceil(len(group) / size))

    def run_shared_prefixes(self, prefixes: PrefixKeysValues) -> None:
        """Keep the keys and values of each beginning that rows share."""
        table = TokenTable(self.network.collator, prefixes.shared.rows)
        places = np.arange(len(table))
        for batch in self.batches(places, table.lengths(places), np.zeros_like(places)):
            # The prefixes are stored as rows that come after the dataset's.
            rows = batch + len(self.token_rows)
            starts = np.zeros_like(rows)
            # With no earlier tokens, nothing is left to upload.
            inputs = table.batch(batch)
            inputs = prefixes.attach(rows, starts, inputs, Uploads(self.device), records=True)
            forward(self.network.net, inputs, self.stop_after_keys, stop_early=True)
            prefixes.keep(rows, inputs)

    def run_rows(self, rows: Ints, as_base: bool, layer_input: CachedLayerInput | None) -> None:
        """Keep all that is needed of `rows`. The pass starts from `layer_input`, if given."""
        cache, needs = self.cache, self.workload.needs
        starts = self.starts[rows]
        prefixes = cache.prefixes if as_base else None
        uploads = Uploads(self.device)
        inputs = cache.inputs(rows, starts, uploads, records=prefixes is not None).on(self.device)
        captures = [
            Capture(site, self.workload.points[site], inputs.layout, wanted[rows])
            for site, wanted in needs.sources.items()
            if wanted[rows].any()
        ]
        hooks = [capture.hook for capture in captures]
        if as_base:
            for resume in cache.resume_points:
                keep = partial(self._keep_base, resume.point, rows, inputs.layout.length)
                hooks.append(Hook(resume.point, keep))
        points = frozenset(hook.point for hook in hooks)
        lengths = self.lengths[rows] - starts
        info = PassInfo(
            points=points,
            last_block=self._last_block(points, needs_every_block=prefixes is not None),
            width=int(lengths.max()),
            lengths=lengths,
            first_used=needs.first_used[rows] - starts,
            gives_output=False,
            uploads=uploads,
            rows=rows,
            layout=inputs.layout,
        )
        hooks += self.plan.hooks_for(info)
        if prefixes:
            hooks += self.stop_after_keys
        with contextlib.ExitStack() as stack:
            if self.shared:
                share = partial(self._share, rows, inputs.layout)
                hooks.insert(0, Hook(cache.resume_points[0].point, share))
            if layer_input:
                by_row = [layer_input.by_tokens[self.token_rows[row].tokens] for row in rows]
                cached = pad_sequence(by_row, batch_first=True)
                skipping = layer_input.resume.skipping(inputs.layout, cached)
                hooks.insert(0, stack.enter_context(skipping))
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

    def _share(self, rows: Ints, layout: Layout, hidden: Tensor) -> Tensor:
        """A hook that leaves the activation at the earliest resume point for later calls."""
        if self.shared and hidden.shape[:-1] == (layout.size, layout.length):
            token_rows = [self.token_rows[row] for row in rows]
            self.shared.keep(self.cache.resume_points[0], token_rows, hidden, self.workload.memory)
        return hidden

    def _keep_base(
        self, point: HookPoint, rows: Ints, length: int | None, hidden: Tensor
    ) -> Tensor:
        """A hook that stores the activation from which passes will resume."""
        if len(hidden) != len(rows):
            raise ValueError(f"the activation {list(hidden.shape)} does not have one entry a row")
        cache = self.cache
        store = cache.resumed[point]
        cache.has_tokens[point] = bool(self.token_rows) and hidden.shape[1:-1] == (length,)
        if cache.has_tokens[point]:
            starts = self.starts[rows]
            store.add(rows, hidden, cache.first_kept[rows] - starts, self.lengths[rows] - starts)
        else:
            store.add(rows, hidden[:, None], np.zeros_like(rows), np.ones_like(rows))
        return hidden
