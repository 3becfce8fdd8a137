"""The `intervene` command. Nothing heavy is imported until the arguments have been read."""

import argparse
import contextlib
import importlib
import os
import sys
from collections.abc import Sequence

from intervene.cli import arguments, messages


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    args = arguments.parse(sys.argv[1:] if argv is None else argv)
    try:
        with messages.one_line_warnings(), _launched(args):
            importlib.import_module(f"{__name__}.{args.command}").run(args)
    except KeyboardInterrupt:
        can_resume = hasattr(args, "out")
        messages.say("Interrupted. Repeat the command to go on." if can_resume else "Interrupted.")
        return 130
    except BrokenPipeError:  # as when the output goes to `head`
        sys.stdout = None  # so that Python does not try to flush it again
        return 141
    except Exception as error:
        if args.traceback:
            raise
        messages.say(f"error: {messages.explain(error)}")
        return 1
    return 0


def _launched(args: argparse.Namespace) -> contextlib.AbstractContextManager[None]:
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        return contextlib.nullcontext()
    from intervene.cli.launching import in_every_process

    return in_every_process(args)
