"""What tf2onnx leaves undone."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from tf2onnx import utils

# Each has an ONNX operator on the input, and then one on that result. "1" is the number.
SPELLED_OUT = {
    "Erfc": (("Erf", "x"), ("Sub", "1", "x")),  # Keras's GELU.
    "Expm1": (("Exp", "x"), ("Sub", "x", "1")),
    "Log1p": (("Add", "x", "1"), ("Log", "x")),
    "Inv": (("Identity", "x"), ("Reciprocal", "x")),
    "PreventGradient": (("Identity", "x"), ("Identity", "x")),
    "Snapshot": (("Identity", "x"), ("Identity", "x")),
}
_NEVER_INLINE = ("_XlaMustCompile", "_noinline")


def spell_out(graph: Any, nodes: list[Any]) -> list[Any]:
    """A rewriter for tf2onnx, of operators that it has no rule for."""
    for node in [each for each in nodes if each.type in SPELLED_OUT]:
        (x,), (result,) = node.input, node.output
        dtype, shape = graph.get_dtype(result), graph.get_shape(result)
        one = np.ones((), utils.map_onnx_to_numpy_type(dtype))
        operands = {"x": x, "1": graph.make_const(utils.make_name("one"), one).output[0]}
        graph.remove_node(node.name)
        typed = {"dtypes": [dtype], "shapes": [shape]}
        namings = [{"op_name_scope": node.name}, {"name": node.name, "outputs": [result]}]
        for (kind, *inputs), naming in zip(SPELLED_OUT[node.type], namings, strict=True):
            made = graph.make_node(kind, [operands[key] for key in inputs], **typed, **naming)
            operands["x"] = made.output[0]
    return graph.get_nodes()


def allow_inlining(graph: Any) -> None:
    """Keras marks each grouped convolution as a function for XLA, which then stays a call."""
    functions = graph.library.function
    for owner in (*graph.node, *functions, *(node for each in functions for node in each.node_def)):
        for name in _NEVER_INLINE:
            owner.attr.pop(name, None)


def convolution_names(graph: Any) -> dict[str, str]:
    """By their filters. tf2onnx's optimizer loses the name of one that it adds a bias to."""
    return {x.input[1]: x.name for x in graph.get_nodes() if x.type in ("Conv", "ConvTranspose")}


def restore_names(model: onnx.ModelProto, names: Mapping[str, str]) -> None:
    taken = {node.name for node in model.graph.node}
    for node in model.graph.node:
        if re.fullmatch(r"Conv(Transpose)?__\d+", node.name):
            if (name := names.get(node.input[1], node.name)) not in taken:
                node.name = name
                taken.add(name)
