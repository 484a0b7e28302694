"""An operator's attributes: what it declares, and the plain values that one use of it has."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from firesteel.errors import LimitError, OptionError

MAX_ELEMENTS = 4096
"""Of one attribute. They become code, so more belong in an input."""
_KINDS = {bool: "a boolean", int: "an integer", float: "a number", str: "a text", tuple: "a list"}
_RESERVED = ("workspace", "out", "stream")


def declared(title: str, given: Any) -> dict[str, Any]:
    """Each attribute's default, or its type if it has none."""
    if not isinstance(given, Mapping):
        raise OptionError(f"{title}: `attributes` maps each name to a default or a type")
    found = {}
    for name, default in given.items():
        if not isinstance(name, str) or name in _RESERVED:
            raise OptionError(f"{title}: an attribute cannot be named {name!r}")
        if isinstance(default, type):
            found[name] = tuple if default is list else default
            if found[name] not in _KINDS:
                kinds = "bool, int, float, str or list"
                raise OptionError(f"{title}: the type of attribute {name!r} must be {kinds}")
        else:
            found[name] = _plain(f"{title}: attribute {name!r}", default)
    return found


def complete(
    title: str, declaration: Mapping[str, Any], given: Mapping[str, Any]
) -> dict[str, Any]:
    """All the attributes, in the declared order and of the declared types."""
    for name in given.keys() - declaration.keys():
        known = ", ".join(map(repr, declaration)) or "none"
        raise OptionError(f"{title} has no attribute {name!r}. Its `attributes` are: {known}")
    found = {}
    for name, default in declaration.items():
        what, is_required = f"{title}: attribute {name!r}", isinstance(default, type)
        if is_required and name not in given:
            raise OptionError(f"{what} has no default, and is not given")
        value = _plain(what, given.get(name, default))
        kind = default if is_required else type(default)
        found[name] = value if default is None else _as_kind(what, value, kind)
    return found


def _as_kind(what: str, value: Any, kind: type) -> Any:
    """Numbers convert where nothing is lost: ONNX has no booleans, and may have 2.0 for 2."""
    if type(value) is kind:
        return value
    if isinstance(value, int | float) and kind in (bool, int, float):
        if kind is float or (np.isfinite(value) and kind(value) == value):
            return kind(value)
    raise OptionError(f"{what} must be {_KINDS[kind]}, not {value!r}")


def _plain(what: str, value: Any) -> Any:
    if isinstance(value, np.ndarray | list | tuple):
        count = value.size if isinstance(value, np.ndarray) else len(value)
        if count > MAX_ELEMENTS:
            raise LimitError(f"{what} has over {MAX_ELEMENTS} elements. Pass it as an input")
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return tuple(_plain(what, item) for item in value)
    if type(value) is int and not -(2**63) <= value < 2**63:
        raise OptionError(f"{what} does not fit in 64 bits")
    if value is None or isinstance(value, int | float | str):
        return value
    raise OptionError(f"{what} must be a number, a text or a list of those, not {value!r}")
