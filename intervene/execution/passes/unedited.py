"""The model's output with no intervention, for metrics that compare with it."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from intervene.data.example_batch import ExampleBatch
from intervene.metrics.readouts import Readout
from intervene.utils.activations import Bools, on_device


class UneditedOutputs:
    """Remembers each example's readouts. Logits by token are large: only a batch's are kept.

    Args:
        count: The number of examples.
        is_frozen: Whether the model stays as it is. Nothing is remembered of one that trains.
    """

    def __init__(self, count: int, *, is_frozen: bool = True) -> None:
        self._count = count
        self._is_frozen = is_frozen
        # For each readout, this has a row of values for every example, and which rows are known.
        self._by_example: dict[Readout, tuple[Tensor, Bools]] = {}
        self._latest_batch: dict[Readout, tuple[bytes, Tensor]] = {}

    def get(self, readout: Readout, batch: ExampleBatch, compute: Callable[[], Tensor]) -> Tensor:
        """`readout` for `batch`. `compute` gives it, and runs only if it is not remembered."""
        if not self._is_frozen:
            return compute().detach()
        if readout.by_token:
            return self._of_latest_batch(readout, batch, compute)
        index = on_device(batch.indices, batch.device)
        if readout in self._by_example:
            table, is_known = self._by_example[readout]
            if is_known[batch.indices].all():
                return table[index]
        values = compute().detach()
        if readout not in self._by_example:
            table = torch.zeros(self._count, *values.shape[1:]).to(values)
            self._by_example[readout] = table, np.zeros(self._count, dtype=bool)
        table, is_known = self._by_example[readout]
        table[index] = values
        is_known[batch.indices] = True
        return values

    def _of_latest_batch(
        self, readout: Readout, batch: ExampleBatch, compute: Callable[[], Tensor]
    ) -> Tensor:
        key = batch.indices.tobytes()
        if readout in self._latest_batch:
            latest_key, values = self._latest_batch[readout]
            if latest_key == key:
                return values
        values = compute().detach()
        self._latest_batch[readout] = key, values
        return values
