"""The cache: what a frozen model computes for each distinct input, before any edit reaches it."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from torch import Tensor

from intervene.architectures import HookPoint
from intervene.execution.batching.edit_rows import filled_sources
from intervene.execution.batching.length_groups import bucket
from intervene.execution.batching.uploads import QueuedInputs, Uploads
from intervene.execution.shortcuts.plan import ExecutionPlan
from intervene.execution.shortcuts.workload import Workload
from intervene.execution.storage.budget import HOST
from intervene.execution.storage.prefix_kv import PrefixKeysValues
from intervene.execution.storage.resume import ResumePoint
from intervene.execution.storage.store import Store
from intervene.sites import Site
from intervene.utils.activations import Activations, Bools, Ints


class ActivationCache:
    """Holds three things for the rows of a dataset's table. `cache_fill.fill` puts them in.

    Attributes:
        sources: Each source's activations at each site.
        resumed: Each base's activations at each point from which passes resume.
        prefixes: The keys and values of each base's tokens before the first edit, if reused.
        resume_points: The distinct points of `resumed`, the earliest first.
        first_kept: For each row, the first token that `resumed` holds.
        has_tokens: Whether the activations at each site and each resume point have a token axis.
    """

    def __init__(self, workload: Workload, plan: ExecutionPlan) -> None:
        self.workload = workload
        self.plan = plan
        needs, memory = workload.needs, workload.memory
        lengths = workload.data.lengths
        distinct = {resume.point: resume for resume in plan.resume_points.values()}
        self.resume_points = sorted(distinct.values(), key=lambda resume: resume.depth)
        self.prefixes = None
        self.first_kept = np.zeros_like(lengths)
        if plan.prefixes is not None:
            earliest = self.resume_points[0]
            layers = range(len(earliest.skipped), len(earliest.blocks))
            self.prefixes = PrefixKeysValues(
                workload.network.collator, memory, needs.latest_start, plan.prefixes, layers
            )
            self.first_kept = needs.earliest_start
        self.sources: dict[Site, Store] = {}
        for site, is_read in needs.sources.items():
            tokens = lengths if site.token is None else 1
            self.sources[site] = Store(memory, np.where(is_read, tokens, 0))
        base_tokens = np.where(needs.bases, lengths - self.first_kept, 0)
        self.resumed = {point: Store(memory, base_tokens) for point in distinct}
        self.has_tokens: dict[Site | HookPoint, bool] = {}

    @property
    def placement(self) -> dict[str, int]:
        """The bytes that the cache takes in each place."""
        sizes: Counter[str] = Counter()
        prefixes = self.prefixes.stores if self.prefixes else []
        for store in (*self.sources.values(), *self.resumed.values(), *prefixes):
            sizes[str(store.place or "disk")] += store.nbytes
        return {place: size for place, size in sizes.items() if size > 0}

    def holds(self, site: Site, rows: Ints) -> bool:
        """Whether `source` can give all of `rows` at `site`."""
        return site in self.sources and bool(self.workload.needs.sources[site][rows].all())

    def source(self, site: Site, rows: Ints, used: Bools | None = None) -> Activations:
        """The activations of `rows` at `site`. Rows that are not `used` have no tokens."""
        store = self.sources[site]
        if used is None:
            return Activations(store.take(rows), store.counts[rows], self.has_tokens[site])
        activations = self.source(site, filled_sources(rows, used))
        return replace(activations, counts=np.where(used, activations.counts, 0))

    def base(
        self, resume: ResumePoint, rows: Ints, starts: Ints, length: int | None, uploads: Uploads
    ) -> Callable[[], Tensor]:
        """A function that reads `rows` at a resume point: `length` tokens, from `starts` on."""
        store = self.resumed[resume.point]
        skipped = starts - self.first_kept[rows]
        if self.has_tokens[resume.point]:
            index = store.index_of(rows, skipped, length)
        else:
            index = store.index_of(rows, skipped)[:, 0]
        return store.reader(uploads.add(index))

    def inputs(
        self,
        rows: Ints,
        starts: Ints,
        uploads: Uploads,
        *,
        bucketed: bool = False,
        records: bool = False,
    ) -> QueuedInputs:
        """The model's arguments for `rows` from `starts` on, which are 0 unless prefixes are.

        Args:
            bucketed: Whether to pad to one of a few fixed lengths.
            records: Whether the pass keeps the keys and values that it adds.
        """
        table = self.workload.tokens
        if table is None:
            inputs = self.workload.data.table.batch(rows)
            return QueuedInputs(inputs.args, inputs.kwargs, inputs.layout)
        lengths = self.workload.data.lengths
        past_length = int(starts.max())
        new_length = int((lengths[rows] - starts).max())
        if bucketed:
            longest = int(lengths.max())
            past_length = min(bucket(past_length), longest)
            new_length = min(bucket(new_length), longest)
        inputs = table.batch(rows, starts, length=new_length, device=HOST)
        if self.prefixes is not None:
            inputs = self.prefixes.attach(
                rows, starts, inputs, uploads, length=past_length, records=records
            )
        return QueuedInputs.of(inputs, uploads)
