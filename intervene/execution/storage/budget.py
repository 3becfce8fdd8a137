"""How much room a cache may take, and where."""

import math
import os
import shutil
import tempfile
from dataclasses import dataclass
from numbers import Real
from pathlib import Path

import torch
from torch import distributed

from intervene.errors import InputError, InterveneError
from intervene.execution.storage.free_memory import free_memory

HOST = torch.device("cpu")


@dataclass(frozen=True, kw_only=True)
class Budget:
    """The most bytes that cached activations may take in each place, tried in this order.

    Each default is half of what is free there when the job starts, shared among the processes of
    one machine. A container's or a cluster job's memory limit counts. What fits nowhere is
    recomputed at every step.

    Args:
        device: On each accelerator. A model on the CPU starts at `host`.
        host: In main memory.
        disk: In files, which vanish when the job ends, even if it is killed.
        folder: Where those files go. The default is the system's temporary folder.
    """

    device: float | None = None
    host: float | None = None
    disk: float | None = None
    folder: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        for name in ("device", "host", "disk"):
            value = getattr(self, name)
            is_size = isinstance(value, Real) and not isinstance(value, bool) and float(value) >= 0
            if value is not None and not is_size:
                raise InputError(f"{name} must be a number of bytes, such as 2e9, not {value!r}.")
        folder = self.folder
        if folder is None:
            return
        if not isinstance(folder, str | os.PathLike) or not Path(folder).expanduser().is_dir():
            raise InputError(f"folder must be a folder that exists, not {folder!r}.")


class OverBudget(InterveneError):
    """A cache fits nowhere."""


class MemoryTracker:
    """What is left of a budget. A place is a device, or `None` for the disk."""

    def __init__(self, budget: Budget) -> None:
        self.folder = Path(budget.folder or tempfile.gettempdir()).expanduser()
        self.used: dict[torch.device | None, int] = {}
        self._budget = budget
        self._limits: dict[torch.device | None, float] = {}

    def limit(self, place: torch.device | None) -> float:
        """The bytes allowed in `place`."""
        if place not in self._limits:
            limit = self._users_limit(place)
            self._limits[place] = free_bytes(place, self.folder) / 2 if limit is None else limit
        return self._limits[place]

    def has_room(self, place: torch.device | None, size: int) -> bool:
        """Whether `size` more bytes fit in `place`."""
        used = self.used.get(place, 0)
        if _is_main_memory(place) and self._users_limit(place) is None:
            used = sum(taken for device, taken in self.used.items() if _is_main_memory(device))
        return used + size <= self.limit(place)

    def uses_at_most(self, share: float) -> bool:
        """Whether nothing is on disk, and no more than `share` of any other limit is used."""
        sizes = [(place, size) for place, size in self.used.items() if size]
        return all(place is not None and size <= share * self.limit(place) for place, size in sizes)

    def charge(self, place: torch.device | None, size: int) -> None:
        """Count `size` bytes against `place`. A negative size gives them back."""
        self.used[place] = self.used.get(place, 0) + size

    def reserve(self, device: torch.device, size: int) -> torch.device | None:
        """Take `size` bytes in the fastest place that has them, for tensors used on `device`."""
        for place in (device, HOST, None):
            if self.has_room(place, size):
                self.charge(place, size)
                return place
        limits = (self.limit(place) for place in dict.fromkeys((device, HOST, None)))
        raise OverBudget(
            f"its cache is over the budget of {math.fsum(limits) / 1e6:.4g} MB in all places"
        )

    def _users_limit(self, place: torch.device | None) -> float | None:
        if place is None:
            return self._budget.disk
        return self._budget.host if place == HOST else self._budget.device


def free_bytes(place: torch.device | None, folder: Path = Path()) -> float:
    """What this process can still take in `place`. `None` is the disk that has `folder`."""
    if place is not None and place.type == "cuda":
        spare = torch.cuda.memory_reserved(place) - torch.cuda.memory_allocated(place)
        return float(torch.cuda.mem_get_info(place)[0] + spare)
    free = shutil.disk_usage(folder).free if place is None else free_memory()
    if place is not None and place.type == "mps":
        free_on_gpu = torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
        free = min(free, free_on_gpu)
    # With no launcher to say how many processes this machine has, it may have the whole group.
    is_in_group = distributed.is_available() and distributed.is_initialized()
    processes = distributed.get_world_size() if is_in_group else 1
    return free / int(os.environ.get("LOCAL_WORLD_SIZE", processes))


def in_units(size: float) -> str:
    """A number of bytes, for people."""
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def _is_main_memory(place: torch.device | None) -> bool:
    """Apple's GPUs have no memory of their own, so their default is shared with the host's."""
    return place is not None and place.type in ("cpu", "mps")
