"""The errors of one node. Each names the node that is being imported."""

from collections.abc import Collection

from firesteel.errors import ModelError, UnsupportedError
from firesteel.graph import builder


def invalid(message: str) -> Exception:
    """The node breaks ONNX's rules."""
    return builder.failure(ModelError, message).exception()


def unsupported(message: str) -> Exception:
    """The node is valid, but Firesteel lacks this form of it."""
    return builder.failure(UnsupportedError, message).exception()


def choice(value: str, allowed: Collection[str], attribute: str) -> str:
    if value not in allowed:
        raise invalid(f"{attribute} is {value!r}, not one of {', '.join(allowed)}")
    return value
