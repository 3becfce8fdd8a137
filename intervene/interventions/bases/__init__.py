"""Bases: the coordinates in which an edit acts. Each is one file, and is registered here."""

from intervene.interventions.bases.autoencoders.basis import SparseAutoencoder as SparseAutoencoder
from intervene.interventions.bases.basis import (
    Basis as Basis,
    Coordinates as Coordinates,
    Subspace as Subspace,
)
from intervene.interventions.bases.boundless import Boundless as Boundless
from intervene.interventions.bases.invertible import Invertible as Invertible
from intervene.interventions.bases.mask import Mask as Mask
from intervene.interventions.bases.nested import Nested as Nested
from intervene.interventions.bases.neurons import Neurons as Neurons
from intervene.interventions.bases.records import BASES
from intervene.interventions.bases.rotation import Rotation as Rotation
from intervene.interventions.bases.whole import Whole

for _basis in (Rotation, Neurons, Nested, Boundless, Mask, SparseAutoencoder, Invertible, Whole):
    BASES[_basis._saved_name] = _basis
