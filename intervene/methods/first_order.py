"""The best subspace for a swap, to first order, from one backward pass.

Let d be the source's activation less the base's, and g the direction in which the loss falls at the
base's. Swapping the orthonormal columns Q lowers the loss by about g'QQ'd. Over the examples that
is trace(Q'MQ), where M is the symmetric part of the mean of gd'. So the best Q is M's top
eigenvectors, and each eigenvalue is what its direction gains.

In a wide site, M's top eigenvectors also fit the examples' noise. So a gain is estimated from the
directions of one half of the examples, on the other half.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from intervene.errors import Argument, InputError, error_context
from intervene.execution.executor import Executor
from intervene.execution.passes.hooked_batch import Gradients, HookedBatch
from intervene.hooks.run import Capture
from intervene.hooks.selection import copy_selected, joined
from intervene.interventions.bases import Rotation
from intervene.interventions.builtin import Swap
from intervene.metrics import Metric
from intervene.metrics.readouts import WithUnedited
from intervene.sites import Site
from intervene.utils.activations import Activations, Ints, at_least_float32

_ROUNDING = 1e-5  # an eigenvalue below this share of the largest is taken for 0
_NEIGHBOURS = 2


@dataclass(frozen=True)
class Spectrum:
    """The directions of one site whose swap lowers the loss, the best first.

    Attributes:
        directions: For each variable, `[width, count]`. All are orthonormal, and on the CPU.
        gains: For each variable, how far its first direction, its second and so on lower the mean
            loss of other examples.
        whole: The same estimate for a swap of the whole vector, as in attribution patching.
    """

    directions: dict[str, Tensor]
    gains: dict[str, list[float]]
    whole: float

    def rotation(self, sizes: Mapping[str, int], seed: int) -> Rotation:
        """Each variable's best directions. Where there are too few, random ones follow."""
        best = {name: self.directions[name][:, :size] for name, size in sizes.items()}
        found = torch.cat(list(best.values()), dim=1)
        random = Rotation(len(found), sizes, seed=seed).matrix.detach()[:, found.shape[1] :]
        others = torch.linalg.qr(torch.cat([found, random], dim=1)).Q[:, found.shape[1] :]
        missing = [size - best[name].shape[1] for name, size in sizes.items()]
        columns = []
        for directions, filler in zip(best.values(), others.split(missing, dim=1), strict=True):
            columns += [directions, filler]
        return Rotation.from_matrix(torch.cat(columns, dim=1), sizes)


def spectra(
    executor: Executor, sites: Sequence[Site], examples: Ints, loss: Metric, rank: int
) -> Iterator[tuple[Site, Spectrum]]:
    """The spectrum of each site, with up to `rank` directions for each variable.

    The examples run once for as many sites as the budget can hold.
    """
    if isinstance(loss.readout, WithUnedited) and not loss.higher_is_better:
        raise InputError(
            f"{loss.name} is smallest at the base, where its gradient is zero, so it gives no "
            "direction. Choose another ",
            Argument("loss"),
            ".",
        )
    shapes, variables = _shapes(executor, sites, examples), executor.data.sources
    for group in _groups_within_budget(executor, shapes):
        halves = [
            {site: {name: _Moment(shapes[site]) for name in variables} for site in group}
            for _ in range(2)
        ]
        # A batch holds a zero and a gradient for each token, at each tensor that has a site.
        locate = executor.network.architecture.locate
        widths = {locate(site): shapes[site].token_width for site in group}
        # Neighbours stay together, since a pair is often followed by its mirror image.
        is_second = np.arange(len(examples)) // _NEIGHBOURS % 2 == 1
        for moments, half in zip(halves, (examples[~is_second], examples[is_second]), strict=True):
            for _, batch in executor.hooked_batches(half, "gradients", 8 * sum(widths.values())):
                _add_batch(executor, batch, loss, moments)
        terms = loss._terms_in_loss(executor.batch(examples))
        for site in group:
            yield site, _spectrum([moments.pop(site) for moments in halves], terms, rank)


@dataclass(frozen=True)
class _Shape:
    """What a site takes: a pair of a g and a d for each of at most `points`."""

    points: int
    width: int
    token_width: int

    @property
    def is_narrow(self) -> bool:
        """Whether the two halves of M are smaller than the points that they are made of."""
        return self.width < self.points

    @property
    def nbytes(self) -> int:
        return 8 * self.width * min(self.width, self.points)


def _shapes(executor: Executor, sites: Sequence[Site], examples: Ints) -> dict[Site, _Shape]:
    """Each site's, as the longest example shows it."""
    data = executor.data
    swapping = examples[np.max([rows[examples] for rows in data.sources.values()], axis=0) >= 0]
    longest = swapping[[data.lengths[data.bases[swapping]].argmax()]]
    ((_, reads),) = executor.read(sites, data.bases[longest])
    rows = int(data.rows_of(examples).sum())
    shapes = {}
    for site, read in zip(sites, reads, strict=True):
        met = joined(read, site.pad_to) if site.across == "concat" else read
        shapes[site] = _Shape(rows * int(met.counts[0]), met.values.shape[2], read.values.shape[2])
    return shapes


def _groups_within_budget(executor: Executor, shapes: Mapping[Site, _Shape]) -> list[list[Site]]:
    """The sites, in groups that take at most half of the budget. A batch has the other half."""
    limit = executor.memory_limit() / 2
    groups: list[list[Site]] = []
    room = 0.0
    for site, shape in shapes.items():
        size = shape.nbytes * len(executor.data.sources)
        if size > limit:
            raise InputError(
                f"The gradients at {site} need a budget of {2 * size / 1e6:.4g} MB, and it is "
                f"{2 * limit / 1e6:.4g} MB. Raise it with budget=, or use fewer examples."
            )
        if size > room:
            groups.append([])
            room = limit
        groups[-1].append(site)
        room -= size
    return groups


class _Moment:
    """The sum of gd' for one variable at one site. It is kept as its factors if they are less."""

    def __init__(self, shape: _Shape) -> None:
        self.shape = shape
        self.slopes: list[Tensor] = []
        self.changes: list[Tensor] = []
        self._total: Tensor | None = None

    def add(self, slopes: Tensor, changes: Tensor) -> None:
        """Add some points: their g and their d, each `[points, width]`."""
        if self.shape.is_narrow:
            product = slopes.T @ changes
            self._total = product if self._total is None else self._total + product
        else:
            self.slopes.append(slopes)
            self.changes.append(changes)

    def within(self, span: Tensor | None) -> Tensor:
        """The symmetric part, in the coordinates of the columns `span` or else of the neurons."""
        size = self.shape.width if span is None else span.shape[1]
        total = torch.zeros(size, size) if self._total is None else self._total
        if span is not None and self.slopes:
            total = (torch.cat(self.slopes) @ span).T @ (torch.cat(self.changes) @ span)
        total = total.cpu().double()
        return (total + total.T) / 2


def _add_batch(
    executor: Executor,
    batch: HookedBatch,
    loss: Metric,
    moments: Mapping[Site, Mapping[str, _Moment]],
) -> None:
    """Run the bases of `batch` forward and backward, and each variable's sources forward."""
    data, rows, sites = executor.data, batch.rows.indices, list(moments)
    points = {site: executor.network.architecture.locate(site) for site in sites}
    swaps = {name: sources[rows] >= 0 for name, sources in data.sources.items()}
    swaps = {name: is_swapped for name, is_swapped in swaps.items() if is_swapped.any()}
    if not swaps:
        return
    layout = batch.base.layout
    in_bases = {
        (name, site): Capture(site, points[site], layout, is_swapped)
        for name, is_swapped in swaps.items()
        for site in sites
    }
    gradients = Gradients(points.values())
    with torch.enable_grad():
        hooks = [capture.hook for capture in in_bases.values()]
        total = batch.total_loss(batch.logits([*hooks, *gradients.hooks]), loss)
        slopes = gradients.of(-total, loss)
    for name, is_swapped in swaps.items():
        source = batch.source(name)
        in_sources = [Capture(site, points[site], source.layout, is_swapped) for site in sites]
        batch.read([capture.hook for capture in in_sources], source)
        for site, in_source in zip(sites, in_sources, strict=True):
            point, base = points[site], in_bases.pop((name, site)).activations
            slope = copy_selected(slopes[point], site, point.view, layout, is_swapped)
            with error_context(site):
                moments[site][name].add(*_points(site, slope, base, in_source.activations))


def _points(
    site: Site, slope: Activations, base: Activations, source: Activations
) -> tuple[Tensor, Tensor]:
    """The g and the d of each point that a basis meets, each `[points, width]`."""
    if site.across == "concat":
        slope, base, source = (joined(x, site.pad_to) for x in (slope, base, source))
    swapped = Swap(site, None)._features(base, source)
    change = base.with_values(at_least_float32(swapped) - at_least_float32(base.values))
    return slope.real_tokens().float(), change.real_tokens().float()


def _spectrum(halves: Sequence[Mapping[str, _Moment]], terms: int, rank: int) -> Spectrum:
    """Solve the problem within the span of the points, where all of M lies."""
    moments = [moment for half in halves for moment in half.values()]
    factors = [x for moment in moments for x in (*moment.slopes, *moment.changes)]
    span = torch.linalg.qr(torch.cat(factors).T).Q if factors else None
    first, second = (
        {name: moment.within(span) / terms for name, moment in half.items()} for half in halves
    )
    matrices = {name: first[name] + second[name] for name in first}
    if not all(matrix.isfinite().all() for matrix in matrices.values()):
        raise InputError("The loss's gradient is not finite. Check the model's dtype and the loss.")
    totals = {name: torch.zeros(rank, dtype=torch.float64) for name in matrices}
    for fitted, held_out in (first, second), (second, first):
        for name, vectors in _top_eigenvectors(fitted, rank).items():
            totals[name][: vectors.shape[1]] += (vectors * (held_out[name] @ vectors)).sum(0)
    directions, gains = {}, {name: values.tolist() for name, values in totals.items()}
    for name, vectors in _top_eigenvectors(matrices, rank).items():
        columns = vectors.float() if span is None else span.cpu() @ vectors.float()
        # An eigenvector's sign is arbitrary, so its largest entry is made positive.
        directions[name] = columns * columns.gather(0, columns.abs().argmax(0)[None]).sign()
    return Spectrum(directions, gains, sum(float(matrix.trace()) for matrix in matrices.values()))


def _top_eigenvectors(matrices: Mapping[str, Tensor], rank: int) -> dict[str, Tensor]:
    """Up to `rank` with positive eigenvalues for each variable, outside those of the others.

    Several variables take turns, the strongest first, and each turn doubles what one has.
    """
    floor = _ROUNDING * max(float(matrix.norm()) for matrix in matrices.values())
    names = list(matrices)
    if len(names) > 1:
        names.sort(key=lambda name: -float(torch.linalg.eigvalsh(matrices[name])[-1]))
    found = {name: matrix[:, :0] for name, matrix in matrices.items()}
    so_far = 0
    while so_far < rank:
        count = rank if len(names) == 1 else max(1, so_far)
        for name in names:
            taken = torch.cat(list(found.values()), dim=1)
            outside = matrices[name] - taken @ (taken.T @ matrices[name])
            values, vectors = torch.linalg.eigh(outside - outside @ taken @ taken.T)
            best = vectors[:, values > floor].flip(1)[:, :count]
            found[name] = torch.cat([found[name], best], dim=1)
        so_far += count
    return {name: vectors[:, :rank] for name, vectors in found.items()}
