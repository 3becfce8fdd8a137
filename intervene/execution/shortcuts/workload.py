"""What an executor will be asked to run. Shortcuts and the cache are chosen from this."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self, TypeVar

import numpy as np

from intervene.architectures import HookPoint
from intervene.architectures.network import Network
from intervene.data.dataset import EncodedDataset
from intervene.execution.batching.length_groups import sees_padding
from intervene.execution.storage.budget import Budget, MemoryTracker
from intervene.execution.storage.shared_cache import SharedActivations
from intervene.inputs import Inputs
from intervene.inputs.tables import TokenTable
from intervene.sites import Locations, Site
from intervene.utils.activations import Bools, Ints

T = TypeVar("T")


@dataclass(frozen=True)
class CacheRequirements:
    """What will be asked of the distinct inputs. Each array has an entry for each of them.

    Attributes:
        bases: The inputs that run as a base.
        sources: For each site, the inputs that are read there.
        earliest_start: For a base of tokens, the earliest position from which a pass will start.
        latest_start: The latest such position.
        first_used: The first position that is used in any way, as a base or as a source.
    """

    bases: Bools
    sources: Mapping[Site, Bools]
    earliest_start: Ints
    latest_start: Ints
    first_used: Ints

    @classmethod
    def of(
        cls,
        data: EncodedDataset,
        groups: Sequence[Locations],
        examples: Ints,
        reads_bases: bool = False,
    ) -> Self:
        """What it takes to run `examples` at any of `groups`, and perhaps read their bases."""
        base_rows = data.bases[examples]
        is_base = np.zeros(len(data.table), dtype=bool)
        is_base[base_rows] = True
        is_used = is_base.copy()
        earliest_start = data.lengths - 1
        latest_start = np.zeros(len(data.table), dtype=np.int64)
        first_read = data.lengths - 1
        is_read_at: dict[Site, Bools] = {}
        for group in groups:
            starts = data.starts(group, examples)
            np.minimum.at(earliest_start, base_rows, starts)
            np.maximum.at(latest_start, base_rows, starts)
            for location in group:
                if location.variable is None:
                    continue
                swapped = examples[data.sources[location.variable][examples] >= 0]
                source_rows = data.sources[location.variable][swapped]
                is_read = is_read_at.setdefault(location.source_site, np.zeros_like(is_base))
                is_read[source_rows] = True
                is_used[source_rows] = True
                if reads_bases:
                    is_read[data.bases[swapped]] = True
                if data.first_tokens:
                    first_in_sources = data.first_tokens[location][1, swapped]
                    np.minimum.at(first_read, source_rows, first_in_sources)
        first_used = np.where(is_used, np.minimum(first_read, earliest_start), 0)
        return cls(is_base, is_read_at, earliest_start, latest_start, first_used)


@dataclass(frozen=True)
class Workload:
    """A model, a dataset, and the places at which interventions will edit.

    Attributes:
        groups: The locations of each intervention that will run.
        together: Whether several interventions will run on the same batch.
        points: Where each site is in the model.
        shared: What earlier calls have left for this one, if the user passed `cache=`.
        memory: What is left of the budget.
        is_sample: Whether `needs` covers only the few examples of the self-check.
        cuda_graphs: Whether the user has asked for CUDA graphs.
        findings: What `once` has found out.
    """

    network: Network
    data: EncodedDataset
    groups: Sequence[Locations]
    together: bool
    points: Mapping[Site, HookPoint]
    needs: CacheRequirements
    shared: SharedActivations | None = None
    memory: MemoryTracker = field(default_factory=lambda: MemoryTracker(Budget()))
    is_sample: bool = False
    cuda_graphs: bool = False
    findings: dict[str, Any] = field(default_factory=dict)

    def sample(self, needs: CacheRequirements) -> Self:
        """The part of this workload that the self-check runs."""
        # Its cache is smaller than the activations of one pass, so the user's budget is no limit.
        memory = MemoryTracker(Budget())
        return replace(self, needs=needs, shared=None, memory=memory, is_sample=True)

    def points_of(self, group: Locations) -> frozenset[HookPoint]:
        """The tensors that an intervention at `group` edits."""
        return frozenset(self.points[location.site] for location in group)

    def once(self, name: str, compute: Callable[[], T]) -> T:
        """`compute()`, which runs only the first time.

        With `cache=`, a later call at the same sites inherits the result, whatever its examples.
        """
        if name not in self.findings:
            self.findings[name] = compute()
        result: T = self.findings[name]
        return result

    @property
    def tokens(self) -> TokenTable | None:
        """The distinct inputs, if they are rows of tokens."""
        return self.data.table if isinstance(self.data.table, TokenTable) else None

    @cached_property
    def pads_freely(self) -> bool:
        """Whether more or less padding leaves the model's output at the labels as it is."""
        architecture = self.network.architecture
        if sees_padding(self.network, self.data):
            return False
        if architecture.classifies:
            # A classifier may find the end of a row by the padding token.
            can_pad = self.network.collator._config_pad_id() is not None
            return architecture.is_padding_invariant and can_pad
        return architecture.is_padding_invariant and architecture.language_head is not None

    def shortest_base(self, copies: int) -> Inputs:
        """A cheap batch on which to look at the model."""
        rows = self.needs.bases.nonzero()[0]
        shortest = rows[self.data.lengths[rows].argmin()]
        return self.data.table.batch(np.full(copies, shortest))
