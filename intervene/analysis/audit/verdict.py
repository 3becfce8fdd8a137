"""An audit in plain words: what was found, how far to trust it, and what to try next."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from intervene.analysis.audit.flags import needs_more_examples
from intervene.metrics import facts_by_name
from intervene.results.flags import Flag

if TYPE_CHECKING:
    from intervene.analysis.audit.report import Audit

SWITCHED_OFF = "it was switched off"
_MOST_ADVICE = 3
_ELSEWHERE = "Sweep other layers, tokens and ranks, or reconsider the causal model."
_SIMPLER = "Use a lower rank or more training examples, and keep to a linear basis."
_LONGER = "Train for longer or on more examples, and report several seeds."
_MORE_INPUTS = "Test on more distinct inputs."
_CHOICES = "Give each example choices, or use the metric logit_difference."
_HIGHER_RANK = ("incomplete", "not_necessary")
_LOWER_RANK = {"random_model", "memorisation", "not_isolated"}
_NATURAL = "natural=True (--natural on the command line)"
# For each flag, the gravest first: what it means, and what to try. The advice for the two that have
# none depends on how the alignment was found.
_DOUBTS = {
    "leakage": ("the test is not wholly held out", "Test on inputs that training never had."),
    "poor_task": (
        "the model itself often fails the task",
        "Use prompts or a model with which it does the task. If it is well above chance, keep the "
        "examples that it gets right (iv.keep_correct).",
    ),
    "random_model": ("the same fit does well in an untrained model", _SIMPLER),
    "dormant": (
        "the swap may work by a path that the model leaves idle",
        "Compare with a difference of means, and try a site whose whole vector moves the answer.",
    ),
    "excess": ("the subspace moves the answer much further than the whole vector does", ""),
    "divergence": ("the swapped activations are unlike the model's own", ""),
    "not_selective": (
        "the same fit also makes the model give arbitrary labels",
        "Report the selectivity beside the score, and compare with a difference of means.",
    ),
    "memorisation": ("the fit is free enough to learn shuffled labels", _SIMPLER),
    "averaging": (
        "averaging over tokens changes the answer by itself",
        "Select one token, or use across='each'.",
    ),
}
_SHORTFALLS = {
    "untested": (
        "a variable was not tested",
        "Add test examples whose swap of each variable should change the answer.",
    ),
    "no_better": ("a variable does not clearly beat the controls", _ELSEWHERE),
    "no_effect": (
        "a part of the alignment has no clear effect",
        "Leave that part out, or move it to another site.",
    ),
    "weak_cause": ("most swaps that should change the answer do not", _ELSEWHERE),
    "not_isolated": (
        "the swap moves more than the variable",
        "Train with isolation=0.5 (--isolation on the command line), or lower the rank.",
    ),
    "incomplete": ("the site may hold another copy of the variable", "Try DAS at a higher rank."),
    "not_necessary": (
        "the model does its task without it",
        "Look for another copy: align several sites together, or try DAS at a higher rank.",
    ),
    "unstable_score": ("another seed does much worse", _LONGER),
    "unstable_direction": ("other seeds find other directions", _LONGER),
}


def verdict(report: "Audit") -> str:
    """A line for each of the three."""
    if among := report.among_answers:
        low, high = among["learned"].interval
        return (
            f"Found: Among the task's answers, the swaps reach a test accuracy of "
            f"{among['learned'].value:.2f} (95% interval {low:.2f} to {high:.2f}), against "
            f"{among['none'].value:.2f} with no swap and {among['full'].value:.2f} with the whole "
            f"vector. Over the whole vocabulary the IIA is {report.value:.2f}.\n"
            "Trust: The model's top token is mostly none of the answers, so controls that count "
            "only the top token cannot judge this result.\n"
            "Next: Audit with metric='accuracy_among_answers', or give each example choices."
        )
    flags = [own if isinstance(own, Flag) else Flag(own) for own in report.flags]
    failed = any(flag.name == "no_better" and flag.variable is None for flag in flags)
    names = {flag.name for flag in flags}
    advice = [*dict.fromkeys(_advice(report, flags, failed=failed))][:_MOST_ADVICE]
    return (
        f"Found: {_found(report)}\n"
        f"Trust: {_trust(report, names, failed=failed)}\n"
        f"Next: {' '.join(advice)}"
    )


def _found(report: "Audit") -> str:
    others = {"none": "no swap", "full": "the whole vector", "mean": "a difference of means"}
    against = [
        f"{report.controls[name].value:z.2f} with {words}"
        for name, words in others.items()
        if name in report.controls
    ]
    low, high = report.learned.interval
    title = facts_by_name(report.metric).title
    return (
        f"The swaps reach a test {title} of {report.value:z.2f} (95% interval "
        f"{low:z.2f} to {high:z.2f}), against {_listed(against)}."
    )


def _trust(report: "Audit", names: set[str], *, failed: bool) -> str:
    doubts, shortfalls = (
        [meaning for name, (meaning, _) in table.items() if name in names]
        for table in (_DOUBTS, _SHORTFALLS)
    )
    if failed:
        text = "This is no evidence that the model holds the variable here, since it is not "
        text += "clearly better than the controls."
        return text + f" Also, {_listed(doubts)}." * bool(doubts)
    if doubts:
        text = f"Do not yet take this for the model's own mechanism: {_listed(doubts)}."
        return text + f" Also, {_listed(shortfalls)}." * bool(shortfalls)
    if shortfalls:
        return (
            f"The swaps have an effect, but support the claim only in part: {_listed(shortfalls)}."
        )
    if names:  # from a file that has only the flags' text
        return "Read the flags before you rely on this result."
    if _is_whole(report):
        return "No check found a fault, but a swap of the whole vector singles out no variable."
    if missing := _missing(report):
        return f"No check found a fault, but some could be missed without {_listed(missing)}."
    return (
        "No check found a fault. That is good evidence, though no proof, that the model holds the "
        "variable here."
    )


def _is_whole(report: "Audit") -> bool:
    return "random" in report.skipped  # only the whole vector has no random subspace of its size


def _missing(report: "Audit") -> list[str]:
    """The weightier checks that did not run."""
    groups = {
        "the checks that need a base_label": ["task"],
        "the refits that did not run": ["random_model", "complement"],
    }
    missing = [words for words, names in groups.items() if report.skipped.keys() & {*names}]
    return missing + ["the check for leakage, which needs the fit"] * (report.leakage is None)


def _advice(report: "Audit", flags: Sequence[Flag], *, failed: bool) -> Iterator[str]:
    names = {flag.name for flag in flags}
    if failed:
        # Each of these explains the failure, so another site would do no better.
        causes = [name for name in ("untested", "poor_task", "random_model") if name in names]
        yield from (_advice_on(report, flag) for flag in flags if flag.name in causes)
        if not causes:
            yield next(_advice_on(report, flag) for flag in flags if flag.name == "no_better")
        return
    if names & {"excess", "divergence"}:
        yield _about_natural(report)
    for name in _DOUBTS | _SHORTFALLS:
        if name in _HIGHER_RANK and (names & _LOWER_RANK or _is_whole(report)):
            continue  # a higher rank is impossible, or would make another fault worse
        yield from filter(None, (_advice_on(report, flag) for flag in flags if flag.name == name))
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


def _advice_on(report: "Audit", flag: Flag) -> str:
    """The usual advice for `flag`, unless the scores show that it would not help."""
    if (evidence := report._evidence) is not None:
        if needs_more_examples(evidence, flag):
            return _MORE_INPUTS
        # Such a model knows the answers, and keep_correct would drop most examples for nothing.
        ranks_rightly = evidence.accuracy and (evidence.preference or 0) >= evidence.limits.task
        if flag.name == "poor_task" and ranks_rightly:
            return _CHOICES
    return (_DOUBTS | _SHORTFALLS)[flag.name][1]


def _about_natural(report: "Audit") -> str:
    evidence = report._evidence
    if evidence is not None and evidence.natural:
        return "Give natural= a larger weight, or try another site."
    keeps = "which keeps the swaps of a Rotation among natural activations"
    if evidence is not None and evidence.method == "das":
        return f"Train again with {_NATURAL}, {keeps}."
    return f"Try DAS with {_NATURAL}, {keeps}."


def _listed(parts: Sequence[str]) -> str:
    if len(parts) < 3:
        return ", and ".join(parts) if any(len(x) > 30 for x in parts) else " and ".join(parts)
    return f"{', '.join(parts[:-1])}, and {parts[-1]}"
