"""The output folder of a command, which belongs to one run."""

import contextlib
import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock

from intervene.errors import StorageError
from intervene.io import archive

RECORD, SWEEP, BEST = "run.json", "sweep", "best"
RESULTS, SPLIT, HEATMAP, REPORT = "results.csv", "split.csv", "heatmap.png", "report.html"
METHODS_PLOT, BREAKDOWN = "methods.png", "breakdown.csv"


def heatmap_of(metric: str) -> str:
    """The file of the heatmap of a metric other than the first."""
    return f"heatmap-{metric}.png"


def read_record(folder: Path) -> dict[str, Any]:
    """Read and check a folder's `run.json`."""
    file = folder / RECORD
    try:
        record = dict(json.loads(file.read_bytes()))
        if record["kind"] != "run" or not {"command", "settings", "digests"} <= record.keys():
            raise ValueError("it is another kind of file")
        is_newer = record["format_version"] > archive.FORMAT_VERSION
    except (ValueError, TypeError, LookupError) as error:
        raise StorageError(f"{file} is damaged, or is not the record of a run.") from error
    if is_newer:
        raise StorageError(f"{file} is from a newer release. Upgrade intervene-torch.")
    return record


class RunFolder:
    """The output folder of `command` with `settings`. Raises if it holds a different run.

    Attributes:
        other_files: Those that this run will write, and that not every run does.
    """

    def __init__(
        self, path: Path, command: str, settings: Mapping[str, Any], other_files: Sequence[str]
    ) -> None:
        self.path, self.command, self.settings = path.expanduser(), command, dict(settings)
        self.other_files = other_files
        self._require_same_run({})

    @contextlib.contextmanager
    def locked(self, digests: Mapping[str, str | None]) -> Iterator[None]:
        """Lock the folder, and record the run. `digests` hash the examples and the weights."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise StorageError(f"Another command is writing to {self.path}.") from None
        with lock:
            self._require_same_run(digests)
            if not self._has_results:  # an earlier command may have failed before its first epoch
                shutil.rmtree(self.path / SWEEP, ignore_errors=True)
                (self.path / SPLIT).unlink(missing_ok=True)
                record = {
                    "format_version": archive.FORMAT_VERSION,
                    "kind": "run",
                    "command": self.command,
                    "settings": self.settings,
                    "digests": {name: x for name, x in digests.items() if x is not None},
                }
                self.write(RECORD, (json.dumps(record, indent=2) + "\n").encode())
            yield

    def write(self, name: str, data: bytes) -> None:
        """Write one file atomically."""
        archive.replace_file(self.path / name, data)

    @property
    def _has_results(self) -> bool:
        names = (f"{SWEEP}/cells", BEST, RESULTS, HEATMAP, REPORT)
        return any((self.path / name).exists() for name in names)

    def _require_same_run(self, digests: Mapping[str, str | None]) -> None:
        if self.path.is_file():
            raise StorageError(f"{self.path} is a file. --out must be a folder.")
        if not (self.path / RECORD).exists():
            names = [SWEEP, BEST, RESULTS, SPLIT, HEATMAP, REPORT, archive.MANIFEST]
            for name in (*names, *self.other_files):
                if (self.path / name).exists():
                    raise StorageError(f"{self.path} already has {name}. Choose another --out.")
            return
        saved = read_record(self.path)
        if not self._has_results:
            return
        changed = [
            f"{name} (then {flag_value(saved['settings'].get(name))}, now {flag_value(value)})"
            for name, value in self.settings.items()
            if saved["settings"].get(name) != value
        ] or [name for name, value in digests.items() if saved["digests"].get(name) != value]
        if saved["command"] != self.command:
            changed = [f"command (then {saved['command']}, now {self.command})"]
        if changed:
            raise StorageError(
                f"{self.path} holds another run, which differs in its {', '.join(changed)}. "
                "Choose another --out."
            )


def flag_value(value: object) -> str:
    """A setting's value, spelled as on the command line."""
    if isinstance(value, list):
        return ",".join(map(str, value))
    return "the default" if value is None else str(value)
