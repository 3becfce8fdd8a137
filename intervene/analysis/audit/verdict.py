"""An audit in plain words: what was found, how far to trust it, and what to try next."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from intervene.analysis.audit.findings import Findings
from intervene.analysis.audit.flags import needs_more_examples
from intervene.results.flags import Flag


class _Words(NamedTuple):
    """What a flag means, and what to try."""

    meaning: str
    advice: str


SWITCHED_OFF = "it was switched off"
_MOST_ADVICE = 3
_ELSEWHERE = "Sweep other layers, tokens and ranks, or reconsider the causal model."
_SIMPLER = "Use more training examples, and the lowest rank and the simplest basis that will do."
_LONGER = "Train for longer or on more examples, and report several seeds."
_MORE_INPUTS = "Test on more distinct inputs."
_CHOICES = "Give each example choices, or use the metric logit_difference."
_WANT_HIGHER_RANK = ("incomplete", "not_necessary")
_WANT_LOWER_RANK = {"random_model", "memorisation", "not_isolated"}
_NATURAL = "natural=True (--natural on the command line)"
# These flags suggest that the effect is not the model's own. The gravest comes first. The advice on
# `excess` and `divergence` depends on how the alignment was found, so `_about_natural` gives it.
_DOUBTS = {
    "leakage": _Words("the test is not wholly held out", "Test on inputs that training never had."),
    "poor_task": _Words(
        "the model itself often fails the task",
        "Use prompts or a model with which it does the task. If it is well above chance, keep the "
        "examples that it gets right (iv.keep_correct).",
    ),
    "random_model": _Words("the same fit does well in an untrained model", _SIMPLER),
    "dormant": _Words(
        "the swap may work by a path that the model leaves idle",
        "Compare with a difference of means, and try a site whose whole vector moves the answer.",
    ),
    "excess": _Words("the subspace moves the answer much further than the whole vector does", ""),
    "divergence": _Words("the swapped activations are unlike the model's own", ""),
    "not_selective": _Words(
        "the same fit also makes the model give arbitrary labels",
        "Report the selectivity beside the score, and compare with a difference of means.",
    ),
    "memorisation": _Words("the fit is free enough to learn shuffled labels", _SIMPLER),
    "averaging": _Words(
        "averaging over tokens changes the answer by itself",
        "Select one token, or use across='each'.",
    ),
}
# These flags say that the effect supports the claim only in part.
_SHORTFALLS = {
    "untested": _Words(
        "a variable was not tested",
        "Add test examples whose swap of each variable should change the answer.",
    ),
    "no_better": _Words("a variable does not clearly beat the controls", _ELSEWHERE),
    "no_effect": _Words(
        "a part of the alignment has no clear effect",
        "Leave that part out, or move it to another site.",
    ),
    "weak_cause": _Words("most swaps that should change the answer do not", _ELSEWHERE),
    "not_isolated": _Words(
        "the swap moves more than the variable",
        "Train with isolation=0.5 (--isolation on the command line), or lower the rank.",
    ),
    "incomplete": _Words(
        "the site may hold another copy of the variable", "Try DAS at a higher rank."
    ),
    "not_necessary": _Words(
        "the model does its task without it",
        "Look for another copy: align several sites together, or try DAS at a higher rank.",
    ),
    "unstable_score": _Words("another seed does much worse", _LONGER),
    "unstable_direction": _Words("other seeds find other directions", _LONGER),
}
_WORDS = _DOUBTS | _SHORTFALLS


def verdict(report: Findings) -> str:
    """Three lines: what was found, how far to trust it, and what to try next."""
    among = report.among_answers
    if among:
        low, high = among["learned"].interval
        return (
            f"Found: Among the task's answers, the swaps reach a test accuracy of "
            f"{among['learned'].value:.2f} (95% interval {low:.2f} to {high:.2f}), against "
            f"{among['none'].value:.2f} with no swap and {among['full'].value:.2f} with the whole "
            f"vector. Over the whole vocabulary the IIA is {report.learned.value:.2f}.\n"
            "Trust: The model's top token is mostly none of the answers, so controls that count "
            "only the top token cannot judge this result.\n"
            "Next: Audit with metric='accuracy_among_answers', or give each example choices."
        )
    flags = [flag if isinstance(flag, Flag) else Flag(flag) for flag in report.flags]
    failed = has_failed(report)
    names = {flag.name for flag in flags}
    advice = list(dict.fromkeys(_advice(report, flags, failed=failed)))[:_MOST_ADVICE]
    return (
        f"Found: {_found(report)}\n"
        f"Trust: {_trust(report, names, failed=failed)}\n"
        f"Next: {' '.join(advice)}"
    )


def has_failed(report: Findings) -> bool:
    """Whether the alignment as a whole is not clearly better than its controls."""
    named = [flag for flag in report.flags if isinstance(flag, Flag)]
    return any(flag.name == "no_better" and flag.variable is None for flag in named)


def doubts_of(names: Collection[str]) -> list[str]:
    """Why the flags of these names suggest that the effect is not the model's own, as clauses."""
    return [words.meaning for name, words in _DOUBTS.items() if name in names]


def shortfalls_of(names: Collection[str]) -> list[str]:
    """How they say that the effect supports the claim only in part, as clauses."""
    return [words.meaning for name, words in _SHORTFALLS.items() if name in names]


def _found(report: Findings) -> str:
    comparisons = {"none": "no swap", "full": "the whole vector", "mean": "a difference of means"}
    against = [
        f"{report.controls[name].value:z.2f} with {words}"
        for name, words in comparisons.items()
        if name in report.controls
    ]
    low, high = report.learned.interval
    return (
        f"The swaps reach a test {report._facts.title} of {report.learned.value:z.2f} "
        f"(95% interval {low:z.2f} to {high:z.2f}), against {listed(against)}."
    )


def _trust(report: Findings, names: set[str], *, failed: bool) -> str:
    doubts, shortfalls = doubts_of(names), shortfalls_of(names)
    if failed:
        return (
            "This is no evidence that the model holds the variable here, since it is not clearly "
            f"better than the controls.{_also(doubts)}"
        )
    if doubts:
        return (
            f"Do not yet take this for the model's own mechanism: {listed(doubts)}."
            f"{_also(shortfalls)}"
        )
    if shortfalls:
        return (
            f"The swaps have an effect, but support the claim only in part: {listed(shortfalls)}."
        )
    if names:  # these flags have no names, since their file has only their text
        return "Read the flags before you rely on this result."
    if _is_whole(report):
        return "No check found a fault, but a swap of the whole vector singles out no variable."
    if missing := _missing(report):
        return f"No check found a fault, but some could be missed without {listed(missing)}."
    return (
        "No check found a fault. That is good evidence, though no proof, that the model holds the "
        "variable here."
    )


def _is_whole(report: Findings) -> bool:
    return "random" in report.skipped  # only the whole vector has no random subspace of its size


def _missing(report: Findings) -> list[str]:
    """The weightier checks that did not run."""
    missing = []
    if "task" in report.skipped:
        missing.append("the checks that need a base_label")
    if "random_model" in report.skipped or "complement" in report.skipped:
        missing.append("the refits that did not run")
    if report.leakage is None:
        missing.append("the check for leakage, which needs the fit")
    return missing


def _advice(report: Findings, flags: Sequence[Flag], *, failed: bool) -> Iterator[str]:
    names = {flag.name for flag in flags}
    if failed:
        # Each of these explains the failure, so another site would do no better.
        causes = [flag for flag in flags if flag.name in ("untested", "poor_task", "random_model")]
        for flag in causes:
            yield _advice_on(report, flag)
        if not causes:
            no_better = next(flag for flag in flags if flag.name == "no_better")
            yield _advice_on(report, no_better)
        return
    if names & {"excess", "divergence"}:
        yield _about_natural(report)
    for name, words in _WORDS.items():
        if name in _WANT_HIGHER_RANK and (names & _WANT_LOWER_RANK or _is_whole(report)):
            continue  # a higher rank is impossible, or would make another fault worse
        for flag in flags:
            if flag.name == name and words.advice:
                yield _advice_on(report, flag)
    if _is_whole(report):
        yield "Look for a subspace at this site, with DAS or a difference of means."
    if "task" in report.skipped:
        yield "Give each test example a base_label."
    if report.skipped.get("random_model") == SWITCHED_OFF:
        yield "Run the audit with its refits (refit=True, or without --no-refit)."
    if "" in names:
        yield "Run the audit again, for advice on each flag."
    if not names:
        yield "Test on inputs of another kind, and against a rival causal model."


def _advice_on(report: Findings, flag: Flag) -> str:
    """The usual advice for `flag`, unless the scores show that it would not help."""
    evidence = report._evidence
    if evidence is not None:
        if needs_more_examples(evidence, flag):
            return _MORE_INPUTS
        # Such a model knows the answers, and keep_correct would drop most examples for nothing.
        ranks_rightly = evidence.has_classes and (evidence.preference or 0) >= evidence.limits.task
        if flag.name == "poor_task" and ranks_rightly:
            return _CHOICES
    return _WORDS[flag.name].advice


def _about_natural(report: Findings) -> str:
    evidence = report._evidence
    if evidence is not None and evidence.natural:
        return "Give natural= a larger weight, or try another site."
    keeps = "which keeps the swaps of a Rotation among natural activations"
    if evidence is not None and evidence.method == "das":
        return f"Train again with {_NATURAL}, {keeps}."
    return f"Try DAS with {_NATURAL}, {keeps}."


def _also(parts: Sequence[str]) -> str:
    """A further sentence that lists `parts`, if there are any."""
    return f" Also, {listed(parts)}." if parts else ""


def listed(parts: Sequence[str]) -> str:
    """`parts` as a list in a sentence. Two short ones need no comma."""
    if len(parts) == 1:
        return parts[0]
    if len(parts) < 3 and all(len(part) <= 30 for part in parts):
        return " and ".join(parts)
    return f"{', '.join(parts[:-1])}, and {parts[-1]}"
