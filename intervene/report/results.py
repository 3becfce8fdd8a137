"""The scores of a sweep, as the printed summary, results.csv and the report show them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from intervene.analysis.sweeps.result import Sweep
from intervene.analysis.sweeps.rows import size_of
from intervene.data.examples import Example
from intervene.execution.config import ExecutionConfig
from intervene.execution.executor import Executor
from intervene.interventions.intervention import Intervention
from intervene.metrics import METRICS, facts_by_name
from intervene.model import IntervenableModel
from intervene.report.tokens import Tokens
from intervene.results.rows import renamed, value_keys_as
from intervene.results.scores import Score
from intervene.results.scoring import score_examples

Row = dict[str, Any]


@dataclass(frozen=True)
class Results:
    """A sweep, with the test scores that its rows lack.

    Attributes:
        metrics: Those that the user asked for, and any that the sweep added.
        best_by_method: Each method's best row, which is chosen as the sweep's best is.
        scores: For each method, the score of that row on each metric. With one method and one
            metric, the audit has that score, so this and `no_swap` are empty.
        no_swap: The unedited model's score on each metric.
    """

    sweep: Sweep
    metrics: Sequence[str]
    best_by_method: dict[str, Row]
    scores: dict[str, dict[str, Score]]
    no_swap: dict[str, Score]

    @property
    def table(self) -> list[list[str]]:
        """A header, a row for each method and one for no swap. It is empty for a single score."""
        if not self.scores:
            return []
        rows = [["method", "best cell", *map(heading_of, self.no_swap)]]
        for method, row in self.best_by_method.items():
            rows.append([method, place_of(row), *map(with_interval, self.scores[method].values())])
        return [*rows, ["no swap", "", *map(with_interval, self.no_swap.values())]]

    def csv_rows(self, tokens: Tokens) -> list[Row]:
        """The sweep's rows. Each `value` also stands under its metric's name, or `iia`."""
        sweep, texts, rows = self.sweep, tokens.quoted(), []
        name = "iia" if sweep.metric == "accuracy" else sweep.metric
        keys = value_keys_as(name, sweep.fit().alignment.variables)
        for row in sweep.rows:
            added = {"token_text": texts[row["token"]], "best": row is sweep.best}
            rows.append(renamed(row, keys) | added | row)
        return rows


def results_of(
    model: IntervenableModel,
    sweep: Sweep,
    test: Sequence[Example],
    metrics: Sequence[str],
    batch_size: int,
) -> Results:
    """Score each method's best cell on `metrics`."""
    methods = dict.fromkeys(row["method"] for row in sweep.rows)
    best = {m: sweep._best_of([row for row in sweep.rows if row["method"] == m]) for m in methods}
    if len(best) == len(metrics) == 1:
        return Results(sweep, metrics, best, {}, {})
    alignments = [sweep.fit(row).alignment for row in best.values()]
    scorers = [METRICS[name] for name in metrics]
    groups = list(dict.fromkeys(alignment.locations for alignment in alignments))
    with Executor.open(
        model._network,
        {"test": test},
        groups,
        ExecutionConfig(batch_size=batch_size),
        scorers,
        together=True,
    ) as executor:
        indices = executor.data.splits["test"]
        by_metric = score_examples(executor, [Intervention(), *alignments], indices, scorers)
    no_swap, *found = (
        {name: scores[number].mean() for name, scores in by_metric.items()}
        for number in range(1 + len(alignments))
    )
    return Results(sweep, metrics, best, dict(zip(best, found, strict=True)), no_swap)


def heading_of(metric: str) -> str:
    """What a heading calls a metric."""
    facts = facts_by_name(metric)
    title = facts.title.replace("_", " ")
    return title if facts.higher_is_better else f"{title} (lower is better)"


def place_of(row: Row) -> str:
    """Where a cell swaps, in words."""
    layer = f" at layer {row['layer']}" * (row["layer"] is not None)
    return f"{row['component']}{layer}, token {row['token']}, {size_of(row)}"


def with_interval(score: Score) -> str:
    """A score, and its 95% interval in brackets."""
    low, high = score.interval
    return f"{score.value:z.3f} [{low:z.3f}, {high:z.3f}]"
