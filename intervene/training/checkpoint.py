"""The folder from which an interrupted sweep goes on."""

import logging
import os
from pathlib import Path
from typing import Any, NoReturn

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
from intervene.training.state import TrainState
from intervene.training.trainer import Trainer

_PROBES = 64
# What a sweep that does not record these facts had.
_AS_IN_FORMAT_1: dict[str, Any] = {"methods": ["das"], "schedule": "constant", "warmup": 0.0}
_AS_IN_FORMAT_1 |= {"shuffle": True, "base labels or choices": None, "natural": 0.0}
_ANOTHER = "Choose another ", Argument("out"), PythonOnly("=")


class SweepDirectory:
    """Holds the fingerprint of one sweep, and a save of each of its cells."""

    kind = "sweep"

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()

    def claim_in_turn(
        self,
        trainer: Trainer,
        facts: dict[str, Any],
        processes: DistributedContext,
        state: TrainState | None = None,
    ) -> None:
        """`claim` in one process after another, as they may or may not share a disk.

        Args:
            state: That of a lone fit at its start, whose edits then count too.
        """
        for rank in range(processes.size):
            if rank == processes.rank:
                self.claim(trainer, _fingerprint(trainer, state).extended(facts))
            processes.gather(None)

    def claim(self, trainer: Trainer, now: Fingerprint) -> None:
        """Begin a job here, or raise unless the one that is here is the same."""
        if (self.path / archive.MANIFEST).exists():
            with archive.read(self.path, self.kind) as saved:
                then = Fingerprint.from_record(_AS_IN_FORMAT_1 | saved.content, saved.tensors)
                changed = now.changes_since(then, trainer.executor.network.net)
            if (info := then.facts.get("info")) and not changed:
                changed = ["info"] if info != of_info_in_format_2(trainer.executor.data) else []
            if changed:
                self.refuse(changed)
            if then.contents:
                return
            # An earlier release did not record all of it. From here on, the folder does.
            unknown = [key for key in ("hooks and adapters", "base labels") if now.facts[key]]
            if unknown := [key for key in unknown if key not in then.facts]:
                logging.getLogger("intervene").warning(
                    f"{self.path} is from a release that did not record the {' or '.join(unknown)} "
                    "of a sweep. They are taken to be unchanged."
                )
        elif any((self.path / name).exists() for name in ("cells", "results.csv")):
            raise StorageError(f"{self.path} holds something else. ", *_ANOTHER, ".")
        archive.write(self.path, archive.Archive(self.kind, now.to_record(), now.outputs, None))

    def cell_path(self, index: int) -> Path:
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


def _fingerprint(trainer: Trainer, state: TrainState | None) -> Fingerprint:
    """That of the model, the tokenizer, the user's functions and any edits."""
    plain, objects = trainer.executor.plain, trainer.config.objects(trainer.executor.data)
    objects["batch_size"] = trainer.executor.config.batch_size
    if state:
        objects |= {"edits": state.intervention.edits, "intervention": type(state.intervention)}

    def run() -> dict[str, Tensor]:
        logits = plain.logits(trainer.examples[:1])
        outputs = {OUTPUT: logits} | _outputs_of_functions(trainer, logits)
        if state:
            start = torch.cat([x.detach().flatten().float().cpu() for x in state.parameters])
            outputs["starting parameters (an edit needs a seed= to start alike)"] = start[None]
            with evaluating(state.intervention):
                outputs["edited output"] = plain.logits(trainer.examples[:1], state.intervention)
        return outputs

    taken = Fingerprint.take(plain.network, run, objects, state.parameters if state else ())
    return taken.extended({"tokenizer": of_tokenizer(plain.network.collator.tokenizer)})


def _outputs_of_functions(trainer: Trainer, logits: Tensor) -> dict[str, Tensor]:
    """What the user's loss, metrics and optimizer give for fixed inputs."""
    plain, config = trainer.executor.plain, trainer.config
    labels = plain.data.labels
    batch = plain.batch(np.resize(trainer.examples, _PROBES))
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
    if scores := [x(noise, batch) for x in trainer.metrics if x.readout == Logits()]:
        outputs["metric"] = torch.stack(scores)
    weight = torch.nn.Parameter(torch.ones(4, 2, device=batch.device))
    optimizer = config.build_optimizer([weight])
    for _ in range(3):
        weight.grad = torch.from_numpy(random.randn(4, 2)).to(weight)
        optimizer.step()
    outputs["optimizer"] = weight.detach()
    return outputs


def dump_state(state: TrainState, scores: Tensor | None, tensors: dict[str, Tensor]) -> Any:
    """All that `state` has done, with any test `scores`, as JSON data. Its tensors go apart."""
    packed = {
        "weights": state.intervention.state_dict(),
        "best": state.best,
        "optimizer": state.optimizer and state.optimizer.state_dict(),
        "scores": scores,
    }
    progress = {name: getattr(state, name) for name in ("history", "losses", "moved")}
    return {"state": _packed(packed, tensors), **progress}


def load_state(state: TrainState, saved: archive.Archive) -> tuple[Tensor | None, list[str]]:
    """The inverse of `dump_state`. Gives the scores, and the optimizer's options that differ."""
    packed, changed = _unpacked(saved.content["state"], saved.tensors), []
    state.intervention.load_state_dict(packed["weights"])
    state.best = packed["best"]
    vars(state).update({name: saved.content[name] for name in ("history", "losses", "moved")})
    if state.optimizer:
        now = dict(state.optimizer.param_groups[0])
        state.optimizer.load_state_dict(packed["optimizer"])
        then = state.optimizer.param_groups[0]
        changed = [
            f"optimizer's {name} (then {then[name]}, now {value})"
            for name, value in now.items()
            if isinstance(value, float | tuple) and then.get(name, value) != value
        ]
    return packed["scores"], changed


def _packed(value: Any, tensors: dict[str, Tensor]) -> Any:
    """`value` as JSON data, with its tensors moved to `tensors`."""
    if isinstance(value, Tensor):
        tensors[name := str(len(tensors))] = value.detach().cpu()
        return {"tensor": name}
    if isinstance(value, dict):
        return {"dict": [[key, _packed(part, tensors)] for key, part in value.items()]}
    if isinstance(value, list | tuple):
        kind = "tuple" if isinstance(value, tuple) else "list"
        return {kind: [_packed(part, tensors) for part in value]}
    if not isinstance(value, str | int | float | None):
        raise StorageError(f"The optimizer holds a {type(value).__name__}, which cannot be saved.")
    return value


def _unpacked(value: Any, tensors: dict[str, Tensor]) -> Any:
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        return tensors[content]
    if kind == "dict":
        return {key: _unpacked(part, tensors) for key, part in content}
    parts = [_unpacked(part, tensors) for part in content]
    return tuple(parts) if kind == "tuple" else parts
