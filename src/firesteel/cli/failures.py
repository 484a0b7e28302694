"""How a command ends when it cannot go on: one message on stderr, and a status."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from typing import NoReturn

from firesteel.errors import Error
from firesteel.printing import printable

FAILED = 1
# 2 is Typer's, for a command line that it cannot parse.
OUTPUTS_DIFFER = 3
INTERRUPTED, PIPE_CLOSED = 128 + signal.SIGINT, 128 + signal.SIGPIPE

# The library's messages speak of its keywords.
_OPTIONS = {
    "`shapes`": "--shape",
    "`dtypes`": "--dtype",
    "`constants`": "--constant",
    "`inputs`": "--cut-input",
    "`outputs`": "--cut-output",
    "`weights`": "--weights",
    "`signature`": "--signature",
    "`images`": "--image",
    "`build`": "`firesteel build`",
}


def stop(message: str, status: int = FAILED) -> NoReturn:
    print("firesteel:", "\n".join(map(printable, message.split("\n"))), file=sys.stderr)
    sys.exit(status)


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit) as ending:
        # Typer turns Ctrl-C into this status, without a word.
        if getattr(ending, "code", INTERRUPTED) != INTERRUPTED:
            raise
        stop("interrupted", INTERRUPTED)


@contextlib.contextmanager
def reported() -> Iterator[None]:
    """Anything that is not caught here is a bug, and keeps its traceback."""
    try:
        try:
            yield
        finally:
            print(end="", flush=True)
    except Error as error:
        message = str(error)
        for keyword, option in _OPTIONS.items():
            message = message.replace(keyword, option)
        stop(f"{type(error).__name__}: {message}")
    except MemoryError as error:
        stop(f"OutOfMemoryError: {str(error) or 'there is not enough memory'}")
    except OSError as error:
        # Python flushes once more as it exits, which must not fail again.
        sys.stdout = open(os.devnull, "w")  # noqa: PTH123, SIM115
        if isinstance(error, BrokenPipeError):
            stop("the pipe was closed before all was written", PIPE_CLOSED)
        stop(f"FileError: {error}")
