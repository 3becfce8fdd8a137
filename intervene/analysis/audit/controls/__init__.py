"""The controls that an audit sets beside an alignment's score.

To add one, write a function that takes the `AuditSet` and returns `Scores`, and list it here. It
raises `Unavailable`, with the reason, where it does not apply. Controls that need the same passes
get them from a function that is marked `once_per_audit`.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from intervene.analysis.audit.audit_set import AuditSet
from intervene.analysis.audit.controls import dormant, refits, simple
from intervene.analysis.audit.scores import Scores

Subject = Literal["alignment", "baseline", "task"]


@dataclass(frozen=True)
class ControlEntry:
    """How to measure a control, and how to show it.

    Attributes:
        measure: Gives its scores.
        meaning: Its words in the printed table. `{task}` stands for the score of the task.
        row: Where it comes in the table and the plot. Lower numbers come first.
        subject: What it scores: the alignment itself, a baseline for it, or the model's task.
            Scores of the task are by the task's metric, and use no source.
        is_refit: Whether it fits again, so that it needs the fit and `refit=` can switch it off.
        details_by_variable: Whether its details are its mean for each variable.
    """

    measure: Callable[[AuditSet], Scores]
    meaning: str
    _: KW_ONLY
    row: int
    subject: Subject = "baseline"
    is_refit: bool = False
    details_by_variable: bool = False


# An audit names the controls that it has skipped in this order.
CONTROLS = {
    "full": ControlEntry(simple.full, "the whole vector", row=12),
    "none": ControlEntry(simple.none, "no swap", row=4),
    "majority": ControlEntry(simple.majority, "the best constant answer", row=5),
    "random": ControlEntry(simple.random, "random subspaces of the same size", row=6),
    "task": ControlEntry(simple.task, "{task}, with no swap", row=15, subject="task"),
    "cause": ControlEntry(
        simple.cause,
        "swaps that should change the answer",
        row=1,
        subject="alignment",
        details_by_variable=True,
    ),
    "isolation": ControlEntry(
        simple.isolation,
        "swaps that should not",
        row=2,
        subject="alignment",
        details_by_variable=True,
    ),
    "ablated": ControlEntry(
        simple.ablated,
        "{task}, with the subspace ablated",
        row=16,
        subject="task",
        details_by_variable=True,
    ),
    "row_space": ControlEntry(dormant.row_space, "the part that the next layer reads", row=13),
    "null_space": ControlEntry(dormant.null_space, "the part that it cannot read", row=14),
    "shuffled_labels": ControlEntry(
        refits.shuffled_labels, "a refit on shuffled labels", row=7, is_refit=True
    ),
    "arbitrary_labels": ControlEntry(
        refits.arbitrary_labels, "a refit on arbitrary labels", row=8, is_refit=True
    ),
    "random_model": ControlEntry(
        refits.random_model, "a refit in an untrained model", row=9, is_refit=True
    ),
    "complement": ControlEntry(
        refits.complement, "a refit outside the subspace", row=10, is_refit=True
    ),
    "other_seeds": ControlEntry(
        refits.other_seeds, "refits from other seeds", row=3, subject="alignment", is_refit=True
    ),
    "mean": ControlEntry(refits.mean, "the difference of means", row=11, is_refit=True),
}


def subject_of(name: str) -> Subject:
    """What the row of this name scores. It may be `"learned"`, or any name from a saved audit."""
    if name == "learned":
        return "alignment"
    return CONTROLS[name].subject if name in CONTROLS else "baseline"
