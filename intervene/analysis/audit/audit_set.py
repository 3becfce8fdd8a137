"""The test examples of an audit, cached once for all of its controls."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TypeVar, cast

import numpy as np
from torch import Tensor

from intervene.analysis.audit.scores import DetailedScores, swaps_any
from intervene.architectures.network import Network
from intervene.data.causal.data import Counterfactuals
from intervene.data.differences import needs_differences, with_differences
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
from intervene.training.result import TrainingRun
from intervene.utils.activations import Bools, Ints

Examples = Counterfactuals | list[Example]
Result = TypeVar("Result")
NOT_LINEAR = "the basis is not linear, so its features are not a subspace"
NEEDS_FIT = "it needs the Fit that train_das or sweep_das returned"
_LOWEST_LOG_PROBABILITY = -1e4  # in place of minus infinity, for a class that the model masks


class Unavailable(Exception):
    """A control does not apply. The message says why."""


class _LogProbability(Metric):
    readout = METRICS["probability"].readout

    def __call__(self, output: Tensor, batch: ExampleBatch) -> Tensor:
        return (-output[:, 0]).clamp(min=_LOWEST_LOG_PROBABILITY)


class AuditSet:
    """All that a control is given. It scores any intervention at the sites of `alignment`.

    The executor holds three forms of each test example: `test`, `task` and `stay`.

    Attributes:
        examples: The test examples, as the user gave them.
        seed: Fixes whatever a control draws at random.
        refits: The names of the refits that were asked for.
        test: The indices of the test examples in `data`.
        task: Those of copies that have their base as their source, and `base_label` as their label.
        stay: Those of copies that keep their sources, and have `base_label` as their label.
        bases: The table row of each example's base.
        changes: Whether each example's swap changes its label, as in `EncodedDataset`.
        swaps: For each variable, whether each example swaps it.
        has_swap: Whether each example swaps any variable.
        sign: What to multiply scores by, so that a swap that works scores higher than none.
        is_absolute: Whether the metric says how well an unedited model does its task.
    """

    def __init__(
        self,
        executor: Executor,
        alignment: Alignment,
        examples: Examples,
        metric: Metric,
        *,
        run: TrainingRun | None,
        seed: int,
        refits: Collection[str],
    ) -> None:
        self.executor = executor
        self.alignment = alignment
        self.examples = examples
        self.metric = metric
        self.seed = seed
        self.refits = refits
        self.network = executor.network
        self.data = executor.data
        self._run = run
        self._remembered: dict[Callable[..., object], object] = {}

        self.test, self.task, self.stay = self.data.splits.values()
        # A base's row may end in a teacher-forced answer. Its row as a source does not.
        base_as_source = np.max([rows[self.task] for rows in self.data.sources.values()], axis=0)
        self.bases = np.where(base_as_source >= 0, base_as_source, self.data.bases[self.test])
        self.changes = self.data.changes[self.test]
        self.swaps = {name: rows[self.test] >= 0 for name, rows in self.data.sources.items()}
        self.has_swap = swaps_any(self.swaps)

        # A metric that ignores the labels is read as the size of the swap's effect.
        self.sign = 1 if metric.ignores_labels else metric.sign
        readout = metric.readout
        self.is_absolute = not (readout.scores_base_labels or isinstance(readout, WithUnedited))

    @staticmethod
    @contextlib.contextmanager
    def open(
        network: Network,
        alignment: Alignment,
        test: Examples,
        metric: Metric,
        config: ExecutionConfig,
        *,
        run: TrainingRun | None = None,
        seed: int = 0,
        refits: Collection[str] = (),
    ) -> Iterator["AuditSet"]:
        """Hold the model frozen within the block, as `Executor.open` does."""
        if needs_differences(alignment.sites):  # the copies without a source have no difference
            test = with_differences(network, test, "test")
        splits = {
            "test": test,
            "task": _with_base_labels(test, keeps_sources=False),
            "stay": _with_base_labels(test, keeps_sources=True),
        }
        groups = [alignment.locations]
        with Executor.open(network, splits, groups, config, [metric], together=True) as executor:
            yield AuditSet(executor, alignment, test, metric, run=run, seed=seed, refits=refits)

    def of_another(
        self, alignment: Alignment, run: TrainingRun | None, refits: Collection[str]
    ) -> "AuditSet":
        """The same examples and cache, for another alignment at the same sites."""
        given = self.executor, alignment, self.examples, self.metric
        return AuditSet(*given, run=run, seed=self.seed, refits=refits)

    @property
    def run(self) -> TrainingRun:
        """How the alignment was fitted. It is unavailable for an alignment that came alone."""
        if self._run is None:
            raise Unavailable(NEEDS_FIT)
        return self._run

    @cached_property
    def has_classes(self) -> bool:
        """Whether the labels are classes or tokens, to which the model gives probabilities."""
        return self._can_score(METRICS["accuracy"])

    @cached_property
    def closeness_metric(self) -> Metric | None:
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
        return METRICS["probability"] if self.has_classes else self.closeness_metric

    def scores(self, interventions: Sequence[Intervention]) -> Tensor:
        """The audit's metric on the test examples: `[interventions, examples]`."""
        return self.executor.score(interventions, self.test, self.metric)[0]

    def detailed_scores(
        self, interventions: Sequence[Intervention], examples: Ints, metric: Metric
    ) -> list[DetailedScores]:
        """Each intervention's scores by `metric`, with closeness and accuracy from those passes."""
        closeness_metric = self.closeness_metric
        metrics = [metric]
        if closeness_metric is not None:
            metrics.append(closeness_metric)
        if self.has_classes:  # then there is always a metric of closeness, so this is the third
            metrics.append(METRICS["accuracy"])
        results = []
        for by_metric in self.executor.score(interventions, examples, *metrics).unbind(1):
            closeness = None if closeness_metric is None else closeness_metric.sign * by_metric[1]
            accuracy = by_metric[2] if self.has_classes else None
            results.append(DetailedScores(by_metric[0], closeness=closeness, accuracy=accuracy))
        return results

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


def once_per_audit(function: Callable[[AuditSet], Result]) -> Callable[[AuditSet], Result]:
    """Remember what `function` gives for an audit, or why it is unavailable.

    Controls that need the same passes each call such a function, so they can run in any order.
    """

    @functools.wraps(function)
    def remembering(audited: AuditSet) -> Result:
        if function not in audited._remembered:
            try:
                audited._remembered[function] = function(audited)
            except Unavailable as reason:
                # A copy has no traceback, which would keep the audit's cache alive in a cycle.
                audited._remembered[function] = Unavailable(str(reason))
        outcome = audited._remembered[function]
        if isinstance(outcome, Unavailable):
            raise Unavailable(str(outcome))
        return cast(Result, outcome)

    return remembering


def subspaces_of(alignment: Alignment) -> dict[Location, Coordinates]:
    """The subspace of each variable at each of its sites."""
    return {
        Location(site, name): basis[name] for site, basis in alignment.items() for name in basis
    }


def _with_base_labels(test: Examples, *, keeps_sources: bool) -> Examples:
    """`test` with each `base_label` as the label, and perhaps with each base as its own source."""
    if isinstance(test, Counterfactuals):
        source_rows = {
            name: rows if keeps_sources else np.where(rows >= 0, test.bases, -1)
            for name, rows in test.sources.items()
        }
        return Counterfactuals._of(test._pool, test.bases, source_rows, test._base_labels)
    copies = []
    for example in test:
        sources = example.sources if keeps_sources else dict.fromkeys(example.sources, example.base)
        label = example.label if example.base_label is None else example.base_label
        copies.append(replace(example, sources=sources, label=label))
    return copies
