"""The result of an audit, and its printed form."""

import math
import numbers
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from intervene.analysis.audit.controls import CONTROLS
from intervene.analysis.audit.evidence import Evidence
from intervene.analysis.audit.findings import (
    Control as Control,
    Findings,
    excess_of,
    mean_scores,
    selectivity_of,
)
from intervene.analysis.audit.flags import concerns
from intervene.analysis.audit.limits import Limits
from intervene.analysis.audit.plot import plot_controls
from intervene.analysis.audit.saved_form import read_audit, write_audit
from intervene.analysis.audit.verdict import verdict
from intervene.errors import InputError, suggest
from intervene.metrics import facts_by_name
from intervene.results.base import AnalysisResult
from intervene.results.flags import Flags
from intervene.results.scores import ExampleScores
from intervene.results.tables import Table

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_NO_MOVEMENT = "neither the subspace nor the whole vector moves the answer towards the label"


@dataclass(frozen=True, eq=False, kw_only=True)
class Audit(Findings, AnalysisResult):
    """What `audit` gives: an alignment's score beside its controls, and any concerns.

    Attributes:
        alignment: What was audited, in words.
        learned: Its own score on the test examples.
        controls: The score of each control that ran.
        flags: The concerns, in plain words. There are none for a sound result. Each is a string
            that also has a `.name`, such as `"divergence"`.
        divergence: For each site, how many times as far from the natural mean the swapped
            activations lie as unswapped ones do.
        angles: For each subspace, its principal angles in degrees to that of another seed.
        leakage: The share of test examples with an input from training or validation, if known.
        skipped: For each control or diagnostic that did not run, the reason.
        metric: The name of the metric that the scores are of.
        excess: How many times as far as the whole vector the subspace moves the answer, where the
            label should change. It is infinite if the whole vector moves it the other way.
        selectivity: The alignment's gain over no swap, less that of a refit on arbitrary labels.
    """

    @classmethod
    def _of(
        cls, alignment: str, evidence: Evidence, skipped: dict[str, str], by_example: ExampleScores
    ) -> Self:
        """The audit that `evidence` gives."""
        controls = mean_scores(evidence)
        learned = controls.pop("learned")
        excess = excess_of(evidence)
        if excess is None and "excess" not in skipped:
            skipped = skipped | {"excess": _NO_MOVEMENT}
        return cls(
            alignment=alignment,
            learned=learned,
            controls=controls,
            flags=Flags(concerns(evidence)),
            divergence=dict(evidence.divergence),
            angles=dict(evidence.angles),
            leakage=None if evidence.leaked is None else evidence.leaked / len(evidence.changes),
            skipped=skipped,
            metric=evidence.metric,
            excess=excess,
            selectivity=selectivity_of(evidence),
            _evidence=evidence,
            _by_example=by_example,
        )

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        """For `"learned"` and each `control`, its `metric`, `value`, `low`, `high` and `count`."""
        return [
            {"control": name, "metric": score.metric, **score.columns, "count": score.count}
            for name, score in self._learned_and_controls.items()
        ]

    @property
    def value(self) -> float:
        """The alignment's own score: `learned.value`."""
        return self.learned.value

    @property
    def iia(self) -> float:
        """The same as `value`, if the metric is accuracy."""
        return self.learned.iia

    @property
    def verdict(self) -> str:
        """Three lines in plain words: what was found, how far to trust it, and what to try next."""
        return verdict(self)

    @property
    def scores(self) -> dict[str, Tensor]:
        """For `"learned"` and each control, the score of each test example, in their order.

        It is NaN for an example that the control leaves out. An older file has no such scores.
        """
        if self._evidence is None:
            return {}
        by_name = {"learned": self._evidence.learned, **self._evidence.controls}
        values = {}
        for name in self._learned_and_controls:
            scores = by_name[name]
            values[name] = scores.values.clone()
            if scores.among is not None:
                values[name][torch.from_numpy(~scores.among)] = torch.nan
        return values

    def with_limits(self, **limits: float) -> Self:
        """Judge the same scores again. It runs no model, so it also works on a loaded audit.

        Args:
            limits: Other values for some of the flags' limits, such as `divergence=5`. The rest
                are this release's own.

        Returns:
            A copy with new flags. Its printed form names any limit that is not the usual one.
        """
        if self._evidence is None:
            raise InputError("This audit has no scores for each example. Run iv.audit again.")
        known = [field.name for field in fields(Limits)]
        for name, value in limits.items():
            if name not in known:
                raise InputError(f"There is no limit {name!r}. {suggest(name, known)}")
            if not isinstance(value, numbers.Real) or not 0 <= value < math.inf:
                raise InputError(f"The limit {name} must be a number from 0 up, not {value!r}.")
        new_limits = Limits(**{name: float(value) for name, value in limits.items()})
        evidence = replace(self._evidence, limits=new_limits)
        return replace(self, flags=Flags(concerns(evidence)), _evidence=evidence)

    def plot(self, *, ax: "Axes | None" = None) -> "Figure":
        """Draw a bar for the alignment and for each control, with its interval.

        Args:
            ax: Axes to draw on. The default is a new figure.

        Returns:
            The figure.
        """
        return plot_controls(self, ax)

    def to_json(self, path: str | os.PathLike[str]) -> None:
        """Save the whole audit, with the scores of each example.

        Args:
            path: The file.
        """
        write_audit(self, path)

    @classmethod
    def from_json(cls, path: str | os.PathLike[str]) -> Self:
        """Load an audit that `to_json` saved.

        Args:
            path: The file.

        Returns:
            The audit. A file does not hold the examples' `info`, so `by` does not work on it.
        """
        return cls(**vars(read_audit(path)))

    def _example_scores(self) -> ExampleScores | None:
        return self._by_example

    def _summary(self) -> list[str]:
        return [f"Audit of {self.alignment}", *self.verdict.splitlines()]

    def _table(self) -> Table:
        header, *body = self._rows()
        return Table(header, body)

    def _notes(self) -> list[str]:
        notes = list(self._diagnostics())
        if not self.flags:
            notes.append("No flags.")
        return notes

    def _rows(self) -> list[list[str]]:
        """The cells of the printed table. The first row is its header."""
        rows = [["", "score", "95% interval", "n", ""]]
        for name, score in self._learned_and_controls.items():
            low, high = score.interval
            interval = f"{low:z.3f} to {high:z.3f}"
            description = self._meaning(name) + _details_text(name, score)
            rows.append([name, f"{score.value:z.3f}", interval, str(score.count), description])
        return rows

    def _meaning(self, name: str) -> str:
        """What the row of this name scores, in words."""
        if name not in CONTROLS:
            return f"{self._facts.title} of the alignment"
        task_facts = facts_by_name(self._task_metric)
        task = "task accuracy" if task_facts.is_any_accuracy else f"the task's {task_facts.title}"
        return CONTROLS[name].meaning.format(task=task)

    def _diagnostics(self) -> Iterator[str]:
        """The lines below the table."""
        evidence = self._evidence
        if self.excess is not None:
            moved = self.excess.details
            unit = " in log odds" if evidence is not None and evidence.has_classes else ""
            yield (
                f"Excess: {_with_interval(self.excess)}. Where the answer should change, the "
                f"subspace moves it by {moved['subspace']:z.2f}{unit}, and the whole vector by "
                f"{moved['whole']:z.2f}."
            )
        if self.selectivity is not None:
            gains = self.selectivity.details
            yield (
                f"Selectivity: {_with_interval(self.selectivity)}. The gain over no swap is "
                f"{gains['real']:z.2f}, and {gains['arbitrary']:z.2f} on arbitrary labels."
            )
        for site, ratio in self.divergence.items():
            where = f" at {site}" if len(self.divergence) > 1 else ""
            yield (
                f"Divergence{where}: {ratio:.2f} (how far swapped activations lie from the mean, "
                "where natural ones have 1)"
            )
        for name, angles in self.angles.items():
            smallest, largest = f"{angles[0]:.0f}", f"{angles[-1]:.0f}"
            span = smallest if smallest == largest else f"{smallest} to {largest}"
            yield f"Angles between seeds, for {name}: {span} degrees (0 is the same subspace)"
        if self.leakage is not None:
            yield f"Test examples with an input from training: {self.leakage:.1%}"
        if evidence is not None and evidence.limits != Limits():
            changed = asdict(evidence.limits).items() - asdict(Limits()).items()
            limits = ", ".join(f"{name}={value:g}" for name, value in sorted(changed))
            yield f"These limits are not the usual ones: {limits}."
        skipped_for: dict[str, list[str]] = {}
        for name, reason in self.skipped.items():
            skipped_for.setdefault(reason, []).append(name)
        for reason, names in skipped_for.items():
            yield f"Skipped {', '.join(names)}: {reason}."


def _details_text(name: str, control: Control) -> str:
    """A control's details, as they follow its meaning in the table."""
    if name in CONTROLS and CONTROLS[name].details_by_variable and len(control.details) == 1:
        return ""  # the mean of the one variable would repeat the score
    text = ""
    for key, value in control.details.items():
        is_whole_number = name == "mean" and key == "rank"
        text += f"; {key} {value:g}" if is_whole_number else f"; {key} {value:z.2f}"
    return text


def _with_interval(comparison: Control) -> str:
    low, high = comparison.interval
    if low == math.inf:
        return "infinite"
    return f"{comparison.value:z.2f} ({low:z.2f} to {high:z.2f})"
