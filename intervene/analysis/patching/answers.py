"""What the model answers in each cell of a grid: its texts, and its likeliest choices."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from intervene.analysis.patching.layout import GridLayout
from intervene.analysis.patching.result import ByCell
from intervene.execution.executor import Executor
from intervene.interventions.intervention import Intervention
from intervene.metrics import Metric
from intervene.metrics.predictions import TopAnswer, has_choices, predictions_of
from intervene.metrics.readouts import Generated


def top_answer_for(executor: Executor, metrics: Sequence[Metric]) -> list[Metric]:
    """The metric to score after `metrics` for the predictions, where that costs little more."""
    reads_logits = not all(isinstance(metric.readout, Generated) for metric in metrics)
    return [TopAnswer()] if reads_logits and has_choices(executor.data) else []


def predictions_by_cell(executor: Executor, layout: GridLayout, tops: Tensor) -> ByCell | None:
    """The answers for `tops` `[1 or 0, cells, examples]`, the scores of `top_answer_for`."""
    if not len(tops):
        return None
    examples = executor.splits["examples"]
    return _in_rows(layout, [predictions_of(executor.network, examples, top) for top in tops[0]])


def texts_by_cell(
    executor: Executor, layout: GridLayout, metric: Metric, cells: Sequence[Intervention]
) -> ByCell | None:
    """What the model wrote for `metric`, if that reads text."""
    examples = executor.data.splits["examples"]
    return _in_rows(layout, [executor.texts(metric, cell, examples) for cell in cells])


def _in_rows(layout: GridLayout, by_cell: list[Any]) -> ByCell | None:
    if not by_cell or by_cell[0] is None:
        return None
    width = len(layout.columns)
    return [by_cell[start : start + width] for start in range(0, len(by_cell), width)]
