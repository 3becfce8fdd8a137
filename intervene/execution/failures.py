"""Stopping every process of a job when one fails, with an error that names that one.

A process that meets an error says so in the launcher's store. If all do, they are still in step,
as after a mistake in the input. Otherwise it closes its connections, which ends the others' wait.
"""

import contextlib
import socket
import time
from collections import Counter
from collections.abc import Iterator
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from intervene.errors import ProcessError

_SECONDS_TO_ANSWER = 10.0
_UNUSED_TAG = 2**30
_IS_WATCHED: ContextVar[bool] = ContextVar("intervene_is_watched", default=False)
_ERRORS_SO_FAR: Counter[tuple[int, ...]] = Counter()  # for the ranks of each group
_RESUME = "A job that has out= goes on from its last save, with any number of processes."


@contextlib.contextmanager
def stopping_together(group: Any) -> Iterator[None]:
    """Watch a block that all processes of `group` run. `None` is the default group."""
    if _IS_WATCHED.get():
        yield
        return
    token = _IS_WATCHED.set(True)
    try:
        yield
    except Exception as error:
        roll = _RollCall(group)
        if _is_lost_connection(error):
            raise ProcessError(f"{roll.cause_of_loss()} {_RESUME}") from error
        roll.report(error)
        raise
    finally:
        _IS_WATCHED.reset(token)


def _is_lost_connection(error: Exception) -> bool:
    if isinstance(error, distributed.DistError):
        return True
    return isinstance(error, RuntimeError) and "gloo/transport" in str(error)


class _RollCall:
    """What each process of a group says about one error."""

    def __init__(self, group: Any) -> None:
        ranks = tuple(distributed.get_process_group_ranks(group or distributed.group.WORLD))
        _ERRORS_SO_FAR[ranks] += 1
        self._keys = {rank: f"intervene/{ranks}/{_ERRORS_SO_FAR[ranks]}/{rank}" for rank in ranks}
        self._own_key = self._keys[distributed.get_rank()]
        self._store = distributed.distributed_c10d._get_default_store()

    def report(self, error: Exception) -> None:
        """Tell the others of this process's own error."""
        text = f"on {socket.gethostname()} failed with {type(error).__name__}: {error}"
        with contextlib.suppress(distributed.DistError):
            self._store.set(self._own_key, text[:2000])
            if len(self._answers()) == len(self._keys):
                return
        _close_connections()

    def cause_of_loss(self) -> str:
        """Which process ended the job, and how."""
        _close_connections()
        try:
            self._store.set(self._own_key, "")
            answers = self._answers()
        except distributed.DistError:
            return "Process 0, or the launcher on its machine, was killed or cut off."
        for rank, text in answers.items():
            if text:
                return f"Process {rank} {text.rstrip('.')}."
        silent = [str(rank) for rank in self._keys if rank not in answers]
        if not silent:
            return "The processes lost their connection, though all of them are alive."
        return (
            f"Process {' or '.join(silent)} was killed or cut off, or it ended without making this "
            "call, which every process must make."
        )

    def _answers(self) -> dict[int, str]:
        """Those that come in time. A process that only lost its connection gives an empty one."""
        deadline = time.monotonic() + _SECONDS_TO_ANSWER
        while not self._store.check([*self._keys.values()]) and time.monotonic() < deadline:
            time.sleep(0.02)
        given = {rank: key for rank, key in self._keys.items() if self._store.check([key])}
        return {rank: self._store.get(key).decode() for rank, key in given.items()}


def _close_connections() -> None:
    for group in list(distributed.distributed_c10d._world.pg_map):
        # Gloo ignores `abort`, but closes a group's connections when a wait on one times out.
        if "gloo" in distributed.get_backend(group):
            for peer in set(range(group.size())) - {group.rank()}:
                with contextlib.suppress(RuntimeError):
                    group.recv([torch.zeros(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
        group.abort()
