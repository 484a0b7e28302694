"""Primitives as ONNX nodes. Guards and checks are left to the runtime that reads the file."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx
from onnx import helper

from firesteel import dtypes, symbolic
from firesteel.errors import UnsupportedError
from firesteel.format.operators import listed
from firesteel.graph import Graph, Node, Value, builder, building
from firesteel.graph.control import Bind, Guard, If, Loop
from firesteel.graph.custom import Custom
from firesteel.graph.primitives import (
    Check,
    Concat,
    Gather,
    Iota,
    Map,
    Pad,
    Reduce,
    Scatter,
    Table,
    View,
)
from firesteel.graph.products import Conv, MatMul, Window
from firesteel.graph.serial import Scan, Sort
from firesteel.network.saving import functions, views
from firesteel.network.saving.writer import Writer, value_info
from firesteel.symbolic import Shape

_REDUCTIONS = {"add": "ReduceSum", "mul": "ReduceProd", "min": "ReduceMin", "max": "ReduceMax"}
# These are written when something reads them, which may not need their full shape.
_ON_DEMAND = (View, Iota, Table)


def write(writer: Writer, graph: Graph) -> list[str]:
    """Add the nodes of a graph whose inputs the writer knows, and return its outputs."""
    for node in graph.nodes:
        if not isinstance(node.primitive, _ON_DEMAND):
            for value, name in zip(node.outputs, _results(writer, node), strict=False):
                _define(writer, value, name)
    return [tensor(writer, x) for x in graph.outputs]


def _define(writer: Writer, value: Value, name: str) -> str:
    writer.known[value] = name
    writer.declare(name, value)
    return name


def tensor(writer: Writer, value: Value) -> str:
    if value not in writer.known:
        x, shape = _narrow(writer, value)
        writer.known[value] = x if shape == value.shape else writer.expand(x, value.shape)
    return writer.known[value]


def _narrow(writer: Writer, value: Value) -> tuple[str, Shape]:
    """A tensor that broadcasts to the value, and its shape."""
    if value in writer.known:
        return writer.known[value], value.shape
    match value.primitive:
        case View() as view:
            (source,) = value.operands
            return views.narrow_view(writer, view, tensor(writer, source), source.shape)
        case Iota(shape, expression, dtype):
            return writer.cast(writer.grid(expression, shape), dtypes.INT64, dtype), ()
        case Table(shape, entries, dtype):
            x = writer.sizes(entries) if shape else writer.size(entries[0])
            x = writer.reshape(x, shape) if len(shape) > 1 else x
            return writer.cast(x, dtypes.INT64, dtype), shape
    return writer.constant(value.data, value.dtype), value.shape


def _broadcasting(writer: Writer, values: Sequence[Value]) -> list[str]:
    """Tensors that together broadcast to the one shape of these values."""
    names, shapes = zip(*(_narrow(writer, x) for x in values), strict=True)
    shape = values[0].shape
    covered = all(
        any(len(own) >= back and own[-back] == n for own in shapes)
        for back, n in enumerate(reversed(shape), 1)
    )
    return [names[0] if covered else writer.expand(names[0], shape), *names[1:]]


def _offsets(writer: Writer, shape: Shape, indices: Sequence[Value]) -> str:
    offset, *others = _broadcasting(writer, indices)
    for index, extent in zip(others, shape[1:], strict=True):
        offset = writer.add("Add", writer.add("Mul", offset, writer.size(extent)), index)
    return offset


def window_attributes(windows: Sequence[Window]) -> dict[str, Any]:
    return {
        "kernel_shape": [window.size for window in windows],
        "strides": [window.stride for window in windows],
        "dilations": [window.dilation for window in windows],
        "pads": [*(window.before for window in windows), *(window.after for window in windows)],
    }


def _results(writer: Writer, node: Node) -> Sequence[str]:
    primitive, inputs, add = node.primitive, node.inputs, writer.add

    def whole(n: int) -> str:
        return tensor(writer, inputs[n])

    def flat(x: str) -> str:
        return add("Reshape", x, writer.sizes([-1]))

    def wide(n: int) -> str:
        return writer.cast(whole(n), inputs[n].dtype, functions.working_type(inputs[n].dtype))

    def narrowed(x: str) -> list[str]:
        return [writer.cast(x, functions.working_type(inputs[0].dtype), inputs[0].dtype)]

    match primitive:
        case Guard():
            return []
        case Bind(symbol):
            writer.known[symbol] = whole(0)
            return []
        case Check():
            return [whole(0)]
        case Map(function, dtype):
            operands = _broadcasting(writer, inputs)
            return [functions.apply(writer, function, operands, inputs[-1].dtype, dtype)]
        case Pad(before, after):
            return narrowed(add("Pad", wide(0), writer.sizes([*before, *after]), wide(1)))
        case Gather():
            return [add("Gather", flat(whole(0)), _offsets(writer, inputs[0].shape, inputs[1:]))]
        case Scatter(function):
            places = flat(_offsets(writer, inputs[0].shape, inputs[2:]))
            x = add(
                "ScatterElements",
                flat(whole(0)),
                places,
                flat(whole(1)),
                reduction=function or "none",
            )
            return [writer.reshape(x, inputs[0].shape)]
        case Reduce(function, axes):
            return narrowed(add(_REDUCTIONS[function], wide(0), writer.constant(axes), keepdims=0))
        case Concat(axis):
            return [add("Concat", *map(whole, range(len(inputs))), axis=axis)]
        case Scan("add"):
            return narrowed(add("CumSum", wide(0), writer.constant(-1)))
        case Sort(count, descending):
            best = writer.add_all(
                "TopK", 2, wide(0), writer.sizes([count]), largest=int(descending)
            )
            return best[1:]
        case MatMul():
            return narrowed(add("MatMul", wide(0), wide(1)))
        case Conv(windows, groups) if dtypes.is_float(inputs[0].dtype):
            attributes, x = window_attributes(windows), wide(0)
            if primitive.symbols:
                pads, n = attributes.pop("pads"), len(windows)
                x = add("Pad", x, writer.sizes([0, 0, *pads[:n], 0, 0, *pads[n:]]))
            return narrowed(add("Conv", x, wide(1), group=groups, **attributes))
        case If(condition, then, otherwise):
            sides = {"then_branch": _body(writer, then), "else_branch": _body(writer, otherwise)}
            return writer.add_all("If", len(node.outputs), writer.condition(condition), **sides)
        case Loop():
            starts = [writer.size(primitive.limit), writer.constant(True, dtypes.BOOL)]
            starts += map(whole, range(len(inputs)))
            body = _body(writer, primitive.body, primitive)
            return writer.add_all("Loop", len(node.outputs), *starts, body=body)
        case Custom(operator) if operator.ops is None:
            writer.operators = listed([*writer.operators, operator])
            count, given = (
                len(node.outputs) - primitive.has_workspace,
                map(whole, range(len(inputs))),
            )
            settings = {name: x for name, x in primitive.keywords.items() if x not in (None, ())}
            results = writer.add_all(operator.name, count, *given)
            writer.nodes[-1].domain = operator.domain
            writer.nodes[-1].attribute.extend(
                map(helper.make_attribute, settings, settings.values())
            )
            return results
    return _expanded(writer, node)


def _expanded(writer: Writer, node: Node) -> list[str]:
    """A primitive that ONNX lacks, by its definition in terms of the others."""
    if (expand := getattr(node.primitive, "expand", None)) is None:
        kind = type(node.primitive).__name__
        raise UnsupportedError(f"cannot save {writer.layer!r}: ONNX has nothing for its {kind}")
    serial = builder.current().serial
    with building(Graph()) as graph:
        builder.current().serial = serial
        graph.outputs = list(expand(*node.inputs))
    return write(writer, graph)


def _body(writer: Writer, graph: Graph, loop: Loop | None = None) -> onnx.GraphProto:
    with writer.body() as nodes:
        given: list[Value] = []
        if loop is not None:
            given = [Value(dtypes.INT64, ()), Value(dtypes.BOOL, ()), *graph.inputs]
        names = [_define(writer, x, writer.new_name("carried")) for x in given]
        if loop is not None:
            writer.known[loop.trip] = names[0]
        results = list(zip(write(writer, graph), graph.outputs, strict=True))
        if loop is not None:
            results.insert(0, (writer.condition(symbolic.at_least(loop.proceed, 1)), given[1]))
        outputs = [
            value_info(writer.add("Identity", name), x.dtype, x.shape) for name, x in results
        ]
    inputs = [value_info(name, x.dtype, x.shape) for name, x in zip(names, given, strict=True)]
    return helper.make_graph(nodes, writer.new_name("body"), inputs, outputs)
