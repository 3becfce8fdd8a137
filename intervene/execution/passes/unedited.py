"""The model's output with no intervention, for metrics that compare with it."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from intervene.data.example_batch import ExampleBatch
from intervene.metrics.readouts import Readout
from intervene.utils.activations import on_device


class UneditedOutputs:
    """Remembers each example's readouts. Logits by token are large: only a batch's are kept.

    Args:
        count: The number of examples.
        is_frozen: Whether the model stays as it is. Nothing is remembered of one that trains.
    """

    def __init__(self, count: int, *, is_frozen: bool = True) -> None:
        self._count, self._is_frozen = count, is_frozen
        self._by_example: dict[Readout, tuple[Tensor, np.ndarray]] = {}
        self._latest: dict[Readout, tuple[bytes, Tensor]] = {}

    def get(self, readout: Readout, batch: ExampleBatch, compute: Callable[[], Tensor]) -> Tensor:
        """`readout` for `batch`. `compute` gives it, and runs only if it is not remembered."""
        if not self._is_frozen:
            return compute().detach()
        if readout.by_token:
            key = batch.indices.tobytes()
            if self._latest.get(readout, (None,))[0] != key:
                self._latest[readout] = key, compute().detach()
            return self._latest[readout][1]
        index, known = on_device(batch.indices, batch.device), self._by_example.get(readout)
        if known is not None and known[1][batch.indices].all():
            return known[0][index]
        values = compute().detach()
        if known is None:
            table = torch.zeros(self._count, *values.shape[1:]).to(values)
            known = self._by_example[readout] = table, np.zeros(self._count, dtype=bool)
        known[0][index], known[1][batch.indices] = values, True
        return values
