"""Metrics: one number for each example. To add one, subclass `Metric` and list it here."""

from collections.abc import Sequence

from intervene.errors import Argument, InputError
from intervene.metrics import builtin
from intervene.metrics.base import Metric
from intervene.metrics.exact_match import ExactMatch
from intervene.metrics.facts import MetricFacts
from intervene.metrics.functions import (
    LogitsFunction,
    LossFunction,
    MetricFunction,
    takes_arguments,
)

METRICS: dict[str, Metric] = {
    metric.name: metric
    for metric in (
        builtin.Accuracy(),
        builtin.AccuracyAmongAnswers(),
        builtin.Probability(),
        builtin.LogitDifference(),
        builtin.ProbabilityDifference(),
        builtin.LogOdds(),
        builtin.KL(),
        builtin.CrossEntropy(),
        builtin.SquaredError(),
        ExactMatch(),
    )
}
AMONG_ANSWERS = builtin.AccuracyAmongAnswers.name
MetricLike = str | Metric | LogitsFunction
MetricsLike = MetricLike | Sequence[MetricLike]


def as_metric(metric: MetricLike | None, argument: str = "metric") -> Metric:
    """The metric that a user means by the argument `metric` or `loss`."""
    if metric is None:
        metric = "cross_entropy" if argument == "loss" else "accuracy"
    if isinstance(metric, Metric):
        return metric
    is_metric_class = isinstance(metric, type) and issubclass(metric, Metric)
    if callable(metric) and not is_metric_class:
        if not takes_arguments(metric, 2):
            raise InputError(
                Argument(argument),
                " must take (logits, labels). For a function of the generated text, use "
                "iv.Judge(lambda text, example: ...).",
            )
        return LossFunction(metric) if argument == "loss" else MetricFunction(metric)
    if not isinstance(metric, str) or metric not in METRICS:
        raise InputError(
            Argument(argument),
            f" must be a function, an instance of iv.Metric, or one of {', '.join(METRICS)}; not "
            f"{metric!r:.60}.",
        )
    return METRICS[metric]


def as_metrics(one_or_several: MetricsLike | None, argument: str = "metric") -> list[Metric]:
    """The metrics that a user means by one metric or a list. A listed function keeps its name."""
    if isinstance(one_or_several, str) or not isinstance(one_or_several, Sequence):
        return [as_metric(one_or_several, argument)]
    metrics = [as_metric(entry, argument) for entry in one_or_several]
    for metric in metrics:
        if isinstance(metric, MetricFunction):
            metric.name = getattr(metric.function, "__name__", metric.name)
    names = [metric.name for metric in metrics]
    if not names or len(set(names)) < len(names):
        raise InputError(Argument(argument), f" must list metrics of distinct names, not {names}.")
    return metrics


def facts_by_name(name: str) -> MetricFacts:
    """What is known of a metric from its name alone, as in a saved result."""
    return METRICS[name].facts if name in METRICS else MetricFacts(name=name)


__all__ = [
    "AMONG_ANSWERS",
    "METRICS",
    "Metric",
    "MetricFacts",
    "MetricLike",
    "MetricsLike",
    "as_metric",
    "as_metrics",
    "facts_by_name",
]
