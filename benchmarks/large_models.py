"""ONNX models of any size, each of which grows in one way."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

WIDTH = 16


@dataclass
class Draft:
    """A float32 model, one node at a time."""

    graph: onnx.GraphProto = field(default_factory=lambda: onnx.GraphProto(name="model"))
    random: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def input(self, *shape: int | str) -> str:
        name = f"x{len(self.graph.input)}"
        self.graph.input.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
        return name

    def constant(self, data: Any) -> str:
        name = f"w{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(data), name))
        return name

    def weight(self, *shape: int, fan_in: int = WIDTH) -> str:
        return self.constant((self.random.random(shape, np.float32) - 0.5) * (12 / fan_in) ** 0.5)

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"t{len(self.graph.node)}"
        self.graph.node.append(helper.make_node(operator, inputs, [name], **attributes))
        return name

    def dense(self, x: str, inputs: int, outputs: int) -> str:
        """Three nodes."""
        product = self.node("MatMul", x, self.weight(inputs, outputs, fan_in=inputs))
        return self.node("Tanh", self.node("Add", product, self.weight(outputs)))

    def model(self, *outputs: str) -> onnx.ModelProto:
        self.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        opsets = [helper.make_opsetid("", 21)]
        return helper.make_model(self.graph, ir_version=10, opset_imports=opsets)


def chain(nodes: int) -> onnx.ModelProto:
    """Elementwise nodes in a row."""
    draft = Draft()
    x = draft.input("batch", WIDTH)
    for _ in range(nodes // 2):
        x = draft.node("Abs", draft.node("Sub", x, draft.weight(WIDTH)))
    return draft.model(x)


def layers(nodes: int) -> onnx.ModelProto:
    """Small dense layers in a row, each with weights of its own."""
    return _dense([WIDTH] * (nodes // 3 + 1))


def distinct(count: int) -> onnx.ModelProto:
    """Dense layers of which no two can share a kernel."""
    return _dense(range(WIDTH, WIDTH + count + 1))


def wide(megabytes: int) -> onnx.ModelProto:
    """Four square dense layers."""
    return _dense([int((megabytes * 1e6 / 16) ** 0.5)] * 5)


def _dense(widths: Sequence[int]) -> onnx.ModelProto:
    draft = Draft()
    x = draft.input("batch", widths[0])
    for inputs, outputs in pairwise(widths):
        x = draft.dense(x, inputs, outputs)
    return draft.model(x)


def fan(nodes: int) -> onnx.ModelProto:
    """Dense layers side by side, which one node concatenates."""
    draft = Draft()
    x = draft.input("batch", WIDTH)
    parts = [draft.dense(x, WIDTH, WIDTH) for _ in range(nodes // 3)]
    return draft.model(draft.node("Concat", *parts, axis=1))


def unrolled(nodes: int) -> onnx.ModelProto:
    """A recurrent cell written out for each step, which reads its own slice of the input."""
    draft, steps = Draft(), nodes // 5
    x, w = draft.input("batch", steps, WIDTH), draft.weight(WIDTH, WIDTH)
    state, axis, states = draft.input("batch", WIDTH), draft.constant([1]), []
    for step in range(steps):
        given = draft.node("Gather", x, draft.constant(step), axis=1)
        state = draft.node("Tanh", draft.node("Add", draft.node("MatMul", state, w), given))
        states.append(draft.node("Unsqueeze", state, axis))
    return draft.model(draft.node("Concat", *states, axis=1))


def ends(count: int) -> onnx.ModelProto:
    """So many inputs, and as many outputs."""
    draft = Draft()
    inputs = [draft.input("batch", WIDTH) for _ in range(count)]
    return draft.model(*(draft.dense(x, WIDTH, WIDTH) for x in inputs))


def features(count: int) -> onnx.ModelProto:
    """The sum of so many inputs, whose batch sizes the model does not say are equal."""
    draft = Draft()
    return draft.model(draft.node("Sum", *(draft.input("?", WIDTH) for _ in range(count))))


def branches(count: int) -> onnx.ModelProto:
    """So many `If` nodes in a row, each of which looks at the data."""
    draft = Draft()
    x, zero = draft.input("batch", WIDTH), draft.constant(np.float32(0))
    for n in range(count):
        sides = {
            f"{side}_branch": helper.make_graph(
                [helper.make_node(operator, [x], [f"{side}{n}"])],
                side,
                [],
                [onnx.ValueInfoProto(name=f"{side}{n}")],
            )
            for side, operator in (("then", "Neg"), ("else", "Abs"))
        }
        condition = draft.node("Greater", draft.node("ReduceMax", x, keepdims=0), zero)
        x = draft.node("If", condition, **sides)
    return draft.model(x)


def attention(length: int) -> onnx.ModelProto:
    """Causal attention over a sequence of fixed length, with the mask as exporters write it."""
    draft = Draft()
    x = draft.input(1, 4, length, 64)
    lowest = numpy_helper.from_array(np.float32([-np.inf]))
    full = draft.node("ConstantOfShape", draft.constant([length, length]), value=lowest)
    scores = draft.node("MatMul", x, draft.node("Transpose", x, perm=[0, 1, 3, 2]))
    masked = draft.node("Add", scores, draft.node("Trilu", full, draft.constant(1)))
    return draft.model(draft.node("MatMul", draft.node("Softmax", masked), x))


def convolutions(megabytes: int, channels: int = 512) -> onnx.ModelProto:
    """3×3 convolutions with batch normalization, as in the middle of a UNet."""
    draft = Draft()
    x = draft.input(1, channels, 32, 32)
    for _ in range(max(round(megabytes * 1e6 / (36 * channels**2)), 1)):
        w = draft.weight(channels, channels, 3, 3, fan_in=9 * channels)
        statistics = [draft.constant(1 + draft.random.random(channels, np.float32)) for _ in "sbmv"]
        x = draft.node("BatchNormalization", draft.node("Conv", x, w, pads=[1] * 4), *statistics)
        x = draft.node("Relu", x)
    return draft.model(x)
