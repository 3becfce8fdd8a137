"""Running a beginning that several prompts share, such as few-shot examples, only once."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from intervene.execution.shortcuts.base import Shortcut
from intervene.execution.shortcuts.plan import ExecutionPlan
from intervene.execution.shortcuts.workload import Workload
from intervene.execution.storage.prefix_kv import SharedPrefixes
from intervene.inputs.tokens import TokenRow
from intervene.utils.activations import Ints


class SharePrefixes(Shortcut):
    """Assumes of the layers before the site what `reuse_prefix` assumes of the later ones."""

    name, summary = "share_prefixes", "a beginning that prompts share runs once"
    requires, needs_all_rows = ("reuse_prefix",), True

    def saves_work(self, workload: Workload, plan: ExecutionPlan) -> bool:
        if workload.shared:  # later calls need whole rows
            return False
        (prefixes,) = (variant.prefixes for variant in self.variants(workload, plan))
        tokens = workload.data.lengths[workload.needs.first_used > 0].sum()
        return bool(prefixes and prefixes.saved > 128 + 0.03 * tokens)  # they take passes too

    def variants(self, workload: Workload, plan: ExecutionPlan) -> list[ExecutionPlan]:
        rows, limits = workload.tokens.rows if workload.tokens else [], workload.needs.first_used
        if workload.is_sample:
            # A few rows may share nothing. Giving each half of itself still tries the mechanism.
            halves = [([row], (limits[row] + 1) // 2) for row in limits.nonzero()[0].tolist()]
            return [replace(plan, prefixes=SharedPrefixes.of(rows, halves))]
        best = workload.once("shared prefixes", lambda: best_prefixes(rows, limits))
        return [replace(plan, prefixes=best)]


def best_prefixes(rows: Sequence[TokenRow], limits: Ints) -> SharedPrefixes:
    """The prefixes that save most tokens, where no row's is longer than its entry of `limits`."""
    members = limits.nonzero()[0].tolist()
    tokens = {i: [*zip(*rows[i].fields.values(), strict=True)][: limits[i]] for i in members}
    members.sort(key=tokens.__getitem__)
    shared = [_common_length(tokens[a], tokens[b]) for a, b in itertools.pairwise(members)]
    runs = [(members[start:stop], length) for start, stop, length in _best_runs(shared)]
    return SharedPrefixes.of(rows, runs)


def _common_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the beginning that two sequences share."""
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def _best_runs(shared: list[int]) -> list[tuple[int, int, int]]:
    """The (start, stop, prefix length) of runs of sorted rows, given what neighbours share.

    Runs that share a beginning form a tree. Each is kept whole, or split into the best runs inside.
    """
    chosen: list[tuple[int, int, int]] = []
    # For each open run: its prefix's length, its start, and the saving and place in `chosen` of the
    # runs inside it.
    stack = [[0, 0, 0, 0]]
    for row, length in enumerate([*shared, 0]):
        start, saving, place = row, 0, len(chosen)
        while length < stack[-1][0]:
            depth, start, inner, place = stack.pop()
            saving += inner
            if (whole := (row - start) * depth) >= saving:
                saving, chosen[place:] = whole, [(start, row + 1, depth)]
        if length > stack[-1][0]:
            stack.append([length, start, saving, place])
        else:
            stack[-1][2] += saving
    return chosen
