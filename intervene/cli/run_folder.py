"""The output folder of a command, which belongs to one run."""

import argparse
import contextlib
import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock
from torch import nn

from intervene.architectures.network import Network
from intervene.data.examples import Example
from intervene.data.values import info_keys
from intervene.errors import StorageError
from intervene.execution.distributed import launched_processes
from intervene.execution.storage.contents import of_tokenizer
from intervene.execution.storage.fingerprint import Fingerprint
from intervene.saving import archive
from intervene.saving.csv_writer import write_csv

RECORD = "run.json"
SWEEP = "sweep"
BEST = "best"
SEARCHES = "locate"  # the setting that tells a search from a sweep
WEIGHTS = "weights or dtype"  # the name of their digest
RESULTS = "results.csv"
SPLIT = "split.csv"
BREAKDOWN = "breakdown.csv"
SCREEN = "screen.csv"
HEATMAP = "heatmap.png"
METHODS_PLOT = "methods.png"
REPORT = "report.html"
# A flag is a setting of its run unless it is here.
_NOT_SETTINGS = {
    # These change no result.
    "command", "typed", "out", "quiet", "traceback", "device", "placement", "no_refit", "by",
    "has_layers",
    # These show in the digests of the examples and the model.
    "train", "validation", "test", "pairs", "base_column", "source_column", "label_column",
    "base_label_column", "choices_column", "revision", "trust_remote_code", "dtype",
    # A command records these itself, in the form in which they count.
    "component", "metric", "batch_size",
}  # fmt: skip


def heatmap_of(metric: str) -> str:
    """The file of the heatmap of a metric other than the first."""
    return f"heatmap-{metric}.png"


def flags_of(args: argparse.Namespace) -> dict[str, Any]:
    """Every flag that a run's settings must hold."""
    flags = {name: value for name, value in vars(args).items() if name not in _NOT_SETTINGS}
    return {name.replace("_", "-"): value for name, value in flags.items()}


def fingerprint_of(network: Network, examples: Iterable[Example]) -> Fingerprint:
    """The fingerprint of a run's model, its tokenizer and the values of its variables."""
    values = []
    for example in examples:
        keys = [key for variable in example.sources for key in info_keys(variable)]
        values.append([example.info.get(key) for key in keys])
    taken = Fingerprint.take(network, dict, {"variables' values": values})
    return taken.extended({"tokenizer": of_tokenizer(network.collator.tokenizer)})


def read_record(folder: Path) -> dict[str, Any]:
    """Read and check a folder's `run.json`."""
    file = folder / RECORD
    try:
        record = dict(json.loads(file.read_bytes()))
        if record["kind"] != "run" or not {"command", "settings", "digests"} <= record.keys():
            raise ValueError("it is another kind of file")
        if "measure" in record["settings"]:  # a folder of version 0.2.0 has this key for --metric
            record["settings"]["metric"] = record["settings"].pop("measure")
        is_newer = record["format_version"] > archive.FORMAT_VERSION
    except (ValueError, TypeError, LookupError) as error:
        raise StorageError(f"{file} is damaged, or is not the record of a run.") from error
    if is_newer:
        raise StorageError(f"{file} is from a newer release. Upgrade intervene-torch.")
    return record


def earlier_settings(folder: Path) -> dict[str, Any] | None:
    """Those of the run whose results are in `folder`, if there is one."""
    folder = folder.expanduser()

    def look() -> dict[str, Any] | None:
        if not ((folder / RECORD).exists() and _has_results(folder)):
            return None
        return dict(read_record(folder)["settings"])

    return launched_processes().in_first(look)


def holds_a_sweep(folder: Path) -> bool:
    """Whether `folder` has the results of a run that trained every cell."""
    settings = earlier_settings(folder)
    return settings is not None and not settings.get(SEARCHES)


def _has_results(folder: Path) -> bool:
    names = (f"{SWEEP}/cells", f"{SWEEP}/screen", BEST, RESULTS, HEATMAP, REPORT)
    return any((folder / name).exists() for name in names)


class RunFolder:
    """The output folder of `command` with `settings`. Raises if it holds a different run.

    Under `torchrun`, only the first process reads and writes it.

    Attributes:
        other_files: Those that this run will write, and that not every run does.
    """

    def __init__(
        self, path: Path, command: str, settings: Mapping[str, Any], other_files: Sequence[str]
    ) -> None:
        self.path = path.expanduser()
        self.command = command
        self.settings = dict(settings)
        self.other_files = other_files
        self.processes = launched_processes()
        self.processes.in_first(lambda: self._require_same_run({}))

    @contextlib.contextmanager
    def locked(self, digests: Mapping[str, str | None], fingerprint: Fingerprint) -> Iterator[None]:
        """Lock the folder, and record the run. `digests` hash the examples and the weights."""
        with contextlib.ExitStack() as stack:

            def begin() -> None:
                stack.enter_context(self._lock())
                self._require_same_run(digests, fingerprint)
                self._record(digests, fingerprint)

            self.processes.in_first(begin)
            yield

    def write(self, name: str, data: bytes) -> None:
        """Write one file atomically."""
        self.save(name, lambda path: archive.replace_file(path, data))

    def write_rows(self, name: str, rows: Sequence[Mapping[str, Any]]) -> None:
        """Write a CSV file."""
        self.save(name, lambda path: write_csv(path, rows))

    def save(self, name: str | Path, write: Callable[[Path], object]) -> None:
        """Call `write` with the path of `name`, in the one process that writes."""
        if self.processes.writes:
            write(self.path / name)

    def _lock(self) -> contextlib.AbstractContextManager[object]:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            return filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise StorageError(f"Another command is writing to {self.path}.") from None

    def _record(self, digests: Mapping[str, str | None], fingerprint: Fingerprint) -> None:
        if not _has_results(self.path):  # an earlier command may have failed before its first epoch
            shutil.rmtree(self.path / SWEEP, ignore_errors=True)
            (self.path / SPLIT).unlink(missing_ok=True)
        elif "fingerprint" in read_record(self.path):
            return
        record = {
            "format_version": archive.FORMAT_VERSION,
            "kind": "run",
            "command": self.command,
            "settings": self.settings,
            "digests": {name: digest for name, digest in digests.items() if digest},
            "fingerprint": fingerprint.to_record(),
        }
        self.write(RECORD, (json.dumps(record, indent=2) + "\n").encode())

    def _require_same_run(
        self, digests: Mapping[str, str | None], fingerprint: Fingerprint | None = None
    ) -> None:
        if self.path.is_file():
            raise StorageError(f"{self.path} is a file. --out must be a folder.")
        if not (self.path / RECORD).exists():
            names = [SWEEP, BEST, RESULTS, SPLIT, HEATMAP, REPORT, archive.MANIFEST]
            for name in (*names, *self.other_files):
                if (self.path / name).exists():
                    raise StorageError(f"{self.path} already has {name}. Choose another --out.")
            return
        saved = read_record(self.path)
        if not _has_results(self.path):
            return
        changed = self._differences(saved, digests, fingerprint)
        if changed:
            raise StorageError(
                f"{self.path} holds another run, which differs in its {', '.join(changed)}. "
                "Choose another --out."
            )

    def _differences(
        self,
        saved: Mapping[str, Any],
        digests: Mapping[str, str | None],
        fingerprint: Fingerprint | None,
    ) -> list[str]:
        """How this run differs from the `saved` record. Only the plainest kind is named."""
        if saved["command"] != self.command:
            return [f"command (then {saved['command']}, now {self.command})"]
        if saved["settings"].get(SEARCHES) != self.settings.get(SEARCHES):
            return ["layers (one run searches for them, and the other is given them)"]
        changed = [
            f"{name} (then {flag_value(saved['settings'].get(name))}, now {flag_value(value)})"
            for name, value in self.settings.items()
            if saved["settings"].get(name) != value
        ]
        if not changed:
            changed = [name for name in digests if saved["digests"].get(name) != digests[name]]
        of_weights = saved["digests"].get(WEIGHTS, "")
        if changed == [WEIGHTS] and fingerprint and of_weights in fingerprint.in_format_2.values():
            changed = []
        if not changed and fingerprint:
            earlier = Fingerprint.from_record(saved.get("fingerprint", {}), {})
            changed = fingerprint.changes_since(earlier, nn.Identity())[:5]  # a run has no outputs
        return changed


def flag_value(value: object) -> str:
    """A setting's value, spelled as on the command line."""
    if isinstance(value, list):
        return ",".join(map(str, value))
    return "the default" if value is None else str(value)
