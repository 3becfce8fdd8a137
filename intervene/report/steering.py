"""What the report of a steering vector says."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from intervene.analysis.evaluate import Evaluation
from intervene.analysis.steering.result import SteeringSweep
from intervene.interventions.intervention import Intervention
from intervene.report.pictures import png
from intervene.results.tables import Table

_MOST_SAMPLES = 12


@dataclass(frozen=True, kw_only=True)
class Steered:
    """A sweep of steering vectors, and the test of its `best` row.

    Attributes:
        prompts: Those of the test.
        effect: The test of `vector`.
        control: That of a random direction of the same length.
        words: The effect is the share of texts with any of these, if there are any.
    """

    sweep: SteeringSweep
    best: dict[str, Any]
    vector: Intervention
    prompts: list[str]
    effect: Evaluation
    control: Evaluation
    words: list[str] | None
    max_damage: float

    @property
    def measure(self) -> str:
        """What the effect is, in words."""
        if self.words:
            return f"the share of texts that contain {' or '.join(map(repr, self.words))}"
        return "the log odds of the positive prompt's own continuation over the negative's"

    @property
    def verdict(self) -> str:
        """What can be claimed."""
        best, effect = self.best, self.effect
        beats_random = effect.minus(self.control).interval[0] > 0
        beats_none = effect.interval[0] > effect.no_intervention.value
        claim = (
            "steers the model" if beats_random and beats_none else "is not shown to steer the model"
        )
        damage = f"Its damage to neutral text is {best['kl']:.2g} nats a token"
        if best["kl"] > self.max_damage:
            damage += f", the least of any, and still over the limit of {self.max_damage:g}"
        return (
            f"At layer {best['layer']} and strength {best['strength']:g}, the vector {claim}. On "
            f"{effect.count} test prompts, {self.measure} is {effect.value:.2f} "
            f"[{effect.interval[0]:.2f}, {effect.interval[1]:.2f}], against "
            f"{effect.no_intervention.value:.2f} with no steering and {self.control.value:.2f} "
            f"with a random direction. {damage}."
        )

    @cached_property
    def picture(self) -> bytes:
        """The plot of the sweep."""
        return png(self.sweep.plot())

    @property
    def cells(self) -> Table:
        """A row for each layer and strength."""
        header = ["layer", "strength", "effect", "95% interval", "damage"]
        body = [
            [
                f"{row['layer']}{' (chosen)' if row is self.best else ''}",
                f"{row['strength']:g}",
                f"{row['effect']:.2f}",
                f"{row['low']:.2f} to {row['high']:.2f}",
                f"{row['kl']:.2g}",
                f"{row['random_effect']:.2f}",
                f"{row['random_kl']:.2g}",
            ]
            for row in self.sweep.rows
        ]
        return Table([*header, "random direction's effect", "its damage"], body)

    @property
    def samples(self) -> list[tuple[str, str, str, str]]:
        """The first test prompts, with the texts for no steering, the vector and the control."""
        texts = self.effect.unedited_texts, self.effect.texts, self.control.texts
        unedited, steered, random = (each or [] for each in texts)
        return list(zip(self.prompts, unedited, steered, random, strict=True))[:_MOST_SAMPLES]
