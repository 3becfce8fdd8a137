"""Warnings that point at the user's own line."""

import inspect
import warnings


def warn(message: str) -> None:
    """Warn, and name the nearest caller outside this package as the cause."""
    package = __name__.partition(".")[0]
    frame, level = inspect.currentframe(), 1
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module.partition(".")[0] not in (package, "contextlib"):
            break
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
