"""Bases as JSON data and tensors."""

from typing import Any

from torch import Tensor

from intervene.bases.basis import Basis
from intervene.bases.nested import Nested
from intervene.bases.neurons import Neurons
from intervene.bases.rotation import Rotation
from intervene.errors import StorageError


def basis_to_record(basis: object, name: str, tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Describe `basis`, and add its matrix to `tensors` under `name`."""
    # Subspaces are lists of pairs because their order matters and that of JSON keys does not.
    if type(basis) is Rotation:
        tensors[name] = basis.matrix
        return {"kind": "rotation", "matrix": name, "subspaces": list(basis.sizes.items())}
    if type(basis) is Nested:
        tensors[f"{name}.parent"] = basis.parent
        inner = basis_to_record(basis.inner, name, tensors)
        return {"kind": "nested", "parent": f"{name}.parent", "inner": inner}
    if type(basis) is Neurons:
        return {"kind": "neurons", "width": basis.width, "subspaces": list(basis.indices.items())}
    raise StorageError(
        f"A {type(basis).__name__} cannot be saved, because a save holds no code. "
        "Only Rotation, Nested and Neurons can."
    )


def basis_from_record(record: dict[str, Any], tensors: dict[str, Tensor]) -> Basis:
    """The inverse of `basis_to_record`."""
    if record["kind"] == "rotation":
        return Rotation.from_matrix(tensors[record["matrix"]], dict(record["subspaces"]))
    if record["kind"] == "nested":
        inner, parent = record["inner"], tensors[record["parent"]]
        sizes = dict(inner["subspaces"])
        nested = Nested(Rotation.from_matrix(parent, {"parent": parent.shape[1]}), sizes, seed=0)
        nested.parent, nested.inner = parent, Rotation.from_matrix(tensors[inner["matrix"]], sizes)
        return nested
    if record["kind"] == "neurons":
        return Neurons(record["width"], dict(record["subspaces"]))
    raise StorageError(f"The basis kind {record['kind']!r} is unknown. Upgrade intervene-torch.")
