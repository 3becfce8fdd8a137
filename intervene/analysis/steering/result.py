"""What `sweep_steering` gives."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from intervene.interventions.intervention import Intervention
from intervene.metrics import AMONG_ANSWERS
from intervene.saving.csv_writer import write_csv
from intervene.utils.plotting import legend, panels

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLUMNS = ("effect", "low", "high", "kl", "random_effect", "random_kl")


@dataclass(frozen=True, eq=False, kw_only=True)
class SteeringSweep:
    """The effect and the damage of a steering vector, at each layer and strength.

    Attributes:
        rows: A dict for each `layer` and `strength`. `effect` is the metric's mean, with its 95%
            interval from `low` to `high`, and `no_intervention` is that of the unedited model. `kl`
            is the damage to neutral text, in nats for each steered token. `random_effect` and
            `random_kl` are those of a random direction of the same length. Where the model mostly
            gives none of a few answers, accuracy comes with `accuracy_among_answers`.
        metric: The name of the metric.
        vectors: Each layer's intervention, at strength 1. `vectors[15].scaled(2)` is that of a row.
        left_out: The number of examples that do not count, because their two labels are equal.
    """

    rows: list[dict[str, Any]]
    metric: str
    vectors: dict[int | None, Intervention]
    left_out: int = 0

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write the rows as a table.

        Args:
            path: The file.
        """
        write_csv(path, self.rows)

    def plot(self) -> "Figure":
        """Draw the effect beside the damage, by layer, with a line for each strength.

        Returns:
            The figure. Bars are 95% intervals, and dotted lines are the random directions.
        """
        from matplotlib.lines import Line2D
        from matplotlib.ticker import MaxNLocator

        figure, (left, right) = panels(1, 2, (9, 3.4), share_y=False)
        lines = {}
        for at, strength in enumerate(dict.fromkeys(row["strength"] for row in self.rows)):
            own = sorted(
                (x for x in self.rows if x["strength"] == strength), key=lambda x: x["layer"] or 0
            )
            layers, colour = [row["layer"] or 0 for row in own], f"C{at}"
            for ax, key in (left, "effect"), (right, "kl"):
                (line,) = ax.plot(layers, [row[key] for row in own], "o-", color=colour, ms=3)
                control = [row[f"random_{key}"] for row in own]
                ax.plot(layers, control, ".:", color=colour, linewidth=1, ms=2)
            low, high = ([row[end] for row in own] for end in ("low", "high"))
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

    def __repr__(self) -> str:
        lines = [
            f"The effect is the {self.metric.replace('_', ' ')}, which is "
            f"{self.rows[0]['no_intervention']:.3g} with no intervention.",
        ]
        columns = dict.fromkeys(_COLUMNS, 14)
        if (unedited := self.rows[0].get("no_intervention_among_answers")) is not None:
            lines.insert(0, f"The accuracy among answers is {unedited:.3g} with no intervention.")
            columns = {AMONG_ANSWERS: 24} | columns
        lines.append("layer  strength" + "".join(f"{x:>{width}}" for x, width in columns.items()))
        for row in self.rows:
            values = "".join(f"{row[name]:z{width}.3f}" for name, width in columns.items())
            lines.append(f"{row['layer']!s:>5}  {row['strength']:8g}{values}")
        if self.left_out:
            lines.append(f"Examples left out, as their label is their base_label: {self.left_out}.")
        return "\n".join(lines)
