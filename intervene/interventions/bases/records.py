"""Saving and loading any registered basis, through its `_to_record` and `_from_record`."""

from collections.abc import Iterable, Sequence

from torch import Tensor

from intervene.errors import StorageError
from intervene.interventions.bases.basis import Basis, Record

# The library's bases by their `_saved_name`. This package's `__init__.py` fills it.
BASES: dict[str, type[Basis]] = {}


def to_record(basis: object, key: str, tensors: dict[str, Tensor]) -> Record:
    """Describe a registered basis as JSON data, and add its tensors under the prefix `key`."""
    # A subclass is refused too, because it would load as its parent class, without its own code.
    if not isinstance(basis, Basis) or type(basis) not in BASES.values():
        raise cannot_save(basis)
    return {"kind": basis._saved_name, **basis._to_record(key, tensors)}


def from_record(record: Record, tensors: dict[str, Tensor]) -> Basis:
    """The inverse of `to_record`. The basis takes its tensors out of `tensors`.

    So a save cannot claim many copies of one tensor.
    """
    kind = record["kind"]
    if kind not in BASES:
        raise StorageError(f"The basis kind {kind!r} is unknown. Upgrade intervene-torch.")
    return BASES[kind]._from_record(record, tensors)


def from_records(records: Iterable[Record], tensors: dict[str, Tensor]) -> list[Basis]:
    """The bases of one save. `tensors` is left as it is."""
    unused = dict(tensors)
    return [from_record(record, unused) for record in records]


def take_tensor(tensors: dict[str, Tensor], key: str, shape: Sequence[int]) -> Tensor:
    """Take out a tensor, whose shape must be what its record implies.

    Call this before building anything of a size that the record claims.
    """
    actual = list(tensors[key].shape) if key in tensors else "absent"
    if actual != list(shape):
        raise ValueError(f"{key} is {actual}, but by the manifest it is {list(shape)}.")
    return tensors.pop(key)


def cannot_save(value: object) -> StorageError:
    """The error for an object of a user's own class."""
    return StorageError(
        f"A {type(value).__name__} cannot be saved, because a save holds no code. Only the "
        "library's own bases can, and autoencoders of a known form."
    )
