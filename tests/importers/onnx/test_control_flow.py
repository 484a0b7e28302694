import numpy as np
import pytest

import firesteel as fs
from firesteel.graph.control import If, Loop
from firesteel.importers.onnx import extents, read
from tests.onnx_models import assert_close, compare, evaluate, onnxruntime_outputs, parse, random

X = random(4, 3)
CONSTANTS = {"zero": np.int64([0]), "one": np.int64([1]), "yes": np.bool_(True)}


def model_of(text, **options):
    return parse(text, **{name: x for name, x in CONSTANTS.items() if name in text}, **options)


def primitives(model, kind, **options):
    nodes = read(model, **options).graph.walk()
    return [node for node in nodes if isinstance(node.primitive, kind)]


def compare_all(model, *runs):
    engine = fs.build(model)
    for inputs in runs:
        inputs = {name: np.asarray(x) for name, x in inputs.items()}
        expected = onnxruntime_outputs(model, inputs)
        assert_close(evaluate(model, inputs), expected)
        assert_close(list(engine.run(inputs).values()), expected)
    return engine


def branches(then, otherwise):
    return f"<then_branch = t () => (p) {{ {then} }}, else_branch = e () => (q) {{ {otherwise} }}>"


TWO_SIZES = model_of(f"""g (float[n, 3] x, bool c) => (y) {{
    r = If (c) {branches("p = Concat <axis = 0> (x, x)", "q = Neg (x)")}
    y = Softmax <axis = 0> (r)
}}""")
IS_ONE_ROW = "n = Shape <end = 1> (x) c = Equal (n, one)"


def test_branches_of_different_sizes():
    compare_all(TWO_SIZES, {"x": X, "c": True}, {"x": X, "c": False}, {"x": X[:0], "c": True})


def test_if_on_a_pinned_input_or_a_shape_is_folded():
    assert not primitives(TWO_SIZES, If, constants={"c": False})
    choice = branches("p = local.Magic (x)", "q = Neg (x)")
    model = model_of(f"g (float[n, 3] x) => (y) {{ {IS_ONE_ROW} y = If (c) {choice} }}")
    assert not primitives(model, If, shapes={"x": (fs.Range(2, 9), 3)})


def test_the_rest_is_imported_once_for_each_rank():
    model = model_of(f"""g (float[n, 3] x) => (y, rank) {{
        {IS_ONE_ROW}
        r = If (c) {branches("p = Squeeze (x, zero)", "q = Identity (x)")}
        y = ReduceSum <keepdims = 0> (r)
        s = Shape (r)
        rank = Size (s)
    }}""")
    compare_all(model, {"x": X}, {"x": X[:1]})


def test_ranks_that_differ_through_two_levels_of_if():
    inner = branches("p = Squeeze (x, zero)", "q = Identity (x)").replace("(p)", "(a)")
    inner = inner.replace("p =", "a =").replace("(q)", "(b)").replace("q =", "b =")
    model = model_of(f"""g (float[n, 3] x, bool outer) => (y) {{
        r = If (outer) {branches(f"{IS_ONE_ROW} p = If (c) {inner}", "q = Neg (x)")}
        y = Shape (r)
    }}""")
    compare_all(model, *({"x": x, "outer": c} for x in (X, X[:1]) for c in (True, False)))


def test_a_case_that_cannot_be_typed_becomes_a_guard():
    model = model_of(f"""g (float[n, 3] x) => (y) {{
        {IS_ONE_ROW}
        r = If (c) {branches("p = Squeeze (x, zero)", "q = Identity (x)")}
        [turn] y = Transpose <perm = [1, 0]> (r)
    }}""")
    assert not primitives(model, If)
    with pytest.raises(fs.ShapeError, match="'turn'"):
        compare_all(model, {"x": X}).run({"x": X[:1]})


def test_a_branch_that_always_fails_fails_only_the_runs_that_take_it():
    choice = branches("[bad] p = MatMul (x, x)", "q = Neg (x)")
    model = model_of(f"g (float[4, 3] x, bool c) => (y) {{ y = If (c) {choice} }}")
    engine = fs.build(model)
    assert_close(engine.run({"x": X, "c": np.bool_(False)})["y"], -X)
    with pytest.raises(fs.ShapeError, match=r"'bad'.*cannot multiply"):
        engine.run({"x": X, "c": np.bool_(True)})


def test_squeeze_without_axes_after_a_selection():
    model = model_of("""g (float[n] x) => (y) {
        found = NonZero (x)
        places = Squeeze (found)
        picked = Gather (x, places)
        y = ReduceSum <keepdims = 0> (picked)
    }""")
    compare_all(model, *({"x": np.float32(x)} for x in ([0, 2, 3], [0, 2, 0], [0, 0])))


def test_the_declared_rank_of_an_output_chooses_among_cases():
    text = "g (float[n, 3, 1] x) => (%s y) { y = Squeeze (x) }"
    engine = compare_all(parse(text % "float[n, 3]"), {"x": X[..., None]})
    with pytest.raises(fs.ShapeError, match="rank 1, not the 2"):
        engine.run({"x": X[:1, :, None]})
    with pytest.raises(fs.UnsupportedError, match="`shapes`"):
        read(parse(text % ""))


def test_the_number_of_cases_is_limited():
    model = parse("g (float[a, b, c, d, e, f, h] x) => (y) { s = Squeeze (x) y = Size (s) }")
    with pytest.raises(fs.LimitError, match=f"{extents.MAX_CASES} ways"):
        read(model)


def test_nesting_is_limited():
    nodes = "y0 = Neg (x)"
    for n in range(extents.MAX_NESTING + 1):
        other = f"e () => (z{n}) {{ z{n} = Relu (x) }}"
        nodes = (
            f"y{n + 1} = If (c) <then_branch = t () => (y{n}) {{ {nodes} }}, else_branch = {other}>"
        )
        model = parse(f"g (float[4, 3] x, bool c) => (y{n + 1}) {{ {nodes} }}")
        if n + 1 == extents.MAX_NESTING:
            assert_close(evaluate(model, {"x": X, "c": True}), [-X])
    with pytest.raises(fs.LimitError, match="nest"):
        read(model)


def test_weights_that_a_loop_only_carries_are_hoisted():
    text = """g (float[n, 3] x, int64 trips) => (y, history) {
        y, same, history = Loop (trips, yes, x, w)
        <body = b (int64 i, bool c, h, m) => (c2, h2, m2, row) {
            c2 = Identity (c) m2 = Identity (m) p = MatMul (h, m) h2 = Tanh (p) row = Neg (h2)
        }>
    }"""
    model = model_of(text, w=random(3, 3))
    (loop,) = primitives(model, Loop)
    assert len(loop.inputs) == 1
    compare_all(model, {"x": X, "trips": 3}, {"x": X[:1], "trips": 1})


def test_a_value_that_stays_the_same_only_in_the_first_trip_is_carried():
    model = model_of(
        """g (float[n] x, int64 trips) => (a, b) {
        a, b = Loop (trips, yes, x, none) <body = l (int64 i, bool c, p, q) => (c2, p2, q2) {
            c2 = Identity (c) p2 = Concat <axis = 0> (p, q) q2 = Concat <axis = 0> (q, x)
        }>
    }""",
        none=np.float32([]),
    )
    compare_all(model, *({"x": X[0], "trips": n} for n in (0, 1, 4)))


def test_while_loop_with_swapped_values():
    model = parse(
        """g (int64 limit) => (a, b, seen) {
        a, b, seen = Loop ("", go, start, start)
        <body = l (int64 i, bool c, p, q) => (c2, p2, q2, row) {
            p2 = Identity (q) q2 = Add (p, q) c2 = Less (q2, limit) row = Mul (i, q2)
        }>
    }""",
        go=np.bool_(True),
        start=np.int64(1),
    )
    compare_all(model, {"limit": 100}, {"limit": 0})


def test_stacked_sizes_that_come_from_data():
    model = model_of("""g (float[n, 3] x) => (y) {
        trips = Shape <end = 1> (x)
        y = Loop (trips, yes) <body = b (int64 i, bool c) => (c2, found) {
            c2 = Identity (c) row = Gather (x, i) found = NonZero (row)
        }>
    }""")
    engine = compare_all(model, {"x": np.float32([[0, 1, 1], [2, 0, 2], [3, 3, 0]])})
    assert engine.run({"x": X[:0]})["y"].shape == (0, 1, 0)
    with pytest.raises(fs.ShapeError, match="cannot stack a size of 1 on one of 2"):
        engine.run({"x": np.float32([[0, 1, 1], [2, 0, 0]])})


def test_if_and_loop_inside_a_loop():
    inner = """p = Loop (i, yes, h) <body = k (int64 j, bool d, v) => (d2, v2) {
        d2 = Identity (d) v2 = Add (v, x)
    }>"""
    model = model_of(f"""g (float[n, 3] x, bool[m] flags) => (y) {{
        trips = Size (flags)
        y = Loop (trips, yes, x) <body = b (int64 i, bool c, h) => (c2, h2) {{
            c2 = Identity (c) flag = Gather (flags, i)
            h2 = If (flag) {branches(inner, "q = Neg (h)")}
        }}>
    }}""")
    compare_all(model, {"x": X, "flags": [True, False, True, True, False]})


def test_carried_value_that_changes_its_rank():
    model = model_of("""g (float[3] x, int64 trips) => (y) {
        y = Loop (trips, yes, x) <body = b (int64 i, bool c, h) => (c2, h2) {
            c2 = Identity (c) h2 = Unsqueeze (h, zero)
        }>
    }""")
    with pytest.raises(fs.UnsupportedError, match="ranks differ"):
        read(model)


def test_scan_along_other_axes_and_backward():
    model = parse("""g (float[n] s, float[n, t] x, float[u, n] z) => (last, a, b) {
        last, a, b = Scan (s, x, z) <
            num_scan_inputs = 2, scan_input_axes = [-1, 0], scan_input_directions = [1, 0],
            scan_output_axes = [1, 0], scan_output_directions = [0, 1],
            body = l (h, p, q) => (h2, r1, r2) {
                m = Mul (h, p) h2 = Add (m, q) r1 = Neg (h2) r2 = Abs (m)
            }
        >
    }""")
    inputs = {"s": X[:, 0], "x": X, "z": random(3, 4)}
    compare(model, inputs)
    with pytest.raises(fs.ShapeError, match="a scanned input"):
        evaluate(model, {**inputs, "z": random(2, 4)})
