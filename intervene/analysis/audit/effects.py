"""The subspace's effect beside two others: the whole vector's, and that on arbitrary labels."""

import itertools
import math
from collections.abc import Callable

import numpy as np

from intervene.analysis.audit.evidence import Evidence
from intervene.analysis.audit.scores import Scores

_ANGLES = 65  # at which to look for each end of a ratio's interval


def movements(evidence: Evidence) -> tuple[Scores, Scores] | None:
    """How far the subspace and the whole vector each move the answer towards a label that differs.

    These are changes of the margin, whatever the metric. Accuracy and probability stop at 1, where
    they would hide how much further one of the two goes.
    """
    if not evidence.margins or not evidence.changing.any():
        return None
    none = evidence.margins["none"].double()
    subspace = Scores(evidence.margins["learned"] - none, evidence.changing)
    whole = Scores(evidence.margins["full"] - none, evidence.changing)
    return subspace, whole


def ratio(
    evidence: Evidence, subspace: Scores, whole: Scores
) -> tuple[float, tuple[float, float]] | None:
    """The ratio of two means, with its 95% interval, unless neither mean is positive.

    The interval is Fieller's: the ratios `r` for which `subspace - r * whole` is not clearly above
    or below zero. So it has no upper end unless `whole` is clearly positive. Where `whole` is not
    positive at all, no multiple of it reaches `subspace`, and the ratio is infinite.
    """
    if subspace.mean <= 0 and whole.mean <= 0:
        return None
    value = subspace.mean / whole.mean if whole.mean > 0 else math.inf
    clusters = evidence.clusters.among(subspace.among)
    numerators, denominators = subspace.kept, whole.kept

    def bounds(angle: float) -> tuple[float, float]:
        """The interval of the gap for the ratio `tan(angle)`. An angle can reach infinity."""
        gap = math.cos(angle) * numerators - math.sin(angle) * denominators
        return clusters.interval(gap, is_share=False)

    low = _first_clear(lambda angle: bounds(angle)[0], value, -math.inf)
    high = _first_clear(lambda angle: -bounds(angle)[1], value, math.inf)
    return value, (low, high)


def _first_clear(clearance: Callable[[float], float], start: float, end: float) -> float:
    """The first ratio from `start` towards `end` at whose angle `clearance` is positive."""
    from scipy import optimize

    angles = np.linspace(math.atan(start), math.atan(end), _ANGLES).tolist()
    if clearance(angles[0]) > 0:
        return start
    for previous, angle in itertools.pairwise(angles):
        if clearance(angle) > 0:
            return math.tan(optimize.brentq(clearance, previous, angle))
    return end


def gains(evidence: Evidence) -> tuple[Scores, Scores] | None:
    """How much better than no swap the alignment does, and the refit on arbitrary labels."""
    control = evidence.controls.get("arbitrary_labels")
    if control is None or evidence.arbitrary_none is None:
        return None
    among = evidence.learned.among
    return (
        Scores(evidence.sign * (evidence.learned.values - evidence.controls["none"].values), among),
        Scores(evidence.sign * (control.values - evidence.arbitrary_none), among),
    )
