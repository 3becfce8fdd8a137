"""Splitting the estimated effect of swapping a site among its neurons or features."""

import numpy as np
import torch
from torch import Tensor

from intervene.analysis.patching.attribution import SiteTerms
from intervene.interventions.bases import SparseAutoencoder
from intervene.utils.activations import Bools, on_device


class UnitEffects:
    """The sums of one site's estimates: over all examples in row 0, and over a sample in row 1.

    Nothing is kept for a token or an example, and only features that change are multiplied out.

    Attributes:
        units: `[2, units]`.
        whole: `[2]`, for a swap of the whole activation.
        skip: `[2]`, for a transcoder's skip connection.
    """

    def __init__(self, sae: SparseAutoencoder | None, width: int) -> None:
        self.sae = sae
        self.units = torch.zeros(2, sae.sae.count if sae else width, dtype=torch.float64)
        self.whole = torch.zeros(2, dtype=torch.float64)
        self.skip = torch.zeros(2, dtype=torch.float64)

    def add(self, terms: SiteTerms, is_sampled: Bools) -> None:
        """Add one batch. `is_sampled` says which of its rows are in the sample."""
        change, (slope,) = terms.change, terms.slopes
        rows = on_device(np.stack([np.ones_like(is_sampled), is_sampled]), slope.device).to(slope)
        by_dimension = (rows @ (change * slope).sum(1)).cpu()
        self.whole += by_dimension.sum(1)
        if self.sae is None:
            self.units += by_dimension
            return
        row, token = (change.any(2) & slope.any(2)).nonzero().T
        coder, in_parts = self.sae.sae, self.sae._in_parts
        parts = [
            in_parts(values[row, token]) for values in (terms.base.values, terms.source, slope)
        ]
        for base, source, gradient, weights in zip(
            *parts, self.sae._split(rows.T[row]), strict=True
        ):
            moves = coder.encode(source) - coder.encode(base)
            changed = moves.any(0).nonzero()[:, 0]
            effects = moves[:, changed] * coder.slopes(base, gradient, changed)
            self.units[:, changed.cpu()] += (weights.T @ effects).cpu()
            skipped = (coder.skipped(source) - coder.skipped(base)) * coder.output_of(gradient)
            self.skip += (weights.T @ skipped.sum(1)).cpu()

    @property
    def others(self) -> dict[str, Tensor]:
        """The parts of `whole` that belong to no feature, by name."""
        if self.sae is None:
            return {}
        error = {"error": self.whole - self.units.sum(1) - self.skip}
        has_skip = getattr(self.sae.sae, "skip", None) is not None
        return error | {"skip": self.skip} if has_skip else error
