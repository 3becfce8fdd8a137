"""The causal regressor: a Bayesian polynomial through an interventional curve.

The basis is Legendre's, scaled to unit mean square on the range. It stays well conditioned where
monomials do not, and every term but the constant averages to zero, so the constant is the baseline.
The constant has a flat prior and the other weights one Gaussian prior. The degree and the ratio of
the two precisions maximise the marginal likelihood on a grid; the noise then has a closed form.
"""

from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]
_RATIOS = np.logspace(-30, 6, 145)[:, None]  # prior precision over noise precision


def _basis(points: Floats, degree: int) -> Floats:
    scale = np.sqrt(2 * np.arange(degree + 1) + 1)
    terms = np.polynomial.legendre.legvander(points, degree) * scale
    return np.asarray(terms[:, 1:], dtype=np.float64)


@lru_cache(maxsize=128)
def _design(count: int, degree: int) -> tuple[Floats, Floats, Floats, Floats]:
    """The column means of the basis on an even grid, and the SVD of what is left."""
    basis = _basis(np.linspace(-1, 1, count), degree)
    left, singular, right = np.linalg.svd(basis - basis.mean(0), full_matrices=False)
    return basis.mean(0), left, singular, right


def regress(curve: Floats, points: Floats, eps: float) -> tuple[NDArray[Any], ...]:
    """Fit `curve` `[grid, outputs]`, taken evenly over [-1, 1], and predict at `points`.

    `eps` is the relative rounding error of `curve`. No fit may claim less noise than that, or the
    degree would grow to fit rounding errors.

    Returns:
        The degree and the baseline `[outputs]`, then the mean and the standard deviation `[points,
        outputs]`.
    """
    count = len(curve)
    level = curve.mean(0)
    size = np.abs(curve).max(0)
    size[size == 0] = 1
    scaled = (curve - level) / size
    floor = (4 * eps) ** 2
    # Beyond this, polynomials swing between the points of an even grid.
    degrees = range(min(24, int(2.5 * count**0.5)) + 1)

    scores, ratios = [], []
    for degree in degrees:
        _, left, singular, _ = _design(count, degree)
        projection = left.T @ scaled
        residual = ((scaled - left @ projection) ** 2).sum(0)
        misfit = residual + _RATIOS / (_RATIOS + singular**2) @ projection**2
        noise = np.maximum(misfit / (count - 1), floor)
        volume = np.log1p(singular**2 / _RATIOS).sum(1, keepdims=True)
        evidence = -(count - 1) * np.log(noise) - misfit / noise - volume
        best_ratio = evidence.argmax(0)
        outputs = np.arange(scaled.shape[1])
        scores.append(evidence[best_ratio, outputs])
        ratios.append((_RATIOS[best_ratio, 0], noise[best_ratio, outputs]))
    # A higher degree has to do better by more than rounding.
    best = (np.array(scores) - 1e-6 * np.array(degrees)[:, None]).argmax(0)

    baseline = np.empty_like(level)
    mean, std = np.empty((2, len(points), len(level)))
    for degree in np.unique(best).tolist():
        has_degree = best == degree
        centre, left, singular, right = _design(count, degree)
        ratio, noise = (values[has_degree] for values in ratios[degree])
        inverse = 1 / (singular[:, None] ** 2 + ratio)
        weights = right.T @ (inverse * singular[:, None] * (left.T @ scaled[:, has_degree]))
        design = _basis(points, degree) - centre
        baseline[has_degree] = -centre @ weights
        mean[:, has_degree] = design @ weights
        std[:, has_degree] = np.sqrt(noise * (1 + 1 / count + (design @ right.T) ** 2 @ inverse))
    return best, level + size * baseline, level + size * mean, size * std
