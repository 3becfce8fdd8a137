"""The same interventions in pyvene, in nnsight and with hand-written hooks.

Each gets what its library allows: frozen weights, sources without gradients and for only the rows
that use them, and logits for the last token alone. Except in pyvene, sources stop at the site.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from benchmarks.jobs import Job

Batch = dict[str, Any]
# Gives the new `[rows, width]` at a token from the old.
Change = Callable[[Tensor], Tensor]


class Peer(Protocol):
    """Reads and edits the output of one block."""

    def __init__(self, job: Job, layer: int) -> None: ...

    def read(self, source: Batch, tokens: Sequence[int]) -> Tensor:
        """`[rows, tokens, width]`."""

    def logits(self, base: Batch, token: int, change: Change) -> Tensor:
        """The logits after `change` has replaced the `[rows, width]` at `token`."""


def _replaced(hidden: Tensor, token: int, change: Change) -> Tensor:
    new = hidden.clone()
    new[:, token] = change(hidden[:, token])
    return new


class _Stop(Exception):
    pass


class Hooks:
    """Forward hooks."""

    def __init__(self, job: Job, layer: int) -> None:
        self.net, self.block = job.net, job.net.get_submodule(job.blocks)[layer]

    def read(self, source: Batch, tokens: Sequence[int]) -> Tensor:
        found: list[Tensor] = []

        def keep(module: Any, args: Any, output: Tensor) -> None:
            found.append(output[:, tokens])
            raise _Stop

        with self.block.register_forward_hook(keep), contextlib.suppress(_Stop):
            self.net(**source)
        return found[0]

    def logits(self, base: Batch, token: int, change: Change) -> Tensor:
        with self.block.register_forward_hook(lambda _, __, out: _replaced(out, token, change)):
            logits: Tensor = self.net(**base).logits
        return logits


class Nnsight:
    """Traces of nnsight."""

    def __init__(self, job: Job, layer: int) -> None:
        import nnsight

        self.model = nnsight.NNsight(job.net)
        self.block = self.model.get(job.blocks)[layer]

    def read(self, source: Batch, tokens: Sequence[int]) -> Tensor:
        with self.model.trace(**source) as tracer:
            found: Tensor = self.block.output[:, tokens].save()
            tracer.stop()
        return found

    def logits(self, base: Batch, token: int, change: Change) -> Tensor:
        with self.model.trace(**base):
            self.block.output = _replaced(self.block.output, token, change)
            logits: Tensor = self.model.output.logits.save()
        return logits


class Pyvene:
    """pyvene's collecting intervention, and one that is a function."""

    def __init__(self, job: Job, layer: int) -> None:
        import pyvene

        def model(intervention: Any) -> Any:
            place = {"component": f"{job.blocks}[{layer}].output", "intervention": intervention}
            return pyvene.IntervenableModel(place, model=job.net)

        self.change: Change = torch.clone
        self.reader = model(pyvene.CollectIntervention(keep_last_dim=True))
        self.editor = model(lambda base, source: self.change(base[:, 0])[:, None])

    def read(self, source: Batch, tokens: Sequence[int]) -> Tensor:
        (_, found), _ = self.reader(source, unit_locations=self._places(source, tokens))
        return torch.cat(found).view(len(source["input_ids"]), len(tokens), -1)

    def logits(self, base: Batch, token: int, change: Change) -> Tensor:
        self.change = change
        logits: Tensor = self.editor(base, unit_locations=self._places(base, [token]))[1].logits
        return logits

    @staticmethod
    def _places(batch: Batch, tokens: Sequence[int]) -> dict[str, Any]:
        rows, length = batch["input_ids"].shape
        return {"sources->base": (None, [[[token % length for token in tokens]] * rows])}


PEERS: dict[str, type[Peer]] = {"pyvene": Pyvene, "nnsight": Nnsight, "hooks": Hooks}
