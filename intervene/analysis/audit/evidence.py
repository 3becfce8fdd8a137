"""All that an audit has measured, example by example. Its flags follow from this and the limits."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from torch import Tensor

from intervene.analysis.audit.controls.contributions import Contribution
from intervene.analysis.audit.limits import Limits
from intervene.analysis.audit.scores import Scores, swaps_any
from intervene.results.intervals import Clusters
from intervene.utils.activations import Bools, Ints


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """What the flags are judged from. Each tensor and array has an entry for each test example.

    Attributes:
        metric: The name of the metric of `learned` and `controls`.
        sign: What to multiply those scores by, so that a swap that works scores higher than none.
        is_binary: Whether those scores are 0 or 1.
        task_metric: The name of the metric of `task`, `ablated` and `from_itself`.
        task_sign: What to multiply its scores by, so that higher is better.
        changes: 1 where the label differs from `base_label`, 0 where not, and -1 if unknown.
        swaps: For each variable, the examples that swap it.
        closeness: How close the answer is to the label, for `none`, `learned` and `full`, and to
            `base_label` for `task` and `ablated`. For classes it is the log-probability.
        margins: For `none`, `learned` and `full`, how much closer the answer is to the label than
            to `base_label`. For classes it is their log odds. It is empty if no label changes.
        accuracy: Where the labels are classes, the accuracy of some controls, whatever `metric` is.
        among_answers: For `none`, `learned` and `full`, the accuracy among the task's few answers,
            if `metric` is accuracy and the model mostly gives none of them.
        from_itself: The task's scores when each base is its own source, if a site takes a mean.
        arbitrary_none: The scores with no swap on the labels of the control `arbitrary_labels`.
        leaked: The number of test examples with an input from training.
        method: The name of the method that found the alignment, if that is known.
        natural: Whether it was trained to keep swapped activations among natural ones.
    """

    metric: str
    sign: int
    is_binary: bool
    task_metric: str
    task_sign: int
    learned: Scores
    controls: Mapping[str, Scores]
    clusters: Clusters
    changes: Ints
    swaps: Mapping[str, Bools]
    closeness: Mapping[str, Tensor]
    margins: Mapping[str, Tensor]
    accuracy: Mapping[str, Tensor]
    among_answers: Mapping[str, Tensor]
    from_itself: Tensor | None
    arbitrary_none: Tensor | None
    contributions: list[Contribution]
    divergence: Mapping[str, float]
    angles: Mapping[str, list[float]]
    leaked: int | None
    method: str | None
    natural: bool
    limits: Limits

    def interval(self, scores: Scores) -> tuple[float, float]:
        """The 95% interval of the mean of scores on any scale."""
        return self.clusters.among(scores.among).interval(scores.kept, is_share=False)

    def leads(self, first: Scores, second: Scores) -> bool:
        """Whether `first` is clearly better, example by example, on those that count for it."""
        gap = Scores(self.sign * (first.values - second.values), first.among)
        return self.interval(gap)[0] > 0 and gap.mean >= self._least_lead(first.among)

    def is_ahead(self, first: Scores, second: Scores) -> bool:
        """Whether `first` is better by enough to matter, though perhaps not clearly."""
        gap = Scores(self.sign * (first.values - second.values), first.among).mean
        if self.is_binary:
            return gap >= self._least_lead(first.among)
        # Other scores have no fixed scale. Their spread or the whole vector's effect gives one.
        none = self.controls["none"].values.double()
        full = self.controls["full"].values.double()
        scale = max(float(none.std(correction=0)), abs(float((full - none).mean())))
        return gap > self.limits.lead * scale

    def _least_lead(self, among: Bools | None) -> float:
        """The least gap that counts. If few labels change, a perfect swap can gain only little."""
        if not self.is_binary:
            return 0.0
        changes = self.changes if among is None else self.changes[among]
        changing_share = float(np.mean(changes != 0))
        if changing_share == 0:
            return self.limits.lead
        return min(self.limits.lead, self.limits.cause * changing_share)

    def within(self, examples: Bools) -> Self:
        """The same, with the learned score and the controls on `examples` only."""
        controls = {}
        for name, scores in self.controls.items():
            among = examples if scores.among is None else examples & scores.among
            if among.any():
                controls[name] = replace(scores, among=among)
        return replace(self, learned=replace(self.learned, among=examples), controls=controls)

    def by_accuracy(self) -> Self | None:
        """The same with scores of 0 or 1, for those controls that have any."""
        if self.is_binary:
            return self
        if not self.has_classes:
            return None
        among = self.learned.among
        controls = {name: Scores(values, among) for name, values in self.accuracy.items()}
        learned = controls.pop("learned")
        return replace(
            self, metric="accuracy", sign=1, is_binary=True, learned=learned, controls=controls
        )

    @property
    def has_classes(self) -> bool:
        """Whether the labels are classes, so that there are accuracies and margins are log odds."""
        return bool(self.accuracy)

    @property
    def has_effect(self) -> bool:
        """Whether the swaps do clearly better than no swap."""
        return self.leads(self.learned, self.controls["none"])

    @property
    def changing(self) -> Bools:
        """Of the examples that count, those with a swap that should change the answer."""
        changing = (self.changes == 1) & swaps_any(self.swaps)
        if self.learned.among is not None:
            changing &= self.learned.among
        return np.asarray(changing)

    @property
    def preference(self) -> float | None:
        """How often the unedited model is closer to `base_label` than to a label that differs."""
        if not self.margins or not self.changing.any():
            return None
        return Scores(self.margins["none"] < 0, self.changing).mean

    @property
    def cost_of_a_miss(self) -> float:
        """How much `closeness` the unedited model loses against a wrong label; 0 if unknown."""
        if not self.margins or not self.changing.any():
            return 0.0
        return -Scores(self.margins["none"], self.changing).mean

    def falls_short(self, score: float, share: float, start: float | None = None) -> bool:
        """Whether `score` goes less than `share` of the way from `start` to the learned score.

        The default start is the score of no swap.
        """
        start = self.controls["none"].mean if start is None else start
        return self.sign * (score - start) < share * self.sign * (self.learned.mean - start)
