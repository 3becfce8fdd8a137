"""Sharing a job among the processes of a launcher such as `torchrun`, or of a process group."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, distributed

from intervene.architectures.network import Network
from intervene.data.dataset import EncodedDataset
from intervene.data.example_batch import ExampleBatch
from intervene.errors import InputError
from intervene.execution.passes.runner import Outputs, PreparedStep, Runner
from intervene.interventions.intervention import Intervention
from intervene.metrics.readouts import Readout
from intervene.utils.activations import on_device

T = TypeVar("T")
_ON_ITS_OWN = "For a job of its own in each process, pass distributed=False."


@dataclass(frozen=True)
class DistributedContext:
    """This process among the others."""

    rank: int = 0
    size: int = 1

    def gather(self, value: T) -> list[T]:
        """The `value` of every process."""
        if self.size == 1:
            return [value]
        values = [value] * self.size
        distributed.all_gather_object(values, value)
        return values

    def require_same(self, facts: Mapping[str, Any]) -> None:
        """Raise in every process unless all of them have the same `facts` of their job."""
        first, *others = self.gather(facts)
        for rank, other in enumerate(others, start=1):
            if names := [name for name in first if other.get(name) != first[name]]:
                raise InputError(
                    f"Processes 0 and {rank} differ in {', '.join(names)}. Give each the whole "
                    f"job, and it is split for you. {_ON_ITS_OWN}"
                )


class SplitBatches:
    """Runs each example in one process, which alone caches it, and gives all of them the outputs.

    Every process then takes the loss of the whole batch, which is right for any loss.

    Attributes:
        examples: Those that run in this process.
    """

    def __init__(self, processes: DistributedContext, data: EncodedDataset) -> None:
        owners = np.full(len(data), -1)
        for examples in data.splits.values():  # those with one base stay together
            by_base = examples[data.bases[examples].argsort(kind="stable")]
            owners[by_base] = np.arange(len(examples)) * processes.size // len(examples)
        if len(np.unique(owners[owners >= 0])) < processes.size:
            raise InputError(f"There are fewer examples than processes. {_ON_ITS_OWN}")
        self._is_mine = owners == processes.rank
        self.examples = self._is_mine.nonzero()[0]
        if data.answers:
            self.examples = np.append(self.examples, data.answers.extras_of(self.examples)[0])
        self._shapes: dict[Readout, torch.Size] = {}

    def prepare(
        self, runner: Runner, batch: ExampleBatch, interventions: Sequence[Intervention]
    ) -> PreparedStep:
        """This process's part of a step. With no part, it runs one example for the shapes."""
        mine = batch.select(self._is_mine[batch.indices])
        step = runner.prepare(mine if len(mine) else runner.batch(self.examples[:1]), interventions)
        return replace(step, batch=batch)

    def gather(self, batch: ExampleBatch, outputs: list[Outputs]) -> list[Outputs]:
        """The outputs for the whole of `batch`, with gradients for this process's part alone."""

        def whole(readout: Readout, mine: Tensor) -> Tensor:
            if self._shapes.setdefault(readout, mine.shape[1:]) != mine.shape[1:]:
                raise InputError(f"The model's output changes shape with the batch. {_ON_ITS_OWN}")
            rows = self._is_mine[batch.indices][readout.owners(batch)]
            places = on_device(rows.nonzero()[0], batch.device)
            mine = mine if rows.any() else mine[:0].detach()
            blank = mine.new_zeros(len(rows), *mine.shape[1:])
            return _summed(blank.index_copy_(0, places, mine.detach())).index_copy(0, places, mine)

        return [{readout: whole(readout, x) for readout, x in own.items()} for own in outputs]

    def sum_gradients(self, parameters: Sequence[Tensor]) -> None:
        """Give each parameter the sum of its gradients, or none if no process has one."""
        grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
        flags = torch.cat([grads[0].new_full((1,), p.grad is not None) for p in parameters])
        flat = _summed(torch.cat([*(grad.flatten() for grad in grads), flags]))
        *sums, flags = flat.split([*(p.numel() for p in parameters), len(parameters)])
        for parameter, total, flag in zip(parameters, sums, flags, strict=True):
            if parameter.grad is not None or flag:  # only a missing one waits for the device
                parameter.grad = total.view_as(parameter).to(parameter.dtype)


def find_processes(network: Network, wanted: bool) -> DistributedContext:
    """The processes that were launched together, if there are several and they are `wanted`."""
    alone, is_launched = DistributedContext(), int(os.environ.get("WORLD_SIZE", "1")) > 1
    if not wanted or not distributed.is_available():
        return alone
    if not (is_launched or distributed.is_initialized()):
        return alone
    # The parts of a sharded model need the same inputs in every process.
    kinds = {type(p).__name__ for p in network.net.parameters()}
    if kinds & {"DTensor", "FlatParameter"} or any(
        hasattr(p, "ds_id") for p in network.net.parameters()
    ):
        return alone
    if is_launched:  # accelerate picks this process's GPU, and starts the group if none is up
        from accelerate import PartialState

        PartialState(cpu=not torch.cuda.is_available())
    if not distributed.is_initialized():
        return alone
    return DistributedContext(distributed.get_rank(), distributed.get_world_size())


def _summed(x: Tensor) -> Tensor:
    # `get_backend()` is "undefined" for a group that was started without naming a backend.
    shared = x.cuda() if "nccl" in distributed.get_backend_config() else x.cpu()
    distributed.all_reduce(shared)
    return shared.to(x.device)
