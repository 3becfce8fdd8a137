"""The folder from which an interrupted call of `train` goes on."""

import json
import os

import torch

from intervene.execution.distributed import DistributedContext
from intervene.saving import archive
from intervene.training.checkpoint import SweepDirectory, dump_state, load_state
from intervene.training.state import TrainState
from intervene.training.trainer import Trainer

_STATE = "training state"


class TrainingDirectory(SweepDirectory):
    """Holds the fingerprint of one fit, and its state after its latest epoch."""

    kind = "training run"

    def __init__(self, path: str | os.PathLike[str], processes: DistributedContext) -> None:
        super().__init__(path)
        self._processes = processes

    def resume(self, trainer: Trainer, state: TrainState) -> None:
        """Bring `state`, which is at its start, to the epoch that is saved here, if any is."""
        intervention, executor = state.intervention, trainer.executor
        facts = {"edits": f"{intervention!r} {intervention._weights!r}", "seed": state.seed}
        facts = json.loads(json.dumps(facts | trainer.config.describe(executor.data)))
        self.claim_in_turn(trainer, facts, self._processes, state)
        saved = None
        if self._processes.rank == 0 and (self.cell_path(0) / archive.MANIFEST).exists():
            with archive.read(self.cell_path(0), _STATE) as saved:
                pass
        if (saved := self._processes.gather(saved)[0]) and (changed := load_state(state, saved)[1]):
            self.refuse(changed)

    def save(self, state: TrainState) -> None:
        """Keep `state` as it is now."""
        if self._processes.rank == 0:
            tensors: dict[str, torch.Tensor] = {}
            content = dump_state(state, None, tensors)
            archive.write(self.cell_path(0), archive.Archive(_STATE, content, tensors, None))
