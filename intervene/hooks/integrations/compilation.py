"""Running compiled code eagerly, since it ignores hooks that are added after it was traced."""

import contextlib
import sys
import threading
from collections.abc import Iterator

import torch

_LOCK = threading.Lock()
# The compiler's stance is process-wide, so the first pass sets it and the last restores it.
_STANCE = contextlib.ExitStack()
_open_passes = 0


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """Switch torch.compile off within the block."""
    global _open_passes
    if "torch._dynamo" not in sys.modules:  # so nothing has been compiled
        yield
        return
    with _LOCK:
        if not _open_passes:
            _STANCE.enter_context(torch.compiler.set_stance("force_eager"))
        _open_passes += 1
    try:
        yield
    finally:
        with _LOCK:
            _open_passes -= 1
            if not _open_passes:
                _STANCE.close()
