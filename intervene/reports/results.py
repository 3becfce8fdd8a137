"""The scores of a sweep, as the printed summary, results.csv and the report show them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from intervene.analysis.audit.report import Audit
from intervene.analysis.audit.verdict import listed
from intervene.analysis.locate.result import Located
from intervene.analysis.sweeps.result import Sweep
from intervene.analysis.sweeps.rows import size_of
from intervene.architectures.network import Network
from intervene.data.examples import Example
from intervene.execution.config import ExecutionConfig
from intervene.execution.executor import Executor
from intervene.interventions.alignment import Alignment
from intervene.interventions.intervention import Intervention
from intervene.metrics import METRICS, facts_by_name
from intervene.model import IntervenableModel
from intervene.reports.tokens import TokenColumns
from intervene.results.rows import renamed, value_keys_as
from intervene.results.scores import ExampleScores, Score
from intervene.results.scoring import score_examples
from intervene.results.site_words import site_in_words
from intervene.results.tables import Table
from intervene.training.result import Fit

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
    def audited_fit(self) -> Fit:
        """The best cell's, or after a search the one that the verdict rests on."""
        return self.sweep.trusted_fit if isinstance(self.sweep, Located) else self.sweep.fit()

    @property
    def table(self) -> Table:
        """A row for each method and one for no swap. It has no rows for a single score."""
        header = ["method", "best cell", *(heading_of(metric) for metric in self.no_swap)]
        body = []
        for method, scores in self.scores.items():
            place = place_of(self.sweep, self.best_by_method[method])
            body.append([method, place, *(with_interval(score) for score in scores.values())])
        if self.no_swap:
            body.append(["no swap", "", *(with_interval(score) for score in self.no_swap.values())])
        return Table(header, body)

    def csv_rows(self, tokens: TokenColumns) -> list[Row]:
        """The sweep's rows. Each `value` also stands under its metric's name, or `iia`."""
        sweep = self.sweep
        name = "iia" if facts_by_name(sweep.metric).is_accuracy else sweep.metric
        keys = value_keys_as(name, sweep.fit().alignment.variables)
        texts = tokens.quoted()
        rows = []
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
    best = best_rows(sweep)
    if len(best) == len(metrics) == 1:
        return Results(sweep, metrics, best, {}, {})
    alignments = [sweep.fit(row).alignment for row in best.values()]
    by_metric = score_alignments(model._network, alignments, test, metrics, batch_size)
    scores: dict[str, dict[str, Score]] = {method: {} for method in best}
    no_swap = {}
    for metric, (unedited, *by_method) in by_metric.items():
        no_swap[metric] = unedited.mean()
        for method, swapped in zip(best, by_method, strict=True):
            scores[method][metric] = swapped.mean()
    return Results(sweep, metrics, best, scores, no_swap)


def best_rows(sweep: Sweep) -> dict[str, Row]:
    """Each method's best row."""
    if isinstance(sweep, Located):  # its methods are only starts of DAS
        return {"das": sweep.best}
    rows_by_method: dict[str, list[Row]] = {}
    for row in sweep.rows:
        rows_by_method.setdefault(row["method"], []).append(row)
    return {method: sweep._best_of(rows) for method, rows in rows_by_method.items()}


def starts_table(results: Results) -> Table:
    """Each method's best cell, beside the controls that every sweep has."""
    sweep, body = results.sweep, []
    for method, row in results.best_by_method.items():
        score, random, unedited = sweep._leading(row)
        controls = ["" if method == "full" else f"{random:z.3f}", f"{unedited:z.3f}"]
        body.append([method, place_of(sweep, row), with_interval(score), *controls])
    score_heading = f"test {heading_of(sweep.chosen_by)}"
    return Table(["method", "best cell", score_heading, "random directions", "no swap"], body)


def controls_table(audit: Audit) -> Table:
    """The rows of an audit, each under its meaning and the name that its plot gives it."""
    _, *rows = audit._rows()
    body = [
        [f"{meaning} ({name.replace('_', ' ')})", score, interval, count]
        for name, score, interval, count, meaning in rows
    ]
    return Table(["what was scored", "score", "95% interval", "examples"], body)


def fits_table(found: Located) -> Table:
    """The chosen cell's two fits, side by side."""
    body = []
    for kind, audit in found.audits.items():
        divergence = max(audit.divergence.values(), default=None)
        concerns = ", ".join(flag.name.replace("_", " ") for flag in audit.flags) or "none"
        distance = "" if divergence is None else f"{divergence:.1f}"
        body.append([kind, with_interval(audit.learned), distance, concerns])
    return Table(["fit", f"test {heading_of(found.chosen_by)}", "divergence", "flags"], body)


def cells_table(found: Located) -> Table:
    """Every cell that a search trained."""
    starts = {"das": "random", "gradient_das": "the estimate", "gradient": "the estimate alone"}
    body = []
    for row, fit in zip(found.rows, found.fits, strict=True):
        test, _, _ = found._leading(row)
        epochs = str(fit.history[-1]["epoch"])
        place = place_of(found, row) + (" (chosen)" if row is found.best else "")
        score = f"{row[found._chooser]:z.3f}"
        body.append([place, starts[row["method"]], epochs, score, with_interval(test)])
    return Table(
        ["cell", "started from", "epochs", f"score on the {found._choosers}", "test score"], body
    )


def score_alignments(
    network: Network,
    alignments: Sequence[Alignment],
    test: Sequence[Example],
    metrics: Sequence[str],
    batch_size: int,
) -> dict[str, list[ExampleScores]]:
    """For each of `metrics`, the scores of `test` with no swap and then with each alignment."""
    scorers = [METRICS[name] for name in metrics]
    groups = list(dict.fromkeys(alignment.locations for alignment in alignments))
    config = ExecutionConfig(batch_size=batch_size)
    with Executor.open(network, {"test": test}, groups, config, scorers, together=True) as executor:
        examples = executor.data.splits["test"]
        return score_examples(executor, [Intervention(), *alignments], examples, scorers)


def heading_of(metric: str) -> str:
    """What a heading calls a metric."""
    facts = facts_by_name(metric)
    title = facts.title.replace("_", " ")
    return title if facts.higher_is_better else f"{title} (lower is better)"


def place_of(sweep: Sweep, row: Row) -> str:
    """What a cell swaps and where, in words."""
    sites = sweep.fits[sweep.rows.index(row)].alignment.sites
    return f"{listed([site_in_words(site) for site in sites])} ({size_of(row)})"


def with_interval(score: Score) -> str:
    """A score, and its 95% interval in brackets."""
    low, high = score.interval
    return f"{score.value:z.3f} [{low:z.3f}, {high:z.3f}]"
