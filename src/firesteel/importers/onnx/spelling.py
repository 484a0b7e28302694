"""Names and descriptions that are not UTF-8, as old exporters wrote them in a local encoding."""

from collections.abc import Iterator
from typing import Any

import onnx


def in_utf8(model: onnx.ModelProto) -> onnx.ModelProto:
    """Protobuf gives such a string as bytes. In a copy they are escaped, so names stay distinct."""
    if not any(_undecoded(model)):
        return model
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    for message, name in list(_undecoded(copy)):
        if isinstance(value := getattr(message, name), bytes):
            setattr(message, name, _escaped(value))
        else:
            value[:] = list(map(_escaped, value))
    return copy


def _escaped(text: str | bytes) -> str:
    return text if isinstance(text, str) else text.decode(errors="backslashreplace")


def _undecoded(message: Any) -> Iterator[tuple[Any, str]]:
    """Each message and field that holds such a string."""
    if isinstance(message, onnx.TensorProto):  # Listing its fields would copy its data.
        fields = [(message.DESCRIPTOR.fields_by_name["name"], message.name)]
    else:
        fields = message.ListFields()
    for field, value in fields:
        if field.type == field.TYPE_STRING:
            if bytes in map(type, [value] if isinstance(value, str | bytes) else value):
                yield message, field.name
        elif field.message_type:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from _undecoded(child)
