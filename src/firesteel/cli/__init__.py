"""The `firesteel` command. Each subcommand is the function `command` of the module of its name."""

import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from firesteel.cli.failures import interruptible, reported

COMMANDS = (
    "build",
    "run",
    "bench",
    "profile",
    "inspect",
    "compare",
    "tune",
    "export",
    "serve",
    "devices",
)


@interruptible()
@reported()
def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command line, by default this process's, and exit with its status."""
    from firesteel.cli.application import application  # Here, Ctrl-C is already handled.

    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # Or TensorFlow announces oneDNN at any log level. A command only reads models with it.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    app = application()
    # A command does not pay for the imports of the others.
    for name in [name for name in COMMANDS if [name] == arguments[:1]] or COMMANDS:
        command = import_module(f"{__name__}.{name}").command
        # Typer would otherwise end on a closed pipe without a word.
        app.command(name)(reported()(command))
    app(arguments, prog_name="firesteel")
