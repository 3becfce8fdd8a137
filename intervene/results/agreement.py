"""How well an approximation agrees with exact patching, on a sample."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from intervene.results.flags import Flag, Flags
from intervene.utils.activations import Ints
from intervene.utils.indexing import whole_number
from intervene.utils.warn import warn

_EACH = 5  # the number of largest scores that are checked, and of random ones
_LARGEST_ERROR = 0.5
_EXAMPLES = 8


@dataclass(frozen=True, kw_only=True)
class Agreement:
    """An approximation's check of itself: some of its scores beside those of exact patching.

    The scores are the five largest and five random others. Both kinds of figure are means over
    the same few examples, so they differ from the means over all examples.

    Attributes:
        approximate: The approximation's scores, by name. The largest come first.
        exact: The scores of exact patching, by the same names.
        largest: How many of them were chosen for their size.
        examples: The number of examples behind them.
    """

    approximate: dict[str, float]
    exact: dict[str, float]
    largest: int
    examples: int

    @property
    def error(self) -> float:
        """The length of the vector of errors, as a share of the length of the exact scores."""
        error = math.dist(self.approximate.values(), self.exact.values())
        size = math.hypot(*self.exact.values())
        if size == 0:
            return math.inf if error else 0.0
        return error / size

    @property
    def correlation(self) -> float:
        """Pearson's correlation of the two kinds of score; NaN if either is constant."""
        approximate, exact = list(self.approximate.values()), list(self.exact.values())
        if not (np.ptp(approximate) and np.ptp(exact)):
            return math.nan
        return float(np.corrcoef(approximate, exact)[0, 1])

    @property
    def flags(self) -> Flags:
        """A warning in plain words, if `error` is over a half."""
        if self.error <= _LARGEST_ERROR:
            return Flags()
        worst = max(self.exact, key=lambda name: abs(self.exact[name] - self.approximate[name]))
        text = (
            f"The approximation is far from exact patching: on {self.examples} examples it gives "
            f"{self.approximate[worst]:.3g} for {worst}, whose exact effect is "
            f"{self.exact[worst]:.3g}. Use it to find candidates, and patch those exactly."
        )
        return Flags([Flag(text, "approximation")])

    def __str__(self) -> str:
        return (
            f"Against exact patching, on {self.examples} examples, the {self.largest} largest and "
            f"{len(self.exact) - self.largest} random scores are off by {self.error:.0%} "
            f"(correlation {self.correlation:.2f})."
        )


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
