"""How far swapped activations lie from those that the model computes by itself."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from intervene.analysis.audit.audit_set import AuditSet, Unavailable
from intervene.interventions.bases import Basis
from intervene.sites import Site
from intervene.utils.activations import Activations, Ints, at_least_float32, length_mask

_MOST_EXAMPLES = 1000
_MOST_POINTS = 2000
_FEWEST_INPUTS = 10
_FLOOR_OF_VARIANCE = 0.05  # of the mean variance; it stands for directions that never vary
_MOST_OF_THE_CHANGE = 0.9  # the share of the swaps' change that the measured directions carry


def divergence(audited: AuditSet, site: Site, basis: Basis) -> float:
    """How many times as far from the natural mean swapped activations lie as their bases do.

    It is the root mean square of the Mahalanobis distance, in the directions that the swaps move.
    Each half of the inputs is measured by the mean and covariance of the other half.
    """
    swaps_here = np.any([audited.swaps[variable] for variable in basis], axis=0)
    examples = audited.test[swaps_here][:_MOST_EXAMPLES]
    bases = audited.bases[examples]
    sources = {variable: audited.data.sources[variable][examples] for variable in basis}
    inputs = np.setdiff1d(np.concatenate([bases, *sources.values()]), [-1])
    if len(inputs) < _FEWEST_INPUTS:
        raise Unavailable(f"it needs {_FEWEST_INPUTS} distinct inputs")
    natural = audited.executor.activations(site, inputs)
    before = audited.executor.activations(site, bases)
    after = _after_swaps(audited, site, basis, before, sources)

    half_of_input = np.random.default_rng(0).permutation(len(inputs)) % 2
    half_of_base = half_of_input[inputs.searchsorted(bases)]
    totals = torch.zeros(2)
    for half in (0, 1):
        held_out = np.flatnonzero(half_of_base != half)
        if len(held_out):
            reference = _points(natural, np.flatnonzero(half_of_input == half))
            swapped, unswapped = _points(after, held_out), _points(before, held_out)
            totals += _squared_distances(swapped, unswapped, reference)
    swapped_total, unswapped_total = totals + 1e-6
    return float((swapped_total / unswapped_total).sqrt())


def _after_swaps(
    audited: AuditSet, site: Site, basis: Basis, before: Activations, sources: Mapping[str, Ints]
) -> Activations:
    """`before`, with each variable taken from its source's row of the table, or kept for -1."""
    after = before.values.clone()
    for variable, source_rows in sources.items():
        swapping = np.flatnonzero(source_rows >= 0)
        if not len(swapping):
            continue
        subspace = basis[variable]
        source = audited.executor.activations(site, source_rows[swapping])
        encoded = source.with_values(subspace.encode(source.values))
        if site.across == "mean":
            features = encoded.averaged().values.expand(-1, after.shape[1], -1)
        else:
            features = encoded.values
        tokens = features.shape[1]
        after[swapping, :tokens] = subspace.update(after[swapping, :tokens], features)
    return before.with_values(after)


def _points(activations: Activations, rows: Ints) -> Tensor:
    """`[points, width]`: the real tokens of `rows`, thinned out evenly if there are many."""
    places, tokens = length_mask(activations.counts[rows], activations.values.shape[1]).nonzero()
    stride = math.ceil(len(places) / _MOST_POINTS)
    return at_least_float32(activations.values[rows[places[::stride]], tokens[::stride]])


def _squared_distances(swapped: Tensor, unswapped: Tensor, reference: Tensor) -> Tensor:
    """The summed squared Mahalanobis distances of `swapped` and of `unswapped` from `reference`."""
    points = _whitened(torch.stack([swapped, unswapped]), reference)
    # In all directions at once, the many that the swap leaves alone would hide those that it moves.
    _, lengths, directions = torch.linalg.svd(points[0] - points[1], full_matrices=False)
    change = lengths.square()
    count = int((change.cumsum(0) < _MOST_OF_THE_CHANGE * change.sum()).sum()) + 1
    sums: Tensor = (points @ directions[:count].T).square().sum((1, 2)).cpu()
    return sums


def _whitened(points: Tensor, reference: Tensor) -> Tensor:
    """`points`, in coordinates where `reference` has the mean 0 and a floored covariance of 1."""
    mean = reference.mean(0)
    _, lengths, components = torch.linalg.svd(reference - mean, full_matrices=False)
    variances = lengths**2 / len(reference)
    floor = (_FLOOR_OF_VARIANCE * variances.sum() / reference.shape[1]).clamp(min=1e-12)
    centred = points - mean
    # Every direction is scaled as if its variance were the floor. The components are then mended.
    correction = centred @ components.T * ((variances + floor).rsqrt() - floor.rsqrt())
    whitened: Tensor = centred * floor.rsqrt() + correction @ components
    return whitened
