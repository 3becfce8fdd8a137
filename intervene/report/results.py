"""The scores of a sweep, as the printed summary, results.csv and the report show them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from intervene.analysis.scores import Groups, Score, score_of, title_of
from intervene.analysis.sweep_plots import size_of
from intervene.analysis.sweep_result import Sweep
from intervene.data.examples import Example
from intervene.execution.config import ExecutionConfig
from intervene.execution.executor import Executor
from intervene.interventions.intervention import Intervention
from intervene.metrics import METRICS
from intervene.model import IntervenableModel
from intervene.report.tokens import Tokens

Row = dict[str, Any]
# Accuracy with the task's few answers as every example's choices, where the user gave none.
AMONG_ANSWERS = "accuracy_among_answers"


@dataclass(frozen=True)
class Results:
    """A sweep, with the test scores that its rows lack.

    Attributes:
        metrics: Those that the user asked for.
        best_by_method: Each method's best row, which is chosen as the sweep's best is.
        scores: For each method, the score of that row on each metric. With one method and one
            metric, the audit has that score, so this and `no_swap` are empty.
        no_swap: The unedited model's score on each metric.
        among_answers: The `AMONG_ANSWERS` of each row, if that was measured.
    """

    sweep: Sweep
    metrics: Sequence[str]
    best_by_method: dict[str, Row]
    scores: dict[str, dict[str, Score]]
    no_swap: dict[str, Score]
    among_answers: list[float]

    @property
    def table(self) -> list[list[str]]:
        """A header, a row for each method and one for no swap. It is empty for a single score."""
        if not self.scores:
            return []
        rows = [["method", "best cell", *map(heading_of, self.no_swap)]]
        for method, row in self.best_by_method.items():
            rows.append([method, place_of(row), *map(with_interval, self.scores[method].values())])
        return [*rows, ["no swap", "", *map(with_interval, self.no_swap.values())]]

    @property
    def among_answers_text(self) -> str:
        """The best cell's `AMONG_ANSWERS` as a sentence, if that was measured."""
        if not self.among_answers:
            return ""
        return (
            "Among those answers, the best cell's test accuracy is "
            f"{with_interval(self.scores[self.sweep.best['method']][AMONG_ANSWERS])}, against "
            f"{self.no_swap[AMONG_ANSWERS].value:.3f} with no swap."
        )

    def csv_rows(self, tokens: Tokens) -> list[Row]:
        """The sweep's rows. A first metric other than accuracy has its own name, not `iia`."""
        sweep, texts, rows = self.sweep, tokens.quoted(), []
        name = "iia" if sweep.metric == "accuracy" else sweep.metric
        for at, row in enumerate(sweep.rows):
            own = {
                re.sub(r"^(random_|train_|val_)?iia", rf"\1{name}", k): x for k, x in row.items()
            }
            own |= {AMONG_ANSWERS: self.among_answers[at]} if self.among_answers else {}
            rows.append(own | {"token_text": texts[row["token"]], "best": row is sweep.best})
        return rows


def results_of(
    model: IntervenableModel,
    sweep: Sweep,
    test: Sequence[Example],
    metrics: Sequence[str],
    answers: Sequence[Any] | None,
    batch_size: int,
) -> Results:
    """Score each method's best cell on `metrics`, and every cell among any `answers`."""
    methods = dict.fromkeys(row["method"] for row in sweep.rows)
    best = {m: sweep._best_of([row for row in sweep.rows if row["method"] == m]) for m in methods}
    if len(best) == len(metrics) == 1 and not answers:
        return Results(sweep, metrics, best, {}, {}, [])

    def measure(
        rows: Sequence[Row], examples: Sequence[Example], names: Sequence[str]
    ) -> list[dict[str, Score]]:
        """The scores with no swap, and then those of each of `rows`."""
        alignments, scorers = (
            [sweep.fit(row).alignment for row in rows],
            [METRICS[n] for n in names],
        )
        groups, config = (
            list(dict.fromkeys(x.locations for x in alignments)),
            ExecutionConfig(batch_size),
        )
        with Executor.open(
            model._network, {"test": examples}, groups, config, scorers, together=True
        ) as executor:
            indices = executor.data.splits["test"]
            every = executor.score([Intervention(), *alignments], indices, *scorers)
        clusters = Groups.of(executor.data, indices).clusters
        return [
            {name: score_of(x, name, clusters) for name, x in zip(names, own, strict=True)}
            for own in every.unbind(1)
        ]

    no_swap, *found = measure([*best.values()], test, metrics)
    scores, cells = dict(zip(best, found, strict=True)), list[dict[str, Score]]()
    if answers:
        unedited, *cells = measure(
            sweep.rows, [replace(e, choices=answers) for e in test], ["accuracy"]
        )
        no_swap[AMONG_ANSWERS] = unedited["accuracy"]
        for method, row in best.items():
            scores[method][AMONG_ANSWERS] = cells[sweep.rows.index(row)]["accuracy"]
    return Results(sweep, metrics, best, scores, no_swap, [x["accuracy"].value for x in cells])


def heading_of(metric: str) -> str:
    """What a heading calls a metric."""
    is_falling = metric in METRICS and not METRICS[metric].higher_is_better
    return title_of(metric).replace("_", " ") + " (lower is better)" * is_falling


def place_of(row: Row) -> str:
    """Where a cell swaps, in words."""
    layer = f" at layer {row['layer']}" * (row["layer"] is not None)
    return f"{row['component']}{layer}, token {row['token']}, {size_of(row)}"


def with_interval(score: Score) -> str:
    """A score, and its 95% interval in brackets."""
    low, high = score.interval
    return f"{score.value:z.3f} [{low:z.3f}, {high:z.3f}]"
