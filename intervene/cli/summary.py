"""The text that a command prints when it has finished."""

from collections.abc import Sequence

from intervene.analysis.locate.result import Located
from intervene.analysis.sweeps.rows import size_of
from intervene.cli.messages import counted
from intervene.metrics import facts_by_name
from intervene.reports import breakdown
from intervene.reports.results import Results, heading_of

AMONG_ANSWERS_NOTE = (
    "The model's top token is mostly none of the task's few answers, so accuracy over the whole "
    "vocabulary (IIA) stays low with any swap. The accuracy among answers takes the distinct "
    "labels as choices. To name other choices, give --choices."
)


def best_cell(results: Results) -> str:
    """Which cell was chosen, and by what."""
    sweep = results.sweep
    if isinstance(sweep, Located):
        place = f"{sweep.best['site']}, {size_of(sweep.best)}"
        return (
            f"{sweep.screen._agreement}\nCells trained: {len(sweep.rows)}. The choice on the "
            f"{sweep._choosers}:\n  {place}\nThe audit below is of its {sweep.trusted} fit."
        )
    heading = f"Sweep of {counted(len(sweep.rows), 'cell')}. The best on the {sweep._choosers}"
    if len(results.metrics) > 1 or not facts_by_name(sweep.metric).is_accuracy:
        heading += f", by {heading_of(sweep.chosen_by)}"
    best = sweep.best
    place = f"{best['site']}, {size_of(best)}, seed {best['seed']}"
    if list(results.best_by_method) != ["das"]:
        place += f", method {best['method']}"
    return f"{heading}:\n  {place}"


def scores(results: Results) -> str:
    """The table of methods and metrics, if there are several of either."""
    return f"Test scores, with 95% intervals:\n{results.table.text()}" if results.scores else ""


def groups(scores: Sequence[breakdown.GroupScore]) -> str:
    """The table of the best cell's scores by group, if --by asked for one."""
    return f"Test scores by group:\n{breakdown.table(scores).text()}" if scores else ""
