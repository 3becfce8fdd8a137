"""The saved form of edits, which serves one edit and an intervention alike."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from intervene.interventions.bases import Basis, Coordinates, records
from intervene.interventions.bases.basis import Record, split
from intervene.sites import Site, site_from_record, site_to_record


@dataclass(frozen=True)
class SavedEdit:
    """All that is saved of one edit.

    Attributes:
        kind: The saved name of its class, such as `"add"`.
        values: The tensors and options of that class, by name, and any `strength`.
    """

    kind: str
    site: Site
    subspace: Coordinates | None
    rows: list[Any] | None
    values: dict[str, Any]


class _Writer:
    """Describes edits as JSON data. A basis or a tensor that several of them share is saved once.

    Attributes:
        tensors: The tensors that the records name.
        bases: The record of each basis.
        parameters: For the key of each tensor that is a parameter, whether it trains.
    """

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.bases: list[Record] = []
        self.parameters: dict[str, bool] = {}
        self._tensor_keys: dict[Tensor, str] = {}
        self._basis_numbers: dict[Basis, int] = {}

    def record(self, edit: SavedEdit) -> Record:
        """The record of one edit."""
        options, tensor_keys = {}, {}
        for name, value in edit.values.items():
            if isinstance(value, Tensor):
                tensor_keys[name] = self._add_tensor(value)
            else:
                options[name] = value
        basis, subspace_name = split(edit.subspace)
        return {
            "kind": edit.kind,
            "site": site_to_record(edit.site),
            "rows": edit.rows,
            "basis": None if edit.subspace is None else self._add_basis(basis or edit.subspace),
            "subspace": subspace_name,
            "options": options,
            "tensors": tensor_keys,
        }

    def _add_tensor(self, tensor: Tensor) -> str:
        """Add a tensor unless it was added before, and return its key."""
        key = self._tensor_keys.setdefault(tensor, f"tensor.{len(self._tensor_keys)}")
        self.tensors[key] = tensor
        if isinstance(tensor, nn.Parameter):
            self.parameters[key] = tensor.requires_grad
        return key

    def _add_basis(self, basis: object) -> int:
        """Add a basis unless it was added before, and return its number."""
        if not isinstance(basis, Basis):
            raise records.cannot_save(basis)
        if basis not in self._basis_numbers:
            self._basis_numbers[basis] = len(self.bases)
            self.bases.append(records.to_record(basis, f"basis.{len(self.bases)}", self.tensors))
        return self._basis_numbers[basis]


def to_content(edits: Iterable[SavedEdit]) -> tuple[Record, dict[str, Tensor]]:
    """The JSON data and the tensors that save `edits`."""
    writer = _Writer()
    edit_records = [writer.record(edit) for edit in edits]
    content = {"edits": edit_records, "bases": writer.bases, "parameters": writer.parameters}
    return content, writer.tensors


def from_content(content: Record, tensors: dict[str, Tensor]) -> list[SavedEdit]:
    """The inverse of `to_content`."""
    bases = records.from_records(content["bases"], tensors)
    tensors = dict(tensors)
    for key, trains in content["parameters"].items():
        tensors[key] = nn.Parameter(tensors[key], trains)
    edits = []
    for record in content["edits"]:
        subspace: Coordinates | None = None
        if record["basis"] is not None:
            subspace = bases[record["basis"]]._subspace(record["subspace"])
        values = record["options"] | {name: tensors[key] for name, key in record["tensors"].items()}
        site = site_from_record(record["site"])
        edits.append(SavedEdit(record["kind"], site, subspace, record["rows"], values))
    return edits


def upgrade_single_edit(content: Record, tensors: dict[str, Tensor]) -> Record:
    """Translate the content of one edit, as releases up to 0.2.0 saved it, for `from_content`.

    It holds its basis in place, and each of its tensors is named after its field. The keys of the
    basis's tensors begin with `basis`.
    """
    has_basis = content["basis"] is not None
    tensor_keys = {name: name for name in tensors if not name.startswith("basis")}
    return {
        "edits": [content | {"basis": 0 if has_basis else None, "tensors": tensor_keys}],
        "bases": [content["basis"]] if has_basis else [],
        "parameters": content.get("parameters", {}),
    }
