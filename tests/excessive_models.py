"""Small models that ask for absurd amounts. As a program, it builds and runs each under a cap on
memory and time, and prints a line of JSON for what became of it."""

import json
import resource
import signal
import sys

import numpy as np
import onnx
from onnx import helper

import firesteel as fs
from tests.onnx_models import parse

SECONDS, BYTES = 20, 1 << 30
LOCAL = '<domain: "local", opset_import: ["": 21, "local": 1]>'
HUGE = np.int64([2**20, 2**20])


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
MODELS = {
    "functions that double": lambda: functions(23, 2),
    "functions that each call a hundred": lambda: functions(5, 100),
    "functions 10,000 deep": lambda: functions(10_000, 1),
    "branches 10,000 deep": lambda: branches(10_000),
    "loops 20 deep": lambda: loops(20),
    "an input of rank 1,000": lambda: model("y = Relu(x)", f"float[{', '.join('1' * 1000)}]"),
    "a weight of rank 1,000": lambda: declared(*[1] * 1000),
    "a reshape to rank 1,000": lambda: model("y = Reshape(x, s)", s=np.ones(1000, np.int64)),
    "a reshape to rank 100,000": lambda: model("y = Reshape(x, s)", s=np.ones(10**5, np.int64)),
    "an expansion to rank 1,000": lambda: model("y = Expand(x, s)", s=np.ones(1000, np.int64)),
    "1,000 new axes": lambda: model("y = Unsqueeze(x, s)", s=np.arange(1000)),
    "gathers that add axes": lambda: repeated(
        "{new} = Gather({t}, i)", 100, i=np.zeros((1, 1), np.int64)
    ),
    "a shape with 2^40 sizes": lambda: model(
        "c = ConstantOfShape<value = int64[1] {1}>(s) y = Reshape(x, c)", s=np.int64([2**40])
    ),
    "a weight with no data": lambda: declared(2**20, 2**20),
    "a sparse weight": lambda: declared(2**16, 2**16, is_sparse=True),
    "ConstantOfShape": lambda: model(f"{ONES} y = Add(x, c)", s=HUGE),
    "ConstantOfShape as an output": lambda: model("y = ConstantOfShape(s)", s=HUGE),
    "ConstantOfShape of 2^120": lambda: model(f"{ONES} y = Add(x, c)", s=np.int64([2**40] * 3)),
    "ConstantOfShape of 2^62": lambda: model(f"{ONES} y = Add(x, c)", s=np.int64([2**62])),
    "ConstantOfShape as a weight": lambda: model(
        f"{ONES} p = MatMul(x, c) y = Mul(p, k)",
        "float[2, 65536]",
        s=np.int64([2**16, 2**20]),
        k=np.float32(2),
    ),
    "ConstantOfShape as filters": lambda: model(
        f"{ONES} y = Conv(x, c)", "float[1, 8192, 3, 3]", s=np.int64([2**24, 8192, 3, 3])
    ),
    "a running sum of ConstantOfShape": lambda: model(
        f"{ONES} r = CumSum(c, a) y = Add(x, r)", s=HUGE, a=np.int64(0)
    ),
    "a sum of ConstantOfShape": lambda: model(
        f"{ONES} r = ReduceSum(c) y = Add(x, r)", s=np.int64([2**15, 2**14])
    ),
    "Expand": lambda: model("e = Expand(w, s) y = Add(x, e)", s=HUGE, w=np.float32([1])),
    "Range": lambda: model(
        "r = Range(a, b, c) y = Add(x, r)", a=np.float32(0), b=np.float32(1e12), c=np.float32(1)
    ),
    "Tile": lambda: model("t = Tile(w, s) y = Add(x, t)", s=HUGE // 2, w=np.eye(2, dtype="f")),
    "Pad": lambda: model("p = Pad(w, s) y = Add(x, p)", s=HUGE**2 // 4, w=np.float32([1])),
    "constants that double": lambda: repeated(
        "n{t} = Neg({t}) {new} = Concat<axis=0>({t}, n{t})",
        38,
        "t0 = Identity(w)",
        "y = Add(x, {t})",
        w=np.float32([1]),
    ),
    "a size squared 40 times": lambda: on_size("p{t} = Add({t}, one) {new} = Mul(p{t}, p{t})", 40),
    "a size divided 1,000 times": lambda: on_size(
        "p{t} = Mul({t}, two) q{t} = Add(p{t}, one) {new} = Div(q{t}, three)", 1000
    ),
}


def outcome(name):
    stage = "build"
    try:
        engine = fs.build(MODELS[name]())
        stage = "run"
        shape = [n if isinstance(n, int) else 1 for n in engine.inputs[0].shape]
        return stage, "", str(engine.run([np.zeros(shape, np.float32)])["y"].max())
    except Exception as error:
        return stage, type(error).__name__, str(error)


def _too_slow(*_):
    raise TimeoutError


if __name__ == "__main__":
    fs.build(model("y = Relu(x)")).run([np.zeros(1, np.float32)])
    with open("/proc/self/statm") as sizes:  # noqa: PTH123
        cap = int(sizes.read().split()[0]) * resource.getpagesize() + BYTES
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    signal.signal(signal.SIGPROF, _too_slow)
    for name in sys.argv[1:] or MODELS:
        signal.setitimer(signal.ITIMER_PROF, SECONDS)
        result = outcome(name)
        seconds = SECONDS - signal.setitimer(signal.ITIMER_PROF, 0)[0]
        print(json.dumps([name, *result, round(seconds, 2)]), flush=True)
