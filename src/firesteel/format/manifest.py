"""The manifest: all that an engine file says about itself, as JSON."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from firesteel import dtypes, errors
from firesteel.format.image_input import ImageInput
from firesteel.format.pictures import native_names


@dataclass(frozen=True)
class TensorSpec:
    """An input or an output. A free size is a name, or an expression over the inputs' names."""

    name: str
    dtype: dtypes.DType
    shape: tuple[int | str, ...]
    bounds: tuple[tuple[int, int | None], ...]  # The least and the most of each size, if any.

    def __str__(self) -> str:
        return f"{self.dtype.name}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class PictureSpec(TensorSpec):
    """An input that takes pictures. Its shape is that of a batch of them as one tensor."""

    image: ImageInput


@dataclass(frozen=True)
class Processor:
    """What the CPU must be to run a program's native code."""

    architecture: str
    features: tuple[str, ...]


@dataclass(frozen=True)
class Message:
    code: int
    parts: tuple[str | int, ...]  # An integer picks one of the failure record's details.

    def exception(self, details: Sequence[int]) -> errors.Error:
        text = "".join(part if isinstance(part, str) else str(details[part]) for part in self.parts)
        return errors.BY_CODE[self.code](text)


@dataclass(frozen=True)
class Launch:
    kernel: int
    kind: str
    result: str
    layers: tuple[tuple[str, str], ...]  # The name and operator of each source layer.
    is_on_cpu: bool = False  # In a GPU's program: it has no GPU kernel.


@dataclass(frozen=True)
class HostCall:
    name: str
    attributes: str  # JSON
    layer: str
    inputs: tuple[tuple[str, int], ...]  # The type and rank of each.
    outputs: tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class Program:
    """The model, compiled for one target. Its sections are named `<target>/<what>`."""

    target: str
    device: str
    processor: Processor
    kernels: tuple[str, ...]
    blocks: int
    uses_seed: bool
    failures: tuple[Message, ...]
    launches: tuple[Launch, ...]
    host_calls: tuple[HostCall, ...]
    functions: tuple[str, ...] = ()  # The custom operators whose C functions it calls.
    # The number of each output that may be given the very memory of an input, and that input's.
    updates: tuple[tuple[int, int], ...] = ()
    spare_weights: tuple[int, ...] = ()  # The numbers of those that a normal run never reads.


@dataclass(frozen=True)
class Batching:
    """The axis of each input and output along which rows are proved not to affect each other.
    None is for a tensor that has no rows."""

    inputs: tuple[int | None, ...]
    outputs: tuple[int | None, ...]


@dataclass(frozen=True)
class Manifest:
    built_by: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    metadata: dict[str, str]
    programs: tuple[Program, ...]
    batchings: tuple[Batching, ...] = ()
    # For a refittable engine from ONNX: a digest of all in the model that a refit cannot change.
    frozen: str = ""
    pictures: tuple[PictureSpec, ...] = ()

    @property
    def arguments(self) -> tuple[TensorSpec, ...]:
        return arguments(self.inputs, self.pictures)


def arguments(
    inputs: Sequence[TensorSpec], pictures: Sequence[PictureSpec]
) -> tuple[TensorSpec, ...]:
    """The inputs as Python callers give them: one for the three native ones of a picture."""
    own = {spec.name: spec for spec in pictures}
    hidden = {name for picture in own for name in native_names(picture)[1:]}
    return tuple(own.get(spec.name, spec) for spec in inputs if spec.name not in hidden)


def to_json(item: Any) -> Any:
    if dataclasses.is_dataclass(item):
        return {f.name: to_json(getattr(item, f.name)) for f in dataclasses.fields(item)}
    if isinstance(item, tuple):
        return [to_json(part) for part in item]
    return item.name if isinstance(item, dtypes.DType) else item


def from_json(data: dict[str, Any]) -> Manifest:
    def specs(entries: list[dict[str, Any]]) -> tuple[TensorSpec, ...]:
        return tuple(_make(TensorSpec, entry, dtype=dtypes.of(entry["dtype"])) for entry in entries)

    def picture(entry: dict[str, Any]) -> PictureSpec:
        image = _make(ImageInput, entry["image"])
        return _make(PictureSpec, entry, dtype=dtypes.UINT8, image=image)

    def program(entry: dict[str, Any]) -> Program:
        lists = {"failures": Message, "launches": Launch, "host_calls": HostCall}
        parts = {name: tuple(_make(kind, x) for x in entry[name]) for name, kind in lists.items()}
        return _make(Program, entry, processor=_make(Processor, entry["processor"]), **parts)

    return _make(
        Manifest,
        data,
        inputs=specs(data["inputs"]),
        outputs=specs(data["outputs"]),
        programs=tuple(map(program, data["programs"])),
        batchings=tuple(_make(Batching, entry) for entry in data["batchings"]),
        pictures=tuple(map(picture, data.get("pictures", ()))),
    )


def _make(kind: type, entry: dict[str, Any], **converted: Any) -> Any:
    """Fields that a later release has added are passed over."""
    known = {field.name for field in dataclasses.fields(kind)} - converted.keys()
    plain = {name: _frozen(value) for name, value in entry.items() if name in known}
    return kind(**plain, **converted)


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
