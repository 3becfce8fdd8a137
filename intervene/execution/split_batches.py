"""Dividing each batch of one fit among the replicas of a model."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from intervene.data.dataset import EncodedDataset
from intervene.data.example_batch import ExampleBatch
from intervene.errors import InputError
from intervene.execution.distributed import ON_ITS_OWN, DistributedContext
from intervene.execution.passes.readouts import Outputs
from intervene.execution.passes.runner import PreparedStep, Runner
from intervene.interventions.intervention import Intervention
from intervene.metrics.readouts import Readout
from intervene.utils.activations import on_device


class SplitBatches:
    """Runs each example on one replica, which alone caches it, and gives all of them the outputs.

    Every process then takes the loss of the whole batch, which is right for any loss.

    Attributes:
        examples: Those that run in this process.
    """

    def __init__(self, processes: DistributedContext, data: EncodedDataset) -> None:
        self._processes = processes
        owners = np.full(len(data), -1)
        for examples in data.splits.values():
            # Examples with the same base stay together, so that it is cached once.
            by_base = examples[data.bases[examples].argsort(kind="stable")]
            owners[by_base] = np.arange(len(examples)) * processes.replicas // len(examples)
        if len(np.unique(owners[owners >= 0])) < processes.replicas:
            raise InputError(f"There are fewer examples than copies of the model. {ON_ITS_OWN}")
        self._is_mine = owners == processes.replica
        self.examples = self._is_mine.nonzero()[0]
        if data.answers:
            extras, _ = data.answers.extras_of(self.examples)
            self.examples = np.append(self.examples, extras)
        self._shapes: dict[Readout, torch.Size] = {}

    def rows_of(self, batch_size: int) -> int:
        """How many rows of a batch this replica runs, on average."""
        return -(-batch_size // self._processes.replicas)

    def prepare(
        self, runner: Runner, batch: ExampleBatch, interventions: Sequence[Intervention]
    ) -> PreparedStep:
        """This process's part of a step. With no part, it runs one example for the shapes."""
        mine = batch.select(self._is_mine[batch.indices])
        if not len(mine):
            mine = runner.batch(self.examples[:1])
        return replace(runner.prepare(mine, interventions), batch=batch)

    def gather(self, batch: ExampleBatch, outputs: list[Outputs]) -> list[Outputs]:
        """The outputs for the whole of `batch`, with gradients for this process's part alone."""
        return [
            {readout: self._whole(batch, readout, mine) for readout, mine in output.items()}
            for output in outputs
        ]

    def sum_gradients(self, parameters: Sequence[Tensor]) -> None:
        """Give each parameter the sum of its gradients, or none if no process has one."""
        gradients = [
            torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            for parameter in parameters
        ]
        # One message carries all gradients, and then a flag for each that says whether it exists.
        parts = [gradient.flatten() for gradient in gradients]
        for parameter in parameters:
            parts.append(gradients[0].new_full((1,), parameter.grad is not None))
        sizes = [parameter.numel() for parameter in parameters]
        *totals, flags = self._processes.summed(torch.cat(parts)).split([*sizes, len(parameters)])
        for parameter, total, flag in zip(parameters, totals, flags, strict=True):
            # Reading a flag waits for the device, so it is read only for a missing gradient.
            if parameter.grad is not None or flag:
                parameter.grad = total.view_as(parameter).to(parameter.dtype)

    def _whole(self, batch: ExampleBatch, readout: Readout, mine: Tensor) -> Tensor:
        """`readout` for all of `batch`, given this process's rows of it."""
        if self._shapes.setdefault(readout, mine.shape[1:]) != mine.shape[1:]:
            raise InputError(f"The model's output changes shape with the batch. {ON_ITS_OWN}")
        is_my_row = self._is_mine[batch.indices][readout.owners(batch)]
        places = on_device(is_my_row.nonzero()[0], batch.device)
        if not is_my_row.any():
            mine = mine[:0].detach()
        zeros = mine.new_zeros(len(is_my_row), *mine.shape[1:])
        whole = self._processes.summed(zeros.index_copy_(0, places, mine.detach()))
        return whole.index_copy(0, places, mine)
