"""Running a command in each process of `torchrun`, of which only the first speaks and writes."""

import argparse
import contextlib
import io
from collections.abc import Iterator

from torch import distributed

from intervene.execution.distributed import launched_processes


@contextlib.contextmanager
def in_every_process(args: argparse.Namespace) -> Iterator[None]:
    """Within the block, the other processes print nothing, and all stop if one fails."""
    had_group = distributed.is_initialized()
    processes = launched_processes()
    with contextlib.ExitStack() as stack:
        if not processes.writes:
            args.quiet = True
            stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
            stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        with processes.together():
            yield
            processes.gather(None)  # none ends before the first has written everything
    if not had_group:
        distributed.destroy_process_group()
