"""Arguments and options that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

EnginePath = Annotated[Path, typer.Argument(metavar="ENGINE", help="An engine file.")]
ModelPath = Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX file.")]
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        "-i",
        metavar="NAME=VALUE",
        help="A .npy, .npz or ONNX .pb file, or values such as `16000` or `0,1,0`. "
        "A file alone gives inputs by their names in it, or in order. Repeatable.",
    ),
]
Threads = Annotated[
    int | None,
    typer.Option(metavar="N", help="The most threads for one run. By default, one for each core."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]
