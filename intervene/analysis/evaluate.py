"""Interchange intervention accuracy, with intervals and its no-intervention control."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from intervene.architectures.network import network_of
from intervene.data.encoding import checked_examples
from intervene.data.examples import Example
from intervene.errors import InputError
from intervene.execution.config import ExecutionConfig
from intervene.execution.executor import Executor
from intervene.execution.planner import Plan
from intervene.execution.storage.budget import Budget
from intervene.execution.storage.shared_cache import Cache
from intervene.hooks.freezing import evaluating
from intervene.interventions.intervention import Edits, Intervention, for_a_dataset
from intervene.metrics import AMONG_ANSWERS, MetricLike, MetricsLike, as_metric, as_metrics
from intervene.metrics.readouts import Generated
from intervene.model import IntervenableModel
from intervene.results.scores import Groups, Score, is_binary, is_share, score_of, title_of


@dataclass(frozen=True, eq=False, kw_only=True)
class Evaluation(Score):
    """What `evaluate` gives: the score of all the examples, and of groups of them.

    Attributes:
        by_variable: For each variable, the examples that swap it, alone or with others.
        changed: The examples whose label the swap changes, or `None` if there are none. Where an
            example has no `base_label`, it counts if the unedited model does not give its label.
        no_intervention: The unedited model against the same labels.
        scores: Each example's score.
        plan: The shortcuts that ran.
        metric: The name of the metric that all of these are for: the first, if there were several.
        metrics: An evaluation like this one for each metric, by its name. Where the examples share
            a few answers and the model mostly gives none, it also has `accuracy_among_answers`.
    """

    by_variable: dict[str, Score]
    changed: Score | None
    no_intervention: Score
    scores: Tensor = field(repr=False)
    plan: Plan = field(repr=False)
    metric: str = "accuracy"
    metrics: dict[str, "Evaluation"] = field(default_factory=dict, repr=False)
    _groups: Groups | None = field(default=None, init=False, repr=False)

    def by(self, key: str) -> dict[Any, Score]:
        """Break the score down by what the examples say of themselves.

        Args:
            key: A key of the examples' `info`.

        Returns:
            For each of its values, the score of the examples that have it.
        """
        return (self._groups or Groups.of_nothing()).scores(self.scores, self.metric, key)

    def __str__(self) -> str:
        first, *others = self.metrics.values() or [self]
        rows = [
            (title_of(first.metric) if first.by_variable else first.metric, Score.__str__(first))
        ]
        rows += [(f"  swaps of {name}", str(score)) for name, score in first.by_variable.items()]
        rows += [("  label changed", str(first.changed or "no examples"))]
        rows += [("no intervention", str(first.no_intervention))]
        for other in others:
            rows += [(other.metric, Score.__str__(other))]
            rows += [("  no intervention", str(other.no_intervention))]
        width = max(len(name) for name, _ in rows)
        lines = [f"{name:{width}}  {text}" for name, text in rows]
        if {AMONG_ANSWERS, "accuracy"} <= self.metrics.keys():
            lines.append(
                f"accuracy is over the whole vocabulary. {AMONG_ANSWERS} takes the examples' "
                "distinct answers as choices."
            )
        return "\n".join(lines)


def evaluate(
    model: IntervenableModel,
    alignment: Edits | None,
    test: Iterable[Example],
    *,
    batch_size: int = 32,
    metric: MetricsLike | None = None,
    replay: bool = True,
    cache: Cache | None = None,
    budget: Budget | None = None,
    progress: bool = True,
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
            `iv.Metric`, a function from `(logits, labels)` to one score for each label, or a list
            of those, which all come from one pass.
        replay: Whether to use the shortcuts. `False` runs every input in full at every step.
        cache: Shares the frozen model's work with other calls that are given the same object.
        budget: Limits the room that cached activations take.
        progress: Whether to show progress bars.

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
    intervention: Intervention = Intervention()
    if alignment is None:
        test = [replace(example, sources={}) for example in checked_examples(test, "test")]
    else:
        intervention = for_a_dataset(alignment, "alignment")
        intervention._require_compatible(model)
    metrics, locations = as_metrics(metric), [intervention.locations]
    if all(isinstance(own.readout, Generated) for own in metrics):
        replay = False  # generation runs each base in full, and would not read the cache
    config = ExecutionConfig(batch_size, replay, progress, cache, budget)
    with Executor.open(network_of(model), {"test": test}, locations, config, metrics) as executor:
        data, examples = executor.data, executor.data.splits["test"]
        interventions = [Intervention()] if alignment is None else [Intervention(), intervention]
        asked_first, metrics = metrics[0], executor.leading(metrics)
        with evaluating(intervention):
            every = executor.score(interventions, examples, *metrics)

    groups, results = Groups.of(data, examples), {}
    clusters, changes = groups.clusters, data.changes[examples]
    swapped = {name: rows[examples] >= 0 for name, rows in data.sources.items()}
    for own, unedited, scores in zip(metrics, every[:, 0], every[:, -1], strict=True):
        # A graded metric cannot say whether the unedited model gives the label.
        missed = (unedited == 0).numpy() & is_share(unedited, own.name) & own.higher_is_better
        changed = np.where(changes < 0, missed, changes == 1)
        score = partial(score_of, scores, own.name, clusters)
        results[own.name] = Evaluation(
            **vars(score()),
            by_variable={name: score(x) for name, x in swapped.items() if x.any()},
            changed=score(changed) if changed.any() else None,
            no_intervention=score_of(unedited, own.name, clusters),
            scores=scores,
            plan=executor.plan,
            metric=own.name,
        )
    result = replace(results[asked_first.name], metrics=results)
    for evaluation in (result, *results.values()):
        object.__setattr__(evaluation, "_groups", groups)
    return result


def keep_correct(
    model: IntervenableModel,
    examples: Iterable[Example],
    *,
    metric: MetricLike | None = None,
    batch_size: int = 32,
    progress: bool = True,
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
        progress: Whether to show progress bars.

    Returns:
        Those examples, in their order. Report how many were dropped.

    Example:
        >>> model = iv.IntervenableModel(torch.nn.Identity())
        >>> examples = [iv.Example(torch.tensor([0.0, 1.0]), {}, label) for label in (0, 1)]
        >>> [example.label for example in iv.keep_correct(model, examples, progress=False)]
        [1]
    """
    given, tasks = checked_examples(examples, "examples"), []
    for index, example in enumerate(given):
        name = example.origin or f"examples[{index}]"
        if example.base_label is None and example.sources:
            raise InputError(f"{name} has no base_label, which is the right answer with no swap.")
        if example.base_label is not None:
            example = replace(example, label=example.base_label, base_label=example.label)
        tasks.append(replace(example, origin=name))
    scorer = as_metric(metric)
    result = evaluate(model, None, tasks, metric=scorer, batch_size=batch_size, progress=progress)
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
