"""Training rotations whose swaps stay among the activations that the model computes by itself.

Let those activations have the covariance S. A swap along orthonormal columns R keeps them as they
are distributed only if R's features are uncorrelated with all else. Otherwise it raises their mean
squared Mahalanobis distance by 2 (trace(R'SR R'inv(S)R) - rank), which is the penalty here.

A penalty alone is not enough, since an optimizer's noise is as large in directions that rarely
vary as in any other. So the optimizer works in coordinates that damp those directions.

The penalty comes in gradually. At a random start the loss has hardly any gradient, and the full
penalty would hold the rotation at whichever principal component lay nearest.
"""

import math
from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from intervene.execution.executor import Executor
from intervene.interventions.alignment import Alignment
from intervene.interventions.bases import Rotation
from intervene.interventions.bases.coordinates import no_autocast
from intervene.interventions.bases.rotation import q_factor
from intervene.sites import Site
from intervene.utils.activations import at_least_float32, on_device

_MOST_INPUTS = _MOST_POINTS = 2048
_FLOOR = 0.05  # of the mean variance, added in every direction so that S has an inverse
_RISING_STEPS, _RISING_SHARE = 20, 0.2  # the penalty rises for the fewer of these
_DAMPING = 0.25  # the power of S by which the optimizer's coordinates are scaled


def rising_steps(total: int) -> float:
    """For how many of a fit's `total` steps the penalty has less than its full weight."""
    return min(_RISING_STEPS, _RISING_SHARE * total)


class Covariance:
    """That of `points` `[count, width]`, whose mean is 0, held as their principal components."""

    def __init__(self, points: Tensor) -> None:
        _, lengths, self._components = torch.linalg.svd(points, full_matrices=False)
        variances = lengths.square()
        floor = (_FLOOR * variances.sum() / points.shape[1]).clamp(min=1e-30)
        self._variances = (1 + variances / floor)[:, None]  # in units of the floor

    def times(self, columns: Tensor, power: float) -> Tensor:
        """The covariance to `power`, times `columns` `[width, count]`."""
        components, variances = self._components.to(columns), self._variances.to(columns)
        with no_autocast(columns.device):
            change: Tensor = components.T @ ((variances**power - 1) * (components @ columns))
        return columns + change


class NaturalRotation:
    """Keeps the swaps of one rotation natural while it trains.

    The rotation's weight is a power of the covariance times the matrix that the optimizer acts on.
    That matrix is never formed: the gradient and the optimizer's step are each multiplied instead.
    """

    def __init__(self, rotation: Rotation, covariance: Covariance, weight: float) -> None:
        self._rotation, self._covariance, self._weight = rotation, covariance, weight
        self._before_step = rotation.weight.detach()

    @torch.no_grad()
    def begin(self) -> None:
        """Take the rotation's present weight for the start in the optimizer's coordinates."""
        self._rotation.weight.copy_(self._damped(self._rotation.weight))

    def before_step(self, share: float) -> None:
        """Add `share` of the penalty's gradient to the loss's, and go to those coordinates."""
        weight = self._rotation.weight
        (share * self._weight * self.penalty()).backward(inputs=[weight])
        weight.grad = self._damped(cast(Tensor, weight.grad))
        self._before_step = weight.detach().clone()

    @torch.no_grad()
    def after_step(self) -> None:
        """Take the optimizer's step back from them."""
        weight = self._rotation.weight
        weight.copy_(self._before_step + self._damped(weight - self._before_step))

    def penalty(self) -> Tensor:
        """Half of the rise in squared Mahalanobis distance for each dimension that is swapped."""
        rotation, covariance = self._rotation, self._covariance
        columns = q_factor(rotation.weight[:, : rotation._rank])
        spread, inverse = covariance.times(columns, 0.5), covariance.times(columns, -0.5)
        with no_autocast(columns.device):
            traces = [
                (_gram(spread[:, block]) * _gram(inverse[:, block])).sum()
                for block in rotation._blocks.values()
            ]
        return torch.stack(traces).sum() / rotation._rank - 1

    def _damped(self, columns: Tensor) -> Tensor:
        return self._covariance.times(columns, _DAMPING)


def _gram(columns: Tensor) -> Tensor:
    return columns.T @ columns


class Covariances:
    """Those of the training inputs' activations. Each is computed once."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._known: dict[tuple[tuple[Site, ...], tuple[str, ...]], Covariance] = {}

    def rotations_of(self, alignment: Alignment, weight: float) -> list[NaturalRotation]:
        """Each rotation of `alignment` that trains, with the covariance at its sites."""
        sites: dict[Rotation, list[Site]] = {}
        for site, basis in alignment.items():
            is_swapped = any(len(self._executor.data.swapping(name, "train")) for name in basis)
            if isinstance(basis, Rotation) and basis.weight.requires_grad and is_swapped:
                sites.setdefault(basis, []).append(site)
        return [
            NaturalRotation(rotation, self._at(tuple(its_sites), tuple(rotation)), weight)
            for rotation, its_sites in sites.items()
        ]

    def _at(self, sites: tuple[Site, ...], variables: tuple[str, ...]) -> Covariance:
        if (sites, variables) not in self._known:
            points = [self._centred_points(site, variables) for site in sites]
            pooled = torch.cat([at_site.to(points[0].device) for at_site in points])
            self._known[sites, variables] = Covariance(pooled)
        return self._known[sites, variables]

    def _centred_points(self, site: Site, variables: Sequence[str]) -> Tensor:
        """The activations of the training bases and sources, or a sample of them."""
        data, rows = self._executor.data, []
        for name in variables:
            examples = data.swapping(name, "train")
            rows += [data.bases[examples], data.sources[name][examples]]
        distinct = np.unique(np.concatenate(rows))
        sample = distinct[:: math.ceil(len(distinct) / _MOST_INPUTS)]
        points = self._executor.activations(site, sample).real_tokens()
        if len(points) > _MOST_POINTS:  # at random, as a stride could meet the same token each time
            kept = np.random.default_rng(0).choice(len(points), _MOST_POINTS, replace=False)
            points = points[on_device(kept, points.device)]
        points = at_least_float32(points)
        return points - points.mean(0)
