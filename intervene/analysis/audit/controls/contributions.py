"""What each variable does at each of its sites, so that a good one cannot hide a useless one."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from intervene.analysis.audit.audit_set import AuditSet, Scores, subspaces_of
from intervene.interventions.bases import Coordinates
from intervene.interventions.intervention import swaps
from intervene.sites import Location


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


def contributions(
    audited: AuditSet, row_spaces: Mapping[Location, Coordinates]
) -> Iterator[Contribution]:
    """One for each variable at each site, if the alignment has several."""
    every = subspaces_of(audited.alignment)
    for location, subspace in every.items() if len(every) > 1 else ():
        site, variable = location.site, str(location.variable)
        if not (among := audited.should_change(variable)).any():
            continue
        variants = [{own: x for own, x in every.items() if own != location}, {location: subspace}]
        variants += [{location: row_spaces[location]}] if location in row_spaces else []
        scores = audited.scores([*map(swaps, variants)])
        without, alone, *row = (Scores(own, among) for own in scores)
        yield Contribution(variable, repr(site), alone, without, row[0] if row else None)
