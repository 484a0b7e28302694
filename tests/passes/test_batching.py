import numpy as np
import pytest

import firesteel as fs
from firesteel import graph, symbolic
from firesteel.passes.batching import batchings
from tests import random_graphs
from tests.onnx_models import parse, random

CONSTANTS = {
    "w": random(6, 6),
    "table": random(4, 6),
    "filters": random(2, 2, 3),
    "lstm": random(1, 24, 6),
    **{f"at{n}": np.int64([n]) for n in range(3)},
    "back": np.int64([-1]),
    "far": np.int64([-99]),
    "halves": np.int64([-1, 3]),
    "whole": np.int64([-1, 6]),
    "split": np.int64([-1, 2, 3]),
    "around": np.int64([0, 1, 0, 1]),
    "zero": np.int64(0),
    "one": np.int64(1),
}
APART = [
    "h = MatMul(x, w)  y = Softmax(h)",
    "a = Reshape(x, halves)  b = Softmax(a)  y = Reshape(b, whole)",
    "a = Transpose(x)  b = MatMul(w, a)  y = Transpose(b)",
    "a = Reshape(x, split)  y = Conv(a, filters)",
    "a = Pad(x, around)  b = CumSum(a, one)  y = Concat<axis = 1>(b, x)",
    "y, i = TopK(x, at2)",
    "i = ArgMax<axis = 1>(x)  y = GatherElements<axis = 1>(x, i)",
    "a = Reshape(x, split)  b = Transpose<perm = [0, 2, 1]>(a)  y = MatMul(a, b)",
    "a = Unsqueeze(x, at0)  s = Concat<axis = 0>(a, a)  o, h = LSTM<hidden_size = 6>(s, lstm, lstm)"
    "  y = Squeeze(h, at0)",
]
MIXED = [
    "y = Softmax<axis = 0>(x)",
    "m = ReduceMean(x)  y = Sub(x, m)",
    "y = CumSum(x, zero)",
    "y = Slice(x, back, far, at0, back)",
    "a = Transpose(x)  y = Reshape(a, whole)",
    "a = Transpose(x)  b = MatMul(x, a)  y = MatMul(b, x)",
    "a = Slice(x, at0, at1)  y = Add(x, a)",
    "q, scale, point = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, scale, point)",
    "i = ArgMax<axis = 1>(x)  j = Sign(i)  y = GatherElements<axis = 0>(x, j)",
    "s = Shape(x)  n = Gather(s, zero)  r = Range(zero, n, one)  f = Cast<to = 1>(r)"
    "  c = Unsqueeze(f, at1)  y = Add(x, c)",
    "m = ReduceMax<keepdims = 0>(x)  c = Cast<to = 9>(m)"
    "  y = If(c) <then_branch = t () => (p) { p = Neg(x) },"
    "  else_branch = e () => (q) { q = Abs(x) }>",
]


def proved(body, size, inputs="", refittable=False, **constants):
    model = parse(f"g (float[{size}, 6] x{inputs}) => (y) {{ {body} }}", **CONSTANTS | constants)
    return [(x.inputs, x.outputs) for x in batchings(fs.read(model).graph, refittable)]


@pytest.mark.parametrize("size", ["n", 4])
@pytest.mark.parametrize("body", APART + MIXED)
def test_rows_are_proved_apart_only_where_they_are(body, size):
    assert (((0,), (0,)) in proved(body, size)) == (body in APART)


def test_a_result_must_not_depend_on_the_number_or_the_place_of_its_row():
    assert ((0,), (0,)) not in proved("n = Size(x)  f = Cast<to = 1>(n)  y = Div(x, f)", "n")
    assert ((0,), (0,)) not in proved("y = Add(x, table)", 4)
    equal_rows = np.tile(random(6), (4, 1))
    assert ((0,), (0,)) in proved("y = Add(x, table)", 4, table=equal_rows)
    assert ((0,), (0,)) not in proved("y = Add(x, table)", 4, refittable=True, table=equal_rows)


def test_inputs_with_rows_on_another_axis_with_none_or_with_an_unnamed_count():
    body = "t = Transpose(z)  y = Add(x, t)"
    assert proved(body, "n", ", float[6, n] z")[0] == ((0, 1), (0,))
    assert proved(body, "n", ", float[6, m] z")[0] == ((0, 1), (0,))
    assert proved("y = MatMul(x, z)", 6, ", float[6, 6] z")[0] == ((0, None), (0,))


def test_every_proof_about_a_random_graph_holds():
    checked = 0
    for seed in range(150):
        generator = random_graphs.Generator(seed)
        for batching in batchings(generator.graph, False):
            sizes = {s: 5 for x in generator.graph.inputs for s in symbolic.symbols(*x.shape)}
            shapes = [[sizes.get(n, n) for n in x.shape] for x in generator.graph.inputs]
            inputs = list(map(generator.array, shapes))
            count = next(
                x.shape[a] for x, a in zip(inputs, batching.inputs, strict=True) if a is not None
            )
            # Rows may be reordered, dropped and repeated, and the results must follow.
            picks = generator.numbers.integers(0, count, count)

            def picked(arrays, axes, picks=picks):
                return [
                    x if a is None else x.take(picks, a) for x, a in zip(arrays, axes, strict=True)
                ]

            with np.errstate(all="ignore"):
                expected = picked(graph.evaluate(generator.graph, inputs), batching.outputs)
                actual = graph.evaluate(generator.graph, picked(inputs, batching.inputs))
            for pair in zip(actual, expected, strict=True):
                np.testing.assert_allclose(*pair, 1e-6, err_msg=f"seed {seed}")
            checked += 1
    assert checked > 20
