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
        argument = Argument("isolation")
        if not isinstance(share, int | float) or not 0 <= share < 1:
            raise InputError(argument, f" must be at least 0 and below 1, not {share!r}.")
        used = data.not_in("test")
        unknown = used[data.changes[used] < 0]
        if len(unknown):
            raise InputError(
                argument, f" needs every base_label, and {data.name(unknown[0])} has none."
            )
        train = data.splits["train"]
        changed_share = float(np.average(data.changes[train], weights=data.labels.counts[train]))
        if changed_share in (0, 1):
            raise InputError(
                argument,
                " needs training examples whose label changes, and others whose label stays. "
                f"Here {'all' if changed_share else 'none'} change.",
            )
        self.name = inner.name
        self.readout = inner.readout
        self._inner = inner
        # The weight of an example whose label stays, and that of one whose label changes.
        self._weights = share / (1 - changed_share), (1 - share) / changed_share

    def __call__(self, output: Tensor, batch: ExampleBatch) -> Tensor:
        return self._inner(output, batch)

    def loss(self, output: Tensor, batch: ExampleBatch) -> Tensor:
        owners = self.readout.owners(batch)
        losses = []
        for in_part, part, weight in self._parts(batch):
            rows = on_device(in_part[owners].nonzero()[0], output.device)
            losses.append(weight * self._inner.loss(output[rows], part))
        return torch.stack(losses).sum()

    def _weights_in_loss(self, batch: ExampleBatch) -> NDArray[np.float64] | None:
        weights = np.zeros(len(batch))
        for in_part, part, weight in self._parts(batch):
            inner_weights = self._inner._weights_in_loss(part)
            if inner_weights is None:
                return None
            weights[in_part] = weight * inner_weights
        return weights

    def _terms_in_loss(self, batch: ExampleBatch) -> int:
        return len(batch.owners)

    def _parts(self, batch: ExampleBatch) -> Iterator[tuple[Bools, ExampleBatch, float]]:
        """The examples whose label stays, and the others: a mask, a batch and its loss's weight."""
        changes = batch.data.changes[batch.indices]
        for change in np.unique(changes):
            in_part = changes == change
            part = batch.select(in_part)
            yield in_part, part, self._weights[change] * len(part.owners) / len(batch.owners)
