"""A network as text, with a line for each layer."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from firesteel.errors import Error
from firesteel.network.model import Model, bodies
from firesteel.network.recorder import Recorder
from firesteel.printing import printable

_SHOWN_ELEMENTS = 6
_LONGEST_ATTRIBUTE = 60


def plain(name: str | None) -> str:
    """Any text on one line, with nothing that a terminal or a parser would act on."""
    return printable(name or "")


def type_of(model: Model, value: ir.Value) -> str:
    """A tensor in a branch that no run can take may have no type."""
    try:
        item = model.item(value)
    except Error:
        return "?"
    return plain(repr(item)) if hasattr(item, "dtype") else type(item).__name__.lower()


def contents(model: Model, value: ir.Value) -> str:
    """A constant's numbers if they are few, and else its name and type."""
    data = getattr(model.item(value), "data", None)
    if data is None or data.size > _SHOWN_ELEMENTS:
        return f"{plain(value.name)}: {type_of(model, value)}"
    return _setting(data)


def _setting(value: Any) -> str:
    text = np.array2string(value, separator=", ") if isinstance(value, np.ndarray) else repr(value)
    text = plain(" ".join(text.split()))
    return text if len(text) <= _LONGEST_ATTRIBUTE else f"{text[:_LONGEST_ATTRIBUTE]}…"


def listing(recorder: Recorder) -> str:
    model = recorder.model
    live = set(model.layers)

    def declared(values: Any) -> str:
        return ", ".join(f"{plain(x.name)}: {type_of(model, x)}" for x in values if x.name)

    def operand(value: ir.Value) -> str:
        return contents(model, value) if value.is_initializer() else plain(value.name)

    def lines(title: str, graph: ir.Graph) -> Iterator[str]:
        yield f"{title}({declared(graph.inputs)}):"
        for node in filter(live.__contains__, graph):
            layer = recorder.layer(node)
            arguments = ["None" if x is None else operand(x.value) for x in layer.inputs]
            arguments += [f"{plain(name)}={_setting(x)}" for name, x in layer.attributes.items()]
            note = "" if layer.name == node.outputs[0].name else f"  # {plain(layer.name)}"
            call = f"{plain(node.op_type)}({', '.join(arguments)})"
            yield f"  {declared(node.outputs)} = {call}{note}"
            for name, attribute in node.attributes.items():
                if any(attribute.value is body for body in bodies(node)):
                    yield from (f"    {line}" for line in lines(plain(name), attribute.value))
        names = model.output_names if graph is model.main else [x.name for x in graph.outputs]
        results = (
            operand(x) if name == x.name else f"{plain(name)}={operand(x)}"
            for name, x in zip(names, graph.outputs, strict=True)
        )
        yield f"  return {', '.join(results)}"

    return "\n".join(lines("network", model.main))
