"""How far swapped activations lie from those that the model computes by itself."""

import numpy as np
import torch
from torch import Tensor

from intervene.analysis.audit.audit_set import AuditSet, Unavailable
from intervene.interventions.bases import Basis
from intervene.sites import Site
from intervene.utils.activations import Activations, Ints, at_least_float32, length_mask

_MOST_EXAMPLES, _MOST_POINTS, _FEWEST_INPUTS = 1000, 2000, 10
_FLOOR_OF_VARIANCE = 0.05  # of the mean variance; it stands for directions that never vary
_MOST_OF_THE_CHANGE = 0.9


def divergence(audited: AuditSet, site: Site, basis: Basis) -> float:
    """How many times as far from the natural mean swapped activations lie as their bases do.

    It is the root mean square of the Mahalanobis distance, in the directions that the swaps move.
    Each half of the inputs is measured by the mean and covariance of the other half.
    """
    examples = audited.test[np.any([audited.swaps[name] for name in basis], axis=0)][
        :_MOST_EXAMPLES
    ]
    bases = audited.bases[examples]
    sources = {name: audited.data.sources[name][examples] for name in basis}
    rows = np.setdiff1d(np.concatenate([bases, *sources.values()]), [-1])
    if len(rows) < _FEWEST_INPUTS:
        raise Unavailable(f"it needs {_FEWEST_INPUTS} distinct inputs")
    natural, before = (
        audited.executor.activations(site, rows),
        audited.executor.activations(site, bases),
    )
    after = before.values.clone()
    for name, own in sources.items():
        if len(used := (own >= 0).nonzero()[0]):
            source = audited.executor.activations(site, own[used])
            source = source.with_values(basis[name].encode(source.values))
            features = source.averaged().values if site.across == "mean" else source.values
            tokens = after.shape[1] if site.across == "mean" else features.shape[1]
            part = after[used, :tokens]
            after[used, :tokens] = basis[name].update(part, features.expand(-1, tokens, -1))

    halves, totals = np.random.default_rng(0).permutation(len(rows)) % 2, torch.zeros(2)
    for half in (0, 1):
        reference = _points(natural, (halves == half).nonzero()[0])
        if len(others := (halves[rows.searchsorted(bases)] != half).nonzero()[0]):
            swapped, unswapped = (_points(x, others) for x in (before.with_values(after), before))
            totals += _squared_distances(swapped, unswapped, reference)
    return float(((totals[0] + 1e-6) / (totals[1] + 1e-6)).sqrt())


def _points(reading: Activations, rows: Ints) -> Tensor:
    row, token = length_mask(reading.counts[rows], reading.values.shape[1]).nonzero()
    every = -(-len(row) // _MOST_POINTS)
    return at_least_float32(reading.values[rows[row[::every]], token[::every]])


def _squared_distances(swapped: Tensor, unswapped: Tensor, reference: Tensor) -> Tensor:
    """Their two sums, from the reference's mean."""
    mean = reference.mean(0)
    _, lengths, directions = torch.linalg.svd(reference - mean, full_matrices=False)
    variances = lengths**2 / len(reference)
    floor = (_FLOOR_OF_VARIANCE * variances.sum() / reference.shape[1]).clamp(min=1e-12)
    points = torch.stack([swapped, unswapped]) - mean
    along = points @ directions.T * ((variances + floor).rsqrt() - floor.rsqrt())
    points = points * floor.rsqrt() + along @ directions
    # In all directions at once, the many that the swap leaves alone would hide those that it moves.
    _, lengths, moved = torch.linalg.svd(points[0] - points[1], full_matrices=False)
    count = (
        int((lengths.square().cumsum(0) < _MOST_OF_THE_CHANGE * lengths.square().sum()).sum()) + 1
    )
    sums: Tensor = (points @ moved[:count].T).square().sum((1, 2)).cpu()
    return sums
