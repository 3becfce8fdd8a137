"""A file of generated texts, from which a later call takes those that it needs.

Each line is a JSON object with a `prompt`, its `text`, and a `key`. That is a digest of all that
the text depends on: the model, the options, the edits, and what they read of the example.
"""

import hashlib
import json
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from intervene.architectures.network import Network
from intervene.data.example_batch import ExampleBatch
from intervene.errors import StorageError
from intervene.execution.batching.edit_rows import edits_in
from intervene.execution.storage.contents import contents_of, of_tokenizer
from intervene.execution.storage.fingerprint import Fingerprint, names_by_id
from intervene.interventions.intervention import Intervention
from intervene.metrics.readouts import Writing

_LINE_START = b'{"key": '


class Job(NamedTuple):
    """The texts of one batch under one intervention."""

    writing: Writing
    batch: ExampleBatch
    intervention: Intervention


class TextKeys:
    """Gives the key of each text of a job."""

    def __init__(self, network: Network) -> None:
        self._network = network

    def of(self, job: Job) -> list[str]:
        """One for each example of the batch."""
        writing, batch, intervention = job
        shared = {"writing": writing, "edits": intervention.edits, "kind": type(intervention)}
        of_job = [self._model, contents_of(shared, self._known)]
        acting = edits_in(intervention, batch)
        infos = [batch.values_of(key) for edit in intervention.edits if (key := edit._info_key)]
        table: Any = batch.data.table
        keys = []
        for row, (example, row_key) in enumerate(zip(batch.indices, batch.row_keys(), strict=True)):
            parts = [of_job, row_key, table.rows[batch.data.bases[example]].key()]
            for _, location, _, rows in acting:
                if rows[row]:
                    parts.append(location)
                if rows[row] and location.variable is not None:
                    parts.append(table.rows[batch.data.sources[location.variable][example]].key())
            parts += [values[row].tolist() for values in infos]
            keys.append(hashlib.sha256(ascii(parts).encode()).hexdigest()[:32])
        return keys

    @cached_property
    def _model(self) -> str:
        record = Fingerprint.take(self._network, dict).to_record()
        record["tokenizer"] = of_tokenizer(self._network.collator.tokenizer)
        record["generation"] = str(
            getattr(self._network.architecture.core, "generation_config", "")
        )
        del record["versions"]
        return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()

    @cached_property
    def _known(self) -> dict[int, str]:
        return names_by_id(self._network, ())


def read_texts(path: Path) -> dict[str, str]:
    """Each text of the file by its key. A line that was cut short by a crash is left out."""
    texts = {}
    try:
        lines = path.read_bytes().splitlines() if path.exists() else []
    except OSError as error:
        raise StorageError(f"{path} cannot be read: {error.strerror}.") from None
    for number, line in enumerate(lines, start=1):
        if not _LINE_START.startswith(line[: len(_LINE_START)]):
            raise StorageError(
                f"Line {number} of {path} is not a text that a judge has kept. Choose another out=."
            )
        try:
            record = json.loads(line)
            texts[record["key"]] = record["text"]
        except (ValueError, KeyError):
            continue
    return texts


def add_texts(path: Path, records: Iterable[tuple[str, str, str]]) -> None:
    """Append a line for each key, prompt and text."""
    lines = [json.dumps(dict(zip(("key", "prompt", "text"), x, strict=True))) for x in records]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab+") as file:
            file.seek(max(0, file.tell() - 1))
            after_crash = b"" if file.read(1) in (b"", b"\n") else b"\n"
            file.write(after_crash + "".join(f"{line}\n" for line in lines).encode())
    except OSError as error:
        raise StorageError(f"{path} cannot be written: {error.strerror}.") from None
