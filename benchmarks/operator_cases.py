"""The models of one node that `benchmarks.operators` times, each small and large."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx.parser
from onnx import helper, numpy_helper

_RANDOM = np.random.default_rng(0)


@dataclass(frozen=True)
class Fed:
    """An input that is given at run time. Every other is a weight."""

    array: np.ndarray


@dataclass(frozen=True)
class Case:
    name: str
    model: onnx.ModelProto
    inputs: dict[str, np.ndarray]


def weight(*shape: int) -> np.ndarray:
    return _RANDOM.standard_normal(shape, np.float32) / 8


def x(*shape: int) -> Fed:
    return Fed(_RANDOM.standard_normal(shape, np.float32))


def uniform(*shape: int) -> Fed:
    return Fed(_RANDOM.uniform(0.01, 0.99, shape).astype(np.float32))


def whole(below: int, *shape: int, dtype: str = "int64") -> Fed:
    return Fed(_RANDOM.integers(0, below, shape).astype(dtype))


def sizes(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


def case(name: str, *operands: Any, outputs: int = 1, opset: int = 21, **attributes: Any) -> Case:
    """The name's first word is the operator."""
    named = {f"x{n}": operand for n, operand in enumerate(operands) if operand is not None}
    inputs = {key: operand.array for key, operand in named.items() if isinstance(operand, Fed)}
    reads = [f"x{n}" if f"x{n}" in named else "" for n in range(len(operands))]
    results = [f"y{n}" for n in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(name.split()[0], reads, results, **attributes)],
        name,
        [
            helper.make_tensor_value_info(key, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for key, a in inputs.items()
        ],
        [onnx.ValueInfoProto(name=key) for key in results],
        [numpy_helper.from_array(np.asarray(a), k) for k, a in named.items() if k not in inputs],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("ai.onnx.ml", 3)]
    return Case(name, helper.make_model(graph, opset_imports=opsets, ir_version=10), inputs)


def on_matrices(m: int, n: int) -> Iterator[Case]:
    for name in ("Relu", "Sigmoid", "Tanh", "Erf", "Gelu", "Exp", "Softplus", "Sin", "Elu"):
        yield case(name, x(m, n))
    for name in ("Log", "Sqrt", "Asin", "Acos", "Atan", "Tan", "Sinh", "Atanh"):
        yield case(name, uniform(m, n))
    yield case("Gelu by tanh", x(m, n), approximate="tanh")
    yield case("Round", x(m, n))
    yield case("Add", x(m, n), x(m, n))
    yield case("Div by rows", x(m, n), uniform(m, 1))
    yield case(
        "Div of integers",
        whole(10**6, m, n, dtype="int32"),
        Fed(whole(9, m, n, dtype="int32").array + 1),
    )
    yield case("Pow", uniform(m, n), np.float32(1.7))
    yield case("Less", x(m, n), x(m, n))
    yield case("Where", whole(2, m, n, dtype="bool"), x(m, n), x(m, n))
    yield case("Cast to float16", x(m, n), to=onnx.TensorProto.FLOAT16)
    yield case("Cast to int64", x(m, n), to=onnx.TensorProto.INT64)
    for axis, where in ((1, "along rows"), (0, "across rows")):
        yield case(f"ReduceSum {where}", x(m, n), sizes(axis))
        yield case(f"ReduceMax {where}", x(m, n), sizes(axis))
        yield case(f"ArgMax {where}", x(m, n), axis=axis)
        yield case(f"Softmax {where}", x(m, n), axis=axis)
        yield case(f"CumSum {where}", x(m, n), np.int64(axis))
        yield case(f"Gather {where}", x(m, n), whole((m, n)[axis], m // 2), axis=axis)
        yield case(f"Concat {where}", x(m, n), x(m, n), axis=axis)
    yield case("ReduceMean of all", x(m, n))
    yield case("Softmax of long rows", x(4, m * n // 4))
    yield case("Softmax of short rows", x(m * n // 10, 10))
    yield case("LogSoftmax", x(m, n))
    yield case("Hardmax", x(m, n))
    yield case("ReduceLogSumExp", x(m, n), sizes(1))
    yield case("LpNormalization", x(m, n))
    yield case("LayerNormalization", x(m, n), weight(n), weight(n))
    yield case("Transpose", x(m, n))
    yield case("Slice", x(m, n), sizes(1), sizes(n), sizes(1), sizes(2))
    yield case("Split", x(m, n), outputs=2, axis=1, num_outputs=2)
    yield case("Tile", x(m // 4, n // 4), sizes(4, 4))
    yield case("Expand", x(1, n), sizes(m, n))
    yield case("Trilu", x(m, n))
    yield case("OneHot", whole(n, m), sizes(n), np.float32([0, 1]))
    yield case("GatherElements", x(m, n), whole(n, m, n), axis=1)
    yield case("ScatterElements", x(m, n), whole(n, m, n), x(m, n), axis=1, reduction="add")
    yield case("GatherND", x(m, n), whole(m, m * n // 4, 2))
    yield case("ScatterND", x(m, n), Fed(np.arange(0, m, 2)[:, None]), x(m // 2, n))
    yield case("TopK", x(m, n), sizes(5), outputs=2)
    yield case("TopK of all", x(m // 8, n), sizes(n), outputs=2)
    yield case("NonZero", whole(2, m, n, dtype="bool"))
    yield case("Compress", x(m, n), whole(2, m, dtype="bool"), axis=0)
    yield case("Unique", whole(n, m * n // 16), outputs=4)
    yield case("QuantizeLinear", x(m, n), np.float32(0.1), np.uint8(128))
    yield case("DequantizeLinear", whole(256, m, n, dtype="uint8"), np.float32(0.1), np.uint8(128))
    yield case("DynamicQuantizeLinear", x(m, n), outputs=3)
    yield case("MatMul by weights", x(m // 4, n), weight(n, n))
    yield case("MatMul of one row", x(1, n), weight(n, n))
    yield case("MatMul of two inputs", x(m // 4, n), x(n, m // 4))
    yield case("MatMul in batches", x(m // 8, 16, n // 8), x(m // 8, n // 8, 16))
    yield case(
        "MatMulInteger", whole(256, m // 4, n, dtype="uint8"), whole(64, n, n, dtype="int8").array
    )
    yield case("Gemm", x(n, m // 4), weight(n, n), weight(n), transA=1, transB=1)
    yield case("Det", x(m, 4, 4))
    yield case("Einsum", x(8, m // 8, n // 8), x(8, m // 8, n // 8), equation="bid,bjd->bij")
    steps, width = m // 16, n // 4
    for name, gates in (("LSTM", 4), ("GRU", 3)):
        matrices = (weight(1, gates * width, width) / 4 for _ in range(2))
        yield case(name, x(steps, 1, width), *matrices, hidden_size=width)
    yield case("DFT", x(m // 16, n, 1), None, np.int64(1))
    corners = _RANDOM.uniform(0, 100, (1, 2 * m, 2)).astype(np.float32)
    boxes = Fed(np.concatenate([corners, corners + 20], -1))
    yield case(
        "NonMaxSuppression",
        boxes,
        uniform(1, 4, 2 * m),
        sizes(50),
        np.float32([0.5]),
        np.float32([0.3]),
    )


def on_pictures(c: int, side: int) -> Iterator[Case]:
    def picture() -> Fed:
        return x(1, c, side, side)

    same, twice = {"pads": [1] * 4}, np.float32([1, 1, 2, 2])
    yield case("Conv 1x1", picture(), weight(c, c, 1, 1))
    # Planes that lie a power of two apart share their sets of every cache.
    planes = x(1, c // 4, *[1 << side.bit_length()] * 2)
    yield case("Conv 1x1 to many planes", planes, weight(2 * c, c // 4, 1, 1))
    yield case("Conv 3x3", picture(), weight(c, c, 3, 3), **same)
    yield case("Conv strided", picture(), weight(c, c, 3, 3), strides=[2, 2], **same)
    yield case("Conv depthwise", picture(), weight(c, 1, 3, 3), group=c, **same)
    yield case("Conv 1-D", x(1, c, side * side), weight(c, c, 5))
    yield case("Conv 3-D", x(1, c // 4, 8, side // 2, side // 2), weight(c // 4, c // 4, 3, 3, 3))
    yield case("ConvTranspose", picture(), weight(c, c // 2, 4, 4), strides=[2, 2], **same)
    yield case("MaxPool", picture(), kernel_shape=[3, 3], strides=[2, 2], **same)
    yield case("AveragePool", picture(), kernel_shape=[3, 3], **same)
    yield case("MaxPool with indices", picture(), outputs=2, kernel_shape=[2, 2], strides=[2, 2])
    yield case("MaxPool 9x9", picture(), kernel_shape=[9, 9], pads=[4] * 4)
    yield case("AveragePool 2x2", picture(), kernel_shape=[2, 2], strides=[2, 2])
    yield case("GlobalAveragePool", picture())
    yield case("BatchNormalization", picture(), *(abs(weight(c)) for _ in range(4)))
    yield case("InstanceNormalization", picture(), weight(c), weight(c))
    yield case("GroupNormalization", picture(), weight(c), weight(c), num_groups=4)
    yield case("LRN", picture(), size=5)
    for mode in ("nearest", "linear", "cubic"):
        yield case(f"Resize {mode}", picture(), None, twice, mode=mode)
    yield case("Resize down", picture(), None, np.float32([1, 1, 0.6, 0.6]), mode="linear")
    yield case("Resize by 1.5", picture(), None, np.float32([1, 1, 1.5, 1.5]))
    yield case("Pad", picture(), sizes(0, 0, 2, 2, 0, 0, 2, 2))
    yield case("Pad reflected", picture(), sizes(0, 0, 2, 2, 0, 0, 2, 2), mode="reflect")
    yield case("DepthToSpace", picture(), blocksize=2, mode="CRD")
    yield case("SpaceToDepth", picture(), blocksize=2)
    yield case("Col2Im", x(1, c, (side - 1) ** 2), sizes(side, side), sizes(2, 2))
    yield case("Transpose to channels last", x(1, 3, 4 * side, 4 * side), perm=[0, 2, 3, 1])
    yield case("GridSample", picture(), uniform(1, side, side, 2))
    regions = Fed(np.sort(uniform(c // 2, 2, 2).array * side, 1).reshape(-1, 4))
    yield case(
        "RoiAlign",
        picture(),
        regions,
        whole(1, c // 2),
        output_height=7,
        output_width=7,
        sampling_ratio=2,
    )


def on_other_axes(m: int, n: int) -> Iterator[Case]:
    """Shapes that suit no vector: short rows, long ones, odd sizes and middle axes."""
    size = m * n
    for where, shape, axis in (
        ("of short rows", (size // 5, 5), 1),
        ("of few columns", (size // 5, 5), 0),
        ("of a middle axis", (4, 21, size // 84), 1),
    ):
        yield case(f"ReduceSum {where}", x(*shape), sizes(axis))
        yield case(f"ArgMax {where}", x(*shape), axis=axis)
        yield case(f"CumSum {where}", x(*shape), np.int64(axis))
        yield case(f"TopK {where}", x(*shape), sizes(2), axis=axis, outputs=2)
    yield case("Softmax of a middle axis", x(4, 21, size // 84), axis=1)
    yield case("Softmax of odd rows", x(size // 197, 197))
    yield case("LogSoftmax of short rows", x(size // 10, 10))
    yield case("LayerNormalization of short rows", x(size // 24, 24), weight(24), weight(24))
    yield case("ArgMax of one row", x(1, size), axis=1)
    yield case("TopK of one row", x(1, size), sizes(50), outputs=2)
    yield case("CumSum of one row", whole(9, size), np.int64(0))
    yield case("Add to short rows", x(size // 3, 3), weight(3))
    yield case("Concat of short rows", x(size // 4, 2), x(size // 4, 2), axis=1)
    yield case("Slice of short rows", x(size // 6, 6), sizes(0), sizes(4), sizes(1))
    yield case("Gather of short rows", x(size // 4, 4), whole(size // 4, size // 8))
    yield case("Transpose of heads", x(2, m // 2, 4, n // 4), perm=[0, 2, 1, 3])
    yield case("Transpose of short rows", x(size // 3, 3))
    yield case("Transpose of bytes", whole(256, m, n, dtype="uint8"))
    yield case("Compress of elements", x(size), whole(2, size, dtype="bool"))
    yield case("NonZero of few", Fed(uniform(m, n).array < 0.02))


def on_sequences(m: int, n: int) -> Iterator[Case]:
    steps, width = m // 16, n // 4
    both = (weight(2, 4 * width, width) / 4 for _ in range(2))
    yield case(
        "LSTM both ways", x(steps, 8, width), *both, hidden_size=width, direction="bidirectional"
    )
    simple = (weight(1, width, width) / 4 for _ in range(2))
    yield case("RNN", x(steps, 4, width), *simple, hidden_size=width)
    graph = onnx.parser.parse_graph
    step = "(int64 i, bool go, float[n] a) => (bool on, float[n] b) {on=Identity(go) b=Neg(a)}"
    yield case("Loop", np.int64(m), np.True_, x(n), body=graph(f"g {step}"))
    step = "(float[n] a, float[n] r) => (float[n] b, float[n] y) {b=Add(a, r) y=Relu(b)}"
    yield case("Scan", x(n), x(m, n), outputs=2, num_scan_inputs=1, body=graph(f"g {step}"))
    sides = {f"{side}_branch": graph(f"g () => (float[m, n] {side}) {{{side}={f}(x1)}}")
             for side, f in (("then", "Relu"), ("else", "Neg"))}  # fmt: skip
    branch = case("If", Fed(np.array([True])), x(m, n), **sides)
    del branch.model.graph.node[0].input[1]  # The branches read it by name.
    yield branch
    yield case("ReverseSequence", x(m // 8, 8, n), whole(m // 8, 8))
    window = np.hanning(n // 2).astype(np.float32)
    yield case("STFT", x(1, m * n // 8, 1), np.int64(n // 8), window, np.int64(n // 2))
    heads = [x(1, 4, m // 2, n // 16) for _ in "qkv"]
    yield case("Attention", *heads, is_causal=1, opset=23)
    angles = (weight(m // 2, n // 8) for _ in range(2))
    yield case(
        "RotaryEmbedding", x(1, 8, m // 2, n // 4), *angles, whole(m // 2, 1, m // 2), opset=23
    )
    yield case("RMSNormalization", x(m, n), weight(n), opset=23)
    yield case("SoftmaxCrossEntropyLoss", x(m, n), whole(n, m))


def on_other_types(m: int, n: int) -> Iterator[Case]:
    def half() -> Fed:
        return Fed(x(m, n).array.astype(np.float16))

    def double() -> Fed:
        return Fed(x(m, n).array.astype(np.float64))

    yield case("Add of float16", half(), half())
    yield case("Exp of float64", double())
    yield case("Tanh of float64", double())
    yield case("Softmax of float64", double())
    yield case("MatMul of float64", double(), weight(n, n // 8).astype(np.float64))
    yield case("Mod of int64", whole(10**9, m, n), np.int64(1000))
    yield case("And", whole(2, m, n, dtype="bool"), whole(2, m, n, dtype="bool"))
    yield case("Max of bytes", whole(256, m, n, dtype="uint8"), whole(256, m, n, dtype="uint8"))
    yield case("ReduceMax of bytes", whole(256, m, n, dtype="uint8"), sizes(1))
    yield case("Pad of bytes", whole(256, m, n, dtype="uint8"), sizes(1, 1, 1, 1))
    scale, zero = np.float32(0.02), np.uint8(128)
    codes = whole(256, m // 4, n, dtype="uint8")
    matrix = whole(64, n, n, dtype="int8").array, scale, np.int8(0)
    yield case("QLinearMatMul", codes, scale, zero, *matrix, np.float32(n / 64), zero)
    picture = whole(256, 1, n // 16, m // 16 + 8, m // 16 + 8, dtype="uint8")
    filters = whole(64, n // 16, n // 16, 3, 3, dtype="int8").array
    yield case("ConvInteger", picture, filters.view(np.uint8))
    yield case(
        "QLinearConv", picture, scale, zero, filters, scale, np.int8(0), np.float32(n / 64), zero
    )
    yield case("MaxPool of bytes", picture, kernel_shape=[2, 2], strides=[2, 2])
    labels = {"keys_int64s": np.arange(n) * 3, "values_floats": weight(n)}
    yield case("LabelEncoder", whole(3 * n, m * n // 16), domain="ai.onnx.ml", **labels)


def cases() -> Iterator[tuple[Case, Case]]:
    for family in (on_matrices, on_other_axes, on_sequences, on_other_types):
        yield from zip(family(32, 64), family(768, 1024), strict=True)
    yield from zip(on_pictures(8, 14), on_pictures(64, 112), strict=True)
