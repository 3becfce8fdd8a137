"""Running a beginning that several prompts share, such as few-shot examples, only once."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from intervene.execution.batching.common_length import common_length
from intervene.execution.shortcuts.base import Shortcut
from intervene.execution.shortcuts.plan import ExecutionPlan
from intervene.execution.shortcuts.workload import Workload
from intervene.execution.storage.prefix_kv import SharedPrefixes
from intervene.inputs.tables import has_images
from intervene.inputs.tokens import TokenRow
from intervene.utils.activations import Ints


class SharePrefixes(Shortcut):
    """Assumes of the layers before the site what `reuse_prefix` assumes of the later ones."""

    name = "share_prefixes"
    summary = "a beginning that prompts share runs once"
    requires = ("reuse_prefix",)
    needs_all_rows = True

    def saves_work(self, workload: Workload, plan: ExecutionPlan) -> bool:
        if workload.shared:
            return False  # Later calls need whole rows.
        if has_images(workload.data.table):
            return False  # A prefix would have to end outside every image.
        (variant,) = self.variants(workload, plan)
        if variant.prefixes is None:
            return False
        tokens = workload.data.lengths[workload.needs.first_used > 0].sum()
        # The prefixes take passes of their own, which the saving must outweigh.
        return bool(variant.prefixes.saved > 128 + 0.03 * tokens)

    def variants(self, workload: Workload, plan: ExecutionPlan) -> list[ExecutionPlan]:
        rows = workload.tokens.rows if workload.tokens else []
        limits = workload.needs.first_used
        if workload.is_sample:
            # A few rows may share nothing. To check the mechanism all the same, each gets its own
            # first half as a prefix.
            halves = [([row], (limits[row] + 1) // 2) for row in limits.nonzero()[0].tolist()]
            return [replace(plan, prefixes=SharedPrefixes.of(rows, halves))]
        best = workload.once("shared prefixes", lambda: best_prefixes(rows, limits))
        return [replace(plan, prefixes=best)]


def best_prefixes(rows: Sequence[TokenRow], limits: Ints) -> SharedPrefixes:
    """The prefixes that save most tokens, where no row's is longer than its entry of `limits`."""
    beginnings = {}
    for row in limits.nonzero()[0].tolist():
        tokens = list(zip(*rows[row].fields.values(), strict=True))
        beginnings[row] = tokens[: limits[row]]
    in_order = sorted(beginnings, key=lambda row: beginnings[row])
    shared_lengths = [
        common_length(beginnings[row], beginnings[next_row])
        for row, next_row in itertools.pairwise(in_order)
    ]
    groups = [(in_order[start:stop], length) for start, stop, length in _best_runs(shared_lengths)]
    return SharedPrefixes.of(rows, groups)


@dataclass
class _OpenRun:
    """A run of sorted rows with a common prefix, whose end has not been reached yet.

    Attributes:
        length: That of the prefix.
        start: The first row.
        inner_saving: The tokens that the best runs inside it save, so far.
        first_inner: Where those runs begin in the list of chosen runs.
    """

    length: int
    start: int
    inner_saving: int
    first_inner: int


def _best_runs(shared_lengths: list[int]) -> list[tuple[int, int, int]]:
    """The (start, stop, prefix length) of runs of sorted rows, given what neighbours share.

    Runs that share a beginning form a tree. Each is kept whole, or split into the best runs inside.
    """
    chosen: list[tuple[int, int, int]] = []
    open_runs = [_OpenRun(length=0, start=0, inner_saving=0, first_inner=0)]
    for row, shared_with_next in enumerate([*shared_lengths, 0]):
        start = row
        saving = 0
        first_inner = len(chosen)
        # Close each run whose prefix the next row does not have, the innermost first.
        while shared_with_next < open_runs[-1].length:
            run = open_runs.pop()
            start, first_inner = run.start, run.first_inner
            saving += run.inner_saving
            saving_if_whole = (row - run.start) * run.length
            if saving_if_whole >= saving:
                saving = saving_if_whole
                chosen[first_inner:] = [(run.start, row + 1, run.length)]
        if shared_with_next > open_runs[-1].length:
            open_runs.append(_OpenRun(shared_with_next, start, saving, first_inner))
        else:
            open_runs[-1].inner_saving += saving
    return chosen
