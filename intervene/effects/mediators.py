"""Structural equations among a model's inputs: applying them, and fitting them to data."""

import graphlib
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from intervene.effects.data import as_numbers, as_rows, column_index, feature_names, for_float64
from intervene.effects.function import differentiating, gradient, not_differentiable
from intervene.errors import InputError
from intervene.utils.indexing import whole_number

Equation = Callable[[Tensor], Tensor]


def per_row(function: Callable[[Tensor], Any], rows: Tensor, what: str) -> Tensor:
    """`function(rows)` as `[rows]`, since a result `[rows, 1]` would broadcast into a square."""
    result = function(rows.clone())
    if not isinstance(result, Tensor) or result.shape not in ((len(rows),), (len(rows), 1)):
        actual = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise InputError(f"{what} must return one value a row, [{len(rows)}], not {actual}.")
    return result.reshape(len(rows)).to(rows.dtype)


def with_column(rows: Tensor, index: int, value: Tensor | float) -> Tensor:
    """A copy of `rows` with one column replaced."""
    changed = rows.clone()
    changed[:, index] = value
    return changed


class Mediators:
    """Structural equations on observed rows. Each row keeps its residuals as its noise."""

    def __init__(
        self, equations: Mapping[int, Equation] | None, rows: Tensor, *, smooth: bool
    ) -> None:
        equations = {} if equations is None else equations
        if not isinstance(equations, Mapping) or not all(map(callable, equations.values())):
            raise InputError(
                "mediators must map columns to functions of the rows. For a graph of parents, "
                "use iv.fit_mediators(data, graph)."
            )
        self._equations = {
            column_index(column, rows.shape[1], what="mediator"): equation
            for column, equation in equations.items()
        }
        self._observed = rows
        self._predicted: dict[int, Tensor] = {}
        parents: dict[int, list[int]] = {}
        for index in self._equations:
            what = f"The equation of column {index}"
            with differentiating(what):
                leaf = rows.clone().requires_grad_()
                predicted = self._evaluate(index, leaf)
                slopes = gradient(predicted, leaf)
            if slopes is None and smooth:
                raise not_differentiable("it has no gradient", what)
            parents[index] = [] if slopes is None else slopes.any(0).nonzero().flatten().tolist()
            self._predicted[index] = predicted.detach()
        self._order = [index for index in _topological_order(parents) if index in self._equations]

    def do(self, treatment: int, value: Tensor | float) -> Tensor:
        """The rows under do(`treatment` = `value`), with its descendants following."""
        rows = with_column(self._observed, treatment, value)
        order = [index for index in self._order if index != treatment]
        # One pass is enough unless an equation has a parent that its gradient does not show, as a
        # threshold does. An acyclic graph settles within a pass for each mediator.
        for _ in range(len(order) + 1):
            before = rows
            for index in order:
                change = self._evaluate(index, rows) - self._predicted[index]
                rows = with_column(rows, index, self._observed[:, index] + change)
            is_settled = torch.equal(rows, before)
            if is_settled:
                break
        if not rows.isfinite().all():
            raise InputError(f"The mediators are NaN or infinite with column {treatment} changed.")
        if is_settled:
            return rows
        raise InputError(
            "The mediators never settle, so their graph has a cycle or an equation is random. "
            "An equation gives a column's mean from its parents, with no noise."
        )

    def _evaluate(self, index: int, rows: Tensor) -> Tensor:
        return per_row(self._equations[index], rows, f"The equation of column {index}")


def _topological_order(parents: Mapping[int, Iterable[int]]) -> list[int]:
    try:
        return list(graphlib.TopologicalSorter(parents).static_order())
    except graphlib.CycleError as error:
        cycle = " -> ".join(map(str, error.args[1]))
        raise InputError(f"The graph has a cycle, through the columns {cycle}.") from None


def _polynomial_terms(degree: int, highest_powers: list[int]) -> list[list[int]]:
    """The products of up to `degree` parents, in which none exceeds its highest power."""
    parents = range(len(highest_powers))
    terms = []
    for size in range(degree + 1):
        for term in itertools.combinations_with_replacement(parents, size):
            if all(term.count(parent) <= highest_powers[parent] for parent in parents):
                terms.append(list(term))
    return terms


def _design_matrix(
    parents: list[int], mean: Tensor, scale: Tensor, terms: list[list[int]], rows: Tensor
) -> Tensor:
    """`[rows, terms]`, where each term is a product of the standardised parents that it lists."""
    standardised = for_float64(rows[:, parents]).double()
    standardised = (standardised - mean.to(standardised.device)) / scale.to(standardised.device)
    return torch.stack([standardised[:, term].prod(1) for term in terms], dim=1)


def _polynomial(design: Callable[[Tensor], Tensor], weights: Tensor, rows: Tensor) -> Tensor:
    terms = design(rows)
    return (terms @ weights.to(terms.device)).to(rows.dtype).to(rows.device)


def fit_mediators(
    data: Any, graph: Mapping[Any, Sequence[int | str]], *, degree: int = 1
) -> dict[int, Equation]:
    """Fit structural equations by least squares, for use as `mediators=`.

    A mediator is an input that other inputs cause. The equations are right if each mediator's noise
    is additive and independent of its parents.

    Args:
        data: A tensor, array or data frame `[rows, features]`.
        graph: For each mediator's column, those of its parents, by index or a data frame's names.
        degree: The degree of each polynomial, products of parents included.

    Returns:
        For each mediator's index, a function from `[rows, features]` to its mean `[rows]`.
    """
    rows = as_rows(as_numbers(data, "data"), None).flatten(1).cpu().double()
    degree = whole_number(degree, "degree", minimum=1)
    if not isinstance(graph, Mapping) or not all(
        isinstance(causes, list | tuple | set) and causes for causes in graph.values()
    ):
        raise InputError("graph must map each mediator's column to a list of its parents' columns.")
    width = rows.shape[1]
    names = feature_names(data, None, width)
    parents = {
        column_index(mediator, width, names): sorted(
            {column_index(parent, width, names) for parent in causes}
        )
        for mediator, causes in graph.items()
    }
    _topological_order(parents)
    equations: dict[int, Equation] = {}
    for index, causes in parents.items():
        # A column with n distinct values has n - 1 powers that say anything new.
        highest = [len(rows[:, parent].unique()) - 1 for parent in causes]
        if 0 in highest:
            constant = causes[highest.index(0)]
            raise InputError(f"Column {constant} is constant, so its effect cannot be fitted.")
        terms = _polynomial_terms(degree, highest)
        mean, scale = rows[:, causes].mean(0), rows[:, causes].std(0)
        design = partial(_design_matrix, causes, mean, scale, terms)
        fit = torch.linalg.lstsq(design(rows), rows[:, [index]], rcond=1e-6, driver="gelsd")
        if fit.rank < len(terms):
            raise InputError(
                f"The data cannot tell apart the {len(terms)} terms of column {index}: its parents "
                f"{causes} are collinear, or there are too few rows for degree {degree}."
            )
        if not fit.solution.isfinite().all():
            raise InputError(f"The fit of column {index} overflows. Rescale the data.")
        equations[index] = partial(_polynomial, design, fit.solution[:, 0])
    return equations
