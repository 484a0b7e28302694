"""Small models that ask for absurd amounts. As a program, it builds and runs each under a cap on
memory and time, and prints a line of JSON for what became of it."""

import json
import resource
import signal
import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

import firesteel as fs
from tests.onnx_models import parse

SECONDS, BYTES = 20, 1 << 30
LOCAL = '<domain: "local", opset_import: ["": 21, "local": 1]>'
HUGE, TWO = (2**20, 2**20), np.float32(2)


def model(body, x="float[1]", **weights):
    return parse(f"m ({x} x) => (float[] y) {{ {body} }}", **weights)


def repeated(step, count, first="t0 = Identity(x)", last="y = Identity({t})", **keywords):
    """`step` makes `{new}` from `{t}`."""
    steps = (step.format(t=f"t{n}", new=f"t{n + 1}") for n in range(count))
    return model("\n".join([first, *steps, last.format(t=f"t{count}")]), **keywords)


def functions(depth, calls):
    def function(n):
        steps = " ".join(f"t{k + 1} = local.f{n + 1}(t{k})" for k in range(calls))
        return f"{LOCAL} f{n} (t0) => (t{calls}) {{ {steps} }}"

    last = f"{LOCAL} f{depth} (a) => (b) {{ b = Sin(a) }}"
    main = "m (float[1] x) => (float[1] y) { y = local.f0(x) }"
    return parse("\n".join([main, *map(function, range(depth)), last]))


def branches(depth):
    result = model("y = Identity(x)", c=True)
    graph = result.graph
    for _ in range(depth):
        graph.node.append(helper.make_node("If", ["c"], ["unused"]))
        graph = graph.node[-1].attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
    return result


def loops(depth):
    """Each makes its carried value longer, which takes a second look at its body."""
    body = f"r{depth} = Concat<axis=0>(v{depth}, x)"
    for n in reversed(range(depth)):
        inner = f"g (int64 i{n}, bool c{n}, float[] v{n + 1}) => (bool c{n}, float[] r{n + 1})"
        body = f"""u{n} = Loop(count, , x) <body = {inner} {{ {body} }}>
            r{n} = Concat<axis=0>(u{n}, v{n})"""
    return model(f"v0 = Identity(x) {body} y = Identity(r0)", count=np.int64(2))


def declared(*dims, is_sparse=False):
    result = model("y = Add(x, w)")
    if is_sparse:
        values = helper.make_tensor("w", onnx.TensorProto.FLOAT, [1], [1])
        indices = helper.make_tensor("i", onnx.TensorProto.INT64, [1], [0])
        result.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, dims))
    else:
        result.graph.initializer.add(name="w", data_type=onnx.TensorProto.FLOAT, dims=dims)
    return result


def on_size(step, count):
    last = "f = Cast<to=1>({t}) y = Mul(x, f)"
    numbers = {"one": np.int64([1]), "three": np.int64([3]), "two": np.int64([2])}
    return repeated(step, count, "t0 = Shape(x)", last, x="float[n]", **numbers)


ONES = "c = ConstantOfShape<value = float[1] {1}>(s)"
FULL = "run", "OutOfMemoryError", "could not get"


def refused(words):
    return "build", "LimitError", words


def with_ones(body, shape, x="float[1]", **weights):
    return model(f"{ONES} {body}", x, s=np.int64(shape), **weights)


def with_sizes(body, sizes):
    return model(body, s=np.int64(sizes), w=np.ones([1] * min(len(sizes), 2), np.float32))


# For each: the stage that it ends in, with which error and words, and how to make it.
MODELS = {
    "functions that double": (refused("1,000,000 nodes"), lambda: functions(23, 2)),
    "functions that call a hundred": (refused("1,000,000 nodes"), lambda: functions(5, 100)),
    "functions 10,000 deep": (refused("24 deep"), lambda: functions(10_000, 1)),
    "branches 10,000 deep": (refused("24 deep"), lambda: branches(10_000)),
    "loops 20 deep": (refused("versions of its body"), lambda: loops(20)),
    "an input of rank 1,000": (
        refused("'x' has 1,000 axes"),
        lambda: model("y = Relu(x)", f"float[{', '.join('1' * 1000)}]"),
    ),
    "a weight of rank 1,000": (refused("'w' has 1,000 axes"), lambda: declared(*[1] * 1000)),
    "Reshape": (refused("100,000 axes"), lambda: with_sizes("y = Reshape(x, s)", [1] * 10**5)),
    "Expand's rank": (refused("1,000 axes"), lambda: with_sizes("y = Expand(x, s)", [1] * 1000)),
    "Unsqueeze": (refused("100,001 axes"), lambda: with_sizes("y = Unsqueeze(x, s)", range(10**5))),
    "gathers that add axes": (
        refused("33 axes"),
        lambda: repeated("{new} = Gather({t}, i)", 100, i=np.int64([[0]])),
    ),
    "a shape of 2^40 sizes": (
        refused("a list of sizes"),
        lambda: with_sizes("c = ConstantOfShape<value=int64[1] {1}>(s) y = Reshape(x, c)", [2**40]),
    ),
    "a weight with no data": (("build", "ModelError", "no data"), lambda: declared(*HUGE)),
    "a sparse weight": (refused("sparse"), lambda: declared(2**16, 2**16, is_sparse=True)),
    "2^120 elements": (refused("elements"), lambda: with_ones("y = Add(x, c)", [2**40] * 3)),
    "an axis of 2^62": (
        ("build", "ShapeError", "an axis cannot have size"),
        lambda: with_ones("y = Add(x, c)", [2**62]),
    ),
    "ConstantOfShape": (FULL, lambda: with_ones("y = Add(x, c)", HUGE)),
    "as an output": (FULL, lambda: with_ones("y = Identity(c)", HUGE)),
    "as a matrix": (
        FULL,
        lambda: with_ones("p = MatMul(x, c) y = Mul(p, k)", HUGE, f"float[2, {2**20}]", k=TWO),
    ),
    "as filters": (
        FULL,
        lambda: with_ones("y = Conv(x, c)", [2**24, 8192, 3, 3], "float[1, 8192, 3, 3]"),
    ),
    "its running sum": (FULL, lambda: with_ones("y = CumSum(c, a)", HUGE, a=np.int64(0))),
    "its sum": (("run", "", str(2**29)), lambda: with_ones("y = ReduceSum(c)", [2**15, 2**14])),
    "Expand": (FULL, lambda: with_sizes("y = Expand(w, s)", HUGE)),
    "Tile": (FULL, lambda: with_sizes("t = Concat<axis=0>(w, w) y = Tile(t, s)", HUGE)),
    "Pad": (FULL, lambda: with_sizes("y = Pad(w, s)", [2**19] * 4)),
    "Range": (FULL, lambda: model("y = Range(a, b, a)", a=TWO, b=np.float32(1e12))),
    "constants that double": (
        FULL,
        lambda: repeated(
            "n{t} = Neg({t}) {new} = Concat<axis=0>({t}, n{t})", 38, "t0 = Neg(w)", w=TWO[None]
        ),
    ),
    "a size squared 40 times": (
        refused("multiplies over"),
        lambda: on_size("{new} = Mul({t}, {t})", 40),
    ),
    "a size divided 1,000 times": (
        refused("nests more than"),
        lambda: on_size(
            "p{t} = Mul({t}, two) q{t} = Add(p{t}, one) {new} = Div(q{t}, three)", 1000
        ),
    ),
}


def outcome(name):
    stage = "build"
    try:
        engine = fs.build(MODELS[name][1]())
        stage = "run"
        shape = [n if isinstance(n, int) else 1 for n in engine.inputs[0].shape]
        return stage, "", f"{engine.run([np.zeros(shape, np.float32)])['y'].max():.0f}"
    except Exception as error:
        return stage, type(error).__name__, str(error)


def _too_slow(*_):
    raise TimeoutError


if __name__ == "__main__":
    fs.build(model("y = Relu(x)")).run([np.zeros(1, np.float32)])
    cap = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + BYTES
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    signal.signal(signal.SIGPROF, _too_slow)
    for name in sys.argv[1:] or MODELS:
        signal.setitimer(signal.ITIMER_PROF, SECONDS)
        print(json.dumps([name, *outcome(name)]), flush=True)
    signal.setitimer(signal.ITIMER_PROF, 0)
