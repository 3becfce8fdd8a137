"""Sharing a job among the processes of a launcher such as `torchrun`, or of a process group."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from intervene.architectures.network import Network
from intervene.architectures.sharding import from_each, shard_group
from intervene.errors import InputError, InterveneError
from intervene.execution.config import ExecutionConfig
from intervene.execution.failures import stopping_together
from intervene.execution.storage.budget import HOST, Budget, MemoryTracker

T = TypeVar("T")
ON_ITS_OWN = "For a job of its own in each process, pass distributed=False."


@dataclass(frozen=True)
class DistributedContext:
    """This process among the others.

    A replica is one copy of the model: a process, or the processes that hold its shards. Replicas
    share out a job. Within one, every process runs every pass, and the first speaks for all.

    Attributes:
        replica: The number of this process's replica.
        speaks: Whether it is the first process of its replica.
        group: The process group, if that is not the default one.
    """

    rank: int = 0
    size: int = 1
    replica: int = 0
    replicas: int = 1
    speaks: bool = True
    group: Any = None

    @property
    def writes(self) -> bool:
        """Whether this is the one process that reads and writes the job's folder."""
        return self.rank == 0

    def together(self) -> contextlib.AbstractContextManager[None]:
        """If one process fails within the block, the others stop with an error that names it."""
        return stopping_together(self.group) if self.size > 1 else contextlib.nullcontext()

    def gather(self, value: T) -> list[T]:
        """The `value` of every process."""
        return [value] if self.size == 1 else from_each(self.group, value)

    def from_replicas(self, values: Sequence[T]) -> list[T]:
        """The `values` of each replica, one replica after another."""
        return [value for part in self.gather(values if self.speaks else []) for value in part]

    def in_first(self, compute: Callable[[], T]) -> T:
        """Run `compute` in the first process alone. All get its result, or raise its error."""
        if self.size == 1:
            return compute()
        outcome: Any = None
        if self.rank == 0:
            try:
                outcome = compute()
            except InterveneError as error:
                outcome = error
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, InterveneError):
            raise outcome
        result: T = outcome
        return result

    def share(self, jobs: Sequence[T]) -> list[T]:
        """This replica's part of `jobs`. They go out in snake order, as earlier ones cost more."""
        turns = [*range(self.replicas), *reversed(range(self.replicas))]
        return [job for at, job in enumerate(jobs) if turns[at % len(turns)] == self.replica]

    def summed(self, tensor: Tensor) -> Tensor:
        """The sum of `tensor` over all replicas."""
        # `get_backend()` is "undefined" for a group that was started without naming a backend.
        shared = tensor.cuda() if "nccl" in distributed.get_backend_config() else tensor.cpu()
        if not self.speaks:
            shared = torch.zeros_like(shared)
        distributed.all_reduce(shared)
        return shared.to(tensor.device)

    def require_same(self, facts: Mapping[str, Any]) -> None:
        """Raise in every process unless all of them have the same `facts` of their job."""
        first, *later = self.gather(facts)
        for rank, facts_there in enumerate(later, start=1):
            names = [name for name in first if facts_there.get(name) != first[name]]
            if names:
                raise InputError(
                    f"Processes 0 and {rank} differ in {', '.join(names)}. Give each the whole "
                    f"job, and it is split for you. {ON_ITS_OWN}"
                )


def find_processes(network: Network, wanted: bool) -> DistributedContext:
    """Those that were launched together if they are `wanted`, and else those of this replica."""
    shards = shard_group(network.net)
    if shards is not None and not wanted:
        rank, size = distributed.get_rank(shards), distributed.get_world_size(shards)
        return DistributedContext(rank, size, speaks=rank == 0, group=shards)
    # The first FSDP and DeepSpeed need the same inputs in every process.
    if not wanted or any(_is_sharded(weight) for weight in network.net.parameters()):
        return DistributedContext()
    processes = launched_processes()
    if shards is None:
        return processes
    first_shard = distributed.get_global_rank(shards, 0)
    first_shards = sorted(set(processes.gather(first_shard)))
    return replace(
        processes,
        replica=first_shards.index(first_shard),
        replicas=len(first_shards),
        speaks=processes.rank == first_shard,
    )


def launched_processes() -> DistributedContext:
    """All that were launched together, each as a replica. This starts their group if need be."""
    if not distributed.is_available():
        return DistributedContext()
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        # accelerate picks this process's GPU, and starts the group if there is none yet.
        from accelerate import PartialState

        PartialState(cpu=not torch.cuda.is_available())
    if not distributed.is_initialized():
        return DistributedContext()
    rank, size = distributed.get_rank(), distributed.get_world_size()
    return DistributedContext(rank, size, replica=rank, replicas=size)


def agreed_config(
    network: Network, config: ExecutionConfig, shards: DistributedContext
) -> ExecutionConfig:
    """`config` for a shard: with the least room that any has, and progress in the first alone."""
    if shards.size == 1:
        return config
    budget = config.budget or Budget()
    tracker = MemoryTracker(budget)
    mine = [tracker.limit(place) for place in (network.collator.device, HOST, None)]
    device, host, disk = map(min, zip(*shards.gather(mine), strict=True))
    budget = replace(budget, device=device, host=host, disk=disk)
    return replace(config, budget=budget, progress=config.progress and shards.rank == 0)


def _is_sharded(weight: Tensor) -> bool:
    """Whether the first FSDP or DeepSpeed has divided `weight` among the processes."""
    return type(weight).__name__ == "FlatParameter" or hasattr(weight, "ds_id")
