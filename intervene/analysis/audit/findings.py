"""The figures of a finished audit, from which its verdict, its plot and its file are made."""

from dataclasses import dataclass, field

from intervene.analysis.audit import effects
from intervene.analysis.audit.controls import CONTROLS, subject_of
from intervene.analysis.audit.evidence import Evidence
from intervene.analysis.audit.scores import Scores
from intervene.metrics import AMONG_ANSWERS, MetricFacts, facts_by_name
from intervene.results.flags import Flags
from intervene.results.intervals import Clusters
from intervene.results.scores import ExampleScores, Groups, Score


@dataclass(frozen=True, eq=False, kw_only=True)
class Control(Score):
    """One score of an audit.

    Attributes:
        details: More figures, such as the score for each variable.
    """

    details: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True, eq=False, kw_only=True)
class Findings:
    """The data of an `Audit`, whose docstring describes the public fields."""

    alignment: str
    learned: Control
    controls: dict[str, Control]
    flags: Flags
    divergence: dict[str, float]
    angles: dict[str, list[float]]
    leakage: float | None
    skipped: dict[str, str]
    metric: str
    excess: Control | None = None
    selectivity: Control | None = None
    # The scores of each example under each control. Some files hold only the means.
    _evidence: Evidence | None = None
    # The learned scores with the examples' `info` and the metric's facts. No file holds those.
    _by_example: ExampleScores | None = None

    @property
    def among_answers(self) -> dict[str, Score]:
        """The accuracy among the task's answers, for `"learned"`, `"none"` and `"full"`.

        It is empty unless `metric` is accuracy, and the model mostly gives none of a few answers.
        """
        if self._evidence is None:
            return {}
        facts = facts_by_name(AMONG_ANSWERS)
        groups = Groups(self._evidence.clusters, [])
        return {
            name: ExampleScores(values, facts, groups).mean()
            for name, values in self._evidence.among_answers.items()
        }

    @property
    def _learned_and_controls(self) -> dict[str, Control]:
        return {"learned": self.learned, **self.controls}

    @property
    def _facts(self) -> MetricFacts:
        """The metric's own facts, or for a loaded audit those that its name tells."""
        return facts_by_name(self.metric) if self._by_example is None else self._by_example.metric

    @property
    def _task_metric(self) -> str:
        return self.metric if self._evidence is None else self._evidence.task_metric


def mean_scores(evidence: Evidence) -> dict[str, Control]:
    """The mean and the interval of `"learned"` and of each control, in the order of the table."""
    by_name = {"learned": evidence.learned}
    for name in sorted(evidence.controls, key=lambda name: CONTROLS[name].row):
        by_name[name] = evidence.controls[name]
    base_clusters = Clusters.of(evidence.clusters.inputs[:1])
    means = {}
    for name, scores in by_name.items():
        is_of_task = subject_of(name) == "task"
        clusters = base_clusters if is_of_task else evidence.clusters  # the task uses no source
        kept = scores.kept
        means[name] = Control(
            value=scores.mean,
            interval=clusters.among(scores.among).interval(kept, is_share=evidence.is_binary),
            count=len(kept),
            metric=evidence.task_metric if is_of_task else evidence.metric,
            details=scores.details,
        )
    return means


def excess_of(evidence: Evidence) -> Control | None:
    """How many times as far as the whole vector the subspace moves the answer, if either does."""
    movements = effects.movements(evidence)
    if movements is None:
        return None
    subspace, whole = movements
    ratio = effects.ratio(evidence, subspace, whole)
    if ratio is None:
        return None
    value, interval = ratio
    return Control(
        value=value,
        interval=interval,
        count=len(subspace.kept),
        metric=evidence.metric,
        details={"subspace": subspace.mean, "whole": whole.mean},
    )


def selectivity_of(evidence: Evidence) -> Control | None:
    """The alignment's gain over no swap less that of the refit on arbitrary labels, if that ran."""
    gains = effects.gains(evidence)
    if gains is None:
        return None
    real, arbitrary = gains
    gap = Scores(real.values - arbitrary.values)
    return Control(
        value=gap.mean,
        interval=evidence.interval(gap),
        count=len(gap.kept),
        metric=evidence.metric,
        details={"real": real.mean, "arbitrary": arbitrary.mean},
    )
