"""Taking a pass's output at the label tokens, with a head that runs on those alone if it may."""

import torch
from torch import Tensor, nn

from intervene.architectures import HookPoint
from intervene.execution.batching.label_positions import LabelPositions
from intervene.hooks.core import Hook


class LabelOutput:
    """The output of one pass at its label tokens.

    Args:
        trimmed_head: The output head, if it is to see only those tokens.
        copies: How many copies of the batch the pass has, one after another.

    Attributes:
        head_input: `[copies, label tokens, width]`: what the trimmed head has been given.
    """

    head_input: Tensor

    def __init__(
        self, labels: LabelPositions, trimmed_head: nn.Module | None, copies: int = 1
    ) -> None:
        self._labels = labels
        self._trimmed_head = trimmed_head
        self._copies = copies

    def hooks(self) -> list[Hook]:
        """The hooks that the pass must run with, after all others."""
        if self._trimmed_head is None:
            return []
        # The model still applies the head itself, so that a soft cap after the head still runs.
        return [Hook(HookPoint(self._trimmed_head, "input"), self._trim, moves_tokens=True)]

    def select(self, logits: Tensor) -> Tensor:
        """`[copies, label tokens, ...]`, from the logits that the model has returned."""
        if self._trimmed_head is not None:
            return torch.unflatten(logits[0], 0, (self._copies, -1))
        if self._copies == 1:
            return self._labels.select(logits)[None]
        return torch.stack([self._labels.select(copy) for copy in logits.chunk(self._copies)])

    def _trim(self, hidden: Tensor) -> Tensor:
        by_copy = hidden.reshape(self._copies, -1, hidden.shape[-1])
        self.head_input = by_copy.index_select(1, self._labels.index(hidden))
        return self.head_input.flatten(0, 1)[None]
