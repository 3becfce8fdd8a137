"""One sentence on what can be claimed, from the audits of the plain and the natural fit."""

from collections.abc import Mapping

from intervene.analysis.audit.report import Audit
from intervene.analysis.audit.verdict import doubts_of, has_failed, listed, shortfalls_of

PLAIN, NATURAL = "plain", "natural"
# These flags say that a swap works in a way that the model does not, which a natural fit may mend.
_UNNATURAL = "divergence", "excess", "dormant"


def basis_of_claim(audits: Mapping[str, Audit]) -> str:
    """The fit on which the claim rests: the plain one, unless its swaps are unlike the model's."""
    is_unnatural = any(name in audits[PLAIN].flags for name in _UNNATURAL)
    return NATURAL if is_unnatural or has_failed(audits[PLAIN]) else PLAIN


def verdict(
    audits: Mapping[str, Audit], basis: str, subject: str, place: str, *, holds_input: bool
) -> str:
    """The sentence.

    Args:
        subject: Such as "the variable X".
        place: The subspace and its site, in words.
        holds_input: Whether the site only holds the token in which the pairs differ.
    """
    audit, plain = audits[basis], audits[PLAIN]
    doubts = doubts_of(audit)
    if has_failed(audit) and has_failed(plain):
        also = f", and {listed(doubts_of(plain))}" if doubts_of(plain) else ""
        return (
            f"No site was shown to hold {subject}: the best, {place}, gives {_score(plain)}, which "
            f"is not clearly better than the controls{also}."
        )
    if holds_input:
        doubts.insert(0, "the pairs differ in that very token, and no later site carries it")
    if has_failed(audit):
        doubts = [*doubts_of(plain), "with natural swaps it is no better than the controls"]
    if doubts:
        return (
            f"A swap of {place} steers the answer, with {_score(plain)}, but that does not show "
            f"that the model holds {subject} there: {listed(doubts)}."
        )
    shortfalls = shortfalls_of(audit)
    text = (
        f"The evidence is that the model holds {'part of ' if shortfalls else ''}{subject} in "
        f"{place}: {'natural ' if basis == NATURAL else ''}swaps there give {_score(audit)}"
    )
    if basis == NATURAL and not has_failed(plain):
        text += (
            f" (plain DAS gives {plain.value:z.2f}, but with swaps that are unlike the model's own)"
        )
    if shortfalls:
        return f"{text}, though {listed(shortfalls)}."
    checks = "check that ran" if "random_model" in audit.skipped else "check"
    return f"{text}, and no {checks} found a fault."


def _score(audit: Audit) -> str:
    low, high = audit.learned.interval
    facts = audit._facts
    return (
        f"a test {facts.title if facts.is_accuracy else facts.in_words} of {audit.value:z.2f} "
        f"[{low:z.2f}, {high:z.2f}] against {audit.controls['none'].value:z.2f} with no swap"
    )
