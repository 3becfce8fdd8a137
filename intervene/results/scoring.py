"""Scoring interventions, in a form that gives intervals."""

from collections.abc import Sequence

from intervene.execution.executor import Executor
from intervene.interventions.intervention import Intervention
from intervene.metrics import Metric
from intervene.results.scores import ExampleScores, Groups
from intervene.utils.activations import Ints


def score_examples(
    executor: Executor,
    interventions: Sequence[Intervention],
    examples: Ints,
    metrics: Sequence[Metric],
) -> dict[str, list[ExampleScores]]:
    """For each metric by its name, the scores of `examples` with each intervention."""
    groups = Groups.of(executor.data, examples)
    by_metric = executor.score(interventions, examples, *metrics)
    return {
        metric.name: [ExampleScores(values, metric.facts, groups) for values in by_intervention]
        for metric, by_intervention in zip(metrics, by_metric, strict=True)
    }
