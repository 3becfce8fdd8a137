"""What training gives."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self, cast

from intervene.data.examples import Example
from intervene.execution.executor import Executor
from intervene.execution.planner import Plan
from intervene.interventions.alignment import Alignment
from intervene.interventions.intervention import Intervention
from intervene.metrics import MetricFacts
from intervene.results.base import PRINTED_ROWS, AnalysisResult
from intervene.results.rows import with_iia
from intervene.results.tables import Table
from intervene.training.config import TrainConfig
from intervene.training.state import TrainState


@dataclass(frozen=True)
class TrainingRun:
    """What a fit remembers of its training, so that an audit can repeat it.

    Attributes:
        splits: The `train` and any `validation` examples.
        executor: What ran them. It may have other splits too, and may still hold its cache.
        start: The alignment before training, or `None` if its training cannot be repeated.
        method: For a cell of a sweep, the name of its method.
        test: For such a cell, the examples on which it was tested.
    """

    splits: Mapping[str, Iterable[Example]]
    executor: Executor
    start: Alignment | None
    seed: int
    config: TrainConfig
    method: str = ""
    test: Iterable[Example] = ()


@dataclass(frozen=True, eq=False, kw_only=True)
class Fit(AnalysisResult):
    """A trained alignment or intervention, with the record of its training.

    Attributes:
        intervention: The trained copy, on the model's device.
        history: A row for each epoch: `epoch` (from 1), `loss` and the first metric's `value`, both
            averaged over its steps, and with validation data `val_loss` and `val_value`, measured
            at its end. For accuracy, each key with `value` has a twin with `iia`. Each of several
            metrics also has `val_` and its name. So does `accuracy_among_answers` where it is
            added, and it then chooses the epoch. A method that does not train has one row, for
            epoch 0. Where a sweep compares DAS with those, the last row's `final_loss` and
            `final_value` are of the finished fit.
        losses: The loss of every step.
        epoch: The epoch that was kept: the best on validation data, or else the last.
        plan: The shortcuts that ran.
    """

    intervention: Intervention
    history: list[dict[str, float]]
    losses: list[float]
    epoch: int
    plan: Plan
    metric: str
    _facts: MetricFacts
    _run: TrainingRun | None

    @classmethod
    def _of(cls, state: TrainState, plan: Plan, run: TrainingRun) -> Self:
        state.finish()
        metric = run.config.scored[1]
        return cls(
            intervention=state.intervention,
            history=[with_iia(row, metric.name) for row in state.history],
            losses=state.losses,
            epoch=state.best_epoch,
            plan=plan,
            metric=metric.name,
            _facts=metric.facts,
            _run=run,
        )

    @property
    def alignment(self) -> Alignment:
        """The same as `intervention`, where an alignment was trained."""
        return cast(Alignment, self.intervention)

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        """The rows of `history`, all with the same keys. A running mean has no interval."""
        blank = dict.fromkeys([*self.history[-1], "low", "high"])
        return [blank | row for row in self.history]

    def _summary(self) -> list[str]:
        return [
            f"Fit of {self.intervention!r}",
            f"Epoch {self.epoch} is kept. The value is the {self._facts.title}.",
        ]

    def _table(self) -> Table:
        keys = [key for key in self.history[0] if not key.endswith("iia")]
        return Table.of(self.rows[-PRINTED_ROWS:], keys)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_run": None}  # it holds the model and the user's functions
