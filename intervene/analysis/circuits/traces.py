"""What each part of a model adds to the residual stream in one pass."""

from collections.abc import Mapping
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
from intervene.utils.activations import Bools, Ints, at_least_float32, on_device
from intervene.utils.tolerance import mismatch

_KEPT = ("block_input", "head_output", "attention_output", "mlp_output")


@dataclass(frozen=True)
class TracedTokens:
    """Some tokens of a batch, by their places among `[rows * tokens]`. No `index` means all."""

    index: Tensor | None = None

    @staticmethod
    def where(mask: Bools, device: torch.device) -> "TracedTokens":
        """The tokens at which `mask` `[rows, tokens]` is true."""
        return TracedTokens(on_device(np.flatnonzero(mask), device))

    def take(self, values: Tensor) -> Tensor:
        """A copy of these tokens of `values`: `[tokens, width]`."""
        flat = values.detach().reshape(-1, values.shape[-1])
        return flat.clone() if self.index is None else flat[self.index.to(values.device)]

    def add(self, change: Tensor, values: Tensor) -> Tensor:
        """`values` with `change` `[tokens, width]` added at these tokens."""
        flat = values.reshape(-1, values.shape[-1])
        change = change.to(values)
        if self.index is None:
            return (flat + change).view(values.shape)
        return flat.index_add(0, self.index.to(values.device), change).view(values.shape)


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
        tokens: TracedTokens,
        *,
        base: "Trace | None" = None,
        start: int = 0,
        stop: int | None = None,
        keeps_outputs: bool = False,
    ) -> None:
        self.stream = stream
        self.tokens = tokens
        self._base = base
        self._values: dict[tuple[str, int], Tensor] = {}
        self._outputs: dict[nn.Module, Any] = {}
        self.hooks: list[Hook] = []
        self.overrides: dict[nn.Module, Override] = {}
        for layer, block in enumerate(stream.blocks[:stop]):
            if base and layer < start:
                if block.module in base._outputs:
                    self.overrides[block.module] = partial(_repeat, base._outputs[block.module])
                continue
            names = (*_KEPT, "heads_sum") if block.after_heads else _KEPT
            for name in names:
                self.hooks.append(Hook(block.points[name], partial(self._keep, name, layer)))
            if keeps_outputs:
                self.overrides[block.module] = partial(self._keep_output, block.module)

    def __getitem__(self, key: tuple[str, int]) -> Tensor:
        if self._base and key not in self._values:
            return self._base[key]
        return self._values[key]

    def mlp_stream(self, layer: int) -> Tensor:
        """The stream as the MLP of `layer` reads it."""
        block_input = self["block_input", layer]
        if self.stream.blocks[layer].is_parallel:
            return block_input
        return block_input + self["attention_output", layer].to(block_input.device)

    def change_to(
        self, target: "Trace", name: str, layer: int, tokens: slice = slice(None)
    ) -> Tensor:
        """The value in `target` less that in this trace, at some of the traced `tokens`."""
        return at_least_float32(target[name, layer][tokens]) - self[name, layer][tokens]

    def filled_with(self, constants: Mapping[tuple[str, int], Tensor]) -> "Trace":
        """A trace of the same tokens, which all have the values `constants`."""
        filled = Trace(self.stream, self.tokens, stop=0)
        for key, value in constants.items():
            filled._values[key] = value.to(self[key]).expand_as(self[key])
        return filled

    def require_skippable(self, batch: HookedBatch, logits: Tensor) -> None:
        """Raise unless this pass's `logits` come again when its blocks are skipped."""
        architecture = self.stream.architecture
        skipping = Trace(self.stream, self.tokens, base=self, start=len(self.stream.blocks) - 1)
        if mismatch(batch.logits(overrides=skipping.overrides), logits, architecture.net):
            raise NotASum(architecture, "its blocks pass on more than the stream")

    def _keep(self, name: str, layer: int, values: Tensor) -> Tensor:
        self._values[name, layer] = self.tokens.take(values)
        return values

    def _keep_output(self, block: nn.Module, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        output = original(*args, **kwargs)
        self._outputs[block] = tree_map_only(Tensor, lambda part: part.detach().clone(), output)
        return output


def _repeat(output: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    return tree_map_only(Tensor, Tensor.clone, output)  # the model may change it in place


def head_changes(
    trace: Trace, source: Trace, layer: int, heads: Ints | slice, tokens: slice = slice(None)
) -> Tensor:
    """`[heads, tokens, width]`: each head's output in `source` less that in `trace`."""
    writing = trace.stream.blocks[layer].writing
    change = trace.change_to(source, "head_output", layer, tokens).unflatten(1, writing.shape[:2])
    return at_least_float32(change.transpose(0, 1)[heads].to(writing) @ writing[heads])
