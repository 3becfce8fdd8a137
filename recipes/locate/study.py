"""What is measured on one task."""

from typing import Any

import intervene as iv
from recipes.locate.tasks import Task
from recipes.runs import Row

SEEDS = 10


def located(task: Task) -> Row:
    """What `locate` finds, with its defaults for all but the options of training."""
    found = iv.locate(task.model, task.train, task.test, validation=task.validation, **task.options)
    return _of_cell(found, found.best) | {
        "metric": found.chosen_by,
        "screened": len(found.screen.rows),
        "trained": len(found.rows),
        "correlation": found.screen.correlation,
        "widened": bool(found.screen.widened),
        "verdict": found.verdict,
    }


def swept(task: Task) -> Row:
    """The test score of every cell of the task's grid."""
    options: dict[str, Any] = {"validation": task.validation, **task.options, **task.grid}
    sweep = iv.sweep_das(task.model, task.train, task.test, **options)
    return {"cells": [_of_cell(sweep, row) for row in sweep.rows]}


def by_seed(task: Task, cell: Row, *, natural: bool) -> Row:
    """The test scores of fits at `cell` from many random starts, with the default options."""
    if cell["layer"] is None:
        site = iv.Site.module(cell["component"])
    else:
        site = iv.Site(cell["component"], layer=cell["layer"], token=cell["token"])
    options: dict[str, Any] = {"ranks": cell["rank"], "seeds": range(SEEDS), "natural": natural}
    sweep = iv.sweep_das(task.model, task.train, task.test, sites=[site], **options)
    return {"scores": [_of_cell(sweep, row)["score"] for row in sweep.rows]}


def _of_cell(sweep: iv.Sweep, row: Row) -> Row:
    place = {key: row[key] for key in ("component", "layer", "token", "rank")}
    return place | {"score": row[sweep.chosen_by]}
