"""Clocks, peak memory, and what one contender took on one job."""

import contextlib
import resource
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import psutil
import torch

from benchmarks.jobs import Cell


@dataclass(frozen=True)
class Timing:
    """What one contender took.

    Attributes:
        is_scaled: Whether some steps were timed, and `seconds` is scaled up from those.
        values: For each cell, the first seed's losses, or a grid's values from the last token.
        odds: For each cell, the mean log-odds on the test examples, if the job has any.
        fallbacks: What the library logged about shortcuts that it left out.
        note: How this differs from what the other contenders did, if it does.
    """

    seconds: float
    is_scaled: bool
    values: dict[Cell, list[float]]
    odds: dict[Cell, float] = field(default_factory=dict)
    fallbacks: tuple[str, ...] = ()
    note: str = ""
    gigabytes: float = field(default_factory=lambda: peak_memory() / 1e9)


def peak_memory() -> int:
    """The most bytes that this process has held: on its GPU, if it has used one."""
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def now() -> float:
    """The time, once the device has caught up."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


@contextlib.contextmanager
def watching_memory() -> Iterator[list[int]]:
    """Gives a list that gets the process's resident bytes, every few milliseconds."""
    samples, done, process = list[int](), threading.Event(), psutil.Process()

    def watch() -> None:
        while not done.wait(0.005):
            samples.append(process.memory_info().rss)

    threading.Thread(target=watch).start()
    try:
        yield samples
    finally:
        done.set()
