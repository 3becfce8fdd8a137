"""What the report of a steering vector says."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from intervene.analysis.evaluate import Evaluation
from intervene.analysis.steering.result import SteeringSweep
from intervene.interventions.intervention import Intervention
from intervene.reports import methods
from intervene.reports.pages import Part, Provenance
from intervene.reports.pictures import png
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
    def samples(self) -> list[tuple[str, str, str, str]]:
        """The first test prompts, with the texts for no steering, the vector and the control."""
        texts = self.effect.unedited_texts, self.effect.texts, self.control.texts
        unedited, steered, random = (each or [] for each in texts)
        return list(zip(self.prompts, unedited, steered, random, strict=True))[:_MOST_SAMPLES]


def of_test(steered: Steered, provenance: Provenance) -> Part:
    """That of the command, which chooses a row and tests it on other prompts."""
    values = {
        "picture": steered.picture,
        "cells": _cells(steered.sweep, steered.best),
        "measure": steered.measure,
        "max_damage": steered.max_damage,
        "samples": steered.samples,
    }
    tested = (
        f"The effect was {steered.measure}. We chose the layer and the strength on held-out "
        f"prompts, and tested them on {steered.effect.count} others."
    )
    return Part(
        title="A steering vector",
        finding=steered.verdict,
        template="steering.html",
        values=values,
        methods=f"{methods.STEERING} {tested}",
        provenance=provenance,
        fallbacks=steered.effect.plan.fallbacks,
    )


def of_sweep(sweep: SteeringSweep) -> Part:
    """That of `sweep_steering`, which chooses nothing."""
    row = max(sweep.rows, key=lambda row: abs(row["effect"] - row["no_intervention"]))
    measure = f"the {sweep.metric.replace('_', ' ')}"
    finding = (
        f"The largest effect is at layer {row['layer']} and strength {row['strength']:g}: "
        f"{measure} is {row['effect']:z.2f} [{row['low']:z.2f}, {row['high']:z.2f}], against "
        f"{row['no_intervention']:z.2f} with no steering and {row['random_effect']:z.2f} with a "
        f"random direction, for a damage of {row['kl']:.2g} nats a token."
    )
    cell, samples = (row["layer"], row["strength"]), []
    if sweep._call and sweep.texts and sweep.random_texts and sweep.unedited_texts:
        prompts = [example.base for example in sweep._call.examples]
        texts = sweep.unedited_texts, sweep.texts[cell], sweep.random_texts[cell]
        samples = list(zip(prompts, *texts, strict=False))
    values = {
        "picture": png(sweep.plot()),
        "cells": _cells(sweep, None),
        "measure": measure,
        "max_damage": None,
        "samples": samples,
    }
    return Part(
        title="Steering vectors",
        finding=finding,
        template="steering.html",
        values=values,
        methods=methods.STEERING,
        provenance=Provenance.of(sweep),
    )


def _cells(sweep: SteeringSweep, chosen: dict[str, Any] | None) -> Table:
    """A row for each layer and strength."""
    header = ["layer", "strength", "effect", "95% interval", "damage"]
    body = [
        [
            f"{row['layer']}{' (chosen)' if row is chosen else ''}",
            f"{row['strength']:g}",
            f"{row['effect']:.2f}",
            f"{row['low']:.2f} to {row['high']:.2f}",
            f"{row['kl']:.2g}",
            f"{row['random_effect']:.2f}",
            f"{row['random_kl']:.2g}",
        ]
        for row in sweep.rows
    ]
    return Table([*header, "random direction's effect", "its damage"], body)
