"""Interchange intervention accuracy, with intervals and its no-intervention control."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Unpack

import numpy as np
from torch import Tensor

from intervene.analysis import routing
from intervene.analysis.mean_ablation import for_examples
from intervene.architectures.network import network_of
from intervene.data.encoding import checked_examples, rereadable
from intervene.data.examples import Example
from intervene.errors import InputError
from intervene.execution.config import ExecutionConfig, RunOptions, require_known
from intervene.execution.executor import Executor
from intervene.execution.planner import Plan
from intervene.hooks.freezing import evaluating
from intervene.interventions.intervention import Edits, Intervention
from intervene.metrics import AMONG_ANSWERS, MetricLike, MetricsLike, as_metric, as_metrics
from intervene.metrics.predictions import TopAnswer, predictions_of
from intervene.metrics.readouts import Generated
from intervene.model import IntervenableModel
from intervene.results.base import AnalysisResult
from intervene.results.calls import recorded
from intervene.results.scores import ExampleScores, Score, is_binary
from intervene.results.scoring import score_examples
from intervene.results.tables import Table


@dataclass(frozen=True, eq=False, kw_only=True)
class Evaluation(AnalysisResult, Score):
    """What `evaluate` gives: the score of all the examples, and of groups of them.

    Attributes:
        by_variable: For each variable, the examples that swap it, alone or with others.
        changed: The examples whose label the swap changes, or `None` if there are none. Where an
            example has no `base_label`, it counts if the unedited model does not give its label.
        no_intervention: The unedited model against the same labels.
        plan: The shortcuts that ran.
        metric: The name of the metric that all of these are for: the first, if there were several.
        metrics: An evaluation like this one for each metric, by its name. Where the examples share
            a few answers and the model mostly gives none, it also has `accuracy_among_answers`.
        texts: With a metric of generated text, what the model wrote after each base.
        unedited_texts: What it wrote with no intervention.
        predictions: With a metric of the logits, each example's likeliest choice. With no choices,
            it is the top class or next token: as text if the label is text, and else its number.
        routing_moved: In a mixture of experts, the share of the routers' choices after the edit
            that it changes, over the prompts of up to 32 examples. Otherwise it is `None`.
    """

    by_variable: dict[str, Score]
    changed: Score | None
    no_intervention: Score
    plan: Plan
    metrics: dict[str, "Evaluation"] = field(default_factory=dict)
    texts: list[str] | None = None
    unedited_texts: list[str] | None = None
    predictions: list[Any] | None = None
    routing_moved: float | None = None
    _scores: ExampleScores
    _is_edited: bool

    @property
    def scores(self) -> Tensor:
        """Each example's score."""
        return self._scores.values

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        """For each `metric`, a row for all `examples`, for each group, and for no intervention."""
        others = [other for other in self.metrics.values() if other.metric != self.metric]
        return [
            {"metric": result.metric, "examples": name, **score.columns, "count": score.count}
            for result in (self, *others)
            for name, score in result._by_group().items()
        ]

    def _by_group(self) -> dict[str, Score]:
        scores: dict[str, Score] = {"all": self}
        scores |= {f"swaps of {name}": score for name, score in self.by_variable.items()}
        if self.changed is not None and self._is_edited:
            scores["label changed"] = self.changed
        return scores | {"no intervention": self.no_intervention}

    def _example_scores(self) -> ExampleScores:
        return self._scores

    def _summary(self) -> list[str]:
        return []

    def _table(self) -> Table:
        first, *others = self.metrics.values() or [self]
        title = first._scores.metric.title if first.by_variable else first.metric
        titles = {"all": title, "no intervention": "no intervention"}
        scores = [(titles.get(name, f"  {name}"), x) for name, x in first._by_group().items()]
        for other in others:
            scores += [(other.metric, other), ("  no intervention", other.no_intervention)]
        body = [
            [name, f"{x.value:.3f}", "[{:.3f}, {:.3f}]".format(*x.interval), f"n={x.count}"]
            for name, x in scores
        ]
        return Table((), body)

    def _notes(self) -> list[str]:
        notes = []
        if {AMONG_ANSWERS, "accuracy"} <= self.metrics.keys():
            notes.append(
                f"accuracy is over the whole vocabulary. {AMONG_ANSWERS} takes the examples' "
                "distinct answers as choices."
            )
        if self.routing_moved is not None:
            notes.append(
                f"After the edit, {self.routing_moved:.1%} of the choices of experts moved."
            )
        return notes


@recorded
def evaluate(
    model: IntervenableModel,
    alignment: Edits | None,
    test: Iterable[Example],
    *,
    batch_size: int = 32,
    metric: MetricsLike | None = None,
    hold_routing: bool = False,
    **options: Unpack[RunOptions],
) -> Evaluation:
    """Measure an alignment's interchange intervention accuracy (IIA).

    That is how often the model, after each example's swaps, gives the example's label. A high IIA
    on held-out examples says that the subspaces act as the causal model's variables do.

    Args:
        model: The wrapped model.
        alignment: The subspaces to swap, such as `fit.alignment`, or any other intervention or
            edits. With `None` the model runs unedited, and is still scored against each `label`.
        test: The examples to score.
        batch_size: The number of examples in one step.
        metric: What to score: a name such as `"accuracy"` (the default) or `"log_odds"`, an
            `iv.Judge`, an `iv.Metric`, a function from `(logits, labels)` to one score for each
            label, or a list of those, which all come from one pass.
        hold_routing: In a mixture of experts, whether each token of a prompt keeps the experts and
            the weights that it has with no edit.
        **options: The run options: `replay`, `cache`, `budget` and `progress`.

    Returns:
        Each metric's mean with its 95% interval, beside that with no intervention.

    Example:
        >>> net = torch.nn.Sequential(torch.nn.Identity(), torch.nn.Linear(4, 2, bias=False))
        >>> net[1].weight.data = torch.tensor([[-1.0, 0, 0, 0], [1, 0, 0, 0]])  # the sign of x[0]
        >>> pairs = torch.randn(200, 2, 4, generator=torch.Generator().manual_seed(0))
        >>> examples = [iv.Example(b, {"X": s}, int(s[0] > 0)) for b, s in pairs]
        >>> model, site = iv.IntervenableModel(net), iv.Site.module("0")
        >>> first = iv.Alignment({site: iv.Neurons(4, {"X": [0]})})
        >>> iv.evaluate(model, first, examples, progress=False).iia
        1.0
    """
    config = ExecutionConfig.of(evaluate, options, batch_size)
    interventions = [Intervention()]
    test = rereadable(test, "test")
    if alignment is not None:
        interventions.append(for_examples(model, alignment, "alignment", test, config))
    network, swaps = network_of(model), alignment is not None
    edited_at = interventions[-1].locations
    if hold_routing:
        interventions[-1], test = routing.with_routing_held(network, interventions[-1], test)
    metrics, groups = as_metrics(metric), [interventions[-1].locations]
    with Executor.open(
        network, {"test": test}, groups, config, metrics, with_sources=swaps
    ) as executor:
        data, examples = executor.data, executor.data.splits["test"]
        scored_metrics = executor.leading(metrics)
        reads_logits = not all(isinstance(metric.readout, Generated) for metric in metrics)
        added = [TopAnswer()] if reads_logits and data.labels.are_classes else []
        with evaluating(interventions[-1]):
            by_metric = score_examples(executor, interventions, examples, scored_metrics + added)
            moved = routing.share_moved(executor, interventions[-1], edited_at)
    predictions = None
    if added:
        top = by_metric.pop(TopAnswer.name)[-1].values
        predictions = predictions_of(network, executor.splits["test"], top)
    # A metric of the logits shows the texts of the first one that has any.
    writers = [metric for metric in metrics if isinstance(metric.readout, Generated)]

    changes = data.changes[examples]
    swapped = {name: rows[examples] >= 0 for name, rows in data.sources.items()}
    swapped.pop(routing.BASE, None)
    results = {}
    for name, by_intervention in by_metric.items():
        unedited, edited = by_intervention[0], by_intervention[-1]
        # A graded metric cannot say whether the unedited model gives the label.
        tells_misses = unedited.is_share and unedited.metric.higher_is_better
        tells_misses &= not any(x.name == name and x.readout.reads_examples for x in metrics)
        is_missed = (unedited.values == 0).numpy() & tells_misses
        is_changed = np.where(changes < 0, is_missed, changes == 1)
        writer = next(
            (metric for metric in writers if metric.name == name), [*writers, *metrics][0]
        )
        results[name] = Evaluation(
            **vars(edited.mean()),
            by_variable={name: edited.mean(mask) for name, mask in swapped.items() if mask.any()},
            changed=edited.mean(is_changed) if is_changed.any() else None,
            no_intervention=unedited.mean(),
            plan=executor.plan,
            texts=executor.texts(writer, interventions[-1], examples),
            unedited_texts=executor.texts(writer, interventions[0], examples),
            predictions=predictions,
            routing_moved=moved,
            _scores=edited,
            _is_edited=alignment is not None,
        )
    return replace(results[metrics[0].name], metrics=results)


def keep_correct(
    model: IntervenableModel,
    examples: Iterable[Example],
    *,
    metric: MetricLike | None = None,
    batch_size: int = 32,
    **options: Unpack[RunOptions],
) -> list[Example]:
    """Keep the examples whose base the model answers rightly with no intervention.

    A swap cannot move an answer that the model does not know, so studies often drop the others.

    Args:
        model: The wrapped model.
        examples: The right answer is each one's `base_label`, or with no sources its `label`.
        metric: One that gives 1 or 0: `"accuracy"` (the default), `"exact_match"`, or your own.
            If the examples share a few answers and the model mostly gives none, the default is
            refused, and asks for choices.
        batch_size: The number of examples in one step.
        **options: The run options: `replay`, `cache`, `budget` and `progress`.

    Returns:
        Those examples, in their order. Report how many were dropped.

    Example:
        >>> model = iv.IntervenableModel(torch.nn.Identity())
        >>> examples = [iv.Example(torch.tensor([0.0, 1.0]), {}, label) for label in (0, 1)]
        >>> [example.label for example in iv.keep_correct(model, examples, progress=False)]
        [1]
    """
    require_known(keep_correct, options, RunOptions.__optional_keys__)
    given, tasks = checked_examples(examples, "examples"), []
    for index, example in enumerate(given):
        name = example.origin or f"examples[{index}]"
        if example.base_label is None and example.sources:
            raise InputError(f"{name} has no base_label, which is the right answer with no swap.")
        if example.base_label is not None:
            example = replace(example, label=example.base_label, base_label=example.label)
        tasks.append(replace(example, origin=name))
    scorer = as_metric(metric)
    result = evaluate(model, None, tasks, metric=scorer, batch_size=batch_size, **options)
    if metric is None and AMONG_ANSWERS in result.metrics:
        raise InputError(
            f"The model's top token is mostly none of the few answers, so only {result.value:.0%} "
            f"of the examples would be kept, though it prefers the right answer in "
            f"{result.metrics[AMONG_ANSWERS].value:.0%}. Give the examples choices=, or pass "
            f"metric={AMONG_ANSWERS!r}. To ask for the top token, pass metric='accuracy'."
        )
    if not is_binary(result.scores):
        raise InputError(f"keep_correct needs a metric that gives 1 or 0, not {scorer.name}.")
    return [example for example, score in zip(given, result.scores, strict=True) if score]
