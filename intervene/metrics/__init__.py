"""Metrics: one number for each example. To add one, subclass `Metric` and list it here."""

from collections.abc import Sequence
from typing import cast

from intervene.errors import Argument, InputError
from intervene.metrics import builtin
from intervene.metrics.base import Metric
from intervene.metrics.exact_match import ExactMatch
from intervene.metrics.facts import MetricFacts
from intervene.metrics.functions import LogitsFunction, LossFunction, MetricFunction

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


def as_metric(given: MetricLike | None, argument: str = "metric") -> Metric:
    """The metric that a user means by the argument `metric` or `loss`."""
    if given is None:
        given = "cross_entropy" if argument == "loss" else "accuracy"
    if isinstance(given, Metric):
        return given
    if callable(given) and not (isinstance(given, type) and issubclass(given, Metric)):
        function = cast(LogitsFunction, given)
        return LossFunction(function) if argument == "loss" else MetricFunction(function)
    if not isinstance(given, str) or given not in METRICS:
        raise InputError(
            Argument(argument),
            f" must be a function, an instance of iv.Metric, or one of {', '.join(METRICS)}; not "
            f"{given!r:.60}.",
        )
    return METRICS[given]


def as_metrics(given: MetricsLike | None, argument: str = "metric") -> list[Metric]:
    """The same for one metric or a list. A function in a list goes by its own name."""
    if isinstance(given, str) or not isinstance(given, Sequence):
        return [as_metric(given, argument)]
    metrics = [as_metric(entry, argument) for entry in given]
    for metric in metrics:
        if isinstance(metric, MetricFunction):
            metric.name = getattr(metric.function, "__name__", metric.name)
    names = [metric.name for metric in metrics]
    if not names or len({*names}) < len(names):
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
