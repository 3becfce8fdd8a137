"""Where a command puts the model's weights: on one device, in shards, or offloaded."""

import argparse
import math
import tempfile
from functools import cached_property
from typing import Any

import torch
from torch import nn

from intervene.architectures import Architecture
from intervene.errors import InputError
from intervene.execution.distributed import DistributedContext
from intervene.execution.storage.budget import HOST, free_bytes, in_units

TENSOR, FSDP, OFFLOAD = "tensor", "fsdp", "offload"


class Placement:
    """What `--device` and `--placement` ask for. Raises if that cannot work here.

    Attributes:
        device: The name of this process's device, or `"auto"`.
    """

    def __init__(self, args: argparse.Namespace, processes: DistributedContext) -> None:
        self.kind: str | None = args.placement
        self.device = _checked_device(args.device)
        self._shards = processes.size if self.kind in (TENSOR, FSDP) else 1
        if self.kind and args.device not in (None, "cpu", "cuda"):
            raise InputError("--placement chooses the devices itself. Leave --device out.")
        if self.kind in (TENSOR, FSDP) and processes.size == 1:
            raise InputError(
                f"--placement {self.kind} divides the model among processes, and there is only "
                "one. Launch it as in: torchrun --nproc-per-node 2 -m intervene ..."
            )
        if self.device == "cuda" and processes.size > 1:
            self.device = f"cuda:{torch.cuda.current_device()}"

    @property
    def is_on_cpu(self) -> bool:
        """Whether the model runs on the CPU."""
        return self.device == "cpu" or (self.device == "auto" and not torch.cuda.is_available())

    def require_room(self, net: nn.Module, dtype: torch.dtype) -> None:
        """Raise if the weights of `net`, which has none loaded yet, cannot be placed so."""
        config: Any = getattr(net, "config", None)
        if self.kind == TENSOR and not config.get_text_config().base_model_tp_plan:
            raise InputError(
                f"transformers has no plan for dividing the layers of a {config.model_type}. "
                "Use --placement fsdp."
            )
        is_quantised = getattr(config, "quantization_config", None) is not None
        if self.kind == OFFLOAD or self.device == "auto" or is_quantised:
            return
        whole = sum(weight.numel() for weight in net.parameters()) * dtype.itemsize
        free = free_bytes(torch.device(self.device))
        if whole / self._shards <= free:
            return
        ways = [f"--placement {OFFLOAD}"]
        if dtype.itemsize > 2 and whole / self._shards / 2 <= free:
            ways.insert(0, "--dtype bfloat16")
        if not self.is_on_cpu:
            ways.append(f"--placement {TENSOR} on at least {math.ceil(whole / free)} such devices")
        raise InputError(
            f"The weights need {in_units(whole / self._shards)} on {self.device}, and "
            f"{in_units(free)} is free. Use {', or '.join(ways)}."
        )

    def loading_options(self) -> dict[str, Any]:
        """Those for `from_pretrained`."""
        if self.kind == TENSOR:
            return tensor_parallel_options()
        if self.kind == FSDP:  # each block goes to the device once it is sharded
            return {"device_map": "cpu"}
        if self.kind != OFFLOAD:
            return {"device_map": self.device}
        # The other half of each device is left for the cache and the steps.
        room: dict[int | str, int] = {"cpu": int(free_bytes(HOST) / 2)}
        if not self.is_on_cpu:
            card = torch.cuda.current_device()
            room[card] = int(free_bytes(torch.device("cuda", card)) / 2)
        return {"device_map": "auto", "max_memory": room, "offload_folder": self._offloaded.name}

    def shard(self, net: nn.Module) -> None:
        """Divide a loaded model by FSDP2, if that is asked for."""
        if self.kind != FSDP:
            return
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(torch.device(self.device).type, (self._shards,))
        for module in (*Architecture(net).blocks, net):
            fully_shard(module, mesh=mesh)

    @cached_property
    def _offloaded(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="intervene-offloaded-")


def tensor_parallel_options() -> dict[str, Any]:
    """Those for `from_pretrained`. Older releases of transformers take the plan by itself."""
    from transformers.distributed.configuration_utils import DistributedConfig

    if hasattr(DistributedConfig, "tp_plan"):
        return {"distributed_config": DistributedConfig(tp_plan="auto")}
    return {"tp_plan": "auto"}


def _checked_device(name: str | None) -> str:
    if name is None:
        return "cuda" if torch.cuda.is_available() else "cpu"
    if name != "auto":
        try:
            torch.zeros(1, device=name).cpu()
        except (RuntimeError, AssertionError, ImportError) as error:
            cause = str(error).splitlines()[0].split(". ")[0]
            raise InputError(f"--device {name} cannot be used here: {cause}.") from error
    return name
