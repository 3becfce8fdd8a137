"""Alignments with single neurons, against which a learned rotation is judged."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from intervene.architectures.network import network_of
from intervene.data.examples import Example
from intervene.errors import InputError
from intervene.execution.config import ExecutionConfig, RunOptions
from intervene.execution.executor import Executor
from intervene.interventions.alignment import Alignment
from intervene.interventions.bases import Basis, Neurons, Rotation
from intervene.metrics import MetricLike, as_metric
from intervene.model import IntervenableModel
from intervene.results.base import AnalysisResult
from intervene.results.calls import recorded
from intervene.results.rows import with_iia
from intervene.results.scores import ExampleScores, Groups
from intervene.results.tables import Table
from intervene.training.fit import require_alignment
from intervene.utils.indexing import whole_number

_MOST_PLACEMENTS = 1_000_000
_PRINTED = 5


@dataclass(frozen=True, eq=False, kw_only=True)
class Search(AnalysisResult):
    """What `brute_force` gives: the best windows of neurons, and the score of all that it tried.

    Attributes:
        alignment: The best placement, the first if several tie. Evaluate it on other examples:
            its own score is the best of many, and so is too good.
        rows: For each placement, its `value` from `low` to `high`, which for accuracy is also
            `iia`, and its `starts`: a dict for each distinct basis, with the first neuron of each
            variable's window.
    """

    alignment: Alignment
    rows: list[dict[str, Any]]
    metric: str
    _best: ExampleScores

    def _summary(self) -> list[str]:
        title = self._best.metric.title
        return [f"Search of {len(self.rows):,} placements of neurons. The best, by {title}:"]

    def _table(self) -> Table:
        is_rising = self._best.metric.higher_is_better
        ranked = sorted(self.rows, key=lambda row: row["value"], reverse=is_rising)
        return Table.of(ranked[:_PRINTED], ("starts", "value", "low", "high"))

    def _example_scores(self) -> ExampleScores:
        return self._best


@recorded
def brute_force(
    model: IntervenableModel,
    alignment: Alignment,
    examples: Iterable[Example],
    *,
    starts: Iterable[int] | None = None,
    batch_size: int = 32,
    metric: MetricLike | None = None,
    **options: Unpack[RunOptions],
) -> Search:
    """Try every way to give each variable a window of adjacent neurons, with none overlapping.

    This is the baseline that needs no rotation: if it does as well as DAS, the variables are not
    distributed.

    Args:
        model: The wrapped model.
        alignment: Gives the sites, and the size of each variable's window. Its values are unused.
        examples: The examples to score each placement on.
        starts: The neurons at which a window may start. The default is all of them.
        batch_size: The number of examples in one step.
        metric: What to score: a name such as `"accuracy"` (the default) or `"log_odds"`, an
            `iv.Metric`, or a function from `(logits, labels)` to one score for each label.
        **options: The run options: `replay`, `cache`, `budget` and `progress`.

    Returns:
        The best placement, and the score of every one.
    """
    require_alignment(alignment, model)
    config, scorer = ExecutionConfig.of(brute_force, options, batch_size), as_metric(metric)
    if starts is not None:
        if not isinstance(starts, Iterable):
            raise InputError(f"starts must be a list of neurons, not {starts!r}.")
        starts = sorted({whole_number(start, "Each of starts", minimum=0) for start in starts})
    bases = list(dict.fromkeys(basis for _, basis in alignment.items()))
    if starts and starts[-1] >= (widest := max(basis.width for basis in bases)):
        raise InputError(f"starts has {starts[-1]}, but there are only {widest} neurons.")
    choices = [_placements(basis, starts) for basis in bases]
    _require_few(np.prod([len(placements) for placements in choices], dtype=float))

    def placed(choice: Sequence[dict[str, int]]) -> Alignment:
        neurons = {}
        for basis, firsts in zip(bases, choice, strict=True):
            windows = {name: slice(at, at + basis.sizes[name]) for name, at in firsts.items()}
            neurons[basis] = Neurons(basis.width, windows)
        return _with_bases(alignment, neurons)

    rows: list[dict[str, Any]] = []
    network, groups = network_of(model), [alignment.locations]
    with Executor.open(network, {"examples": examples}, groups, config, [scorer]) as executor:
        indices = executor.data.splits["examples"]
        known_groups = Groups.of(executor.data, indices)

        def score(choice: Sequence[dict[str, int]]) -> ExampleScores:
            values = executor.score([placed(choice)], indices, scorer, progress=False)[0, 0]
            return ExampleScores(values, scorer.facts, known_groups)

        every = list(itertools.product(*choices))
        for choice in tqdm(every, desc="searching", leave=False, disable=not config.progress):
            rows.append(with_iia({"starts": choice, **score(choice).mean().columns}, scorer.name))
        best_choice = max(rows, key=lambda row: scorer.sign * row["value"])["starts"]
        best_scores = score(best_choice)
    best = placed(best_choice)
    best._made_for = model._identity
    return Search(alignment=best, rows=rows, metric=scorer.name, _best=best_scores)


def nearest_localist(alignment: Alignment) -> Alignment:
    """Replace each column of each rotation by one neuron, to test if a variable is distributed.

    The largest entry of a matrix pairs its column with its row's neuron, then the largest entry in
    the other rows and columns does, and so on. Signs are kept.

    Args:
        alignment: A trained alignment.

    Returns:
        An alignment with the same sites and sizes. Compare its IIA with the trained one.
    """
    require_alignment(alignment)
    snapped: dict[Basis, Basis] = {}
    for _, basis in alignment.items():
        snapped[basis] = basis
        columns = basis.matrix.detach() if isinstance(basis, Rotation) else basis._columns(None)
        if columns is None:
            raise InputError(
                "The features of a non-linear basis have no matrix to find neurons in."
            )
        if not isinstance(getattr(basis, "parent", basis), Neurons):
            snapped[basis] = Rotation.from_matrix(_signed_permutation(columns), basis.sizes)
    return _with_bases(alignment, snapped)


def _signed_permutation(matrix: Tensor) -> Tensor:
    values = matrix.cpu().numpy()
    result = np.zeros_like(values)
    free_rows, free_columns = (set(range(size)) for size in values.shape)
    for place in np.argsort(-np.abs(values), axis=None, kind="stable"):
        row, column = divmod(int(place), values.shape[1])
        if row in free_rows and column in free_columns:
            result[row, column] = -1 if values[row, column] < 0 else 1
            free_rows.remove(row)
            free_columns.remove(column)
            if not free_columns:
                break
    return torch.from_numpy(result).to(matrix.device)


def _with_bases(alignment: Alignment, bases: dict[Basis, Any]) -> Alignment:
    result = Alignment({site: bases[basis] for site, basis in alignment.items()})
    result._made_for = alignment._made_for
    return result


def _placements(basis: Basis, starts: Sequence[int] | None) -> list[dict[str, int]]:
    allowed = range(basis.width) if starts is None else starts
    found: list[dict[str, int]] = [{}]
    for name, size in basis.sizes.items():
        fitting = [start for start in allowed if start + size <= basis.width]
        _require_few(len(found) * len(fitting))
        found = [
            {**taken, name: start}
            for taken in found
            for start in fitting
            if all(start + size <= at or at + basis.sizes[k] <= start for k, at in taken.items())
        ]
    if not found:
        raise InputError(
            f"Windows of the sizes {basis.sizes} cannot lie apart in {basis.width} neurons, if "
            f"they start at {list(allowed)}."
        )
    return found


def _require_few(count: float) -> None:
    if count > _MOST_PLACEMENTS:
        raise InputError(
            f"There are over {_MOST_PLACEMENTS:,} placements to try. Choose some with starts=."
        )
