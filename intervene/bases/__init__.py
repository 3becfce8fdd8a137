"""Bases: the coordinates in which an edit acts."""

from intervene.bases.basis import Basis, Coordinates, Subspace
from intervene.bases.nested import Nested
from intervene.bases.neurons import Neurons
from intervene.bases.rotation import Rotation

__all__ = ["Basis", "Coordinates", "Nested", "Neurons", "Rotation", "Subspace"]
