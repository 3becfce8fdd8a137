"""What `explain` gives."""

import textwrap
from dataclasses import dataclass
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
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# For the "high" and the "low" end of a variable's axis, some texts with a number for each.
AxisEnds = dict[str, list[tuple[str, float]]]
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
        neurons: The neurons nearest to the subspace, with the cosine of each one's angle to it. In
            the residual stream, `"m3.n70"` is the direction that neuron 70 of MLP 3 writes.
        features: The same for the features of `sae`, if one was given.
        by_chance: For `"neurons"` and `"features"`, the largest cosine to a random subspace.
        skipped: Why a variable has no writers, readers or tokens, if it has none.
    """

    metric: str
    writers: dict[str, dict[str, float]]
    readers: dict[str, dict[str, float]]
    effect: dict[str, float]
    count: dict[str, int]
    left_out: dict[str, int]
    agreement: dict[str, Agreement]
    tokens: dict[str, AxisEnds]
    examples: dict[str, AxisEnds]
    neurons: dict[str, dict[str, float]]
    features: dict[str, dict[str, float]]
    by_chance: dict[str, dict[str, float]]
    skipped: dict[str, str]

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
        names = list(self.writers) if variable is None else [variable]
        if not names:
            raise InputError(f"There is nothing to draw. {next(iter(self.skipped.values()))}")
        figure, axes = panels(len(names), 2, (8.5, 3.1 * len(names)), share_y=False)
        share_label = "share of the difference in the subspace"
        change_label = f"change in {self._metric_in_words}"
        for name, left, right in zip(names, axes[::2], axes[1::2], strict=True):
            _draw_bars(left, self.writers[name], f"writers of {name}", share_label)
            _draw_bars(right, self.readers[name], f"readers of {name}", change_label)
        return figure

    @property
    def _metric_in_words(self) -> str:
        return self.metric.replace("_", " ")

    def _summary(self) -> list[str]:
        return []

    def _notes(self) -> list[str]:
        return []

    def _table(self) -> Table:
        body = []
        for name in dict.fromkeys([*self.examples, *self.skipped]):
            body.append([f"Variable {name!r}", ""])
            for title, text in self._findings(name).items():
                first_line, *other_lines = textwrap.wrap(text, 83) or [""]
                body.append([f"  {title}", first_line])
                body += [["", line] for line in other_lines]
        return Table((), body)

    def _findings(self, variable: str) -> dict[str, str]:
        """What is printed for one variable, by its title."""
        findings = {}
        if variable in self.writers:
            findings["written by"] = _listed(self.writers[variable], "+.0%")
            findings["read by"] = (
                f"{_listed(self.readers[variable], '+.3g')}; of a change in "
                f"{self._metric_in_words} of {self.effect[variable]:+.3g}, on "
                f"{pairs_in_words(self.count[variable], self.left_out[variable])}"
            )
        if variable in self.agreement:
            findings["check"] = str(self.agreement[variable])
        for end, tokens in self.tokens.get(variable, {}).items():
            gains = {repr(token): gain for token, gain in tokens}
            findings[f"{end} promotes"] = _listed(gains, "+.2g")
        for end, prompts in self.examples.get(variable, {}).items():
            text, coordinate = prompts[0]
            findings[f"{end}est"] = f"{text!r} ({coordinate:.3g})"
        for kind, by_chance in self.by_chance.get(variable, {}).items():
            cosines = _listed(getattr(self, kind)[variable], ".2f")
            findings[kind] = f"{cosines}; the nearest to a random subspace has {by_chance:.2f}"
        if variable in self.skipped:
            findings["skipped"] = self.skipped[variable]
        return findings


def _draw_bars(ax: "Axes", scores: dict[str, float], title: str, label: str) -> None:
    """Draw the first of `scores`, from the top down."""
    nodes = list(scores)[:_PLOTTED][::-1]
    values = [scores[node] for node in nodes]
    ax.barh(nodes, values, color=["#2166ac" if value > 0 else "#b2182b" for value in values])
    ax.axvline(0, color="0.3", linewidth=0.8)
    ax.set_title(title, size=10, parse_math=False)
    ax.set_xlabel(label, parse_math=False)


def _listed(scores: dict[str, float], number_format: str) -> str:
    return ", ".join(f"{name} {scores[name]:{number_format}}" for name in list(scores)[:_PRINTED])
