"""The files that hold an ONNX model's tensors. A model may name only its own.

This imports no ONNX, so a cache can check those files without reading the model.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def tensors(message: Any) -> Iterator[Any]:
    """The external ones of a proto. Any may be: a weight, an attribute, or one in a body."""
    if message.DESCRIPTOR.name == "TensorProto":
        if message.data_location == message.EXTERNAL:
            yield message
    elif message.DESCRIPTOR.name != "ValueInfoProto":
        for field, value in message.ListFields():
            if field.message_type:
                for child in [value] if hasattr(value, "ListFields") else value:
                    yield from tensors(child)


def locations(message: Any) -> set[str]:
    entries = (entry for tensor in tensors(message) for entry in tensor.external_data)
    return {os.fsdecode(entry.value) for entry in entries if entry.key == "location"}


def find(model: Path, location: str | os.PathLike[str]) -> Path | None:
    """The file that a location means, or None if that is outside the model's own storage."""
    if "\0" in (text := os.fsdecode(location)):
        return None
    # In a Hugging Face cache, the model and its data are both links into one folder of blobs.
    folders = (_real(model.parent), _real(model).parent)
    named = Path(os.path.normpath(folders[0] / text))
    real = _real(named)
    is_own = named.is_relative_to(folders[0]) and any(map(real.is_relative_to, folders))
    return real if is_own else None


def _real(path: Path) -> Path:
    """`Path.resolve` raises for a loop of links, or does not, by Python's version."""
    return Path(os.path.realpath(path))
