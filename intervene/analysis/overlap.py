"""How far two subspaces are the same, beside what chance would give."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from intervene.errors import InputError
from intervene.interventions.bases.basis import Coordinates, bind_all, seeded_generator, split
from intervene.interventions.bases.coordinates import Projection
from intervene.interventions.bases.neurons import Neurons
from intervene.results.base import AnalysisResult
from intervene.results.calls import recorded

_DRAWS = 200


@dataclass(frozen=True, eq=False, kw_only=True)
class Overlap(AnalysisResult):
    """What `overlap` gives: the principal angles between two subspaces.

    Attributes:
        value: The share of the smaller subspace that lies in the larger: the mean squared cosine
            of `angles`. It is 1 if one holds the other, and 0 if they are orthogonal.
        chance: The `value` that random subspaces of these sizes have, on average.
        angles: In degrees, the smallest first. There is one for each dimension of the smaller.
        rows: For each angle, its `value` beside the mean of that between `random` subspaces, 95% of
            which lie from `random_low` to `random_high`.
    """

    value: float
    chance: float
    angles: Tensor
    rows: list[dict[str, Any]]
    metric: str = "angle"

    def _summary(self) -> list[str]:
        return [
            f"{self.value:.1%} of the smaller subspace lies in the other, where chance gives "
            f"{self.chance:.1%}. The principal angles are in degrees."
        ]


@recorded
def overlap(first: Coordinates, second: Coordinates, *, seed: int = 0) -> Overlap:
    """Compare two subspaces of one width, such as those that two seeds or two methods found.

    The control draws directions evenly from the whole width. Activations vary mostly along a few,
    so two learned subspaces can beat it without holding the same variable.

    Args:
        first: A `Rotation` or `Neurons`, or one subspace of it, such as `fit.alignment[site]["X"]`.
        second: Another.
        seed: Fixes the 200 random subspaces of the control.

    Returns:
        The principal angles, beside those between random subspaces of the same sizes.

    Example:
        >>> flat = iv.Rotation.from_vectors({"X": torch.tensor([1.0, 0.0, 0.0])})
        >>> tilted = iv.Rotation.from_vectors({"X": torch.tensor([1.0, 1.0, 0.0])})
        >>> iv.overlap(flat["X"], tilted["X"]).angles.round().tolist()
        [45.0]
    """
    columns = _columns(first, "first"), _columns(second, "second")
    if len(columns[0]) != len(columns[1]):
        raise InputError(f"first has width {len(columns[0])}, and second {len(columns[1])}.")
    smaller, larger = sorted(columns, key=lambda matrix: matrix.shape[1])
    (width, size), generator = larger.shape, seeded_generator(seed)
    angles, by_chance = _angles(larger.T @ smaller), []
    for _ in range(_DRAWS):  # by symmetry, the larger subspace may as well be the first neurons
        drawn = torch.randn(smaller.shape, generator=generator, dtype=torch.float64, device="cpu")
        by_chance.append(_angles(torch.linalg.qr(drawn).Q[:size]))
    rows = []
    for at, drawn in enumerate(torch.stack(by_chance).T):
        row = {"angle": at, "value": angles[at].item(), "low": None, "high": None}
        row["random"] = drawn.mean().item()
        row["random_low"], row["random_high"] = (drawn.quantile(q).item() for q in (0.025, 0.975))
        rows.append(row)
    value = angles.deg2rad().cos().square().mean().item()
    return Overlap(value=value, chance=size / width, angles=angles, rows=rows)


def _columns(subspace: Coordinates, argument: str) -> Tensor:
    """Its orthonormal directions, `[width, size]`."""
    basis, _ = split(subspace)
    (bound,) = bind_all([subspace])
    if isinstance(bound, Projection):
        return bound.columns.detach().cpu().double()
    if isinstance(basis, Neurons):
        picked = subspace.encode(torch.arange(basis.width, dtype=torch.float32)[None])[0]
        return torch.nn.functional.one_hot(picked.long(), basis.width).T.double()
    raise InputError(
        f"{argument} must have orthonormal directions, as rotation['X'] has, and a "
        f"{type(basis or subspace).__name__} has none. For vectors, see iv.Rotation.from_vectors."
    )


def _angles(products: Tensor) -> Tensor:
    cosines: Tensor = torch.linalg.svdvals(products)
    return cosines.clamp(max=1).acos().rad2deg()
