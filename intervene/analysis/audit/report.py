"""What an audit gives, as text, a page, a plot and a file."""

import json
import math
import numbers
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

import torch
from torch import Tensor

from intervene.analysis.audit import effects
from intervene.analysis.audit.audit_set import Scores
from intervene.analysis.audit.evidence import Evidence
from intervene.analysis.audit.flags import concerns
from intervene.analysis.audit.limits import Limits
from intervene.analysis.audit.verdict import verdict
from intervene.errors import InputError, StorageError, suggest
from intervene.metrics import AMONG_ANSWERS, facts_by_name
from intervene.results.base import AnalysisResult
from intervene.results.flags import Flag, Flags
from intervene.results.intervals import Clusters
from intervene.results.scores import ExampleScores, Groups, Score
from intervene.results.tables import Table
from intervene.saving import archive
from intervene.utils.plotting import panel

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# In the order of the table.
MEANINGS = {
    "cause": "swaps that should change the answer",
    "isolation": "swaps that should not",
    "other_seeds": "refits from other seeds",
    "none": "no swap",
    "majority": "the best constant answer",
    "random": "random subspaces of the same size",
    "shuffled_labels": "a refit on shuffled labels",
    "arbitrary_labels": "a refit on arbitrary labels",
    "random_model": "a refit in an untrained model",
    "complement": "a refit outside the subspace",
    "mean": "the difference of means",
    "full": "the whole vector",
    "row_space": "the part that the next layer reads",
    "null_space": "the part that it cannot read",
    "task": "task accuracy, with no swap",
    "ablated": "task accuracy, with the subspace ablated",
}
_OWN = ("learned", "cause", "isolation", "other_seeds")
_OF_THE_TASK = ("task", "ablated")
_COMPARISONS = ("excess", "selectivity")


@dataclass(frozen=True, eq=False, kw_only=True)
class Control(Score):
    """One score of an audit.

    Attributes:
        details: More figures, such as the score for each variable.
    """

    details: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True, eq=False, kw_only=True)
class Audit(AnalysisResult):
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
    _evidence = cast("Evidence | None", None)  # not a field, so that `asdict` gives plain data
    _groups = cast("Groups | None", None)  # the test examples' `info`, which a file does not hold

    @classmethod
    def _of(cls, alignment: str, found: Evidence, skipped: dict[str, str], groups: Groups) -> Self:
        of_bases = Clusters.of(found.clusters.inputs[:1])

        def control(name: str, scores: Scores) -> Control:
            own = of_bases if name in _OF_THE_TASK else found.clusters  # those two use no source
            bounds = own.among(scores.among).interval(kept := scores.kept, is_share=found.is_binary)
            return Control(
                value=scores.mean,
                interval=bounds,
                count=len(kept),
                metric=found.task_metric if name in _OF_THE_TASK else found.metric,
                details=scores.details,
            )

        excess = selectivity = None
        if (moved := effects.movements(found)) and (ratio := effects.ratio(found, *moved)):
            details = {"subspace": moved[0].mean, "whole": moved[1].mean}
            count = len(moved[0].kept)
            excess = Control(
                metric=found.metric, value=ratio[0], interval=ratio[1], count=count, details=details
            )
        elif "excess" not in skipped:
            reason = "neither the subspace nor the whole vector moves the answer towards the label"
            skipped = skipped | {"excess": reason}
        if gains := effects.gains(found):
            gap = Scores(gains[0].values - gains[1].values)
            details = {"real": gains[0].mean, "arbitrary": gains[1].mean}
            selectivity = Control(
                metric=found.metric,
                value=gap.mean,
                interval=found.interval(gap),
                count=len(gap.kept),
                details=details,
            )
        return cls(
            alignment=alignment,
            learned=control("learned", found.learned),
            controls={x: control(x, found.controls[x]) for x in MEANINGS if x in found.controls},
            flags=Flags(concerns(found)),
            divergence=dict(found.divergence),
            angles=dict(found.angles),
            leakage=None if found.leaked is None else found.leaked / len(found.changes),
            skipped=skipped,
            metric=found.metric,
            excess=excess,
            selectivity=selectivity,
        )._with(found, groups)

    def _with(self, evidence: Evidence | None, groups: Groups | None = None) -> Self:
        object.__setattr__(self, "_groups", groups)
        object.__setattr__(self, "_evidence", evidence)
        return self

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        """For `"learned"` and each `control`, its `metric`, `value`, `low`, `high` and `count`."""
        return [
            {"control": name, "metric": score.metric, **score.columns, "count": score.count}
            for name, score in {"learned": self.learned, **self.controls}.items()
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
    def among_answers(self) -> dict[str, Score]:
        """The accuracy among the task's answers, for `"learned"`, `"none"` and `"full"`.

        It is empty unless `metric` is accuracy, and the model mostly gives none of a few answers.
        """
        if (found := self._evidence) is None:
            return {}
        metric, groups = facts_by_name(AMONG_ANSWERS), Groups(found.clusters, [])
        return {
            name: ExampleScores(scores, metric, groups).mean()
            for name, scores in found.among_answers.items()
        }

    @property
    def verdict(self) -> str:
        """Three lines in plain words: what was found, how far to trust it, and what to try next."""
        return verdict(self)

    @property
    def scores(self) -> dict[str, Tensor]:
        """For `"learned"` and each control, the score of each test example, in their order.

        It is NaN for an example that the control leaves out. An older file has no such scores.
        """
        if (found := self._evidence) is None:
            return {}
        every = {"learned": found.learned, **{name: found.controls[name] for name in self.controls}}
        return {
            name: own.values.clone()
            if own.among is None
            else own.values.masked_fill(torch.from_numpy(~own.among), torch.nan)
            for name, own in every.items()
        }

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
        known = [own.name for own in fields(Limits)]
        for name, value in limits.items():
            if name not in known:
                raise InputError(f"There is no limit {name!r}. {suggest(name, known)}")
            if not isinstance(value, numbers.Real) or not 0 <= value < math.inf:
                raise InputError(f"The limit {name} must be a number from 0 up, not {value!r}.")
        found = replace(self._evidence, limits=Limits(**{k: float(x) for k, x in limits.items()}))
        return replace(self, flags=Flags(concerns(found)))._with(found, self._groups)

    def _example_scores(self) -> ExampleScores | None:
        if self._evidence is None or self._groups is None:
            return None
        return ExampleScores(
            self._evidence.learned.values, facts_by_name(self.metric), self._groups
        )

    def _summary(self) -> list[str]:
        return [f"Audit of {self.alignment}", *self.verdict.splitlines()]

    def _table(self) -> Table:
        header, *body = self._rows()
        return Table(header, body)

    def _notes(self) -> list[str]:
        return [*self._diagnostics(), *([] if self.flags else ["No flags."])]

    def _rows(self) -> list[list[str]]:
        rows, title = [["", "score", "95% interval", "n", ""]], facts_by_name(self.metric).title
        for name, own in {"learned": self.learned, **self.controls}.items():
            meaning = MEANINGS.get(name, f"{title} of the alignment")
            if (of_task := facts_by_name(self._task_metric).title) not in ("IIA", AMONG_ANSWERS):
                meaning = meaning.replace("task accuracy", f"the task's {of_task}")
            if name not in ("cause", "isolation", "ablated") or len(own.details) > 1:
                meaning += "".join(
                    f"; rank {value:g}"
                    if (name, key) == ("mean", "rank")
                    else f"; {key} {value:z.2f}"
                    for key, value in own.details.items()
                )
            bounds = " to ".join(f"{end:z.3f}" for end in own.interval)
            rows.append([name, f"{own.value:z.3f}", bounds, str(own.count), meaning])
        return rows

    @property
    def _task_metric(self) -> str:
        return self.metric if self._evidence is None else self._evidence.task_metric

    def _diagnostics(self) -> Iterator[str]:
        def figure(own: Control) -> str:
            if own.interval[0] == math.inf:
                return "infinite"
            return f"{own.value:z.2f} ({own.interval[0]:z.2f} to {own.interval[1]:z.2f})"

        found = self._evidence
        if own := self.excess:
            unit = " in log odds" * bool(found and found.accuracy)
            yield (
                f"Excess: {figure(own)}. Where the answer should change, the subspace moves it by "
                f"{own.details['subspace']:z.2f}{unit}, and the whole vector by "
                f"{own.details['whole']:z.2f}."
            )
        if own := self.selectivity:
            yield (
                f"Selectivity: {figure(own)}. The gain over no swap is {own.details['real']:z.2f}, "
                f"and {own.details['arbitrary']:z.2f} on arbitrary labels."
            )
        for site, ratio in self.divergence.items():
            where = f" at {site}" * (len(self.divergence) > 1)
            yield (
                f"Divergence{where}: {ratio:.2f} (how far swapped activations lie from the mean, "
                "where natural ones have 1)"
            )
        for name, angles in self.angles.items():
            span = " to ".join(dict.fromkeys(f"{angles[end]:.0f}" for end in (0, -1)))
            yield f"Angles between seeds, for {name}: {span} degrees (0 is the same subspace)"
        if self.leakage is not None:
            yield f"Test examples with an input from training: {self.leakage:.1%}"
        if found and (changed := asdict(found.limits).items() - asdict(Limits()).items()):
            limits = ", ".join(f"{name}={value:g}" for name, value in sorted(changed))
            yield f"These limits are not the usual ones: {limits}."
        for reason in dict.fromkeys(self.skipped.values()):
            names = [name for name, own in self.skipped.items() if own == reason]
            yield f"Skipped {', '.join(names)}: {reason}."

    def plot(self, *, ax: "Axes | None" = None) -> "Figure":
        """Draw a bar for the alignment and for each control, with its interval.

        Args:
            ax: Axes to draw on. The default is a new figure.

        Returns:
            The figure.
        """
        scores = {"learned": self.learned, **self.controls}
        if self._task_metric != self.metric:  # those two are then on another scale
            scores = {name: own for name, own in scores.items() if name not in _OF_THE_TASK}
        figure, ax = panel(ax, (6, 1.2 + 0.26 * len(scores)))
        colors = ["C0" if n in _OWN else "C2" if n in _OF_THE_TASK else "0.65" for n in scores]
        ax.barh(list(scores), [own.value for own in scores.values()], color=colors)
        ax.hlines(
            range(len(scores)),
            *zip(*(own.interval for own in scores.values()), strict=True),
            color="0.15",
        )
        ax.axvline(self.value, color="C0", linestyle=":", linewidth=1)
        ax.set_ylim(len(scores) - 0.4, -0.6)
        if facts_by_name(self.metric).may_be_share and all(
            0 <= own.value <= 1 for own in scores.values()
        ):
            ax.set_xlim(0, 1.02)
        count = len(self.flags)
        ax.set(
            xlabel=f"score (blue: the alignment{'; green: the task' * ('task' in scores)})",
            title=f"{count or 'No'} flag{'s' * (count != 1)}",
        )
        return figure

    def to_json(self, path: str | os.PathLike[str]) -> None:
        """Save the whole audit, with the scores of each example.

        Args:
            path: The file.
        """
        content = asdict(self)
        comparisons = [content[name] for name in _COMPARISONS if content[name]]
        for control in (content["learned"], *content["controls"].values(), *comparisons):
            control["iia"] = control.pop("value")  # the saved form's word, for any metric
            del control["metric"]
        for own in (content["learned"], *content["controls"].values()):
            own["interval"] = [end if math.isfinite(end) else None for end in own["interval"]]
        for name in _COMPARISONS:
            if own := content.pop(name):  # JSON has no infinity, and here either end may be +inf
                value, *ends = (
                    x if math.isfinite(x) else str(x) for x in (own["iia"], *own["interval"])
                )
                content[name] = own | {"iia": value, "interval": ends}
        if any(getattr(flag, "name", "") for flag in self.flags):
            content["flag_names"] = [getattr(flag, "name", "") for flag in self.flags]
            content["flag_variables"] = [getattr(flag, "variable", None) for flag in self.flags]
        record = {"format_version": archive.FORMAT_VERSION, "kind": "audit", **content}
        text = json.dumps(record, indent=2)
        if self._evidence is not None:  # last, and on one line, so that people can read the rest
            examples = json.dumps(self._evidence.to_record(), separators=(",", ":"))
            text = f'{text[:-2]},\n  "evidence": {examples}\n}}'
        file = Path(path).expanduser()
        file.parent.mkdir(parents=True, exist_ok=True)
        archive.replace_file(file, (text + "\n").encode())

    @classmethod
    def from_json(cls, path: str | os.PathLike[str]) -> Self:
        """Load an audit that `to_json` saved.

        Args:
            path: The file.

        Returns:
            The audit.
        """

        def control(own: dict[str, Any], metric: str) -> Control:
            ends = zip(own["interval"], (-math.inf, math.inf), strict=True)
            own["interval"] = tuple(far if x is None else float(x) for x, far in ends)
            value = float(own.pop("iia"))
            return Control(value=value, metric=metric, **own)

        try:
            record = json.loads(Path(path).expanduser().read_bytes())
            version, kind = record.pop("format_version"), record.pop("kind")
            if kind == "audit" and version <= archive.FORMAT_VERSION:
                metric = record.setdefault("metric", "accuracy")
                task_metric = (record.get("evidence") or {}).get("task_metric", metric)
                record["learned"] = control(record["learned"], metric)
                record["controls"] = {
                    name: control(saved, task_metric if name in _OF_THE_TASK else metric)
                    for name, saved in record["controls"].items()
                }
                record |= {x: control(record[x], metric) for x in _COMPARISONS if x in record}
                about = [record.pop(x) for x in ("flag_names", "flag_variables") if x in record]
                record["flags"] = Flags(
                    Flag(*own) for own in zip(record["flags"], *about, strict=True)
                )
                evidence = record.pop("evidence", None)
                return cls(**record)._with(evidence and Evidence.from_record(evidence))
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise StorageError(f"{path} does not hold an audit: {error!r}") from error
        if kind != "audit":
            raise StorageError(f"{path} holds a saved {kind}, not an audit.")
        raise StorageError(
            f"{path} has the newer format version {version}. Upgrade intervene-torch."
        )
