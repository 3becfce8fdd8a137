"""The self-check: comparing a tuned runner with the plain one, on a few examples."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from intervene.execution.passes.runner import Runner
from intervene.execution.shortcuts.workload import Needs, Workload
from intervene.inputs.tables import TokenTable
from intervene.interventions.builtin import Apply, SourceOf, Swap
from intervene.interventions.intervention import Intervention, PerExample
from intervene.sites import Locations
from intervene.utils.activations import Activations, Ints
from intervene.utils.tolerance import mismatch

_PLAIN_TOKENS = 512  # the most in one plain pass, which forms the logits of every token


@dataclass(frozen=True, eq=False)
class _Scramble(Swap):
    """The self-check's edit. A low-rank swap, or a source like its base, could hide a fault."""

    def _features(self, current: Activations, source: Activations | None) -> Tensor:
        return (current.values + super()._features(current, source).roll(1, -1)) / 2


class _Distort(Apply):
    """The same for a place with no source."""

    @property
    def _is_tokenwise(self) -> bool:
        return True


def _scrambling(locations: Locations) -> Intervention:
    return Intervention(
        _Scramble(site, SourceOf(variable))
        if variable is not None
        else _Distort(site, lambda x: (x + x.roll(1, -1) + 1) / 2)
        for site, variable in locations
    )


class SelfCheck:
    """What the plain run gives for a small part of a workload.

    Attributes:
        groups: For each set of edited tensors, the locations with the earliest and latest tokens.
        examples: A few that cover every variable and the extremes of length and position.
        needs: What a cache must hold for the check.
    """

    def __init__(self, plain: Runner, workload: Workload, examples: Ints) -> None:
        self._plain, data = plain, plain.data
        alike: dict[Hashable, list[Locations]] = {}
        for group in sorted(workload.groups, key=lambda own: data.starts(own, examples).sum()):
            alike.setdefault(workload.points_of(group), []).append(group)
        self.groups = list(dict.fromkeys(own[end] for end in (0, -1) for own in alike.values()))
        if workload.together and len(self.groups) == 1:
            self.groups *= 2
        self.examples = examples[self._extremes(examples)]
        self.needs = Needs.of(data, self.groups, self.examples)
        self._interventions = [_scrambling(group) for group in self.groups]
        # In each round of the plain run every example gets one group, until all have had a turn.
        rounds = -(-len(self.groups) // len(self.examples))
        turns = np.arange(rounds * len(self.examples)) % len(self.groups)
        self._rounds = turns.reshape(rounds, -1)

    @cached_property
    def expected(self) -> list[Tensor]:
        """The plain run's logits in each round."""
        data, count, found = self._plain.data, len(self.examples), list[Tensor]()
        together = max(1, _PLAIN_TOKENS // (count * int(data.lengths.max())))
        if not isinstance(data.table, TokenTable):
            together = 1
        for at in range(0, len(self._rounds), together):
            rounds = self._rounds[at : at + together]
            mix = PerExample(self._interventions, rounds.ravel())
            found += self._plain.logits(np.tile(self.examples, len(rounds)), mix).chunk(len(rounds))
        return found

    def problem(self, runner: Runner) -> str | None:
        """How `runner` differs from the plain run, if it does."""
        net, owners = runner.network.net, runner.batch(self.examples).owners
        found: dict[int, Tensor] = {}
        for group in runner.groups(self._interventions, len(self.examples)):
            together = [self._interventions[index] for index in group]
            logits = runner.logits(self.examples, *together).chunk(len(group))
            found.update(zip(group, logits, strict=True))
            if together[0].sites != together[-1].sites:
                # A shared pass skips only what lies before its first site.
                alone = runner.logits(self.examples, together[-1])
                if problem := mismatch(alone, logits[-1], net):
                    return problem
        for turns, expected in zip(self._rounds, self.expected, strict=True):
            mixed = found[turns[0]]
            if mixed.shape == expected.shape:
                mixed = torch.stack([found[turn][at] for at, turn in enumerate(turns[owners])])
            if problem := mismatch(mixed, expected, net):
                return problem
        return None

    def _extremes(self, examples: Ints) -> Ints:
        data, lengths = self._plain.data, self._plain.data.lengths
        sources = [rows[examples] for rows in data.sources.values()]
        picks = [0, len(examples) - 1] if len(examples) < 3 or np.ptp(lengths) == 0 else []
        swaps = np.any([np.zeros(len(examples)), *(rows >= 0 for rows in sources)], axis=0)
        starts = [data.starts(self.groups[end], examples) for end in (0, -1)]
        for measure in (lengths[data.bases[examples]], *starts, data.labels.counts[examples]):
            if np.ptp(measure):
                picks += [np.lexsort((swaps, sign * measure))[-1] for sign in (1, -1)]
        picks += [int(np.where(rows >= 0, lengths[rows], -1).argmax()) for rows in sources]
        return np.unique(picks or [0])
