"""What each part of a model adds to the residual stream in one pass."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from intervene.analysis.circuits.stream import NotASum, ResidualStream
from intervene.execution.passes.hooked_batch import HookedBatch
from intervene.hooks.core import Hook
from intervene.hooks.monkeypatch import Override
from intervene.utils.activations import Bools, at_least_float32, on_device
from intervene.utils.tolerance import mismatch

_KEPT = ("block_input", "head_output", "attention_output", "mlp_output")


@dataclass(frozen=True)
class Tokens:
    """Some tokens of a batch, by their places among `[rows * tokens]`. `None` means all."""

    index: Tensor | None = None

    @staticmethod
    def where(mask: Bools, device: torch.device) -> "Tokens":
        """Those at which `mask` `[rows, tokens]` is true."""
        return Tokens(on_device(np.flatnonzero(mask), device))

    def take(self, x: Tensor) -> Tensor:
        """A copy of these tokens of `x`: `[tokens, width]`."""
        flat = x.detach().reshape(-1, x.shape[-1])
        return flat.clone() if self.index is None else flat[self.index.to(x.device)]

    def add(self, change: Tensor, x: Tensor) -> Tensor:
        """`x` with `change` `[tokens, width]` added at these tokens."""
        flat, change = x.reshape(-1, x.shape[-1]), change.to(x)
        if self.index is None:
            return (flat + change).view(x.shape)
        return flat.index_add(0, self.index.to(x.device), change).view(x.shape)


class Trace:
    """Hooks that record some tokens of one pass. `trace[name, layer]` is `[tokens, width]`.

    Args:
        base: The trace of an unedited pass that this one equals before the layer `start`. The
            earlier blocks are then skipped, if `base` has kept their outputs.
        stop: The layer before which the recording ends.
        keeps_outputs: Whether later passes may skip blocks.

    Attributes:
        overrides: What the pass must run with, beside `hooks`.
    """

    def __init__(
        self,
        stream: ResidualStream,
        tokens: Tokens,
        *,
        base: "Trace | None" = None,
        start: int = 0,
        stop: int | None = None,
        keeps_outputs: bool = False,
    ) -> None:
        self.stream, self.tokens, self._base = stream, tokens, base
        self._values: dict[tuple[str, int], Tensor] = {}
        self._outputs: dict[nn.Module, Any] = {}
        self.hooks: list[Hook] = []
        self.overrides: dict[nn.Module, Override] = {}
        for layer, block in enumerate(stream.blocks[:stop]):
            if base and layer < start:
                if block.module in base._outputs:
                    self.overrides[block.module] = partial(_repeat, base._outputs[block.module])
                continue
            for name in (*_KEPT, *["heads_sum"] * bool(block.after_heads)):
                self.hooks.append(Hook(block.points[name], partial(self._keep, name, layer)))
            if keeps_outputs:
                self.overrides[block.module] = partial(self._keep_output, block.module)

    def __getitem__(self, key: tuple[str, int]) -> Tensor:
        return self._values[key] if key in self._values or not self._base else self._base[key]

    def mlp_stream(self, layer: int) -> Tensor:
        """The stream as the MLP of `layer` reads it."""
        entry = self["block_input", layer]
        is_parallel = self.stream.blocks[layer].is_parallel
        return entry if is_parallel else entry + self["attention_output", layer].to(entry.device)

    def change_to(self, other: "Trace", name: str, layer: int, part: slice = slice(None)) -> Tensor:
        """The value in `other` less that in this trace, at a `part` of the tokens."""
        return at_least_float32(other[name, layer][part]) - self[name, layer][part]

    def require_skippable(self, batch: HookedBatch, logits: Tensor) -> None:
        """Raise unless this pass's `logits` come again when its blocks are skipped."""
        architecture, last = self.stream.architecture, len(self.stream.blocks) - 1
        skipping = Trace(self.stream, self.tokens, base=self, start=last)
        if mismatch(batch.logits(overrides=skipping.overrides), logits, architecture.net):
            raise NotASum(architecture, "its blocks pass on more than the stream")

    def _keep(self, name: str, layer: int, x: Tensor) -> Tensor:
        self._values[name, layer] = self.tokens.take(x)
        return x

    def _keep_output(self, block: nn.Module, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        output = original(*args, **kwargs)
        self._outputs[block] = tree_map_only(Tensor, lambda x: x.detach().clone(), output)
        return output


def _repeat(output: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    return tree_map_only(Tensor, Tensor.clone, output)  # the model may change it in place


def head_changes(
    now: Trace, source: Trace, layer: int, heads: Any, part: slice = slice(None)
) -> Tensor:
    """`[heads, tokens, width]`: each head's output on the source less that in the pass `now`."""
    writing = now.stream.blocks[layer].writing
    change = now.change_to(source, "head_output", layer, part).unflatten(1, writing.shape[:2])
    return at_least_float32(change.transpose(0, 1)[heads].to(writing) @ writing[heads])
