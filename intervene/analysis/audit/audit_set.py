"""The test examples of an audit, cached once for all of its controls."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from intervene.architectures.network import Network
from intervene.data.causal.data import Counterfactuals
from intervene.data.example_batch import ExampleBatch
from intervene.data.examples import Example
from intervene.errors import InputError
from intervene.execution.config import ExecutionConfig
from intervene.execution.executor import Executor
from intervene.interventions.alignment import Alignment
from intervene.interventions.bases import Coordinates
from intervene.interventions.intervention import Intervention
from intervene.metrics import METRICS, Metric
from intervene.metrics.readouts import WithUnedited
from intervene.sites import Location
from intervene.utils.activations import Bools, Ints

Examples = Counterfactuals | list[Example]
NOT_LINEAR = "the basis is not linear, so its features are not a subspace"
_LOWEST_LOG_PROBABILITY = -1e4  # in place of minus infinity, for a class that the model masks


class Unavailable(Exception):
    """A control does not apply. The message says why."""


@dataclass(frozen=True)
class Scores:
    """A control's score for each test example, or for those `among` them."""

    values: Tensor
    among: Bools | None = None
    details: dict[str, float] = field(default_factory=dict)

    @property
    def kept(self) -> Tensor:
        """Those that count."""
        return self.values if self.among is None else self.values[torch.from_numpy(self.among)]

    @property
    def mean(self) -> float:
        """Their mean."""
        return self.kept.double().mean().item()


class _LogProbability(Metric):
    readout = METRICS["probability"].readout

    def __call__(self, output: Tensor, batch: ExampleBatch) -> Tensor:
        return (-output[:, 0]).clamp(min=_LOWEST_LOG_PROBABILITY)


class AuditSet:
    """Scores any intervention at the sites of `alignment`, on three forms of each test example.

    Attributes:
        test: The examples as they were given.
        task: The same, with each base as its own source, and its `base_label` as its label.
        stay: The same, with the sources that were given, and its `base_label` as its label.
        bases: The table row of each example's base.
        changes: Whether each example's swap changes its label, as in `EncodedDataset`.
        swaps: For each variable, whether each example swaps it.
        ignores_labels: Whether the metric is only the size of the swap's effect, as KL is.
        sign: What to multiply scores by, so that a swap that works scores higher than none.
        is_absolute: Whether the metric says how well an unedited model does its task.
        closeness: The `Evidence.closeness` of all that `measure` has scored.
        accuracy: Likewise, its `Evidence.accuracy`.
    """

    def __init__(self, executor: Executor, alignment: Alignment, metric: Metric) -> None:
        self.executor, self.alignment, self.metric = executor, alignment, metric
        self.network, self.data = executor.network, executor.data
        self.test, self.task, self.stay = self.data.splits.values()
        # A base's row may end in a teacher-forced answer. As its own source, it does not.
        alone = np.max([rows[self.task] for rows in self.data.sources.values()], axis=0)
        self.bases = np.where(alone >= 0, alone, self.data.bases[self.test])
        self.changes = self.data.changes[self.test]
        self.swaps = {name: rows[self.test] >= 0 for name, rows in self.data.sources.items()}
        self.ignores_labels = metric.ignores_labels
        self.sign = 1 if self.ignores_labels else metric.sign
        readout = metric.readout
        self.is_absolute = not (readout.scores_base_labels or isinstance(readout, WithUnedited))
        self.closeness: dict[str, Tensor] = {}
        self.accuracy: dict[str, Tensor] = {}

    @staticmethod
    @contextlib.contextmanager
    def open(
        network: Network,
        alignment: Alignment,
        test: Examples,
        metric: Metric,
        config: ExecutionConfig,
    ) -> Iterator["AuditSet"]:
        """Hold the model frozen within the block, as `Executor.open` does."""
        splits = {
            "test": test,
            "own": _with_base_labels(test, keeps_sources=False),
            "stay": _with_base_labels(test, keeps_sources=True),
        }
        groups = [alignment.locations]
        with Executor.open(network, splits, groups, config, [metric], together=True) as executor:
            yield AuditSet(executor, alignment, metric)

    @cached_property
    def has_classes(self) -> bool:
        """Whether the labels are classes or tokens, to which the model gives probabilities."""
        return self._can_score(METRICS["accuracy"])

    @cached_property
    def by_closeness(self) -> Metric | None:
        """A metric of how close the model's answer is to any label, if there is one."""
        if self.has_classes:
            return _LogProbability()
        if self.is_absolute:
            return self.metric
        return METRICS["squared_error"] if self._can_score(METRICS["squared_error"]) else None

    @cached_property
    def task_metric(self) -> Metric | None:
        """What says how well the model does its task: the audit's own metric, if that can."""
        if self.is_absolute:
            return self.metric
        return METRICS["probability"] if self.has_classes else self.by_closeness

    def scores(self, interventions: Sequence[Intervention], examples: Ints | None = None) -> Tensor:
        """The audit's own metric: `[interventions, examples]`. The default is `test`."""
        examples = self.test if examples is None else examples
        return self.executor.score(interventions, examples, self.metric)[0]

    def measure(
        self, interventions: Mapping[str, Intervention], examples: Ints, metric: Metric
    ) -> Tensor:
        """The same for any metric. The same passes add each name to `closeness` and `accuracy`."""
        closeness = self.by_closeness or metric
        others = [closeness, METRICS["accuracy"]] if self.has_classes else [closeness]
        scores = self.executor.score([*interventions.values()], examples, metric, *others)
        if self.by_closeness:
            self.closeness.update(zip(interventions, closeness.sign * scores[1], strict=True))
        if self.has_classes:
            self.accuracy.update(zip(interventions, scores[2], strict=True))
        return scores[0]

    def should_change(self, variable: str) -> Bools:
        """The test examples that swap `variable`, less those whose label is known to stay."""
        return np.asarray(self.swaps[variable] & (self.changes != 0))

    def _can_score(self, metric: Metric) -> bool:
        """Whether the labels and the model's output suit `metric`. One example tells."""
        try:
            self.executor.score([Intervention()], self.test[:1], metric, progress=False)
        except InputError:
            return False
        return True


def swaps_only(swaps: Mapping[str, Bools], variable: str) -> Bools:
    """The examples that swap `variable` and no other."""
    return np.asarray(swaps[variable] & (np.sum([*swaps.values()], axis=0) == 1))


def by_variable(swaps: Mapping[str, Bools], scores: Tensor, among: Bools) -> dict[str, float]:
    """The mean for each variable, on the examples that swap it alone if there are any."""
    found = {}
    for name, swapped in swaps.items():
        if (own := swapped & among).any():
            alone = swaps_only(swaps, name) & among
            found[name] = Scores(scores, alone if alone.any() else own).mean
    return found


def subspaces_of(alignment: Alignment) -> dict[Location, Coordinates]:
    """The subspace of each variable at each of its sites."""
    return {
        Location(site, name): basis[name] for site, basis in alignment.items() for name in basis
    }


def _with_base_labels(test: Examples, *, keeps_sources: bool) -> Examples:
    if isinstance(test, Counterfactuals):
        sources = {
            name: rows if keeps_sources else np.where(rows >= 0, test.bases, -1)
            for name, rows in test.sources.items()
        }
        return Counterfactuals._of(test._pool, test.bases, sources, test._base_labels)
    return [
        replace(
            e,
            sources=e.sources if keeps_sources else dict.fromkeys(e.sources, e.base),
            label=e.label if e.base_label is None else e.base_label,
        )
        for e in test
    ]
