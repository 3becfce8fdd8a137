"""Results for each value of a column of the user's file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from intervene.analysis.evaluate import evaluate
from intervene.analysis.patching.result import PatchGrid
from intervene.data.examples import Example
from intervene.interventions.alignment import Alignment
from intervene.model import IntervenableModel
from intervene.report.results import heading_of, with_interval
from intervene.results.scores import Score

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
    if not (columns := [x for x in columns if any(x in example.info for example in test)]):
        return []
    options: dict[str, Any] = {"metric": list(metrics), "batch_size": batch_size, "progress": False}
    swapped, no_swap = (evaluate(model, x, test, **options).metrics for x in (alignment, None))
    found = []
    for column in columns:
        for metric in metrics:
            before = no_swap[metric].by(column)
            found += [
                GroupScore(column, value, metric, score, before[value])
                for value, score in swapped[metric].by(column).items()
            ]
    return found


def table(scores: Sequence[GroupScore]) -> list[list[str]]:
    """A header, and a row of text for each of `scores`."""
    header = ["group", "examples", "metric", "best cell", "no swap"]
    return [header] + [
        [
            title(own.column, own.value),
            str(own.swapped.count),
            heading_of(own.metric),
            with_interval(own.swapped),
            with_interval(own.no_swap),
        ]
        for own in scores
    ]


def csv_rows(scores: Sequence[GroupScore]) -> list[Row]:
    """A row of breakdown.csv for each of `scores`."""
    return [
        {"group": title(own.column, own.value), "count": own.swapped.count, "metric": own.metric}
        | {"value": own.swapped.value, "low": own.swapped.interval[0]}
        | {"high": own.swapped.interval[1], "no_intervention": own.no_swap.value}
        for own in scores
    ]


def group_grids(
    grids: Mapping[str, PatchGrid], columns: Sequence[str]
) -> dict[tuple[str, str], PatchGrid]:
    """Each metric's grid on each group of examples, by the group's title and the metric."""
    return {
        (title(column, value), metric): own
        for column in columns
        for metric, grid in grids.items()
        for value, own in grid.by(column).items()
    }


def title(column: str, value: str | None) -> str:
    """A group's name. With the column first, no spreadsheet takes it for a number or a date."""
    return f"{column} is empty" if value is None else f"{column} = {value}"
