"""Arguments and options that several commands take."""

import math
from pathlib import Path
from typing import Annotated

import typer

from firesteel.errors import OptionError

EnginePath = Annotated[Path, typer.Argument(metavar="ENGINE", help="An engine file.")]
ModelPath = Annotated[
    Path,
    typer.Argument(
        metavar="MODEL", help="An .onnx, .pb, .keras, .prototxt or .pt2 file, or a SavedModel."
    ),
]
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        "-i",
        metavar="NAME=VALUE",
        help="A .npy, .npz or ONNX .pb file, a picture, or values such as `16000` or `0,1,0`. "
        "A file alone gives inputs by their names in it, or in order. Repeatable.",
    ),
]
Threads = Annotated[
    int | None,
    typer.Option(metavar="N", help="The most threads for one run. By default, one for each core."),
]
Device = Annotated[
    str | None,
    typer.Option(
        "--device", metavar="DEVICE", help="`cpu`, some cores such as `cpu:0-3`, or `cuda:0`."
    ),
]
Operators = Annotated[
    list[Path] | None,
    typer.Option(
        "--operators",
        metavar="FILE",
        help="A Python file that defines custom operators. It is run. Repeatable.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]
_SIZES = (
    "For inputs that are not given: a free size, `sequence_length=128`, or an input's whole "
    "shape, `x=1,3,48,480`. Repeatable."
)
Sizes = Annotated[list[str] | None, typer.Option("--size", metavar="NAME=SIZE", help=_SIZES)]
# Where no model is read, `--shape` can mean only this.
SizesOrShapes = Annotated[
    list[str] | None, typer.Option("--size", "--shape", metavar="NAME=SIZE", help=_SIZES)
]
Duration = Annotated[float, typer.Option(metavar="SECONDS", help="How long to measure.")]


def check_amount(option: str, amount: float) -> None:
    """Typer's own bounds let NaN and infinity through."""
    if not 0 <= amount < math.inf:
        raise OptionError(f"{option} must be a finite number, 0 or more, not {amount}")
