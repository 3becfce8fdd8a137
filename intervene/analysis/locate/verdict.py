"""One sentence on what can be claimed, from the audits of the plain and the natural fit."""

from collections.abc import Mapping, Sequence

from intervene.analysis.audit.flags import untested_variables
from intervene.analysis.audit.report import Audit
from intervene.analysis.audit.verdict import doubts_of, has_failed, listed, shortfalls_of
from intervene.utils.plotting import decimal_places

PLAIN, NATURAL = "plain", "natural"
# These flags say that a swap works in a way that the model does not, which a natural fit may mend.
_UNNATURAL = "divergence", "excess", "dormant"


def basis_of_claim(audits: Mapping[str, Audit]) -> str:
    """The fit on which the claim rests: the plain one, unless its swaps are unlike the model's."""
    is_unnatural = any(name in audits[PLAIN].flags for name in _UNNATURAL)
    return NATURAL if is_unnatural or has_failed(audits[PLAIN]) else PLAIN


def verdict(
    audits: Mapping[str, Audit],
    basis: str,
    variables: Sequence[str],
    place: str,
    *,
    holds_input: bool,
    is_output: bool,
) -> str:
    """The sentence.

    Args:
        place: The subspace and its site, in words.
        holds_input: Whether the site only holds the token in which the pairs differ.
        is_output: Whether the answer is read from the site, with no later layer between.
    """
    audit, plain = audits[basis], audits[PLAIN]
    unshown = [name for name in variables if _is_unshown(audit, name)]
    shown = [name for name in variables if name not in unshown]
    if has_failed(audit) or not shown:
        doubts = doubts_of({flag.name for flag in plain.flags})
        if has_failed(plain) or all(_is_unshown(plain, name) for name in variables):
            also = f", and {listed(doubts)}" if doubts else ""
            return (
                f"No site was shown to hold {_subject(variables)}: the best, {place}, gives "
                f"{_score(plain)}, which is not clearly better than the controls{also}."
            )
        return (
            f"Plain DAS steers the answer from {place}, with {_score(plain)}, but that does not "
            f"show that the model holds {_subject(variables)} there: "
            f"{listed([*doubts, 'natural swaps are no better than the controls'])}."
        )

    names = {flag.name for flag in audit.flags if flag.variable not in unshown} - {"untested"}
    doubts, shortfalls = doubts_of(names), shortfalls_of(names)
    if holds_input:
        doubts.insert(0, "the pairs differ in that very token, and no later site carries it")
    swaps = "natural swaps" if basis == NATURAL else "swaps"
    if doubts:
        text = (
            f"{swaps.capitalize()} of {place} steer the answer, with {_score(audit)}, but that "
            f"does not show that the model holds {_subject(shown)} there: {listed(doubts)}"
        )
    else:
        text = (
            f"The evidence is that the model holds {'part of ' if shortfalls else ''}"
            f"{_subject(shown)} in {place}: {swaps} there give {_score(audit)}"
        )
        if basis == NATURAL and not has_failed(plain):
            unlike = "but with swaps that are unlike the model's own"
            text += f" (plain DAS gives {_number(plain.value, plain)}, {unlike})"
        if is_output:
            shortfalls.append("in the last layer it cannot be told from the answer itself")
        checks = "check that ran" if "random_model" in audit.skipped else "check"
        text += (
            f", though {listed(shortfalls)}" if shortfalls else f", and no {checks} found a fault"
        )
    return f"{text}; nothing was shown of {listed(unshown)}." if unshown else f"{text}."


def _is_unshown(audit: Audit, variable: str) -> bool:
    """Whether one of several variables was not tested, or did no better than the controls."""
    names = {flag.name for flag in audit.flags if flag.variable == variable}
    is_untested = audit._evidence is not None and variable in untested_variables(audit._evidence)
    return is_untested or "no_better" in names or "no_effect" in names


def _subject(variables: Sequence[str]) -> str:
    return f"the variable{'s' if len(variables) > 1 else ''} {listed(variables)}"


def _score(audit: Audit) -> str:
    facts, none = audit._facts, audit.controls["none"].value
    value, low, high, no_swap = (
        _number(x, audit) for x in (audit.value, *audit.learned.interval, none)
    )
    title = facts.title if facts.is_accuracy else facts.in_words
    return f"a test {title} of {value} [{low}, {high}] against {no_swap} with no swap"


def _number(value: float, audit: Audit) -> str:
    """`value`, with enough digits to tell the audit's score from that of no swap."""
    gap = abs(audit.value - audit.controls["none"].value)
    return f"{value:z.{2 if audit._facts.is_any_accuracy else decimal_places(gap)}f}"
