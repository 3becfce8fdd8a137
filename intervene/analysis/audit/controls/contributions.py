"""What each variable does at each of its sites, so that a good one cannot hide a useless one."""

from dataclasses import dataclass

from intervene.analysis.audit.audit_set import AuditSet, subspaces_of
from intervene.analysis.audit.controls.dormant import row_space_parts
from intervene.analysis.audit.scores import Scores
from intervene.interventions.intervention import swaps


@dataclass(frozen=True)
class Contribution:
    """The scores of one variable at one site, on its swaps that should change the answer.

    Attributes:
        alone: With this subspace swapped, and no other.
        without: With every subspace swapped but this one.
        row_space: With only the part of it that the next layer reads, if it has such a part.
    """

    variable: str
    site: str
    alone: Scores
    without: Scores
    row_space: Scores | None


def contributions(audited: AuditSet) -> list[Contribution]:
    """One for each variable at each site, if the alignment has several."""
    subspaces = subspaces_of(audited.alignment)
    if len(subspaces) < 2:
        return []
    row_parts = row_space_parts(audited)
    results = []
    for location, subspace in subspaces.items():
        variable = str(location.variable)
        among = audited.should_change(variable)
        if not among.any():
            continue
        rest = dict(subspaces)
        del rest[location]
        interventions = [swaps(rest), swaps({location: subspace})]
        if location in row_parts:
            interventions.append(swaps({location: row_parts[location]}))
        scores = [Scores(values, among) for values in audited.scores(interventions)]
        contribution = Contribution(
            variable=variable,
            site=repr(location.site),
            without=scores[0],
            alone=scores[1],
            row_space=scores[2] if location in row_parts else None,
        )
        results.append(contribution)
    return results
