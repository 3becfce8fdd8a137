"""95% intervals for examples that come in clusters, such as those that share a base."""

import math

import numpy as np
from torch import Tensor

from intervene.readings import Ints


def interval(scores: Tensor, clusters: Ints, *, is_share: bool) -> tuple[float, float]:
    """An interval for the mean, from the spread between clusters.

    For a share, it is Wilson's at the number of independent examples that would give that spread.
    """
    from scipy import stats

    values, (_, members) = scores.double().numpy(), np.unique(clusters, return_inverse=True)
    mean, count, groups = float(values.mean()), len(values), int(members.max()) + 1
    if groups < 2:
        return (0.0, 1.0) if is_share else (-math.inf, math.inf)
    totals = np.bincount(members, values - mean)
    variance = groups / (groups - 1) * float((totals**2).sum()) / count**2
    quantile = float(stats.t.ppf(0.975, groups - 1))
    if not is_share:
        return mean - quantile * math.sqrt(variance), mean + quantile * math.sqrt(variance)
    # With no spread to go by, each cluster counts as one example.
    size = min(count, mean * (1 - mean) / variance) if variance > 1e-15 else groups
    pull = quantile**2 / size
    centre, half = mean + pull / 2, math.sqrt(pull * mean * (1 - mean) + pull**2 / 4)
    return max(0.0, (centre - half) / (1 + pull)), min(1.0, (centre + half) / (1 + pull))
