"""The texts of a dataset: each is written once, kept for the result, and safe if a judge fails."""

import os
import tempfile
import weakref
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from torch import Tensor

from intervene.architectures.network import Network
from intervene.data.example_batch import ExampleBatch
from intervene.errors import JudgeError
from intervene.execution.distributed import DistributedContext, find_processes
from intervene.execution.generation.text_file import Job, TextKeys, add_texts, read_texts
from intervene.execution.generation.writer import Writer
from intervene.interventions.intervention import Intervention
from intervene.metrics.readouts import Generated, Readout
from intervene.utils.activations import Ints
from intervene.utils.warn import warn

_ByReadout = dict[Readout, dict[int, str]]  # and then by example


class Texts:
    """Gives the readouts of generated text, and remembers the latest texts of each intervention."""

    def __init__(self, network: Network, writer: Writer) -> None:
        self.writer = writer
        self._network = network
        self._keys = TextKeys(network)
        self._edited = weakref.WeakKeyDictionary[Intervention, _ByReadout]()
        self._unedited: _ByReadout = {}
        self._in_files: dict[Path, dict[str, str]] = {}
        self._in_no_file: list[tuple[Job, list[str]]] = []

    def readouts(
        self, readouts: Sequence[Generated], batch: ExampleBatch, intervention: Intervention
    ) -> dict[Readout, Tensor]:
        """Each of `readouts`. Those with the same options share their texts."""
        written: list[tuple[object, list[str]]] = []
        outputs: dict[Readout, Tensor] = {}
        for readout in readouts:
            job = Job(readout.writing(batch), batch, intervention)
            settings = job.writing, readout.out
            texts = next((texts for other, texts in written if other == settings), None)
            if texts is None:
                texts = self._texts(readout, job)
                written.append((settings, texts))
            by_example = self._kept(intervention).setdefault(readout, {})
            by_example.update(zip(batch.indices.tolist(), texts, strict=True))
            try:
                outputs[readout] = readout.from_texts(texts, batch)
            except JudgeError as error:
                raise self._with_texts_saved(error, readout) from error.__cause__
        return outputs

    def latest(self, readout: Readout, intervention: Intervention, examples: Ints) -> list[str]:
        """The texts of `examples`. One that was skipped, as no edit changes it, is unedited."""
        by_example = self._unedited.get(readout, {}) | self._kept(intervention).get(readout, {})
        return [by_example[example] for example in examples.tolist()]

    def warn_of_unreached(self) -> None:
        """Say how many texts since the last such call lacked the token that an edit names."""
        for token, count in self.writer.unreached.items():
            warn(f"{count} of the texts never ran the token iv.{token}, and got no edit there.")
        self.writer.unreached.clear()

    def _kept(self, intervention: Intervention) -> _ByReadout:
        if not intervention.locations:
            return self._unedited
        return self._edited.setdefault(intervention, {})

    def _texts(self, readout: Generated, job: Job) -> list[str]:
        if readout.out is None:
            texts = self.writer.write(job)
            if readout.reads_examples:
                self._in_no_file.append((job, texts))
            return texts
        path = Path(readout.out).expanduser()
        if path not in self._in_files:
            self._in_files[path] = self._shards.in_first(lambda: read_texts(path))
            self._shards.in_first(lambda: add_texts(path, []))  # to fail before any work is done
        known, keys = self._in_files[path], self._keys.of(job)
        missing = np.flatnonzero([key not in known for key in keys])
        if len(missing):
            job = job._replace(batch=job.batch.select(missing))
            texts = self.writer.write(job)
            self._save(path, job, texts)
            known.update(zip([keys[place] for place in missing], texts, strict=True))
        return [known[key] for key in keys]

    def _save(self, path: Path, job: Job, texts: list[str]) -> None:
        decode = self._network.collator.tokenizer.decode
        rows = [self.writer.prompt_of(example) for example in job.batch.indices]
        prompts = [decode(row.fields["input_ids"]) for row in rows]
        records = list(zip(self._keys.of(job), prompts, texts, strict=True))
        self._shards.in_first(lambda: add_texts(path, records))

    def _with_texts_saved(self, error: JudgeError, readout: Generated) -> JudgeError:
        """`error`, once every text is in a file, which it then names."""
        path = readout.out
        if self._in_no_file:
            path = path or self._shards.in_first(_new_file)
            for job, texts in self._in_no_file:
                self._save(Path(path).expanduser(), job, texts)
        return JudgeError(
            f"{error} The texts so far are in {path}. Mend the judge, and give it "
            f"out={str(path)!r} to go on from them."
        )

    @cached_property
    def _shards(self) -> DistributedContext:
        return find_processes(self._network, wanted=False)


def _new_file() -> str:
    handle, name = tempfile.mkstemp(prefix="texts-", suffix=".jsonl")
    os.close(handle)
    return name
