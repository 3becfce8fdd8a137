"""All that an audit has measured, example by example. Its flags follow from this and the limits."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from intervene.analysis.audit.audit_set import Scores
from intervene.analysis.audit.controls.contributions import Contribution
from intervene.analysis.audit.limits import Limits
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
        none, full = (self.controls[name].values.double() for name in ("none", "full"))
        scale = max(float(none.std(correction=0)), abs(float((full - none).mean())))
        return gap > self.limits.lead * scale

    def _least_lead(self, among: Bools | None) -> float:
        """The least gap that counts. If few labels change, a perfect swap can gain only little."""
        if not self.is_binary:
            return 0.0
        share = float(np.mean(self.changes != 0 if among is None else self.changes[among] != 0))
        return min(self.limits.lead, self.limits.cause * share) if share else self.limits.lead

    def within(self, examples: Bools) -> Self:
        """The same, with the learned score and the controls on `examples` only."""
        controls = {}
        for name, own in self.controls.items():
            if (among := examples if own.among is None else examples & own.among).any():
                controls[name] = replace(own, among=among)
        return replace(self, learned=replace(self.learned, among=examples), controls=controls)

    def by_accuracy(self) -> Self | None:
        """The same with scores of 0 or 1, for those controls that have any."""
        if self.is_binary:
            return self
        scores = {name: Scores(own, self.learned.among) for name, own in self.accuracy.items()}
        if (learned := scores.pop("learned", None)) is None:
            return None
        return replace(
            self, metric="accuracy", sign=1, is_binary=True, learned=learned, controls=scores
        )

    @property
    def has_effect(self) -> bool:
        """Whether the swaps do clearly better than no swap."""
        return self.leads(self.learned, self.controls["none"])

    @property
    def changing(self) -> Bools:
        """Of the examples that count, those with a swap that should change the answer."""
        found = (self.changes == 1) & np.any([*self.swaps.values()], axis=0)
        return np.asarray(found if self.learned.among is None else found & self.learned.among)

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

    def to_record(self) -> dict[str, Any]:
        """JSON data, from which `from_record` gives the same numbers."""
        return dict(_plain({**vars(self), "clusters": self.clusters.inputs}))

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        """The inverse of `to_record`."""
        count = len(record["changes"])

        def array(values: Any, dtype: type[np.generic]) -> Any:
            if values is not None and (values := np.array(values, dtype)).shape != (count,):
                raise ValueError(f"a list of scores does not have {count} entries")
            return values

        def tensor(values: Any) -> Any:
            return None if values is None else torch.from_numpy(array(values, np.float32))

        def scores(own: Any) -> Any:
            return own and Scores(
                tensor(own["values"]), array(own["among"], np.bool_), own["details"]
            )

        def contribution(own: Any) -> Contribution:
            parts = (scores(own[name]) for name in ("alone", "without", "row_space"))
            return Contribution(own["variable"], own["site"], *parts)

        read = {
            "learned": scores(record["learned"]),
            "controls": {name: scores(own) for name, own in record["controls"].items()},
            "clusters": Clusters.of(np.stack([array(x, np.int64) for x in record["clusters"]])),
            "changes": array(record["changes"], np.int64),
            "swaps": {name: array(own, np.bool_) for name, own in record["swaps"].items()},
            "contributions": [*map(contribution, record["contributions"])],
            "limits": Limits(**record["limits"]),
        }
        read |= {key: tensor(record[key]) for key in ("from_itself", "arbitrary_none")}
        for key in ("closeness", "margins", "accuracy"):
            read[key] = {name: tensor(own) for name, own in record[key].items()}
        among = record.get("among_answers", {})
        read["among_answers"] = {name: tensor(scores) for name, scores in among.items()}
        return cls(**{**record, **read})


def _plain(value: Any) -> Any:
    """`value` as JSON data. A float32 gets the fewest digits that give it back exactly."""
    if isinstance(value, Tensor):
        distinct, places = np.unique(value.float().numpy(), return_inverse=True)
        short = [int(x) if x in (0, 1) else float(str(x)) for x in distinct]
        return [short[at] for at in places.tolist()]
    if isinstance(value, np.ndarray):
        return value.astype(np.int64).tolist()
    if is_dataclass(value):
        return {own.name: _plain(getattr(value, own.name)) for own in fields(value)}
    if isinstance(value, Mapping):
        return {key: _plain(own) for key, own in value.items()}
    return [*map(_plain, value)] if isinstance(value, list) else value
