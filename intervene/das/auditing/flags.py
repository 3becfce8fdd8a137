"""When a control or a diagnostic is a concern."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from intervene.das.auditing.intervals import interval
from intervene.das.auditing.trial import Scores
from intervene.readings import Ints

_RIVALS = ("none", "majority", "random", "shuffled_labels", "random_model")
_LEAST_LEAD = 0.05
_LEAST_ACCURACY, _LEAST_CAUSE, _MOST_DAMAGE = 0.8, 0.5, 0.1
_MOST_DIVERGENCE, _MOST_DEGREES = 10.0, 45.0


@dataclass(frozen=True)
class Evidence:
    """All that an audit has measured.

    Attributes:
        bases: The base of each test example.
        is_binary: Whether scores are 0 or 1. Limits that are shares apply only then.
        spare: The variables that the model does as well without.
        leaked: The number of test examples with an input from training.
    """

    learned: Scores
    controls: Mapping[str, Scores]
    bases: Ints
    is_binary: bool
    spare: list[str]
    divergence: Mapping[str, float]
    angles: Mapping[str, list[float]]
    leaked: int | None

    def leads(self, first: Scores, second: Scores) -> bool:
        """Whether `first` is clearly higher, example by example, on those that count for it."""
        gap = Scores(first.values - second.values, first.among)
        bases = self.bases if first.among is None else self.bases[first.among]
        low, _ = interval(gap.kept, bases, is_share=False)
        return low > 0 and gap.mean >= _LEAST_LEAD * self.is_binary


def concerns(found: Evidence) -> Iterator[str]:
    """Each concern, in plain words."""
    learned, controls = found.learned, found.controls
    if found.leaked:
        yield (
            f"Leakage: {found.leaked} of the {len(found.bases)} test examples have an input that "
            "training or validation also had, so the IIA is not wholly held out."
        )
    if found.is_binary and (task := controls.get("task")) and task.mean < _LEAST_ACCURACY:
        yield (
            f"The model's own accuracy is only {task.mean:.2f}, so it may not compute the causal "
            "model at all."
        )
    rivals = [n for n in _RIVALS if n in controls and not found.leads(learned, controls[n])]
    if rivals:
        scores = ", ".join(f"{name} {controls[name].mean:.2f}" for name in rivals)
        verdict = "no better than the controls"
        if found.is_binary and all(learned.mean - controls[n].mean >= _LEAST_LEAD for n in rivals):
            count = len(set(found.bases))
            verdict = (
                f"not clearly above the controls, with only {count} distinct "
                f"base{'s' * (count > 1)} in the test"
            )
        yield f"The IIA of {learned.mean:.2f} is {verdict}: {scores}."
    if "none" not in rivals:  # otherwise there is no effect to explain
        yield from _about_the_effect(found)


def _about_the_effect(found: Evidence) -> Iterator[str]:
    learned, controls, none = found.learned, found.controls, found.controls["none"]
    halfway = (learned.mean + none.mean) / 2
    if (shuffled := controls.get("shuffled_labels")) and found.leads(learned, shuffled):
        fitted = shuffled.details["train_iia"]
        if fitted > (learned.mean + shuffled.mean) / 2:
            yield (
                f"Memorisation: a refit reaches {fitted:.2f} on shuffled training labels, so this "
                "fit has the freedom to learn almost anything. Trust only held-out scores."
            )
    if (row := controls.get("row_space")) and row.mean < halfway and found.leads(learned, row):
        yield (
            "Possible dormant pathway: the part of the subspace that the next layer reads "
            f"scores only {row.mean:.2f}, against {learned.mean:.2f} for the whole. The swap may "
            "work by a path that the model does not use. This test is disputed."
        )
    for site, ratio in found.divergence.items():
        if ratio > _MOST_DIVERGENCE:
            yield (
                f"Divergence: at {site}, the swaps move in directions that rarely vary. There, the "
                f"Mahalanobis distance from the natural mean is {ratio:.0f} times the usual one, "
                "so the model may never meet such activations."
            )
    if found.spare:
        yield (
            f"Not necessary: the model does its task about as well with {', '.join(found.spare)} "
            "ablated, so it has another copy or does not use this one."
        )
    if (other := controls.get("complement")) and other.mean >= halfway and found.leads(other, none):
        yield (
            f"Not complete: a refit outside the subspace reaches {other.mean:.2f}, so the variable "
            "may be duplicated at this site."
        )
    causes = controls["cause"].details if found.is_binary and "cause" in controls else {}
    if weak := [f"{name} {x:.2f}" for name, x in causes.items() if x < _LEAST_CAUSE]:
        yield f"Weak cause: most swaps that should change the answer do not ({', '.join(weak)})."
    if found.is_binary and (kept := controls.get("isolation")):
        before = Scores(none.values, kept.among)
        if before.mean - kept.mean > _MOST_DAMAGE and found.leads(before, kept):
            yield (
                f"Poor isolation: where the answer should stay, the swap lowers accuracy from "
                f"{before.mean:.2f} to {kept.mean:.2f}. It moves more than the variable."
            )
    if (seeds := controls.get("other_seeds")) and seeds.details["lowest"] < halfway:
        yield f"Unstable: another seed reaches only {seeds.details['lowest']:.2f}."
    for name, angles in found.angles.items():
        if angles[0] > _MOST_DEGREES:
            yield (
                f"Unstable: for {name}, another seed finds no direction within {angles[0]:.0f} "
                "degrees of this subspace, so these directions are not the only ones."
            )
