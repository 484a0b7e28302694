"""What there is to say about an engine or a model, as text."""

import stat
from collections.abc import Iterable, Sequence
from pathlib import Path

from firesteel.cli import images, terminal
from firesteel.errors import FileError
from firesteel.format import container
from firesteel.format.manifest import PictureSpec, TensorSpec


def is_engine(path: Path) -> bool:
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # A pipe cannot give its first bytes twice.
            return False
        with path.open("rb") as file:
            return file.read(len(container.MAGIC)) == container.MAGIC
    except OSError as error:
        raise FileError(f"cannot read {str(path)!r}: {error.strerror}") from error


def show_tensors(inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> None:
    for title, specs in (("Inputs", inputs), ("Outputs", outputs)):
        terminal.show_section(title, [(spec.name, _type(spec), _bounds(spec)) for spec in specs])
    if pictures := [spec for spec in inputs if isinstance(spec, PictureSpec)]:
        terminal.show_section("Pictures", [(x.name, images.spelled(x.image)) for x in pictures])


def _type(spec: TensorSpec) -> str:
    return f"{spec.dtype.name}[{', '.join(map(_size, spec.shape))}]"


def _size(size: int | str) -> str:
    """A size that takes a page to spell, as a detector's output height does, says nothing."""
    return str(size) if len(str(size)) <= 60 else "?"


def _bounds(spec: TensorSpec) -> str:
    rules = []
    for axis, (size, (low, high)) in enumerate(zip(spec.shape, spec.bounds, strict=True)):
        if isinstance(size, str) and (low or high is not None):
            name = f"axis {axis}" if _size(size) == "?" else size
            rules.append(f"{name} >= {low}" if high is None else f"{low} <= {name} <= {high}")
    return ", ".join(dict.fromkeys(rules))


def host_layers(image: container.Image) -> list[str]:
    calls = (call for program in image.manifest.programs for call in program.host_calls)
    return list(dict.fromkeys(call.layer for call in calls))


def show_host_layers(layers: Sequence[str]) -> None:
    title = "Host operators, which run in Python" if layers else "Host operators"
    terminal.show_section(title, [(layer,) for layer in layers])


def cpu_layers(image: container.Image) -> list[str]:
    """Those that a GPU's program runs as compiled CPU code."""
    launches = (x for program in image.manifest.programs for x in program.launches if x.is_on_cpu)
    layers = (layer for launch in launches for layer in launch.layers)
    return list(dict.fromkeys(f"{name} ({kind})" if name else kind for name, kind in layers))


def show_cpu_layers(image: container.Image) -> None:
    if layers := cpu_layers(image):
        terminal.show_section("On the CPU, as they have no GPU kernel", [(x,) for x in layers])


def layer_names(layers: Iterable[Sequence[str]]) -> str:
    """For a launch's pairs of a name and an operator."""
    return ", ".join(name or operator for name, operator in layers)


def brief(text: str, length: int = 60) -> str:
    return text if len(text) <= length else f"{text[: length - 3]}..."
