"""Errors, warnings and notes, each as one message that names flags, not Python arguments."""

import contextlib
import logging
import re
import sys
import warnings
from collections.abc import Iterator

from intervene.errors import InterveneError

_FLAGS = {
    r"map it with columns=\{'source_(.*?)': NAME\}": r"name it with --source-column \1=NAME",
    r"map it with columns=\{'base_label': NAME\}": "name it with --base-label-column",
    r"map it with columns=\{'(\w+)': NAME\}": r"name it with --\1-column",
    r"(use|Use) (across|measure)='(\w+)'": r"\1 --\2 \3",
    r"with a longer substring, a compiled .*": "with a longer text.",
    r" For two rows, use a list\.": "",
    r"Choose another out=": "Choose another --out",
    r"layer= must be": "--layers must be",
    r"^(ranks|layers|isolation) (has|must|needs)": r"--\1 \2",
    r"Use iv\.Site\.module\(path\); model\.sites\(inputs\) lists the paths\..*": (
        "`intervene sites` lists the components. Other modules need the Python library."
    ),
}


def say(text: str) -> None:
    """Write to the standard error, above any progress bar."""
    from tqdm import tqdm

    tqdm.write(text, file=sys.stderr)


def explain(error: Exception) -> str:
    """What went wrong, in one line."""
    text = " ".join(line.strip() for line in str(error).splitlines() if line.strip())
    if isinstance(error, InterveneError):
        return _with_flags(text)
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    if isinstance(error, MemoryError) or "out of memory" in text:
        return "Memory ran out. Use --dtype bfloat16, a lower --batch-size or --device auto."
    return f"{type(error).__name__}: {text} (--traceback shows where)"


def _with_flags(text: str) -> str:
    for pattern, flag in _FLAGS.items():
        text = re.sub(pattern, flag, text)
    return text


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"warning: {record.getMessage()}")


@contextlib.contextmanager
def one_line_each() -> Iterator[None]:
    """Show each distinct warning once, without its source line."""
    seen: set[str] = set()

    def show(message: Warning | str, *_: object, **__: object) -> None:
        if (text := " ".join(str(message).split())) not in seen:
            seen.add(text)
            say(f"warning: {_with_flags(text)}")

    logger, handler = logging.getLogger("intervene"), _Handler(logging.WARNING)
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show
            yield
    finally:
        logger.removeHandler(handler)
