"""Drawing balanced counterfactual examples, in splits that share no input."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from intervene.data.causal import columns
from intervene.data.causal.columns import Column
from intervene.data.causal.data import Counterfactuals
from intervene.data.causal.model import CausalModel
from intervene.data.causal.pool import Pool
from intervene.data.values import value_key
from intervene.errors import InputError
from intervene.utils.activations import Bools, Ints
from intervene.utils.indexing import whole_number
from intervene.utils.warn import warn

Names = tuple[str, ...]
_MIN_POOL_SIZE = 1000
_MIN_DRAWS, _MAX_DRAWS = 4096, 2**18
# A category of examples is taken to be impossible after this many draws in a row without one.
_PATIENCE = 2**18


def counterfactuals(
    model: CausalModel,
    inputs: Any,
    variables: Sequence[str | Sequence[str]] | Mapping[Any, float],
    *,
    sizes: Sequence[int],
    to_input: Callable[..., Any] | None = None,
    balance: bool = True,
    changed: float | None = None,
    match: Callable[..., Any] | None = None,
    group: Callable[..., Any] | None = None,
    seed: int = 0,
) -> tuple[Counterfactuals, ...]:
    """Draw interchange examples that a causal model labels, such as a training and a test set.

    Each example pairs a base with a random source for each swapped variable. Its label is the
    causal model's output after the swap. No input appears in two sets.

    A source is never its own base, and a swap after which the output is `None` is never drawn.
    `to_input`, `match` and `group` take the fields and variables that their parameters name.

    Args:
        model: The causal model that labels the examples.
        inputs: A pool: a list of records or a mapping of columns, with a field for each of
            `model.inputs`. Or a sampler, which returns a pool as `inputs(count, seed)`.
        variables: What an example may swap, such as `["X", "Y", ("X", "Y")]`, in equal shares. A
            mapping gives each a weight. Every variable has a source of its own.
        sizes: The number of examples in each set. The inputs are divided in the same proportions.
        to_input: Makes the network's input. The default is the causal model's only input.
        balance: Make all labels equally frequent.
        changed: The share of examples whose swaps change the label, if it should be fixed.
        match: A function on which each source must agree with its base, such as its template.
        group: A function of an input. Inputs on which it agrees go to the same set.
        seed: The random seed.

    Returns:
        One set of examples for each of `sizes`.

    Example:
        >>> mechanisms = {"odd": lambda a: a % 2, "out": lambda odd, b: (odd + b) % 2}
        >>> model = iv.CausalModel(["a", "b"], mechanisms)
        >>> inputs = [{"a": a, "b": b} for a in range(20) for b in range(20)]
        >>> train, test = iv.counterfactuals(
        ...     model, inputs, ["odd"], sizes=[100, 20], to_input=lambda a, b: f"{a} + {b} is"
        ... )
        >>> len(train), int(train.labels.sum()), list(test[0].sources)
        (100, 50, ['odd'])
    """
    if not isinstance(sizes, Sequence) or not sizes:
        raise InputError(f"sizes must be a list such as [1000, 200], not {sizes!r:.60}.")
    sizes = [whole_number(size, "Each of sizes", minimum=1) for size in sizes]
    if changed is not None and not (isinstance(changed, int | float) and 0 <= changed <= 1):
        raise InputError(f"changed must be a share from 0 to 1, not {changed!r}.")
    rng = np.random.default_rng(whole_number(seed, "seed", minimum=0))
    if callable(inputs):
        inputs = inputs(max(sum(sizes), _MIN_POOL_SIZE), seed)
    pool = Pool(model, inputs, to_input)
    swap_weights = _swap_weights(model, variables)
    match_keys = np.zeros(pool.size, dtype=np.int64)
    if match is not None:
        match_keys = columns.first_equal(pool.derive(match, "match"))
    sets = []
    for index, rows in enumerate(_split_rows(pool, sizes, group, rng)):
        sampler = _Sampler(pool, rows, match_keys, rng, f"set {index}")
        sets.append(sampler.examples(swap_weights, sizes[index], balance, changed))
    messages: list[str] = []
    for index, data in enumerate(sets):
        messages += _weaknesses(data, index)
    for message in dict.fromkeys(messages):
        warn(message)
    return tuple(sets)


def _swap_weights(model: CausalModel, variables: Any) -> dict[Names, float]:
    if isinstance(variables, str) or not isinstance(variables, Iterable) or not variables:
        raise InputError(f"variables must be a list such as ['X'], not {variables!r:.60}.")
    swap_weights: dict[Names, float] = {}
    for entry in variables:
        several = isinstance(entry, Iterable) and not isinstance(entry, str)
        names = tuple(map(model._require, entry if several else [entry]))
        if len(set(names)) < len(names) or not names:
            raise InputError(f"{entry!r} must name some variables, each once.")
        weight = variables[entry] if isinstance(variables, Mapping) else 1
        if not isinstance(weight, int | float) or not 0 < weight < math.inf:
            raise InputError(f"The weight of {entry!r} must be positive, not {weight!r}.")
        swap_weights[names] = swap_weights.get(names, 0) + weight
    return swap_weights


def _cut_points(total: int, weights: Iterable[float]) -> Ints:
    """Where to cut `total` things so that the parts are in the proportions `weights`."""
    running = np.cumsum([0, *weights])
    return np.asarray(np.round(total * running / running[-1]), dtype=np.int64)


def _split_rows(
    pool: Pool, sizes: Sequence[int], group: Callable[..., Any] | None, rng: np.random.Generator
) -> list[Ints]:
    """The rows of each set. Equal inputs stay together, and so do those of one group."""
    groups = pool.first
    if group is not None:
        from scipy import sparse

        links = (groups, columns.first_equal(pool.derive(group, "group")))
        graph = sparse.coo_array((np.ones(pool.size), links), shape=(pool.size,) * 2)
        groups = sparse.csgraph.connected_components(graph, directed=False)[1][groups]
    distinct, groups = np.unique(groups, return_inverse=True)
    positions = rng.permutation(len(distinct))[groups]
    sets = _cut_points(len(distinct), sizes).searchsorted(positions, "right") - 1
    parts = [(sets == index).nonzero()[0] for index in range(len(sizes))]
    for index, rows in enumerate(parts):
        if not len(rows) or not np.ptp(pool.first[rows]):
            raise InputError(
                f"{len(distinct)} distinct {'inputs' if group is None else 'groups'} are too few "
                f"to divide in the proportions {list(sizes)}: set {index} needs two inputs or more."
            )
    return parts


class _Sampler:
    """Draws examples from some rows of a pool, by rejection sampling.

    An example's category is twice its label's number, plus 1 if the swap changes the label. Each
    category has a quota, and a draw is rejected once its category is full.
    """

    def __init__(
        self, pool: Pool, rows: Ints, match_keys: Ints, rng: np.random.Generator, name: str
    ) -> None:
        self.pool = pool
        self.rng = rng
        self.name = name
        self.rows = rows[match_keys[rows].argsort(kind="stable")]
        ordered = match_keys[self.rows]
        self.match_ranges = ordered.searchsorted(ordered), ordered.searchsorted(ordered, "right")
        self.base_labels = pool.values[pool.model.output]
        self.labels: dict[Hashable, int] = {}

    def examples(
        self, swap_weights: Mapping[Names, float], size: int, balance: bool, changed: float | None
    ) -> Counterfactuals:
        categories = np.zeros(size, dtype=np.int64)
        if balance:
            self._register_labels(columns.take(self.base_labels, self.rows))
            for names in swap_weights:
                self._register_labels(self._candidates(names, _MIN_DRAWS)[1])
            categories = 2 * np.resize(self.rng.permutation(len(self.labels)), size)
        swapped = list(dict.fromkeys(name for names in swap_weights for name in names))
        table = np.full((1 + len(swapped), size), -1)
        bounds = _cut_points(size, swap_weights.values())
        for names, start, stop in zip(swap_weights, bounds, bounds[1:], strict=False):
            if changed is not None:
                # Rounding the running totals keeps the share right over the whole set.
                changed_count = round(stop * changed) - round(start * changed)
                categories[start : start + changed_count] += 1
            quota = np.bincount(categories[start:stop], minlength=2 * max(1, len(self.labels)))
            table_rows = [0, *(1 + swapped.index(name) for name in names)]
            table[table_rows, start:stop] = self._fill(names, quota, changed is not None)
        bases, *rest = table[:, self.rng.permutation(size)]
        sources = dict(zip(swapped, rest, strict=True))
        return Counterfactuals._of(self.pool, bases, sources, self.pool.outputs(bases, sources))

    def _candidates(self, names: Names, count: int) -> tuple[Ints, Column]:
        """Draw up to `count` swaps: pool rows `[base and each source, swaps]`, and labels."""
        places = self.rng.integers(len(self.rows), size=count)
        low, high = (bound[places] for bound in self.match_ranges)
        table = self.rows[np.stack([places, *(self.rng.integers(low, high) for _ in names)])]
        first = self.pool.first[table]
        labels = self.pool.outputs(table[0], dict(zip(names, table[1:], strict=True)))
        kept = ((first[1:] != first[0]).all(0) & columns.defined(labels)).nonzero()[0]
        return table[:, kept], columns.take(labels, kept)

    def _register_labels(self, labels: Column) -> None:
        for label in _distinct(labels)[0]:
            if isinstance(label, float) and not label.is_integer():
                raise InputError(
                    f"Labels such as {label} are not classes, so they cannot be balanced. "
                    "Pass balance=False."
                )
            self.labels.setdefault(label, len(self.labels))

    def _fill(self, names: Names, quota: Ints, by_change: bool) -> Ints:
        """Draw swaps of `names` until every category has its quota, and return their rows."""
        accepted = [np.zeros((1 + len(names), 0), dtype=np.int64)]
        failed_draws = 0
        count = min(max(_MIN_DRAWS, 2 * int(quota.sum())), _MAX_DRAWS)
        while quota.any():
            if failed_draws >= _PATIENCE:
                raise InputError(self._shortfall_message(names, int(quota.argmax()), by_change))
            table, labels = self._candidates(names, count)
            categories = np.zeros(len(labels), dtype=np.int64)
            if self.labels:
                distinct, places = _distinct(labels)
                numbers = np.array([self.labels.get(key, -1) for key in distinct], np.int64)
                categories += 2 * numbers[places]
            if by_change:
                categories += columns.differ(labels, columns.take(self.base_labels, table[0]))
            kept = _first_of_each(categories, quota)
            quota = quota - np.bincount(categories[kept], minlength=len(quota))
            accepted.append(table[:, kept])
            failed_draws = 0 if kept.any() else failed_draws + count
            count = min(2 * count, _MAX_DRAWS)
        return np.concatenate(accepted, axis=1)

    def _shortfall_message(self, names: Names, category: int, by_change: bool) -> str:
        outcome = "gives an output"
        if self.labels:
            outcome = f"gives the label {list(self.labels)[category // 2]!r}"
        if by_change:
            outcome += f" {'by changing' if category % 2 else 'and keeps'} that of its base"
        fixes = ["more varied inputs"]
        if self.labels:
            fixes.append("balance=False")
        if by_change:
            fixes.append("changed=None")
        return (
            f"Among the {len(self.rows)} inputs of {self.name}, none of {_PATIENCE} swaps of "
            f"{' and '.join(map(repr, names))} {outcome}. Try {', or '.join(fixes)}."
        )


def _distinct(labels: Column) -> tuple[list[Hashable], Ints]:
    """The keys of the distinct labels, and each label's place among them."""
    if not len(labels):
        return [], np.zeros(0, dtype=np.int64)
    if isinstance(labels, Tensor) and labels.ndim == 1:
        values, inverse = labels.cpu().unique(return_inverse=True)
        return values.tolist(), inverse.numpy()
    first, inverse = np.unique(columns.first_equal(labels), return_inverse=True)
    return [value_key(labels[row]) for row in first], inverse


def _first_of_each(categories: Ints, quota: Ints) -> Bools:
    """A mask of the first `quota[c]` entries of each category `c`, ignoring negative ones."""
    order = categories.argsort(kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(categories)) - categories[order].searchsorted(categories[order])
    return np.asarray((categories >= 0) & (ranks < quota[categories.clip(0)]))


def _weaknesses(data: Counterfactuals, index: int) -> Iterable[str]:
    """Warnings about what would make a result on `data` mean less than it seems to."""
    distinct = data._distinct()
    if distinct < 0.75 * len(data):
        yield (
            f"Only {distinct} of the {len(data)} examples of set {index} are distinct, so they "
            "say less than their number suggests. Use more inputs or fewer examples."
        )
    pool = data._pool
    for name, rows in data.sources.items():
        for rival in pool.model._mechanisms:
            swapping = ((rows >= 0) & (data.sources.get(rival, -1) < 0)).nonzero()[0]
            subsets = swapping[:64], swapping  # a few examples usually settle it
            differs = (data[subset]._differs(pool, {name: rival}).any() for subset in subsets)
            if len(swapping) and not any(differs):
                yield (
                    f"In set {index}, swapping {name!r} gives the same labels as swapping "
                    f"{rival!r}, so that data cannot tell the two hypotheses apart."
                )
