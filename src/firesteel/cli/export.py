"""`firesteel export`."""

from pathlib import Path
from typing import Annotated

import typer

from firesteel import export
from firesteel.cli import operators, options, terminal


def command(
    path: options.EnginePath,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FOLDER", help="Where to write the files.")
    ],
    name: Annotated[
        str, typer.Option("--name", metavar="NAME", help="For libNAME.so, NAME.h and NAME_model.")
    ] = "model",
    as_object: Annotated[
        bool, typer.Option("--object", help="Write an object file, and not a shared library.")
    ] = False,
    architecture: Annotated[
        str | None, typer.Option(metavar="NAME", help="x86_64 or aarch64, if the engine has both.")
    ] = None,
    compiler: Annotated[
        str | None,
        typer.Option(metavar="COMMAND", help="The C compiler. By default $CC, cc or a cross gcc."),
    ] = None,
    operator_files: options.Operators = None,
) -> None:
    """Write an engine as a library for C and C++, which needs no Python."""
    files = export.to_c(
        path,
        output,
        name=name,
        shared=not as_object,
        architecture=architecture,
        compiler=compiler,
        operators=operators.load(operator_files),
    )
    terminal.show_table([(file, terminal.byte_text(file.stat().st_size)) for file in files], "<>")
