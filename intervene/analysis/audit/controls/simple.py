"""The controls that need no training."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from intervene.analysis.audit.audit_set import AuditSet, Scores, Unavailable, by_variable
from intervene.data.example_batch import ExampleBatch
from intervene.interventions.alignment import Alignment
from intervene.interventions.bases import Basis, Rotation
from intervene.interventions.bases.whole import Whole
from intervene.interventions.builtin import Set
from intervene.interventions.edit import Edit
from intervene.interventions.intervention import Intervention
from intervene.metrics import AMONG_ANSWERS, Metric
from intervene.sites import Location

_RANDOM_DRAWS = 5
_MOST_ROWS = 4096
# Added to seeds, so that no random subspace is one from which a fit is likely to have begun.
SEED_OFFSET = 2**31


def rebuilt(alignment: Alignment, change: Callable[[Basis, int], Basis]) -> Alignment:
    """`alignment` with `change(basis, its number)` in place of each basis."""
    bases = dict.fromkeys(basis for _, basis in alignment.items())
    new = {basis: change(basis, index) for index, basis in enumerate(bases)}
    return Alignment({site: new[basis] for site, basis in alignment.items()})


def random(audited: AuditSet, seed: int) -> Scores:
    """The mean over several random subspaces of the same sizes."""
    if all(isinstance(basis, Whole) for _, basis in audited.alignment.items()):
        raise Unavailable("the whole vector is the only subspace of its size")

    def draw(first: int) -> Alignment:
        def one(basis: Basis, index: int) -> Basis:
            other = basis._random_control(first + index)
            return (
                Rotation(basis.width, basis.sizes, seed=first + index) if other is None else other
            )

        return rebuilt(audited.alignment, one)

    seeds = [SEED_OFFSET + 1000 * (_RANDOM_DRAWS * seed + n) for n in range(_RANDOM_DRAWS)]
    found = audited.scores([draw(first) for first in seeds])
    return Scores(found.mean(0), details=extreme(found, is_highest=audited.sign > 0))


def extreme(scores: Tensor, *, is_highest: bool) -> dict[str, float]:
    """The highest or the lowest mean of `scores` `[draws, examples]`, under that name."""
    means = scores.double().mean(1)
    return {"highest": means.max().item()} if is_highest else {"lowest": means.min().item()}


def majority(audited: AuditSet) -> Scores:
    """The best constant answer: the commonest test label, or for numbers their mean."""
    labels, name = audited.data.labels, audited.metric.name
    values = labels.take(audited.test)[0]
    if name == "squared_error":
        values = values.reshape(len(values), -1).float()
        return Scores((values - values.mean(0)).square().mean(1))
    if audited.has_classes:
        answers = [tuple(x.tolist()) for x in values.split(labels.counts[audited.test].tolist())]
        ((commonest, _),) = Counter(answers).most_common(1)
        audited.accuracy["majority"] = torch.tensor([float(x == commonest) for x in answers])
        if name in ("accuracy", AMONG_ANSWERS, "exact_match"):
            return Scores(audited.accuracy["majority"])
    raise Unavailable("it is defined for accuracy, exact_match and squared_error")


def among_answers(audited: AuditSet, swapped: Mapping[str, Intervention]) -> dict[str, Tensor]:
    """`Evidence.among_answers` for no swap and for each of `swapped`."""
    *added, _ = audited.executor.leading([audited.metric])
    if not added:
        return {}
    interventions = {"none": Intervention(), **swapped}
    (scores,) = audited.executor.score([*interventions.values()], audited.test, *added)
    return dict(zip(interventions, scores, strict=True))


def task(audited: AuditSet) -> Scores:
    """The unedited model against the base labels."""
    if not (known := audited.changes >= 0).any():
        raise Unavailable("no test example has a base_label")
    (scores,) = audited.measure({"task": Intervention()}, audited.task, task_metric(audited))
    return Scores(scores, known)


def task_metric(audited: AuditSet) -> Metric:
    """The metric of `task` and `ablated`."""
    if audited.task_metric is None:
        raise Unavailable(f"{audited.metric.name} does not say how well the model does its task")
    return audited.task_metric


def margins(audited: AuditSet, swapped: Mapping[str, Intervention]) -> dict[str, Tensor]:
    """`Evidence.margins` for no swap and for each of `swapped`. It follows `task`."""
    if not (differs := audited.changes == 1).any():
        raise Unavailable("no test example has a label that differs from its base_label")
    metric, closeness = audited.by_closeness or task_metric(audited), audited.closeness
    stayed = metric.sign * audited.executor.score(
        [*swapped.values()], audited.stay[differs], metric
    )
    mask = torch.from_numpy(differs)
    found = {
        name: torch.zeros(len(mask)).masked_scatter(mask, closeness[name][mask] - own)
        for name, own in zip(["none", *swapped], [closeness["task"][mask], *stayed[0]], strict=True)
    }
    if not any(own.any() for own in found.values()):
        raise Unavailable(f"{metric.name} does not tell a label from its base_label")
    return found


def of_kind(audited: AuditSet, learned: Scores, *, changed: bool) -> Scores:
    """The learned scores on the swaps that should change the label, or on those that should not."""
    among = (audited.changes == changed) & np.any([*audited.swaps.values()], axis=0)
    if (audited.changes < 0).all():
        raise Unavailable("no test example has a base_label")
    if not among.any():
        what = "differs from" if changed else "equals"
        raise Unavailable(f"no test example has a label that {what} its base_label")
    return Scores(learned.values, among, by_variable(audited.swaps, learned.values, among))


def ablated(audited: AuditSet) -> Scores:
    """The task, with the variables that each example swaps set to their means."""
    known = (audited.changes >= 0) & np.any([*audited.swaps.values()], axis=0)
    if not known.any():
        raise Unavailable("no test example has a base_label")
    metric, means = task_metric(audited), {}
    for site, name in audited.alignment.locations:
        if name is not None and len(swapped := audited.test[audited.swaps[name]]):
            # The bases alone may all have one value of the variable, which their mean would keep.
            rows = np.stack([audited.bases[swapped], audited.data.sources[name][swapped]], 1)
            rows, size = rows.ravel()[:_MOST_ROWS], audited.executor.config.batch_size
            subspace, features = audited.alignment[site][name], []
            for start in range(0, len(rows), size):
                natural = audited.executor.activations(site, rows[start : start + size])
                encoded = natural.with_values(subspace.encode(natural.values))
                features.append(encoded.averaged().values)
            mean = torch.cat(features).mean((0, 1))
            means[Location(site, name)] = Set(site, mean, subspace=subspace)
    (scores,) = audited.measure({"ablated": _WhereSwapped(means)}, audited.task, metric)
    return Scores(scores, known, by_variable(audited.swaps, scores, known))


class _WhereSwapped(Intervention):
    """Makes each edit only in the examples that have a source for its location's variable."""

    def __init__(self, edits: Mapping[Location, Edit]) -> None:
        super().__init__(edits.values())
        self._locations = tuple(edits)

    def _for_batch(self, batch: ExampleBatch) -> Sequence[Edit]:
        rows: list[Any] = [batch.has_source(str(variable)) for _, variable in self.locations]
        return [edit._with(rows=own) for edit, own in zip(self._edits, rows, strict=True)]
