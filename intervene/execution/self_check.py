"""The self-check: comparing a tuned runner with the plain one, on a few examples."""

import math
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from intervene.execution.passes.runner import Runner
from intervene.execution.shortcuts.workload import CacheRequirements, Workload
from intervene.inputs.tables import TokenTable
from intervene.interventions.builtin import Apply, SourceOf, Swap
from intervene.interventions.intervention import Intervention, PerExample
from intervene.sites import AnyLocation, Locations, Site
from intervene.utils.activations import Activations, Ints
from intervene.utils.tolerance import mismatch

# A plain pass forms the logits of every token, so it takes no more tokens than this.
_PLAIN_TOKENS = 512


@dataclass(frozen=True, eq=False)
class _Scramble(Swap):
    """The self-check's edit, which changes every feature even if the source equals the base.

    A low-rank swap could change too little to show a fault.
    """

    def _features(self, current: Activations, source: Activations | None) -> Tensor:
        return (current.values + super()._features(current, source).roll(1, -1)) / 2


class _Distort(Apply):
    """The self-check's edit for a location with no source."""

    @property
    def _is_tokenwise(self) -> bool:
        return True


def _distort(features: Tensor) -> Tensor:
    return (features + features.roll(1, -1) + 1) / 2


def _if_other(location: AnyLocation) -> Site | None:
    return None if location.source_site == location.site else location.source_site


def _scrambling(locations: Locations) -> Intervention:
    return Intervention(
        _Distort(at.site, _distort)
        if at.variable is None
        else _Scramble(at.site, SourceOf(at.variable), source_site=_if_other(at))
        for at in locations
    )


class SelfCheck:
    """What the plain run gives for a small part of a workload.

    Attributes:
        groups: For each set of edited tensors, the locations with the earliest and latest tokens.
        examples: A few that cover every variable and the extremes of length and position.
        needs: What a cache must hold for the check.
    """

    def __init__(self, plain: Runner, workload: Workload, examples: Ints) -> None:
        data = plain.data
        self._plain = plain
        by_points: dict[Hashable, list[Locations]] = {}
        for group in sorted(workload.groups, key=lambda group: data.starts(group, examples).sum()):
            by_points.setdefault(workload.points_of(group), []).append(group)
        earliest = [groups[0] for groups in by_points.values()]
        latest = [groups[-1] for groups in by_points.values()]
        self.groups = list(dict.fromkeys(earliest + latest))
        if workload.together and len(self.groups) == 1:
            # It takes two interventions to check a shared pass.
            self.groups *= 2
        self.examples = examples[self._extremes(examples)]
        self.needs = CacheRequirements.of(data, self.groups, self.examples)
        self._interventions = [_scrambling(group) for group in self.groups]
        # In each round of the plain run every example gets one group, until all have had a turn.
        round_count = math.ceil(len(self.groups) / len(self.examples))
        turns = np.arange(round_count * len(self.examples)) % len(self.groups)
        self._rounds = turns.reshape(round_count, -1)
        self._expected: list[Tensor] | None = None

    def expected_logits(self) -> list[Tensor]:
        """The plain run's logits in each round. They are computed once."""
        if self._expected is not None:
            return self._expected
        data = self._plain.data
        rounds_per_pass = 1
        if isinstance(data.table, TokenTable):
            tokens_per_round = len(self.examples) * int(data.lengths.max())
            rounds_per_pass = max(1, _PLAIN_TOKENS // tokens_per_round)
        expected: list[Tensor] = []
        for start in range(0, len(self._rounds), rounds_per_pass):
            rounds = self._rounds[start : start + rounds_per_pass]
            intervention = PerExample(self._interventions, rounds.ravel())
            logits = self._plain.logits(np.tile(self.examples, len(rounds)), intervention)
            expected += logits.chunk(len(rounds))
        self._expected = expected
        return expected

    def problem(self, runner: Runner) -> str | None:
        """How `runner` differs from the plain run, if it does."""
        net = runner.network.net
        logits_by_group: dict[int, Tensor] = {}
        for places in runner.groups(self._interventions, len(self.examples)):
            together = [self._interventions[place] for place in places]
            logits = runner.logits(self.examples, *together).chunk(len(places))
            logits_by_group.update(zip(places, logits, strict=True))
            if together[0].sites != together[-1].sites:
                # A shared pass skips only what lies before its first site, so the last
                # intervention also runs alone.
                alone = runner.logits(self.examples, together[-1])
                if problem := mismatch(alone, logits[-1], net):
                    return problem
        owners = runner.batch(self.examples).owners
        for turns, expected in zip(self._rounds, self.expected_logits(), strict=True):
            actual = logits_by_group[turns[0]]
            if actual.shape == expected.shape:
                rows = [logits_by_group[group][row] for row, group in enumerate(turns[owners])]
                actual = torch.stack(rows)
            if problem := mismatch(actual, expected, net):
                return problem
        return None

    def _extremes(self, examples: Ints) -> Ints:
        """The places in `examples` of those that the check runs."""
        data = self._plain.data
        source_rows = [rows[examples] for rows in data.sources.values()]
        has_source = np.zeros(len(examples), dtype=bool)
        for rows in source_rows:
            has_source |= rows >= 0
        picks = []
        if len(examples) < 3 or np.ptp(data.lengths) == 0:
            picks += [0, len(examples) - 1]
        quantities = [
            data.lengths[data.bases[examples]],
            data.starts(self.groups[0], examples),
            data.starts(self.groups[-1], examples),
            data.labels.counts[examples],
        ]
        for values in quantities:
            if np.ptp(values):
                # Take the largest and the smallest. Among equals, prefer one that has a source.
                picks.append(np.lexsort((has_source, values))[-1])
                picks.append(np.lexsort((has_source, -values))[-1])
        for rows in source_rows:
            source_lengths = np.where(rows >= 0, data.lengths[rows], -1)
            picks.append(int(source_lengths.argmax()))
        return np.unique(picks or [0])
