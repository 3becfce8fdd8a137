"""What `explain` gives."""

import textwrap
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from intervene.analysis.patching.pairs import pairs_in_words
from intervene.errors import InputError, suggest
from intervene.results.agreement import Agreement
from intervene.results.base import AnalysisResult
from intervene.results.flags import Flag, Flags
from intervene.results.tables import Table
from intervene.utils.plotting import panels

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Ends = dict[str, list[tuple[str, float]]]
_PRINTED, _PLOTTED = 6, 10


@dataclass(frozen=True, eq=False, kw_only=True)
class Explanation(AnalysisResult):
    """What writes each variable of an alignment, what reads it, and what it seems to mean.

    Each attribute but `metric` is a dict with an entry for each variable. A variable's *axis* is
    its direction, or for a larger subspace the direction in it along which the examples vary most.

    Attributes:
        metric: What the readers' scores are changes in.
        writers: For the input and each earlier head and MLP, its share of the difference between
            source and base within the subspace, the largest first. The shares are exact, and add
            up to 1.
        readers: For each later query, key, value and MLP, and the logits, the estimated change in
            the metric when it alone sees the swap. They add up to about `effect`.
        effect: The change in the metric when all of them see the swap.
        count: The number of examples behind the writers, the readers and the effect.
        left_out: The number of examples that do not count, because their label stays.
        agreement: How well some of the readers' scores agree with exact patching.
        tokens: The tokens, or classes, that the axis promotes directly at its `"high"` end and at
            its `"low"` end, each with the gain in its logit from a typical swap.
        examples: The prompts at the `"high"` and `"low"` ends of the axis, with their coordinates.
        skipped: Why a variable has no writers, readers or tokens, if it has none.
    """

    metric: str
    writers: dict[str, dict[str, float]] = field(default_factory=dict)
    readers: dict[str, dict[str, float]] = field(default_factory=dict)
    effect: dict[str, float] = field(default_factory=dict)
    count: dict[str, int] = field(default_factory=dict)
    left_out: dict[str, int] = field(default_factory=dict)
    agreement: dict[str, Agreement] = field(default_factory=dict)
    tokens: dict[str, Ends] = field(default_factory=dict)
    examples: dict[str, Ends] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)

    @cached_property
    def flags(self) -> Flags:
        """Reasons to doubt the readers' scores. Each is a string that also has a `.name`."""
        return Flags(
            Flag(f"{variable}: {flag}", flag.name, variable)
            for variable, agreement in self.agreement.items()
            for flag in agreement.flags
        )

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        """For each `variable`, the `value` of each `node` in its `role` of writer or reader."""
        no_interval = {"low": None, "high": None}
        return [
            {"variable": variable, "role": role, "node": node, "value": value, **no_interval}
            for variable in self.writers
            for role, scores in (("writer", self.writers), ("reader", self.readers))
            for node, value in scores[variable].items()
        ]

    def plot(self, variable: str | None = None) -> "Figure":
        """Draw the largest writers and readers as bars.

        Args:
            variable: Which one to draw. The default is a row of panels for each.

        Returns:
            The figure.
        """
        if variable is not None and variable not in self.writers:
            reason = self.skipped.get(variable) or suggest(variable, self.writers)
            raise InputError(f"There are no writers of {variable!r} to draw. {reason}")
        if not (names := [variable] if variable is not None else [*self.writers]):
            raise InputError(f"There is nothing to draw. {next(iter(self.skipped.values()))}")
        figure, axes = panels(len(names), 2, (8.5, 3.1 * len(names)), share_y=False)
        sides = (
            ("writers", self.writers, "share of the difference in the subspace"),
            ("readers", self.readers, f"change in {self.metric.replace('_', ' ')}"),
        )
        cells = [(name, *side) for name in names for side in sides]
        for ax, (name, title, scores, label) in zip(axes, cells, strict=True):
            nodes, values = zip(*[*scores[name].items()][:_PLOTTED][::-1], strict=True)
            ax.barh(nodes, values, color=["#2166ac" if x > 0 else "#b2182b" for x in values])
            ax.axvline(0, color="0.3", linewidth=0.8)
            ax.set_title(f"{title} of {name}", size=10, parse_math=False)
            ax.set_xlabel(label, parse_math=False)
        return figure

    def _summary(self) -> list[str]:
        return []

    def _notes(self) -> list[str]:
        return []

    def _table(self) -> Table:
        body = []
        for name in dict.fromkeys([*self.examples, *self.skipped]):
            rows = {}
            if name in self.writers:
                rows["written by"] = _listed(self.writers[name], "+.0%")
                rows["read by"] = (
                    f"{_listed(self.readers[name], '+.3g')}; of a change in "
                    f"{self.metric.replace('_', ' ')} of {self.effect[name]:+.3g}, on "
                    f"{pairs_in_words(self.count[name], self.left_out[name])}"
                )
            if name in self.agreement:
                rows["check"] = str(self.agreement[name])
            for end, tokens in self.tokens.get(name, {}).items():
                rows[f"{end} promotes"] = _listed({repr(x): gain for x, gain in tokens}, "+.2g")
            for end, ((text, value), *_) in self.examples.get(name, {}).items():
                rows[f"{end}est"] = f"{text!r} ({value:.3g})"
            if name in self.skipped:
                rows["skipped"] = self.skipped[name]
            body.append([f"Variable {name!r}", ""])
            for title, text in rows.items():
                first, *rest = textwrap.wrap(text, 83)
                body += [[f"  {title}", first], *(["", line] for line in rest)]
        return Table((), body)


def _listed(scores: dict[str, float], form: str) -> str:
    return ", ".join(f"{name} {value:{form}}" for name, value in [*scores.items()][:_PRINTED])
