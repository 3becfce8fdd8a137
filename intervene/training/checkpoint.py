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
from intervene.execution.fingerprint import Fingerprint
from intervene.io import archive
from intervene.metrics.readouts import Logits
from intervene.training.state import TrainState
from intervene.training.trainer import Trainer

_PROBES = 64
# What a sweep that does not record these facts had.
_AS_IN_FORMAT_1: dict[str, Any] = {"methods": ["das"], "schedule": "constant", "warmup": 0.0}
_AS_IN_FORMAT_1 |= {"shuffle": True, "base labels or choices": None, "info": None, "natural": 0.0}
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
        outputs: dict[str, Tensor] | None = None,
    ) -> None:
        """`claim` in one process after another, as they may or may not share a disk."""
        for rank in range(processes.size):
            if rank == processes.rank:
                self.claim(trainer, facts, outputs or {})
            processes.gather(None)

    def claim(self, trainer: Trainer, facts: dict[str, Any], outputs: dict[str, Tensor]) -> None:
        """Begin a job here, or raise unless the one that is here is the same."""
        outputs = {name: x.cpu().nan_to_num(0, 0, 0) for name, x in outputs.items()}
        executor, now = trainer.executor, _fingerprint(trainer, facts).extended({}, outputs)
        if (self.path / archive.MANIFEST).exists():
            with archive.read(self.path, self.kind) as saved:
                content = _AS_IN_FORMAT_1 | saved.content
                then = Fingerprint(content, content.get("settings", {}), saved.tensors)
                changed = now.changes_since(then, executor.network.net)
            if changed:
                self.refuse(changed)
            if "settings" in then.facts:
                return
            # Format 1 did not record these. From here on, the folder does.
            if unknown := [key for key in ("hooks and adapters", "base labels") if now.facts[key]]:
                logging.getLogger("intervene").warning(
                    f"{self.path} is from a release that did not record the {' or '.join(unknown)} "
                    "of a sweep. They are taken to be unchanged."
                )
        elif any((self.path / name).exists() for name in ("cells", "results.csv")):
            raise StorageError(f"{self.path} holds something else. ", *_ANOTHER, ".")
        content = now.facts | {"settings": now.settings}
        archive.write(self.path, archive.Archive(self.kind, content, now.outputs, None))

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


def _fingerprint(trainer: Trainer, facts: dict[str, Any]) -> Fingerprint:
    """That of the model, with `facts`, and with what the user's functions give for fixed inputs."""
    plain, config = trainer.executor.plain, trainer.config
    model = Fingerprint.of_model(plain.network, lambda: plain.logits(trainer.examples[:1]))
    (logits,), labels = model.outputs.values(), plain.data.labels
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
    if scores := [own(noise, batch) for own in trainer.metrics if own.readout == Logits()]:
        outputs["metric"] = torch.stack(scores)
    weight = torch.nn.Parameter(torch.ones(4, 2, device=batch.device))
    optimizer = config.build_optimizer([weight])
    for _ in range(3):
        weight.grad = torch.from_numpy(random.randn(4, 2)).to(weight)
        optimizer.step()
    outputs["optimizer"] = weight.detach()
    return model.extended(facts, {name: x.cpu().nan_to_num(0, 0, 0) for name, x in outputs.items()})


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
