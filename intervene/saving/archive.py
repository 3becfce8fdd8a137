"""The saved form: a folder with a JSON manifest and one safetensors file.

The tensor file is named after its content and written first. Replacing the manifest is then the
single step that commits a save, so a failure at any point leaves the earlier save whole.
"""

import contextlib
import hashlib
import json
import os
import re
import uuid
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import OutOfMemoryError, Tensor

from intervene.errors import StorageError
from intervene.saving.identity import Identity

FORMAT_VERSION = 3
MANIFEST = "intervene.json"
TENSOR_FILE = re.compile(r"tensors-[0-9a-f]{16}\.safetensors")
# What code raises when the JSON data or the tensors that it is given have the wrong form.
MALFORMED = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)
_MOST_JSON_BYTES = 100_000_000
_LOADERS = {
    "alignment": "iv.Alignment.from_pretrained",
    "circuit": "iv.Circuit.from_pretrained",
    "edit": "iv.Edit.from_pretrained",
    "intervention": "iv.Intervention.from_pretrained",
    "training run": "the call of iv.train that made it",
    "training state": "the call of iv.train that made it",
    "search": "the call of iv.locate that made it",
    "screen": "the call of iv.locate that made it",
    "sweep": "the call of iv.sweep_das that made it",
    "sweep cell": "the call of iv.sweep_das that made it",
}


@dataclass(frozen=True)
class Archive:
    """The contents of one save: its kind, JSON data, tensors and the model it was made for."""

    kind: str
    content: dict[str, Any]
    tensors: dict[str, Tensor]
    model: Identity | None


def write(path: str | os.PathLike[str], archive: Archive) -> None:
    """Save into the folder `path`, replacing an earlier save and leaving other files alone."""
    folder = Path(path).expanduser()
    if folder.exists() and not folder.is_dir():
        raise StorageError(f"Cannot save to {folder}: it is a file, and a save is a folder.")
    for name, tensor in archive.tensors.items():
        if not tensor.isfinite().all():
            raise StorageError(f"Cannot save to {folder}: {name} holds NaN or infinite values.")
    data = safetensors.torch.save(
        {
            name: tensor.detach().cpu().contiguous().clone()
            for name, tensor in archive.tensors.items()
        }
    )
    digest = hashlib.sha256(data).hexdigest()
    name = f"tensors-{digest[:16]}.safetensors"
    manifest = {
        "format_version": FORMAT_VERSION,
        "kind": archive.kind,
        "model": asdict(archive.model) if archive.model else None,
        "content": archive.content,
        "tensors": {"file": name, "bytes": len(data), "sha256": digest},
    }
    manifest["checksum"] = _checksum(manifest)

    folder.mkdir(parents=True, exist_ok=True)
    earlier = None
    with contextlib.suppress(StorageError):  # a damaged save is simply replaced
        earlier = read_manifest(folder)
    if earlier and earlier["kind"] != archive.kind:
        raise StorageError(f"{folder} holds a saved {earlier['kind']}. Use a folder for each save.")
    replace_file(folder / name, data)
    replace_file(folder / MANIFEST, (json.dumps(manifest, indent=2) + "\n").encode())
    if earlier and earlier["tensors"]["file"] != name:
        (folder / earlier["tensors"]["file"]).unlink(missing_ok=True)


@contextlib.contextmanager
def read(path: str | os.PathLike[str], kind: str) -> Iterator[Archive]:
    """Open and verify a save. Errors from parsing it in the block become `StorageError`."""
    folder = Path(path).expanduser()
    manifest = read_manifest(folder)
    with parsing(folder, kind):
        actual = manifest["kind"]
        if actual != kind:
            mismatch = f"{with_article(actual)}, not {with_article(kind)}"
            raise StorageError(f"{folder} holds {mismatch}. Load it with {_LOADERS[actual]}.")
        model = Identity(**manifest["model"]) if manifest["model"] else None
        yield Archive(kind, manifest["content"], _read_tensors(folder, manifest["tensors"]), model)


@contextlib.contextmanager
def parsing(folder: Path, kind: str) -> Iterator[None]:
    """Turn errors from making sense of a save into `StorageError`."""
    try:
        yield
    except (StorageError, OutOfMemoryError):
        raise
    except (*MALFORMED, safetensors.SafetensorError) as error:
        raise StorageError(f"{folder} does not hold a valid {kind}: {error!r:.300}") from error


def with_article(kind: str) -> str:
    """A kind of save, with "a" or "an"."""
    return f"an {kind}" if kind[0] in "aeiou" else f"a {kind}"


def _checksum(manifest: dict[str, Any]) -> str:
    # The checksum covers the parsed data, so that line endings and indentation may change.
    covered = {key: value for key, value in manifest.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(covered, sort_keys=True).encode()).hexdigest()


def replace_file(target: Path, data: bytes) -> None:
    """Write a file atomically, so that an interruption never leaves half of it."""
    # `open` honours the umask; tempfile and safetensors' own writer would give mode 0600.
    temporary = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with open(temporary, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except OSError as error:
        if error.errno and not error.filename:  # as when the disk is full
            error.filename = str(target)
        raise
    finally:
        temporary.unlink(missing_ok=True)


def read_json(file: Path) -> Any:
    """The data in a JSON file of a save."""
    try:
        if file.stat().st_size > _MOST_JSON_BYTES:
            raise StorageError(f"{file} is over the limit of {_MOST_JSON_BYTES / 1e6:.0f} MB.")
        data = file.read_bytes()
    except OSError as error:
        raise StorageError(f"{file} cannot be read: {error.strerror}.") from error
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise StorageError(f"{file} is truncated or is not JSON: {error}") from error


def read_manifest(folder: Path) -> dict[str, Any]:
    """The verified manifest of a save."""
    file = folder / MANIFEST
    if not file.is_file():
        cause = f"it has no {MANIFEST}" if folder.is_dir() else "there is no such folder"
        inside = [str(inner.parent) for inner in sorted(folder.glob(f"*/{MANIFEST}"))[:3]]
        hint = f" There is a save at {' and at '.join(inside)}." if inside else ""
        raise StorageError(f"Nothing is saved at {folder}: {cause}.{hint}")
    manifest = read_json(file)
    if not isinstance(manifest, dict) or not isinstance(manifest.get("format_version"), int):
        raise StorageError(f"{file} was altered: it has no format version.")
    if manifest["format_version"] > FORMAT_VERSION:
        raise StorageError(
            f"{file} has format version {manifest['format_version']}, newer than the version "
            f"{FORMAT_VERSION} that this release reads. Upgrade intervene-torch."
        )
    try:
        is_unchanged = manifest.get("checksum") == _checksum(manifest)
    except RecursionError:
        is_unchanged = False
    if not is_unchanged:
        raise StorageError(f"{file} was altered after saving: its checksum does not match.")
    entry = manifest.get("tensors")
    if not isinstance(entry, dict) or not TENSOR_FILE.fullmatch(str(entry.get("file"))):
        raise StorageError(f"{file} was altered: it does not name a tensor file in its folder.")
    kind = manifest.get("kind")
    if not isinstance(kind, str) or not kind:
        raise StorageError(f"{file} was altered: it does not say what it holds.")
    return manifest


def _read_tensors(folder: Path, entry: dict[str, Any]) -> dict[str, Tensor]:
    file = folder / entry["file"]
    if not file.is_file():
        raise StorageError(f"{file} is missing. Copy the whole folder.")
    size = file.stat().st_size
    if size < entry["bytes"]:
        raise StorageError(f"{file} is truncated: it has {size} of {entry['bytes']} bytes.")
    if size > entry["bytes"]:
        raise StorageError(f"{file} was altered after saving: it has grown to {size} bytes.")
    data = file.read_bytes()
    if hashlib.sha256(data).hexdigest() != entry["sha256"]:
        raise StorageError(f"{file} was altered after saving: its checksum does not match.")
    tensors = safetensors.torch.load(data)
    for name, tensor in tensors.items():
        if max(tensor.shape, default=0) > size:  # an empty tensor can claim any other length
            raise StorageError(f"{file} is damaged: {name} has the shape {list(tensor.shape)}.")
    return {name: tensor.clone() for name, tensor in tensors.items()}
