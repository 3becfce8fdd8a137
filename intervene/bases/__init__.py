"""Bases: the coordinates in which an edit acts."""

from intervene.bases.basis import Basis, Coordinates, Subspace
from intervene.bases.neurons import Neurons
from intervene.bases.rotation import Rotation

__all__ = ["Basis", "Coordinates", "Neurons", "Rotation", "Subspace"]
