"""Edits in the saved form."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from intervene.errors import StorageError
from intervene.interventions.bases import Basis, Coordinates, records
from intervene.interventions.bases.basis import Record, split
from intervene.interventions.builtin import SourceOf, Swap
from intervene.interventions.edit import Edit, as_list
from intervene.sites import site_from_record, site_to_record


class _Writer:
    """Describes edits as JSON data. A basis or a tensor that several of them share is saved once.

    Attributes:
        tensors: The tensors that the records name.
        bases: The record of each basis.
    """

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.bases: list[Record] = []
        self._keys: dict[Tensor, str] = {}
        self._numbers: dict[object, int] = {}

    def record(self, edit: Edit) -> Record:
        """The record of one edit."""
        source, values = getattr(edit, "source", None), dict[str, Any]()
        if type(edit) is Swap and isinstance(source, SourceOf):
            kind, values = "swap", {"variable": source.variable}
        else:
            kind, values = edit._saved()
        values |= {} if edit._strength is None else {"strength": edit._strength}
        basis, part = split(edit.subspace)
        tensors = {name: self._key(x) for name, x in values.items() if isinstance(x, Tensor)}
        return {
            "kind": kind,
            "site": site_to_record(edit.site),
            "rows": None if edit.rows is None else as_list(edit.rows),
            "basis": None if edit.subspace is None else self._number(basis or edit.subspace),
            "subspace": part,
            "options": {name: value for name, value in values.items() if name not in tensors},
            "tensors": tensors,
        }

    def parameters(self) -> dict[str, bool]:
        """For each tensor that is a parameter, whether it trains."""
        keys = self._keys.items()
        return {key: x.requires_grad for x, key in keys if isinstance(x, nn.Parameter)}

    def _key(self, tensor: Tensor) -> str:
        key = self._keys.setdefault(tensor, f"tensor.{len(self._keys)}")
        self.tensors[key] = tensor
        return key

    def _number(self, basis: object) -> int:
        if not isinstance(basis, Basis):
            raise records.cannot_save(basis)
        if basis not in self._numbers:
            self._numbers[basis] = len(self.bases)
            self.bases.append(records.to_record(basis, f"basis.{len(self.bases)}", self.tensors))
        return self._numbers[basis]


def to_content(edits: Sequence[Edit]) -> tuple[Record, dict[str, Tensor]]:
    """The content and the tensors of a saved intervention."""
    writer = _Writer()
    content = {"edits": [*map(writer.record, edits)], "bases": writer.bases}
    return content | {"parameters": writer.parameters()}, writer.tensors


def from_content(content: Record, saved: dict[str, Tensor]) -> list[Edit]:
    """The inverse of `to_content`."""
    bases = records.from_records(content["bases"], saved)
    trains = content["parameters"]
    tensors = {
        key: nn.Parameter(x, trains[key]) if key in trains else x for key, x in saved.items()
    }
    edits = []
    for record in content["edits"]:
        subspace: Coordinates | None = None
        if record["basis"] is not None:
            basis = bases[record["basis"]]
            subspace = basis if record["subspace"] is None else basis[record["subspace"]]
        values = record["options"] | {name: tensors[key] for name, key in record["tensors"].items()}
        strength, site = values.pop("strength", None), site_from_record(record["site"])
        options: dict[str, Any] = {"subspace": subspace, "rows": record["rows"]}
        if (kind := record["kind"]) == "swap":
            edit: Edit = Swap(site, SourceOf(values["variable"]), **options)
        elif kind in Edit._SAVABLE:
            edit = Edit._SAVABLE[kind][0]._from_values(site, values, **options)
        else:
            raise StorageError(f"The kind of edit {kind!r} is unknown. Upgrade intervene-torch.")
        edits.append(edit._with(_strength=strength))
    return edits
