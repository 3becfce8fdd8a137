"""The controls that need no training, and the measurements that share their passes."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from intervene.analysis.audit.audit_set import AuditSet, Unavailable, once_per_audit
from intervene.analysis.audit.scores import Scores, by_variable, closeness_of, extreme_mean
from intervene.data.example_batch import ExampleBatch
from intervene.interventions.alignment import Alignment
from intervene.interventions.bases import Basis, Rotation
from intervene.interventions.bases.whole import Whole
from intervene.interventions.builtin import Set
from intervene.interventions.edit import Edit
from intervene.interventions.intervention import Intervention, swaps
from intervene.metrics import Metric
from intervene.sites import Location, Site

_RANDOM_DRAWS = 5
_MOST_ROWS = 4096  # from which the mean for an ablation is taken
_NO_BASE_LABEL = "no test example has a base_label"
# Added to seeds, so that no random subspace is one from which a fit is likely to have begun.
SEED_OFFSET = 2**31


def with_new_bases(
    alignment: Alignment, new_basis: Callable[[Basis, int], Basis], first_seed: int
) -> Alignment:
    """`alignment` with `new_basis(basis, seed)` in place of each basis. Each has its own seed."""
    distinct = dict.fromkeys(basis for _, basis in alignment.items())
    new_bases = {basis: new_basis(basis, seed) for seed, basis in enumerate(distinct, first_seed)}
    return Alignment({site: new_bases[basis] for site, basis in alignment.items()})


def learned(audited: AuditSet) -> Scores:
    """The alignment's own swaps."""
    return _scores_of_swaps(audited)["learned"]


def full(audited: AuditSet) -> Scores:
    """Swaps of the whole vector."""
    return _scores_of_swaps(audited)["full"]


@once_per_audit
def none(audited: AuditSet) -> Scores:
    """The unedited model, against the labels that the swaps should give."""
    (scores,) = audited.detailed_scores([Intervention()], audited.test, audited.metric)
    return scores


def _swaps(audited: AuditSet) -> dict[str, Intervention]:
    """The alignment, and the swap of the whole vector at its sites."""
    alignment = audited.alignment
    return {"learned": alignment, "full": swaps(dict.fromkeys(alignment.locations))}


@once_per_audit
def _scores_of_swaps(audited: AuditSet) -> dict[str, Scores]:
    by_name = _swaps(audited)
    scores = audited.detailed_scores(list(by_name.values()), audited.test, audited.metric)
    return dict(zip(by_name, scores, strict=True))


def random(audited: AuditSet) -> Scores:
    """The mean over several random subspaces of the same sizes."""
    if all(isinstance(basis, Whole) for _, basis in audited.alignment.items()):
        raise Unavailable("the whole vector is the only subspace of its size")
    draws = []
    for draw in range(_RANDOM_DRAWS):
        first_seed = SEED_OFFSET + 1000 * (_RANDOM_DRAWS * audited.seed + draw)
        draws.append(with_new_bases(audited.alignment, _random_basis, first_seed))
    scores = audited.scores(draws)
    return Scores(scores.mean(0), details=extreme_mean(scores, is_highest=audited.sign > 0))


def _random_basis(basis: Basis, seed: int) -> Basis:
    """A random basis of the same kind if `basis` can give one, and otherwise a rotation."""
    same_kind = basis._random_control(seed)
    return Rotation(basis.width, basis.sizes, seed=seed) if same_kind is None else same_kind


def majority(audited: AuditSet) -> Scores:
    """The best constant answer: the commonest test label, or for numbers their mean."""
    if audited.metric._is_squared_error:
        targets = audited.data.labels.take(audited.test)[0]
        targets = targets.reshape(len(targets), -1).float()
        return Scores((targets - targets.mean(0)).square().mean(1))
    if audited.metric._is_right_or_wrong and audited.has_classes:
        return Scores(majority_accuracy(audited))
    raise Unavailable("it is defined for accuracy, exact_match and squared_error")


@once_per_audit
def majority_accuracy(audited: AuditSet) -> Tensor:
    """Whether each test label is the commonest one. The labels must be classes."""
    labels = audited.data.labels
    tokens = labels.take(audited.test)[0]
    lengths = labels.counts[audited.test].tolist()
    answers = [tuple(answer.tolist()) for answer in tokens.split(lengths)]
    commonest, _ = Counter(answers).most_common(1)[0]
    return torch.tensor([float(answer == commonest) for answer in answers])


def cause(audited: AuditSet) -> Scores:
    """The learned scores on the swaps that should change the label."""
    return _learned_where(audited, label_changes=True)


def isolation(audited: AuditSet) -> Scores:
    """The learned scores on the swaps that should leave the label as it is."""
    return _learned_where(audited, label_changes=False)


def _learned_where(audited: AuditSet, *, label_changes: bool) -> Scores:
    if (audited.changes < 0).all():
        raise Unavailable(_NO_BASE_LABEL)
    among = (audited.changes == label_changes) & audited.has_swap
    if not among.any():
        relation = "differs from" if label_changes else "equals"
        raise Unavailable(f"no test example has a label that {relation} its base_label")
    values = learned(audited).values
    return Scores(values, among, by_variable(audited.swaps, values, among))


@once_per_audit
def task(audited: AuditSet) -> Scores:
    """The unedited model against the base labels."""
    has_base_label = audited.changes >= 0
    if not has_base_label.any():
        raise Unavailable(_NO_BASE_LABEL)
    (scores,) = audited.detailed_scores([Intervention()], audited.task, _task_metric(audited))
    return replace(scores, among=has_base_label)


def _task_metric(audited: AuditSet) -> Metric:
    """The metric of `task` and `ablated`."""
    if audited.task_metric is None:
        raise Unavailable(f"{audited.metric.name} does not say how well the model does its task")
    return audited.task_metric


def ablated(audited: AuditSet) -> Scores:
    """The task, with the variables that each example swaps set to their means."""
    among = (audited.changes >= 0) & audited.has_swap
    if not among.any():
        raise Unavailable(_NO_BASE_LABEL)
    metric = _task_metric(audited)
    ablations = {}
    for location in audited.alignment.locations:
        site, variable = location.site, location.variable
        if variable is not None and audited.swaps[variable].any():
            mean = _mean_features(audited, site, variable)
            subspace = audited.alignment[site][variable]
            ablations[Location(site, variable)] = Set(site, mean, subspace=subspace)
    (scores,) = audited.detailed_scores([_WhereSwapped(ablations)], audited.task, metric)
    return replace(scores, among=among, details=by_variable(audited.swaps, scores.values, among))


def _mean_features(audited: AuditSet, site: Site, variable: str) -> Tensor:
    """The mean of a variable's features, over the bases and sources of the examples that swap it.

    The bases alone may all have one value of the variable, which their mean would keep.
    """
    examples = audited.test[audited.swaps[variable]]
    pairs = np.stack([audited.bases[examples], audited.data.sources[variable][examples]], axis=1)
    rows = pairs.ravel()[:_MOST_ROWS]
    subspace = audited.alignment[site][variable]
    batch_size = audited.executor.config.batch_size
    features = []
    for start in range(0, len(rows), batch_size):
        natural = audited.executor.activations(site, rows[start : start + batch_size])
        encoded = natural.with_values(subspace.encode(natural.values))
        features.append(encoded.averaged().values)
    return torch.cat(features).mean((0, 1))


class _WhereSwapped(Intervention):
    """Makes each edit only in the examples that have a source for its location's variable."""

    def __init__(self, edits: Mapping[Location, Edit]) -> None:
        super().__init__(edits.values())
        self._locations = tuple(edits)

    def _for_batch(self, batch: ExampleBatch) -> Sequence[Edit]:
        edits = []
        for edit, location in zip(self._edits, self.locations, strict=True):
            rows: Any = batch.has_source(str(location.variable))
            edits.append(edit._with(rows=rows))
        return edits


def among_answers(audited: AuditSet) -> dict[str, Tensor]:
    """`Evidence.among_answers`: the accuracy among the task's answers, where that is needed."""
    *added_metrics, _ = audited.executor.leading([audited.metric])
    if not added_metrics:
        return {}
    by_name = {"none": Intervention(), **_swaps(audited)}
    (scores,) = audited.executor.score(list(by_name.values()), audited.test, *added_metrics)
    return dict(zip(by_name, scores, strict=True))


def margins(audited: AuditSet) -> dict[str, Tensor]:
    """`Evidence.margins`: how much closer each answer is to the label than to `base_label`."""
    task_scores = task(audited)
    differs = audited.changes == 1
    if not differs.any():
        raise Unavailable("no test example has a label that differs from its base_label")
    metric = audited.closeness_metric or _task_metric(audited)
    closeness = closeness_of(
        {"task": task_scores, "none": none(audited), **_scores_of_swaps(audited)}
    )

    mask = torch.from_numpy(differs)
    swapped = _swaps(audited)
    (stayed,) = audited.executor.score(list(swapped.values()), audited.stay[differs], metric)
    to_base_label = {"none": closeness["task"][mask]}
    to_base_label.update(zip(swapped, metric.sign * stayed, strict=True))

    by_name = {}
    for name in to_base_label:
        margin = closeness[name][mask] - to_base_label[name]
        by_name[name] = torch.zeros(len(mask)).masked_scatter(mask, margin)
    if not any(margin.any() for margin in by_name.values()):
        raise Unavailable(f"{metric.name} does not tell a label from its base_label")
    return by_name


def from_itself(audited: AuditSet) -> Tensor | None:
    """`Evidence.from_itself`: the task when each base is its own source, if a site takes a mean."""
    if not any(site.across == "mean" for site in audited.alignment):
        return None
    return audited.executor.score([audited.alignment], audited.task, _task_metric(audited))[0, 0]
