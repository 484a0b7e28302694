"""Operators of the standard domain, for other operators that are defined by them."""

import inspect
from collections.abc import Sequence
from typing import Any

from firesteel.graph import Value
from firesteel.importers.onnx import registry
from firesteel.importers.onnx.refusals import unsupported

OPSET = 21


def standard_all(
    name: str, *inputs: Value | None, count: int, version: int = OPSET, **attributes: Any
) -> Sequence[Value]:
    """The first outputs of an operator, as it is in one opset whatever the model's own is."""
    convert = registry.find("", name, version)
    if convert is None:
        raise unsupported(f"it needs the operator {name!r}")
    parameters = inspect.signature(convert).parameters
    reserved = {"opset": version, "outputs": (True,) * count}
    attributes |= {key: value for key, value in reserved.items() if key in parameters}
    results = convert(*inputs, **attributes)
    return [results] if isinstance(results, Value) else results[:count]


def standard(name: str, *inputs: Value | None, **attributes: Any) -> Value:
    return standard_all(name, *inputs, count=1, **attributes)[0]
