"""Sharing a job among the processes of a launcher such as `torchrun`, or of a process group."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, distributed

from intervene.architectures.network import Network
from intervene.architectures.sharding import from_each, shard_group
from intervene.data.dataset import EncodedDataset
from intervene.data.example_batch import ExampleBatch
from intervene.errors import InputError
from intervene.execution.config import ExecutionConfig
from intervene.execution.passes.readouts import Outputs
from intervene.execution.passes.runner import PreparedStep, Runner
from intervene.execution.storage.budget import HOST, Budget, MemoryTracker
from intervene.interventions.intervention import Intervention
from intervene.metrics.readouts import Readout
from intervene.utils.activations import on_device

T = TypeVar("T")
_ON_ITS_OWN = "For a job of its own in each process, pass distributed=False."


@dataclass(frozen=True)
class DistributedContext:
    """This process among the others.

    Attributes:
        shares_model: Whether they hold the parts of one model. Each then runs the whole job.
        group: Their process group, if that is not the default one.
    """

    rank: int = 0
    size: int = 1
    shares_model: bool = False
    group: Any = None

    @property
    def splits_work(self) -> bool:
        """Whether each process runs only its share of a job."""
        return self.size > 1 and not self.shares_model

    @property
    def writes(self) -> bool:
        """Whether this process saves what it computes. Of those that compute the same, one does."""
        return self.rank == 0 or self.splits_work

    def gather(self, value: T) -> list[T]:
        """The `value` of every process."""
        return [value] if self.size == 1 else from_each(self.group, value)

    def require_same(self, facts: Mapping[str, Any]) -> None:
        """Raise in every process unless all of them have the same `facts` of their job."""
        first, *later = self.gather(facts)
        for rank, facts_there in enumerate(later, start=1):
            names = [name for name in first if facts_there.get(name) != first[name]]
            if names:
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
        for examples in data.splits.values():
            # Examples with the same base stay together, so that it is cached once.
            by_base = examples[data.bases[examples].argsort(kind="stable")]
            owners[by_base] = np.arange(len(examples)) * processes.size // len(examples)
        if len(np.unique(owners[owners >= 0])) < processes.size:
            raise InputError(f"There are fewer examples than processes. {_ON_ITS_OWN}")
        self._is_mine = owners == processes.rank
        self.examples = self._is_mine.nonzero()[0]
        if data.answers:
            extras, _ = data.answers.extras_of(self.examples)
            self.examples = np.append(self.examples, extras)
        self._shapes: dict[Readout, torch.Size] = {}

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
        *totals, flags = _summed(torch.cat(parts)).split([*sizes, len(parameters)])
        for parameter, total, flag in zip(parameters, totals, flags, strict=True):
            # Reading a flag waits for the device, so it is read only for a missing gradient.
            if parameter.grad is not None or flag:
                parameter.grad = total.view_as(parameter).to(parameter.dtype)

    def _whole(self, batch: ExampleBatch, readout: Readout, mine: Tensor) -> Tensor:
        """`readout` for all of `batch`, given this process's rows of it."""
        if self._shapes.setdefault(readout, mine.shape[1:]) != mine.shape[1:]:
            raise InputError(f"The model's output changes shape with the batch. {_ON_ITS_OWN}")
        is_my_row = self._is_mine[batch.indices][readout.owners(batch)]
        places = on_device(is_my_row.nonzero()[0], batch.device)
        if not is_my_row.any():
            mine = mine[:0].detach()
        zeros = mine.new_zeros(len(is_my_row), *mine.shape[1:])
        whole = _summed(zeros.index_copy_(0, places, mine.detach()))
        return whole.index_copy(0, places, mine)


def find_processes(network: Network, wanted: bool) -> DistributedContext:
    """The processes that were launched together, if there are several and they are `wanted`."""
    group = shard_group(network.net)
    if group is not None:  # the parts of a model must agree, whether that is wanted or not
        group = None if wanted else group
        rank, size = distributed.get_rank(group), distributed.get_world_size(group)
        return DistributedContext(rank, size, shares_model=True, group=group)
    alone = DistributedContext()
    is_launched = int(os.environ.get("WORLD_SIZE", "1")) > 1
    if not wanted or not distributed.is_available():
        return alone
    if not (is_launched or distributed.is_initialized()):
        return alone
    # The parts of a sharded model need the same inputs in every process.
    if any(_is_sharded(weight) for weight in network.net.parameters()):
        return alone
    if is_launched:
        # accelerate picks this process's GPU, and starts the group if there is none yet.
        from accelerate import PartialState

        PartialState(cpu=not torch.cuda.is_available())
    if not distributed.is_initialized():
        return alone
    return DistributedContext(distributed.get_rank(), distributed.get_world_size())


def with_agreed_budget(network: Network, config: ExecutionConfig) -> ExecutionConfig:
    """`config`, with the least room that any process of a sharded model has in each place."""
    group = shard_group(network.net)
    if group is None:
        return config
    budget = config.budget or Budget()
    tracker = MemoryTracker(budget)
    mine = [tracker.limit(place) for place in (network.collator.device, HOST, None)]
    device, host, disk = map(min, zip(*from_each(group, mine), strict=True))
    return replace(config, budget=replace(budget, device=device, host=host, disk=disk))


def _is_sharded(weight: Tensor) -> bool:
    """Whether the first FSDP or DeepSpeed has divided `weight` among the processes."""
    return type(weight).__name__ == "FlatParameter" or hasattr(weight, "ds_id")


def _summed(tensor: Tensor) -> Tensor:
    """The sum of `tensor` over all processes."""
    # `get_backend()` is "undefined" for a group that was started without naming a backend.
    shared = tensor.cuda() if "nccl" in distributed.get_backend_config() else tensor.cpu()
    distributed.all_reduce(shared)
    return shared.to(tensor.device)
