"""Time each family of operators alone, small and large, against ONNX Runtime.

    python -m benchmarks.operators [PATTERN ...] [--threads 2] [--free]

Each model is one node, so both runtimes also pay for their call and for any change of layout.
"""

import argparse
import fnmatch
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

import firesteel as fs
from benchmarks import peers

_RANDOM = np.random.default_rng(0)
_TURNS, _TURN_SECONDS = 2, 0.02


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


def case(name: str, *operands: Any, outputs: int = 1, **attributes: Any) -> Case:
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
    opsets = [helper.make_opsetid("", 21)]
    return Case(name, helper.make_model(graph, opset_imports=opsets, ir_version=10), inputs)


def on_matrices(m: int, n: int) -> Iterator[Case]:
    for name in ("Relu", "Sigmoid", "Tanh", "Erf", "Gelu", "Exp", "Softplus", "Sin", "Round"):
        yield case(name, x(m, n))
    for name in ("Log", "Sqrt", "Asin", "Acos", "Atan", "Tan", "Sinh", "Atanh"):
        yield case(name, uniform(m, n))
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
    yield case("Conv 3x3", picture(), weight(c, c, 3, 3), **same)
    yield case("Conv strided", picture(), weight(c, c, 3, 3), strides=[2, 2], **same)
    yield case("Conv depthwise", picture(), weight(c, 1, 3, 3), group=c, **same)
    yield case("Conv 1-D", x(1, c, side * side), weight(c, c, 5))
    yield case("Conv 3-D", x(1, c // 4, 8, side // 2, side // 2), weight(c // 4, c // 4, 3, 3, 3))
    yield case("ConvTranspose", picture(), weight(c, c // 2, 4, 4), strides=[2, 2], **same)
    yield case("MaxPool", picture(), kernel_shape=[3, 3], strides=[2, 2], **same)
    yield case("AveragePool", picture(), kernel_shape=[3, 3], **same)
    yield case("GlobalAveragePool", picture())
    yield case("BatchNormalization", picture(), *(abs(weight(c)) for _ in range(4)))
    yield case("InstanceNormalization", picture(), weight(c), weight(c))
    yield case("LRN", picture(), size=5)
    for mode in ("nearest", "linear", "cubic"):
        yield case(f"Resize {mode}", picture(), None, twice, mode=mode)
    yield case("Pad", picture(), sizes(0, 0, 2, 2, 0, 0, 2, 2))
    yield case("Pad reflected", picture(), sizes(0, 0, 2, 2, 0, 0, 2, 2), mode="reflect")
    yield case("DepthToSpace", picture(), blocksize=2, mode="CRD")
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


def cases() -> Iterator[tuple[Case, Case]]:
    yield from zip(on_matrices(32, 64), on_matrices(768, 1024), strict=True)
    yield from zip(on_pictures(8, 14), on_pictures(64, 112), strict=True)


def build(each: Case, has_free_sizes: bool) -> fs.Engine:
    """Free sizes are those of the first axis of each input."""
    free = {key: (f"n{a.shape[0]}", *a.shape[1:]) for key, a in each.inputs.items()}
    return fs.build(each.model, shapes=free if has_free_sizes else None)


def race(each: Case, engine: Any, threads: int) -> tuple[float, float]:
    """Firesteel's milliseconds and ONNX Runtime's, whose session ends with each of its turns so
    that its idle threads do not spin."""
    ours, samples = peers.load_firesteel(engine, each.inputs, threads), ([], [])
    for _ in range(_TURNS):
        theirs = peers.load_onnxruntime(each.model.SerializeToString(), each.inputs, threads)
        expected = theirs()
        samples[1].extend(peers.time_calls(theirs, _TURN_SECONDS, at_least=3))
        del theirs
        if not (error := peers.relative_error(ours(), expected)) < 1e-4:
            raise AssertionError(f"{each.name} differs from ONNX Runtime by {error:.1e}")
        samples[0].extend(peers.time_calls(ours, _TURN_SECONDS, at_least=3))
    return statistics.median(samples[0]), statistics.median(samples[1])


def main() -> None:
    parser = argparse.ArgumentParser(description="Time single operators against ONNX Runtime.")
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'Conv*'")
    parser.add_argument("--threads", type=int, default=2, help="for both runtimes (default: 2)")
    parser.add_argument("--free", action="store_true", help="leave each input's first size free")
    arguments = parser.parse_args()
    print(
        "| Operator | Small, ms | ONNX Runtime / Firesteel | Large, ms | ONNX Runtime / Firesteel |"
    )
    print("|---|--:|--:|--:|--:|")
    ratios = []
    for pair in cases():
        if any(fnmatch.fnmatch(pair[0].name, pattern) for pattern in arguments.patterns):
            times = [race(each, build(each, arguments.free), arguments.threads) for each in pair]
            ratios += [theirs / ours for ours, theirs in times]
            cells = (f"{ours:.3g} | {theirs / ours:.2f}" for ours, theirs in times)
            print(f"| {pair[0].name} | {' | '.join(cells)} |", flush=True)
    mean = statistics.geometric_mean(ratios)
    print(
        f"\nOf {len(ratios)} ratios, the geometric mean is {mean:.2f}, the least {min(ratios):.2f}."
    )


if __name__ == "__main__":
    main()
