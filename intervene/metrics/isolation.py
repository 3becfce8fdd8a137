"""The multi-task loss, which weighs the examples whose label stays against the others."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from intervene.data.dataset import EncodedDataset
from intervene.data.example_batch import ExampleBatch
from intervene.errors import Argument, InputError
from intervene.metrics.base import Metric
from intervene.utils.activations import Bools, on_device


class IsolationLoss(Metric):
    """`inner`, with `share` of its weight on the training examples whose label stays."""

    def __init__(self, inner: Metric, share: float, data: EncodedDataset) -> None:
        argument, used, train = Argument("isolation"), data.not_in("test"), data.splits["train"]
        if not isinstance(share, int | float) or not 0 <= share < 1:
            raise InputError(argument, f" must be at least 0 and below 1, not {share!r}.")
        if len(unknown := used[data.changes[used] < 0]):
            raise InputError(
                argument, f" needs every base_label, and {data.name(unknown[0])} has none."
            )
        changed = float(np.average(data.changes[train], weights=data.labels.counts[train]))
        if changed in (0, 1):
            raise InputError(
                argument,
                " needs training examples whose label changes, and others whose label stays. "
                f"Here {'all' if changed else 'none'} change.",
            )
        self.name, self.readout, self._inner = inner.name, inner.readout, inner
        self._weights = share / (1 - changed), (1 - share) / changed

    def __call__(self, output: Tensor, batch: ExampleBatch) -> Tensor:
        return self._inner(output, batch)

    def loss(self, output: Tensor, batch: ExampleBatch) -> Tensor:
        losses, owners = [], self.readout.owners(batch)
        for is_in, part, weight in self._parts(batch):
            rows = on_device(is_in[owners].nonzero()[0], output.device)
            losses.append(weight * self._inner.loss(output[rows], part))
        return torch.stack(losses).sum()

    def _weights_in_loss(self, batch: ExampleBatch) -> NDArray[np.float64] | None:
        weights = np.zeros(len(batch))
        for is_in, part, weight in self._parts(batch):
            if (inner := self._inner._weights_in_loss(part)) is None:
                return None
            weights[is_in] = weight * inner
        return weights

    def _parts(self, batch: ExampleBatch) -> Iterator[tuple[Bools, ExampleBatch, float]]:
        """The examples whose label stays, and the others: a mask, a batch and its loss's weight."""
        changes = batch.data.changes[batch.indices]
        for kind in np.unique(changes):
            part = batch.select(is_in := changes == kind)
            yield is_in, part, self._weights[kind] * len(part.owners) / len(batch.owners)
