"""How much main memory is free, within the limit of a container or a cluster job."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

_MEMBERSHIP = Path("/proc/self/cgroup")
_MOUNT = Path("/sys/fs/cgroup")
# Each names the file of the limit, that of the usage, and the statistic of droppable file cache.
_VERSION_1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
_VERSION_2 = ("memory.max", "memory.current", "inactive_file")


def free_memory() -> int:
    """The bytes that this process can still take. psutil knows those of the machine alone."""
    return max(0, min([psutil.virtual_memory().available, *_room_in_control_groups()]))


def _room_in_control_groups() -> Iterator[int]:
    """What each Linux cgroup that holds this process has left. SLURM limits an ancestor."""
    if not _MEMBERSHIP.exists():
        return
    for line in _MEMBERSHIP.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        limit, usage, droppable = _VERSION_1 if controllers else _VERSION_2
        group = Path(path.lstrip("/"))
        for ancestor in (group, *group.parents):
            folder = _MOUNT / controllers / ancestor
            # A container sees only some of the folders, and a group with no limit has "max".
            with contextlib.suppress(OSError, ValueError):
                room = int((folder / limit).read_text()) - int((folder / usage).read_text())
                yield room + _statistic(folder, droppable)


def _statistic(folder: Path, name: str) -> int:
    file = folder / "memory.stat"
    lines = file.read_text().splitlines() if file.exists() else []
    statistics = dict(line.split() for line in lines)
    return int(statistics.get(name, 0))
