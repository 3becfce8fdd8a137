"""Bases: the coordinates in which an edit acts."""

from intervene.bases.autoencoder import SparseAutoencoder
from intervene.bases.basis import Basis, Coordinates, Subspace
from intervene.bases.boundless import Boundless
from intervene.bases.mask import Mask
from intervene.bases.nested import Nested
from intervene.bases.neurons import Neurons
from intervene.bases.rotation import Rotation

__all__ = [
    "Basis",
    "Boundless",
    "Coordinates",
    "Mask",
    "Nested",
    "Neurons",
    "Rotation",
    "SparseAutoencoder",
    "Subspace",
]
