"""The folders from which an interrupted sweep or fit goes on."""

import json
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
from torch import Tensor

from intervene.errors import Argument, PythonOnly, StorageError
from intervene.execution.distributed import DistributedContext
from intervene.execution.storage.contents import of_tokenizer
from intervene.execution.storage.fingerprint import OUTPUT, Fingerprint, of_info_in_format_2
from intervene.hooks.freezing import evaluating
from intervene.metrics.readouts import Logits
from intervene.saving import archive
from intervene.training.saved_state import dump_state, load_state
from intervene.training.state import TrainState
from intervene.training.trainer import Trainer

T = TypeVar("T")
_PROBES = 64
_STATE = "training state"
# What a sweep that does not record these facts had.
_AS_IN_FORMAT_1: dict[str, Any] = {"methods": ["das"], "schedule": "constant", "warmup": 0.0}
_AS_IN_FORMAT_1 |= {"shuffle": True, "base labels or choices": None, "natural": 0.0}
# A folder goes on under the rules of training with which it began, so that its cells compare.
_AVOIDS_STALLS = "avoids stalls"
_ANOTHER = "Choose another ", Argument("out"), PythonOnly("=")


class SweepDirectory:
    """Holds the fingerprint of one sweep, and a save of each of its cells.

    Only the first of `processes` reads and writes, so the others need not see the folder.
    """

    kind = "sweep"

    def __init__(self, path: str | os.PathLike[str], processes: DistributedContext) -> None:
        self.path = Path(path).expanduser()
        self.processes = processes

    def claim(
        self, trainer: Trainer, facts: dict[str, Any], state: TrainState | None = None
    ) -> None:
        """Begin a job here, or raise unless the one that is here is the same.

        Args:
            state: That of a lone fit at its start, whose edits then count too.
        """
        now = _fingerprint(trainer, state).extended(facts)  # a sharded model's run together

        def claim_in_first() -> bool:
            self._claim(trainer, now)
            return trainer.avoids_stalls

        trainer.avoids_stalls = self.processes.in_first(claim_in_first)

    def read(self, path: Path, kind: str, use: Callable[[archive.Archive], T]) -> T | None:
        """Give every process's `use` what is saved at `path`, if anything is."""

        def read_in_first() -> archive.Archive | None:
            if not (path / archive.MANIFEST).exists():
                return None
            with archive.read(path, kind) as saved:
                return saved

        saved = self.processes.in_first(read_in_first)
        if saved is None:
            return None
        with archive.parsing(path, kind):
            return use(saved)

    def write(self, path: Path, dump: Callable[[], archive.Archive]) -> None:
        """Save what `dump` gives, in the one process that writes."""
        if self.processes.writes:
            archive.write(path, dump())

    def _claim(self, trainer: Trainer, now: Fingerprint) -> None:
        if (self.path / archive.MANIFEST).exists():
            with archive.read(self.path, self.kind) as saved:
                then = Fingerprint.from_record(_AS_IN_FORMAT_1 | saved.content, saved.tensors)
                trainer.avoids_stalls = then.facts.get(_AVOIDS_STALLS, False)
                now = now.extended({_AVOIDS_STALLS: trainer.avoids_stalls})
                changed = now.changes_since(then, trainer.executor.network.net)
            info = then.facts.get("info")
            if info and not changed and info != of_info_in_format_2(trainer.executor.data):
                changed = ["info"]
            if changed:
                self.refuse(changed)
            if then.contents:
                return
            # An earlier release did not record all of it. From here on, the folder does.
            unknown = [key for key in ("hooks and adapters", "base labels") if now.facts[key]]
            unknown = [key for key in unknown if key not in then.facts]
            if unknown:
                logging.getLogger("intervene").warning(
                    f"{self.path} is from a release that did not record the {' or '.join(unknown)} "
                    "of a sweep. They are taken to be unchanged."
                )
        elif any((self.path / name).exists() for name in ("cells", "results.csv")):
            raise StorageError(f"{self.path} holds something else. ", *_ANOTHER, ".")
        now = now.extended({_AVOIDS_STALLS: trainer.avoids_stalls})
        archive.write(self.path, archive.Archive(self.kind, now.to_record(), now.outputs, None))

    def cell_path(self, index: int | str) -> Path:
        """Where one cell is saved."""
        return self.path / "cells" / str(index)

    def refuse(self, changed: list[str]) -> NoReturn:
        """Raise, because the job that is here differs in what `changed` names."""
        raise StorageError(
            f"{self.path} holds a {self.kind} that differs from this one in its "
            f"{', '.join(changed[:5])}. ",
            *_ANOTHER,
            ", or delete that folder.",
        )


class TrainingDirectory(SweepDirectory):
    """Holds the fingerprint of one fit, and its state after its latest epoch."""

    kind = "training run"

    def resume(self, trainer: Trainer, state: TrainState) -> None:
        """Bring `state`, which is at its start, to the epoch that is saved here, if any is."""
        intervention, executor = state.intervention, trainer.executor
        facts = {"edits": f"{intervention!r} {intervention._weights!r}", "seed": state.seed}
        facts = json.loads(json.dumps(facts | trainer.config.describe(executor.data)))
        self.claim(trainer, facts, state)
        if changed := self.read(self.cell_path(0), _STATE, lambda x: load_state(state, x)[1]):
            self.refuse(changed)

    def save(self, state: TrainState) -> None:
        """Keep `state` as it is now."""

        def dump() -> archive.Archive:
            tensors: dict[str, Tensor] = {}
            return archive.Archive(_STATE, dump_state(state, None, tensors), tensors, None)

        self.write(self.cell_path(0), dump)


def _fingerprint(trainer: Trainer, state: TrainState | None) -> Fingerprint:
    """That of the model, the tokenizer, the user's functions and any edits."""
    executor = trainer.executor
    objects = trainer.config.objects(executor.data)
    objects["batch_size"] = executor.config.batch_size
    if state:
        objects |= {"edits": state.intervention.edits, "intervention": type(state.intervention)}
        if keys := [edit._info_key for edit in state.intervention.edits if edit._info_key]:
            infos = executor.data.infos.values()
            objects["info that the edits read"] = [[info.get(k) for k in keys] for info in infos]

    def run() -> dict[str, Tensor]:
        logits = executor.logits(trainer.examples[:1])
        outputs = {OUTPUT: logits} | _outputs_of_functions(trainer, logits)
        if state:
            start = torch.cat([x.detach().flatten().float().cpu() for x in state.parameters])
            outputs["starting parameters (an edit needs a seed= to start alike)"] = start[None]
            with evaluating(state.intervention):
                outputs["edited output"] = executor.logits(trainer.examples[:1], state.intervention)
        return outputs

    taken = Fingerprint.take(executor.network, run, objects, state.parameters if state else ())
    return taken.extended({"tokenizer": of_tokenizer(executor.network.collator.tokenizer)})


def _outputs_of_functions(trainer: Trainer, logits: Tensor) -> dict[str, Tensor]:
    """What the user's loss, metrics and optimizer give for fixed inputs."""
    executor, config = trainer.executor, trainer.config
    labels = executor.data.labels
    batch = executor.batch(np.resize(trainer.examples, _PROBES))
    random = np.random.RandomState(0)  # its stream never changes
    noise = torch.from_numpy(random.randn(len(batch.owners), *logits.shape[1:])).float()
    if labels.are_classes and noise.ndim == 2 and not labels.first_outside(noise.shape[1]):
        # The labels take every rank in turn, so that a top-k metric shows its k.
        rows, columns = torch.arange(len(noise)), batch.labels.cpu()
        ranks = rows.remainder(noise.shape[1])
        noise[rows, columns] = -torch.inf
        highest = noise.topk(int(ranks.max()) + 1).values.clamp(min=-10)
        noise[rows, columns] = highest[rows, ranks] + 1e-4
    noise, loss, outputs = noise.to(batch.device), trainer.loss, {}
    if loss.readout == Logits():  # as for a user's function. The library's own go by their names
        outputs["loss"] = loss.loss(noise, batch)[None]
    scores = [metric(noise, batch) for metric in trainer.metrics if metric.readout == Logits()]
    if scores:
        outputs["metric"] = torch.stack(scores)
    weight = torch.nn.Parameter(torch.ones(4, 2, device=batch.device))
    optimizer = config.build_optimizer([weight])
    for _ in range(3):
        weight.grad = torch.from_numpy(random.randn(4, 2)).to(weight)
        optimizer.step()
    outputs["optimizer"] = weight.detach()
    return outputs
