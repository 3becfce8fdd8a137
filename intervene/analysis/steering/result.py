"""What `sweep_steering` gives."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from intervene.interventions.intervention import Intervention
from intervene.metrics import AMONG_ANSWERS
from intervene.results.base import AnalysisResult
from intervene.results.scores import ExampleScores
from intervene.results.tables import Table
from intervene.utils.activations import Ints
from intervene.utils.plotting import legend, panels

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLUMNS = ("effect", "low", "high", "kl", "random_effect", "random_kl")


@dataclass(frozen=True, kw_only=True)
class SteeringCell:
    """One layer and strength: each metric's scores with the vector and with a random one."""

    layer: int | None
    strength: float
    steered: dict[str, ExampleScores]
    random: dict[str, ExampleScores]
    kl: float
    random_kl: float
    texts: list[str] | None
    random_texts: list[str] | None


@dataclass(frozen=True, eq=False, kw_only=True)
class SteeringSweep(AnalysisResult):
    """The effect and the damage of a steering vector, at each layer and strength.

    Attributes:
        vectors: Each layer's intervention, at strength 1. `vectors[15].scaled(2)` is that of a row.
        random_vectors: The same for the random directions.
        left_out: The number of examples that do not count, because their two labels are equal.
    """

    metric: str
    vectors: dict[int | None, Intervention]
    random_vectors: dict[int | None, Intervention]
    left_out: int
    _cells: list[SteeringCell]
    _unedited: dict[str, ExampleScores]
    _unedited_texts: list[str] | None
    _members: Ints | None = None  # the examples of one group, in a result of `by`

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        """A dict for each `layer` and `strength`.

        `effect`, or `value`, is the metric's mean, with its 95% interval from `low` to `high`, and
        `no_intervention` is that of the unedited model. `kl` is the damage to neutral text, in nats
        for each steered token. `random_effect` and `random_kl` are those of a random direction of
        the same length. Where the model mostly gives none of a few answers, accuracy comes with
        `accuracy_among_answers`.
        """

        def mean(scores: dict[str, ExampleScores], metric: str) -> float:
            return scores[metric].mean(self._members).value

        rows = []
        for cell in self._cells:
            effect = cell.steered[self.metric].mean(self._members)
            row = {
                "layer": cell.layer,
                "strength": cell.strength,
                "effect": effect.value,
                "low": effect.interval[0],
                "high": effect.interval[1],
                "kl": cell.kl,
                "no_intervention": mean(self._unedited, self.metric),
                "random_effect": mean(cell.random, self.metric),
                "random_kl": cell.random_kl,
                "value": effect.value,
            }
            if len(cell.steered) > 1:
                row[AMONG_ANSWERS] = mean(cell.steered, AMONG_ANSWERS)
                row["random_among_answers"] = mean(cell.random, AMONG_ANSWERS)
                row["no_intervention_among_answers"] = mean(self._unedited, AMONG_ANSWERS)
            rows.append(row)
        return rows

    @property
    def texts(self) -> dict[tuple[int | None, float], list[str]] | None:
        """With a metric of generated text, what the model wrote at each `(layer, strength)`."""
        return self._by_cell([cell.texts for cell in self._cells])

    @property
    def random_texts(self) -> dict[tuple[int | None, float], list[str]] | None:
        """The same for the random directions."""
        return self._by_cell([cell.random_texts for cell in self._cells])

    @property
    def unedited_texts(self) -> list[str] | None:
        """The same with no intervention."""
        return self._of_members(self._unedited_texts)

    def _by_cell(self, texts: list[list[str] | None]) -> dict[Any, list[str]] | None:
        if self._unedited_texts is None:
            return None
        places = [(cell.layer, cell.strength) for cell in self._cells]
        return {at: self._of_members(own) or [] for at, own in zip(places, texts, strict=True)}

    def _of_members(self, texts: list[str] | None) -> list[str] | None:
        if texts is None or self._members is None:
            return texts
        return [texts[place] for place in self._members]

    def by(self, key: str) -> dict[Any, "SteeringSweep"]:
        """Break the effects down by what the examples say of themselves. The damage is the same.

        Args:
            key: A key of the examples' `info`.

        Returns:
            For each of its values, the sweep of the examples that have it.
        """
        groups, places = self._unedited[self.metric].groups, self._members
        if places is not None:
            groups = groups.among(places)
        return {
            value: replace(
                self, left_out=0, _members=members if places is None else places[members]
            )
            for value, members in groups.members(key).items()
        }

    def plot(self) -> "Figure":
        """Draw the effect beside the damage, by layer, with a line for each strength.

        Returns:
            The figure. Bars are 95% intervals, and dotted lines are the random directions.
        """
        from matplotlib.lines import Line2D
        from matplotlib.ticker import MaxNLocator

        figure, (left, right) = panels(1, 2, (9, 3.4), share_y=False)
        lines = {}
        for number, strength in enumerate(dict.fromkeys(row["strength"] for row in self.rows)):
            rows = [row for row in self.rows if row["strength"] == strength]
            rows.sort(key=lambda row: row["layer"] or 0)
            layers, colour = [row["layer"] or 0 for row in rows], f"C{number}"
            for ax, key in (left, "effect"), (right, "kl"):
                (line,) = ax.plot(layers, [row[key] for row in rows], "o-", color=colour, ms=3)
                control = [row[f"random_{key}"] for row in rows]
                ax.plot(layers, control, ".:", color=colour, linewidth=1, ms=2)
            low, high = [row["low"] for row in rows], [row["high"] for row in rows]
            left.vlines(layers, low, high, color=colour, alpha=0.35)
            lines[f"strength {strength:g}"] = line
        lines["random direction"] = Line2D([], [], color="0.4", linestyle=":", marker=".", ms=2)
        lines["no intervention"] = left.axhline(
            self.rows[0]["no_intervention"], color="0.5", lw=0.8
        )
        left.set_ylabel(self.metric.replace("_", " "), parse_math=False)
        right.set_ylabel("KL on neutral text, per token")
        for ax, title in (left, "effect"), (right, "damage"):
            ax.set(xlabel="layer", title=title)
            ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        legend(figure, [*lines.values()], [*lines], loc="outside right upper", fontsize=8)
        return figure

    def _summary(self) -> list[str]:
        first = self.rows[0]
        lines = [
            f"The effect is the {self.metric.replace('_', ' ')}, which is "
            f"{first['no_intervention']:.3g} with no intervention."
        ]
        if AMONG_ANSWERS in first:
            unedited = first["no_intervention_among_answers"]
            lines.insert(0, f"The accuracy among answers is {unedited:.3g} with no intervention.")
        return lines

    def _table(self) -> Table:
        leading = [AMONG_ANSWERS] if AMONG_ANSWERS in self.rows[0] else []
        rows = [row | {"strength": f"{row['strength']:g}"} for row in self.rows]
        return Table.of(rows, ["layer", "strength", *leading, *_COLUMNS])

    def _notes(self) -> list[str]:
        if not self.left_out:
            return []
        return [f"Examples left out, as their label is their base_label: {self.left_out}."]
