"""The rule that sets each limit from the calibration half.

Of a limit's candidates, take those that flag at most 2% of the sound networks, or else the fewest.
Of those, take the ones that catch the most faults of the kinds that the flag is meant for. Of
those, take the nearest to the convention. The limits are set in the order of `LIMITS`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import intervene as iv
from recipes.calibration.zoo import FAULTS, SOUND
from recipes.runs import Row

MOST_FALSE_ALARMS = 0.02
_SHARES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
_HIGH_SHARES = (0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95, 0.98)


@dataclass(frozen=True)
class Limit:
    """The flag that a limit raises, its value by convention, and the values to try."""

    flag: str
    convention: float
    candidates: Sequence[float]


LIMITS = {
    "lead": Limit("no_better", 0.05, (0.02, 0.05, 0.1, 0.15)),
    "task": Limit("poor_task", 0.8, _HIGH_SHARES),
    "cause": Limit("weak_cause", 0.5, _SHARES),
    "isolation": Limit("not_isolated", 0.1, (0.02, 0.05, 0.1, 0.15, 0.2, 0.3)),
    "row_space": Limit("dormant", 0.5, _SHARES),
    "excess": Limit("excess", 3.0, (1.25, 1.5, 2.0, 2.5, 3.0, 4.0, 5.0, 7.0, 10.0)),
    "divergence": Limit("divergence", 10.0, (1.5, 2.0, 3.0, 4.0, 5.0, 7.0, 10.0, 15.0, 20.0, 30.0)),
    "divergence_with_overshoot": Limit("divergence", 2.0, (1.5, 2.0, 3.0, 4.0, 5.0, 7.0, 10.0)),
    "overshoot": Limit("divergence", 1.1, (1.0, 1.05, 1.1, 1.2, 1.3, 1.5)),
    "complement": Limit("incomplete", 0.5, _SHARES),
    "ablated_probability": Limit("not_necessary", 0.9, _HIGH_SHARES),
    "ablated_accuracy": Limit("not_necessary", 0.95, _HIGH_SHARES),
    "memorisation": Limit("memorisation", 0.5, _SHARES),
    "random_model": Limit("random_model", 0.5, _SHARES),
    "arbitrary_labels": Limit("not_selective", 0.5, _SHARES),
    "other_seeds": Limit("unstable_score", 0.5, _SHARES),
    "angle": Limit("unstable_direction", 45.0, (30.0, 45.0, 60.0, 75.0, 90.0)),
}
CONVENTIONS = {name: limit.convention for name, limit in LIMITS.items()}


def flags_of(audit: iv.Audit, limits: Mapping[str, float]) -> set[str]:
    """The names of the flags that `audit` has under `limits`."""
    return {getattr(flag, "name", "") for flag in audit.with_limits(**limits).flags}


def calibrate(audits: Sequence[tuple[str, iv.Audit]]) -> Row:
    """From each network's kind and audit, the chosen `limits`, and the `trials` behind each."""
    limits = dict(CONVENTIONS)
    trials = {}
    sound = [audit for kind, audit in audits if kind in SOUND]
    for name, limit in LIMITS.items():
        faulty = [(kind, audit) for kind, audit in audits if limit.flag in FAULTS.get(kind, ())]
        false_alarms, caught = [], []
        for value in limit.candidates:
            tried = limits | {name: value}
            false_alarms.append(sum(limit.flag in flags_of(audit, tried) for audit in sound))
            caught.append(
                sum(1 for kind, audit in faulty if flags_of(audit, tried) & set(FAULTS[kind]))
            )
        trials[name] = {
            "candidates": list(limit.candidates),
            "sound": len(sound),
            "false_alarms": false_alarms,
            "faulty": len(faulty),
            "caught": caught,
        }
        limits[name] = choose(trials[name], limit.convention)
    return {"limits": limits, "trials": trials}


def choose(trial: Row, convention: float) -> float:
    """The candidate that the rule takes. Nearness is counted in places along the candidates."""
    candidates, false_alarms = trial["candidates"], trial["false_alarms"]
    allowed = max(MOST_FALSE_ALARMS * trial["sound"], min(false_alarms))
    best = max(
        (index for index, count in enumerate(false_alarms) if count <= allowed),
        key=lambda index: (trial["caught"][index], -abs(index - candidates.index(convention))),
    )
    return float(candidates[best])
