"""The arguments that every kind of patching checks: pairs of inputs, a metric and a method."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from torch import Tensor

from intervene.data import encoding
from intervene.data.dataset import EncodedDataset
from intervene.data.examples import Example
from intervene.errors import Argument, InputError, PythonOnly, suggest
from intervene.metrics import Metric, MetricsLike, as_metrics
from intervene.metrics.functions import MetricFunction
from intervene.metrics.readouts import Generated, WithUnedited
from intervene.results.flags import Flag
from intervene.utils.activations import Bools, Ints

WITHOUT_SOURCES = " An ablation needs none: give edit=iv.Zero or edit=iv.Mean."
_LEAST_ON_SOURCES = {
    "logit_difference": 0.0,
    "probability": 0.1,
    "accuracy": 0.1,
    "accuracy_among_answers": 0.1,
    "exact_match": 0.1,
}


def as_pairs(examples: Iterable[Example], advice: str = "") -> tuple[list[Example], str]:
    """The examples, each with one source, and the one name that those sources now have.

    Args:
        advice: What to say of an example that has none.
    """
    given = encoding.checked_examples(examples, "examples")
    for index, example in enumerate(given):
        if len(example.sources) != 1:
            raise InputError(
                f"{example.origin or f'examples[{index}]'} has {len(example.sources)} sources, "
                "and patching takes one.",
                PythonOnly(advice if not example.sources else ""),
            )
    names = {name for example in given for name in example.sources}
    variable = names.pop() if len(names) == 1 else "source"
    pairs = []
    for example in given:
        (source,) = example.sources.values()
        pairs.append(replace(example, sources={variable: source}))
    return pairs, variable


def counted_pairs(data: EncodedDataset, examples: Ints, *metrics: Metric) -> Bools:
    """Which of `examples` belong in the mean of an effect.

    One whose label equals its `base_label` has no effect to show, and would pull the mean towards
    0. Such pairs count only if there are no others.
    """
    may_change: Bools = data.changes[examples] != 0
    if may_change.any():
        return may_change
    for metric in metrics:
        if compares_labels(data, metric):
            raise InputError(
                f"Every example's label equals its base_label, so {metric.name} is always 0. Give "
                "examples whose two labels differ, or measure probability."
            )
    return ~may_change


def compares_labels(data: EncodedDataset, metric: Metric) -> bool:
    """Whether `metric` sets the label against `base_label`, and so is 0 where they are equal."""
    return metric.readout.scores_base_labels and data.labels.are_classes


def pairs_in_words(count: int, left_out: int) -> str:
    """The pairs behind a mean, for a printed result."""
    if left_out:
        return f"the {count} of {count + left_out} pairs whose label changes"
    return "1 pair" if count == 1 else f"{count} pairs"


def metrics_for_pairs(metric: MetricsLike | None, examples: Sequence[Example]) -> list[Metric]:
    """The metrics that `metric=` means. The default depends on what the examples have."""
    if metric is None:
        has_both = all(example.base_label is not None for example in examples)
        metric = "logit_difference" if has_both else "probability"
    return as_metrics(metric)


def one_metric(metric: MetricsLike | None, examples: Sequence[Example]) -> Metric:
    """The same, for an analysis that takes one metric, computed from the logits."""
    first, *others = metrics_for_pairs(metric, examples)
    if others:
        raise InputError("metric must be one metric here, not a list. Make a call for each.")
    if isinstance(first.readout, Generated):
        raise InputError(f"{first.name} generates text, which edges cannot. Use accuracy.")
    return first


def differentiable(metric: Metric, *, at_base: bool) -> Metric:
    """`metric`, in a form that has a gradient. `at_base` says that it is taken only there."""
    if not metric.is_differentiable:
        raise InputError(
            f"{metric.name} has no gradient. Measure logit_difference or probability, or use ",
            Argument("method", "exact"),
            ".",
        )
    if at_base and is_distance_from_base(metric):
        raise InputError(
            f"{metric.name} is smallest at the base, where its gradient is zero, so every score "
            "would be 0. Measure logit_difference or probability, or use ",
            Argument("method", "exact"),
            ".",
        )
    return replace(metric, keeps_gradient=True) if isinstance(metric, MetricFunction) else metric


def is_distance_from_base(metric: Metric) -> bool:
    """Whether `metric` measures how far the output has moved from the unedited one, as KL does."""
    return isinstance(metric.readout, WithUnedited) and not metric.higher_is_better


def nothing_to_restore(metric: Metric, unpatched: Tensor) -> list[Flag]:
    """A flag, if the sources do not give the label more than the bases do.

    Args:
        unpatched: The scores `[2, examples]` of the bases and of the sources.
    """
    if is_distance_from_base(metric):
        return []  # a distance from the base says nothing of the label
    on_bases, on_sources = unpatched.double().mean(1).tolist()
    is_weak = on_sources == on_bases or on_sources < _LEAST_ON_SOURCES.get(metric.name, -math.inf)
    if metric.name == "logit_difference":
        # A model that always prefers one answer is right on half of the sources.
        is_weak |= (unpatched[1] > 0).double().mean().item() <= 0.5
    if metric.sign * on_sources < metric.sign * on_bases:
        advice = "The label should be the source's answer, and base_label the base's."
    elif is_weak:
        advice = "Check that the label is the source's answer, and that the model can do the task."
    else:
        return []
    text = (
        "The model does not clearly give the label on the sources, so a patch has little to "
        f"restore. {advice}"
    )
    return [Flag(text, "nothing_to_restore")]


def require_method(method: str, known: Sequence[str]) -> None:
    """Raise unless `method` is one of `known`."""
    if method not in known:
        raise InputError(Argument("method", method), f" is unknown. {suggest(method, known)}")
