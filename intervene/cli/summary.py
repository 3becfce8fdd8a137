"""The text that a command prints when it has finished."""

from collections.abc import Sequence

from intervene.analysis.sweeps.rows import size_of
from intervene.cli.messages import table
from intervene.report import breakdown
from intervene.report.results import Results, heading_of

AMONG_ANSWERS_NOTE = (
    "The model's top token is mostly none of the task's few answers, so accuracy over the whole "
    "vocabulary (IIA) stays low with any swap. The accuracy among answers takes the distinct "
    "labels as choices. To name other choices, give --choices."
)


def best_cell(results: Results) -> str:
    """Which cell was chosen, and by what."""
    sweep, best = results.sweep, results.sweep.best
    by = f", by {heading_of(sweep.chosen_by)}" * (results.metrics != ["accuracy"])
    method = f", method {best['method']}" * (list(results.best_by_method) != ["das"])
    return (
        f"Sweep of {len(sweep.rows)} cell{'s' * (len(sweep.rows) > 1)}. The best on the "
        f"{sweep._choosers}{by}:\n  {best['site']}, {size_of(best)}, seed {best['seed']}{method}"
    )


def scores(results: Results) -> str:
    """The table of methods and metrics, if there are several of either."""
    return f"Test scores, with 95% intervals:\n{table(results.table)}" if results.table else ""


def groups(scores: Sequence[breakdown.GroupScore]) -> str:
    """The table of the best cell's scores by group, if --by asked for one."""
    return f"Test scores by group:\n{table(breakdown.table(scores))}" if scores else ""
