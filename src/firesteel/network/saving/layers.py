"""A hand-made layer as ONNX nodes: its own operator if ONNX has it, or else its primitives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from firesteel import dtypes, ops
from firesteel.calling import GraphOperator
from firesteel.graph import Value, builder, folding, prune
from firesteel.network.calls import Call
from firesteel.network.saving import primitives
from firesteel.network.saving.primitives import window_attributes
from firesteel.network.saving.writer import Writer
from firesteel.ops.layers import sliding

Form = Callable[..., tuple[Any, ...] | None]
"""From a call's arguments to an ONNX node's type, inputs and attributes, or None if none fits."""


def _softmax(kind: str) -> Form:
    return lambda x, axes: (kind, [x], {"axis": axes}) if isinstance(axes, int) else None


def _mean(x: Value, axes: Any, keepdims: bool) -> tuple[Any, ...] | None:
    listed = np.array(range(x.rank) if axes is None else axes, np.int64).reshape(-1)
    return (
        ("ReduceMean", [x, ops.constant(listed)], {"keepdims": int(keepdims)})
        if len(listed)
        else None
    )


def _convolution(kind: str) -> Form:
    def form(x: Value, weight: Value, bias: Value | None, groups: int, **steps: Any) -> Any:
        attributes = window_attributes(sliding(x, weight.shape[2:], **steps))
        fits = min(attributes["pads"]) >= 0
        return (kind, [x, weight, bias], {**attributes, "group": groups}) if fits else None

    return form


def _pool(kind: str) -> Form:
    def form(x: Value, size: Any, stride: Any, padding: Any) -> Any:
        windows = sliding(x, size, stride, padding)
        attributes = window_attributes(windows)
        del attributes["dilations"]
        fits = all(0 <= pad < w.size for w in windows for pad in (int(w.before), int(w.after)))
        return (kind, [x], attributes) if fits else None

    return form


def _gather(x: Value, indices: Value, axis: int) -> tuple[Any, ...] | None:
    fits = indices.dtype in (dtypes.INT32, dtypes.INT64)
    return ("Gather", [x, indices], {"axis": int(axis)}) if fits else None


# For a float32 or float16 first operand. Any other layer is still right as primitives.
_FORMS: dict[GraphOperator[..., Any], Form] = {
    ops.relu: lambda x: ("Relu", [x], {}),
    ops.sigmoid: lambda x: ("Sigmoid", [x], {}),
    ops.softmax: _softmax("Softmax"),
    ops.log_softmax: _softmax("LogSoftmax"),
    ops.mean: _mean,
    ops.gather: _gather,
    ops.convolution: _convolution("Conv"),
    ops.transposed_convolution: _convolution("ConvTranspose"),
    ops.max_pool: _pool("MaxPool"),
    ops.average_pool: _pool("AveragePool"),
    ops.batch_norm: lambda epsilon, **tensors: (
        "BatchNormalization",
        list(tensors.values()),
        {"epsilon": float(epsilon)},
    ),
}


def write(writer: Writer, call: Call, operands: Sequence[Value]) -> list[str]:
    """The tensors of its results. Its primitives go to the graph being built, which is empty."""
    if (form := _FORMS.get(call.operator)) and call.operands:
        if operands[0].dtype in (dtypes.FLOAT32, dtypes.FLOAT16):
            if node := form(**call.by_name(operands)):
                kind, tensors, attributes = node
                names = [primitives.tensor(writer, x) for x in tensors if x is not None]
                return [writer.add(kind, *names, **attributes)]
    graph = builder.current().graph
    graph.outputs, _ = call.emit(operands)
    return primitives.write(writer, prune(graph))


def operand(writer: Writer, name: str, value: Value) -> Value:
    """Weights stay tensors of their own. Only what may be a size or an axis is looked into."""
    new = Value(value.dtype, value.shape, data=value.data if folding.fits_table(value) else None)
    writer.known[new] = name
    return new
