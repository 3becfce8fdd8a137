"""Errors, warnings and notes, each as one message that names flags, not Python arguments."""

import contextlib
import logging
import sys
import warnings
from collections.abc import Iterator

from intervene.errors import Argument, InterveneError, PythonOnly


def say(text: str) -> None:
    """Write to the standard error, above any progress bar."""
    from tqdm import tqdm

    tqdm.write(text, file=sys.stderr)


def counted(count: int, noun: str) -> str:
    """A number with its noun, such as "1 row" or "2 rows"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def explain(error: Exception) -> str:
    """What went wrong, in one line."""
    text = "".join(map(_as_flag, error.parts)) if isinstance(error, InterveneError) else str(error)
    text = " ".join(line.strip() for line in text.splitlines() if line.strip())
    if isinstance(error, InterveneError):
        return text
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    if isinstance(error, MemoryError) or "out of memory" in text:
        return "Memory ran out. Use --dtype bfloat16, a lower --batch-size or --placement."
    return f"{type(error).__name__}: {text} (--traceback shows where)"


def _as_flag(part: object) -> str:
    """One part of an error's message, as a user of the commands would write it."""
    if not isinstance(part, Argument):
        return "" if isinstance(part, PythonOnly) else str(part)
    if part.name == "columns" and isinstance(part.value, dict):
        (role,) = part.value
        variable = role.partition("source_")[2]
        if variable:
            return f"--source-column {variable}=NAME"
        return f"--{role.replace('_', '-')}-column"
    flag = "--layers" if part.name == "layer" else f"--{part.name.replace('_', '-')}"
    return flag if part.value is None else f"{flag} {part.value}"


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"warning: {record.getMessage()}")


@contextlib.contextmanager
def one_line_warnings() -> Iterator[None]:
    """Show each distinct warning once, without its source line."""
    seen: set[str] = set()

    def show(message: Warning | str, *_: object, **__: object) -> None:
        text = " ".join(str(message).split())
        if text not in seen:
            seen.add(text)
            say(f"warning: {text}")

    logger = logging.getLogger("intervene")
    handler = _Handler(logging.WARNING)
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show
            yield
    finally:
        logger.removeHandler(handler)
