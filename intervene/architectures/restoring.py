"""Putting back a model's flags after blocks that may overlap, as those of two threads do."""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)


class Restorer(Generic[Key]):
    """The open blocks that have changed one kind of flag."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._open: dict[object, dict[Key, bool]] = {}  # in the order of opening

    @contextlib.contextmanager
    def saving(
        self, read: Callable[[], dict[Key, bool]], restore: Callable[[dict[Key, bool]], None]
    ) -> Iterator[None]:
        """Save the flags that `read` gives, and pass them to `restore` after the block.

        A flag that a later block still depends on is left for that block to restore.
        """
        block = object()
        with self._lock:
            self._open[block] = read()
        try:
            yield
        finally:
            with self._lock:
                blocks = list(self._open)
                later_blocks = blocks[blocks.index(block) + 1 :]
                saved = self._open.pop(block)
                for later_block in later_blocks:
                    later_flags = self._open[later_block]
                    for key in saved.keys() & later_flags.keys():
                        later_flags[key] = saved.pop(key)
                restore(saved)
