"""Results for each value of a column of the user's file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from intervene.analysis.patching.result import PatchGrid
from intervene.data.examples import Example
from intervene.interventions.alignment import Alignment
from intervene.model import IntervenableModel
from intervene.reports.results import heading_of, score_alignments, with_interval
from intervene.results.scores import Score
from intervene.results.tables import Table

Row = dict[str, Any]


@dataclass(frozen=True)
class GroupScore:
    """One metric on the examples that have `value` in `column`, with the swap and without."""

    column: str
    value: str | None
    metric: str
    swapped: Score
    no_swap: Score


def group_scores(
    model: IntervenableModel,
    alignment: Alignment,
    test: Sequence[Example],
    columns: Sequence[str],
    metrics: Sequence[str],
    batch_size: int,
) -> list[GroupScore]:
    """The score of `alignment` for each value of each of `columns`."""
    columns = [column for column in columns if any(column in example.info for example in test)]
    if not columns:
        return []
    by_metric = score_alignments(model._network, [alignment], test, metrics, batch_size)
    scores = []
    for column in columns:
        for metric, (no_swap, swapped) in by_metric.items():
            no_swap_by_value = no_swap.by(column)
            for value, score in swapped.by(column).items():
                scores.append(GroupScore(column, value, metric, score, no_swap_by_value[value]))
    return scores


def table(scores: Sequence[GroupScore]) -> Table:
    """A row of text for each of `scores`."""
    body = [
        [
            title(score.column, score.value),
            str(score.swapped.count),
            heading_of(score.metric),
            with_interval(score.swapped),
            with_interval(score.no_swap),
        ]
        for score in scores
    ]
    return Table(["group", "examples", "metric", "best cell", "no swap"], body)


def csv_rows(scores: Sequence[GroupScore]) -> list[Row]:
    """A row of breakdown.csv for each of `scores`."""
    return [
        {
            "group": title(score.column, score.value),
            "count": score.swapped.count,
            "metric": score.metric,
            **score.swapped.columns,
            "no_intervention": score.no_swap.value,
        }
        for score in scores
    ]


def group_grids(
    grids: Mapping[str, PatchGrid], columns: Sequence[str]
) -> dict[tuple[str, str], PatchGrid]:
    """Each metric's grid on each group of examples, by the group's title and the metric."""
    by_group = {}
    for column in columns:
        for metric, grid in grids.items():
            for value, group_grid in grid.by(column).items():
                by_group[title(column, value), metric] = group_grid
    return by_group


def title(column: str, value: str | None) -> str:
    """A group's name. With the column first, no spreadsheet takes it for a number or a date."""
    return f"{column} is empty" if value is None else f"{column} = {value}"
