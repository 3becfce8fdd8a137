"""A vision tower's activation as one sequence of tokens for each row of the batch.

The tower knows nothing of rows: its first axis has all their images, tiles or patches.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from intervene.errors import SiteError
from intervene.inputs import Layout
from intervene.inputs.images.patches import Units, spans_of
from intervene.inputs.images.regions import Grid
from intervene.utils.activations import length_mask, on_device


class TowerTokens:
    """Regroups `activation`, for rows whose images have the given `units`.

    Attributes:
        by_row: `[rows, tokens, width]`, in which a row's images follow one another.
        layout: That of `by_row`.
    """

    def __init__(self, activation: Tensor, units: Sequence[Units]) -> None:
        self._shape = activation.shape
        flat = activation.flatten(0, -2)
        total = sum(sum(row.counts) for row in units)
        are_patches = any(row.are_patches for row in units)
        scaled = [np.array(row.counts, dtype=np.int64) * len(flat) for row in units]
        has_units = are_patches or (activation.ndim == 3 and len(activation) == total)
        if activation.ndim > 3 or not has_units or any((x % total).any() for x in scaled):
            raise SiteError(
                f"the activation has shape {list(activation.shape)}, and it cannot be told which "
                "of its parts belong to which row's images. Use a site in the language model."
            )
        by_image = [counts // total for counts in scaled]
        counts = np.array([tokens.sum() for tokens in by_image])
        mask = length_mask(counts, counts.max())
        self._places = on_device(np.flatnonzero(mask), activation.device)
        padded = flat.new_zeros(mask.size, flat.shape[1]).index_copy(0, self._places, flat)
        self.by_row = padded.view(*mask.shape, -1)
        spans = [
            spans_of(_grids(tokens.tolist(), row)) if len(tokens) else {}
            for tokens, row in zip(by_image, units, strict=True)
        ]
        self.layout = Layout(len(units), mask.shape[1], [range(count) for count in counts], spans)

    @property
    def every_place(self) -> Tensor:
        """Those of all tokens, in the tower's own order."""
        return torch.arange(len(self._places), device=self._places.device)

    def restored(self, by_row: Tensor) -> Tensor:
        """New values of `by_row`, in the tower's own shape."""
        return by_row.flatten(0, 1).index_select(0, self._places).view(self._shape)


def _grids(counts: Sequence[int], units: Units) -> list[Grid]:
    """The tokens of each image. Those of one tile are a square, which may follow a class token."""
    grids, end = [], 0
    for count, tiles in zip(counts, units.counts, strict=True):
        end, side = end + count, math.isqrt(count)
        if tiles == 1 and units.are_square and count - side**2 <= 1:
            grids.append(Grid.of(range(end - side**2, end), side))
        else:
            grids.append(Grid.of(range(end - count, end), None))
    return grids
