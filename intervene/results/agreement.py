"""How well an approximation agrees with exact patching, on a sample."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from intervene.execution.config import ExecutionConfig
from intervene.results.flags import Flag, Flags
from intervene.utils.activations import Ints
from intervene.utils.indexing import whole_number
from intervene.utils.warn import warn

_EACH = 5  # the number of largest scores that are checked, and of random ones
_LARGEST_ERROR = 0.5
_EXAMPLES = 8
_SUMS = 4
# Takes sets of cells or edges by their places, and gives the exact effect of patching each set.
ExactEffects = Callable[[Sequence[Ints]], Sequence[float]]


@dataclass(frozen=True, kw_only=True)
class Agreement:
    """An approximation's check of itself: some of its scores beside those of exact patching.

    The scores are the five largest, five random others, and any that a wrong sum led to. Both kinds
    of figure are means over the same few examples, so they differ from the means over all examples.

    Attributes:
        approximate: The approximation's scores, by name. The largest come first.
        exact: The scores of exact patching, by the same names.
        largest: How many of them were chosen for their size.
        examples: The number of examples behind them.
        sums: For some groups, such as all edges from one node: the sum of their estimates, and the
            exact effect of patching them together.
        missed: The names of large effects that were estimated as small, and that a sum revealed.
    """

    approximate: dict[str, float]
    exact: dict[str, float]
    largest: int
    examples: int
    sums: dict[str, list[float]] = field(default_factory=dict)
    missed: list[str] = field(default_factory=list)

    @property
    def error(self) -> float:
        """The length of the vector of errors, as a share of the length of the exact scores."""
        return _relative_error(list(self.approximate.values()), list(self.exact.values()))

    @property
    def correlation(self) -> float:
        """Pearson's correlation of the two kinds of score; NaN if either is constant."""
        approximate, exact = list(self.approximate.values()), list(self.exact.values())
        if not (np.ptp(approximate) and np.ptp(exact)):
            return math.nan
        return float(np.corrcoef(approximate, exact)[0, 1])

    @property
    def flags(self) -> Flags:
        """A warning in plain words, if `error` is over a half or an effect was `missed`."""
        if self.error <= _LARGEST_ERROR and not self.missed:
            return Flags()
        suspects = self.missed or self.exact
        worst = max(suspects, key=lambda name: abs(self.exact[name] - self.approximate[name]))
        text = (
            f"The approximation is far from exact patching: on {self.examples} examples it gives "
            f"{self.approximate[worst]:.3g} for {worst}, whose exact effect is "
            f"{self.exact[worst]:.3g}. Use it to find candidates, and patch those exactly."
        )
        return Flags([Flag(text, "approximation")])

    def __str__(self) -> str:
        random = len(self.exact) - self.largest - len(self.missed)
        missed = f", with {' and '.join(self.missed)}," if self.missed else ""
        text = (
            f"Against exact patching, on {self.examples} examples, the {self.largest} largest and "
            f"{random} random scores{missed} are off by {self.error:.0%} "
            f"(correlation {self.correlation:.2f})."
        )
        if self.sums:
            error = _relative_error(*zip(*self.sums.values(), strict=True))
            text += f" The sums of whole groups are off by {error:.0%}."
        return text


def _relative_error(approximate: Sequence[float], exact: Sequence[float]) -> float:
    error, size = math.dist(approximate, exact), math.hypot(*exact)
    if size == 0:
        return math.inf if error else 0.0
    return error / size


def groups_to_check(groups: Mapping[str, Ints], estimates: NDArray[np.float64]) -> dict[str, Ints]:
    """The first, since estimates are worst near the input, and a few with the largest estimates."""
    names = [name for name, members in groups.items() if len(members) > 1]
    names[1:] = sorted(names[1:], key=lambda name: -abs(estimates[groups[name]]).sum())
    return {name: groups[name] for name in names[:_SUMS]}


def sums_of(
    groups: Mapping[str, Ints], estimates: NDArray[np.float64], effects: Sequence[float]
) -> dict[str, list[float]]:
    """For each group, the sum of its estimates beside the exact effect of patching it whole."""
    return {
        name: [float(estimates[members].sum()), effect]
        for (name, members), effect in zip(groups.items(), effects, strict=True)
    }


def with_sums(
    agreement: Agreement,
    groups: Mapping[str, Ints],
    estimates: NDArray[np.float64],
    exact: ExactEffects,
    name_of: Callable[[int], str],
    *,
    parts: int = 2,
) -> Agreement:
    """`agreement`, once some groups have been patched whole, and the worst has been searched.

    A large effect that is estimated as small is seldom drawn at random, but it spoils a sum.

    Args:
        groups: The places of each group's members.
        estimates: Every score's mean over the examples that `exact` runs.
        name_of: Names a score.
        parts: Into how many parts each step of the search divides a group.
    """
    groups = groups_to_check(groups, estimates)
    if not groups:
        return agreement
    sets = list(groups.values())
    effects = exact(sets)
    agreement = replace(agreement, sums=sums_of(groups, estimates, effects))

    # Only an error as large as the scores that were checked for their size is worth a search.
    sizes = sorted(map(abs, agreement.approximate.values()), reverse=True)
    floor = max(sizes[agreement.largest - 1], sizes[0] / 4)
    while True:
        errors = [abs(effect - estimates[x].sum()) for x, effect in zip(sets, effects, strict=True)]
        place = int(np.argmax(errors))
        worst, effect = sets[place], effects[place]
        if max(errors) <= floor:
            break
        if len(worst) > 1:
            sets = np.array_split(worst, min(parts, len(worst)))
            effects = exact(sets)
            continue
        name, estimate = name_of(int(worst[0])), float(estimates[worst[0]])
        if name in agreement.exact or max(errors) <= _LARGEST_ERROR * abs(effect):
            break
        approximate, checked = agreement.approximate | {name: estimate}, agreement.exact.copy()
        checked[name] = effect
        return replace(agreement, approximate=approximate, exact=checked, missed=[name])
    return agreement


def with_gradient(
    config: ExecutionConfig, gradient: str | None, default: str | None
) -> ExecutionConfig:
    """`config` with the user's `gradient=`. A method that takes none has no `default`."""
    chosen = replace(config, gradient=(default or "plain") if gradient is None else gradient)
    if default is None and gradient is not None:
        warn(f"gradient={gradient!r} has no effect: exact patching takes no gradient.")
    return chosen


def examples_to_check(check: int | None, seed: int, *, is_exact: bool = False) -> int:
    """The number of examples that `check=` means. It warns of an option that has no effect."""
    count = _EXAMPLES if check is None else whole_number(check, "check", minimum=0)
    if is_exact and check:
        warn(f"check={check} has no effect: method='exact' needs no check.")
    if whole_number(seed, "seed", minimum=0) and (is_exact or not count):
        warn(f"seed={seed} has no effect: it chooses only what an estimate is checked on.")
    return 0 if is_exact else count


class ExactPatchingSample:
    """Chooses the examples and the scores on which an approximation is checked.

    Args:
        examples: All examples.
        count: How many of them to use.

    Attributes:
        sample: The chosen examples.
        others: The remaining ones.
    """

    def __init__(self, examples: Ints, count: int, seed: int) -> None:
        self._random = np.random.default_rng(seed)
        order = self._random.permutation(examples)
        self.sample, self.others = np.sort(order[:count]), np.sort(order[count:])

    def choose(self, scores: NDArray[np.float64]) -> Ints:
        """The places of the largest of `scores`, and then of some random others."""
        order = np.argsort(-abs(scores), kind="stable")
        return np.append(order[:_EACH], self._random.permutation(order[_EACH:])[:_EACH])

    def agreement(
        self, names: Sequence[str], approximate: Sequence[float], exact: Sequence[float]
    ) -> Agreement:
        """The result, from the chosen scores' means over `sample`."""
        return Agreement(
            approximate=dict(zip(names, map(float, approximate), strict=True)),
            exact=dict(zip(names, map(float, exact), strict=True)),
            largest=min(_EACH, len(names)),
            examples=len(self.sample),
        )
