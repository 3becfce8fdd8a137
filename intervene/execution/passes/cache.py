"""The cache: what a frozen model computes for each distinct input, before any edit reaches it."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from torch import Tensor

from intervene.architectures import HookPoint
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
        self.workload, self.plan = workload, plan
        needs, memory, lengths = workload.needs, workload.memory, workload.data.lengths
        distinct = {resume.point: resume for resume in plan.resume_points.values()}
        self.resume_points = sorted(distinct.values(), key=lambda resume: resume.depth)
        self.prefixes, self.first_kept = None, np.zeros_like(lengths)
        if plan.prefixes is not None:
            first, collator = self.resume_points[0], workload.network.collator
            layers = range(len(first.skipped), len(first.blocks))
            self.prefixes = PrefixKeysValues(
                collator, memory, needs.latest_start, plan.prefixes, layers
            )
            self.first_kept = needs.earliest_start
        self.sources = {
            site: Store(memory, rows * (lengths if site.token is None else 1))
            for site, rows in needs.sources.items()
        }
        tokens = (lengths - self.first_kept) * needs.bases
        self.resumed = {point: Store(memory, tokens) for point in distinct}
        self.has_tokens: dict[Site | HookPoint, bool] = {}

    @property
    def placement(self) -> dict[str, int]:
        """The bytes that the cache takes in each place."""
        sizes: Counter[str] = Counter()
        prefixes = self.prefixes.stores if self.prefixes else []
        for store in (*self.sources.values(), *self.resumed.values(), *prefixes):
            sizes[str(store.place or "disk")] += store.nbytes
        return dict(+sizes)

    def holds(self, site: Site, rows: Ints) -> bool:
        """Whether `source` can give all of `rows` at `site`."""
        return site in self.sources and bool(self.workload.needs.sources[site][rows].all())

    def source(self, site: Site, rows: Ints, used: Bools | None = None) -> Activations:
        """The activations of `rows` at `site`. Rows that are not `used` have no tokens."""
        store = self.sources[site]
        if used is None:
            return Activations(store.take(rows), store.counts[rows], self.has_tokens[site])
        every = self.source(site, np.where(used, rows, rows[used.argmax()]))
        return replace(every, counts=every.counts * used)

    def base(
        self, resume: ResumePoint, rows: Ints, starts: Ints, length: int | None, uploads: Uploads
    ) -> Callable[[], Tensor]:
        """What reads `rows` at a resume point: `length` tokens, from each one's start on."""
        store, skip = self.resumed[resume.point], starts - self.first_kept[rows]
        has_tokens = self.has_tokens[resume.point]
        index = store.index_of(rows, skip, length if has_tokens else None)
        return store.reader(uploads.add(index if has_tokens else index[:, 0]))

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
        if (table := self.workload.tokens) is None:
            inputs = self.workload.data.table.batch(rows)
            return QueuedInputs(inputs.args, inputs.kwargs, inputs.layout)
        lengths = self.workload.data.lengths
        past, new = int(starts.max()), int((lengths[rows] - starts).max())
        if bucketed:
            past, new = (min(bucket(own), int(lengths.max())) for own in (past, new))
        inputs = table.batch(rows, starts, length=new, device=HOST)
        if self.prefixes is not None:
            attach = self.prefixes.attach
            inputs = attach(rows, starts, inputs, uploads, length=past, records=records)
        return QueuedInputs.of(inputs, uploads)
