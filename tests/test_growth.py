"""Large models take no more work and memory than their size needs. Nothing here is timed."""

import cProfile
import gc
import pstats
import tempfile
import tracemalloc

import numpy as np
import onnx_ir
import pytest

import firesteel as fs
from benchmarks import large_models
from benchmarks.large_models import WIDTH, Draft
from firesteel import compiler, symbolic
from firesteel.backends import plan_code
from firesteel.backends.cpu import emitter
from firesteel.format import spill
from firesteel.graph.control import Bind
from tests.onnx_models import assert_close, compare, onnxruntime_outputs, parse, random


def calls(function, *arguments):
    """How many calls of Python and C functions it makes."""
    with cProfile.Profile() as profile:
        function(*arguments)
    return pstats.Stats(profile).total_calls


def fans(nodes):
    """Two fans in a row: the second finds all the first's memory free."""
    draft = Draft()
    x = draft.input(2, WIDTH)
    for _ in range(2):
        parts = [draft.dense(x, WIDTH, WIDTH) for _ in range(nodes // 10)]
        total = draft.node("Concat", *parts, axis=0)
        scaled = [draft.node("Mul", part, draft.node("ReduceMax", total)) for part in parts]
        x = draft.node("Sum", *scaled)
    return draft.model(x)


@pytest.mark.parametrize(
    ("make", "size"),
    [
        (large_models.layers, 60),
        pytest.param(fans, 100, marks=pytest.mark.heavy),
        (large_models.ends, 20),
        (large_models.branches, 10),
    ],
)
def test_the_work_of_planning_follows_the_size(make, size):
    small, large = (calls(compiler.stage_text, make(n), "plan") for n in (size, 6 * size))
    assert large < 7 * small


def test_paths_that_meet_again_are_searched_once():
    def diamonds(step):
        body = " ".join(step.format(t=f"t{n}", new=f"t{n + 1}") for n in range(30))
        return parse(f"m (float[8] t0) => (float[8] t30) {{ {body} }}")

    doubling, single = (
        calls(compiler.stage_text, diamonds(f"{{new}} = Mul({{t}}, {other})"), "plan")
        for other in ("{t}", "t0")
    )
    assert doubling < 2 * single


def kernels(engine):
    return len(engine.image.manifest.programs[0].kernels)


@pytest.mark.parametrize(
    ("model", "shapes"),
    [
        (large_models.fan(60), [(3, WIDTH)]),
        (large_models.unrolled(100), [(3, 20, WIDTH), (3, WIDTH)]),
    ],
    ids=["fan", "unrolled"],
)
def test_launches_that_differ_in_their_offsets_share_a_kernel(model, shapes):
    inputs = {f"x{n}": random(*shape) for n, shape in enumerate(shapes)}
    engine = fs.build(model)
    assert kernels(engine) <= 3
    assert_close(list(engine.run(inputs).values()), onnxruntime_outputs(model, inputs))


def test_offsets_may_be_free_sizes_and_meet_indices_from_data():
    parts = " ".join(f"g{n} = Gather(x, i{n}) p{n} = Mul(g{n}, z)" for n in range(8))
    names = ", ".join(f"int64[n] i{n}" for n in range(8))
    joined = ", ".join(f"p{n}" for n in range(8))
    body = f"{parts} y = Concat<axis=0>({joined})"
    model = parse(f"m (float[9] x, float[n] z, {names}) => (float[] y) {{ {body} }}")
    picks = {f"i{n}": (np.arange(5) * n) % 9 for n in range(8)}
    compare(model, {"x": random(9), "z": random(5), **picks})


@pytest.mark.heavy
def test_no_function_of_a_plan_grows_with_the_plan(monkeypatch):
    lengths, emit = [], emitter.emit

    def counting(functions, architecture):
        lengths.extend(function.length for function in functions)
        return emit(functions, architecture)

    def longest(count):
        lengths.clear()
        model = large_models.ends(count)
        inputs = {f"x{n}": random(2, WIDTH, seed=n) for n in range(count)}
        outputs = list(fs.build(model).run(inputs).values())
        assert_close(outputs, onnxruntime_outputs(model, inputs))
        return max(lengths)

    monkeypatch.setattr(emitter, "emit", counting)
    assert longest(200) < 1.1 * longest(70)


def test_sizes_and_failures_cross_the_parts_of_a_plan(monkeypatch):
    monkeypatch.setattr(plan_code, "_PART_STEPS", 1)
    model = parse("""
    m (float[n] x, float[n] z, int64 trips) => (float[] y, float[] sums, int64[] at) {
        y, sums = Loop(trips, , x) <body = b (int64 i, bool go, float[] v)
                => (bool go, float[] w, float s) {
            s = ReduceSum<keepdims=0>(v)
            zero = Constant<value_float=0.0>()
            more = Greater(s, zero)
            w = If(more) <then_branch = t () => (float[] a) { a = Concat<axis=0>(v, z) },
                          else_branch = e () => (float[] c) { c = Neg(v) }>
        }>
        at = NonZero(y)
    }""")
    inputs = {"x": np.float32([-1, 0, -2]), "z": np.float32([1, 0, -3]), "trips": np.int64(5)}
    compare(model, inputs)
    with pytest.raises(fs.ShapeError, match="'z' has 2 along axis 0, but input 'x' has 3"):
        fs.build(model).run(inputs | {"z": np.float32([1, 2])})


@pytest.mark.heavy
def test_a_chain_of_broadcasts_between_unrelated_sizes_builds():
    model = large_models.features(40)
    inputs = {f"x{n}": random(1 if n % 3 < 2 else 4, WIDTH, seed=n) for n in range(40)}
    compare(model, inputs, atol=1e-4)


def test_a_clamped_size_broadcasts_with_the_size_itself():
    model = parse(
        """m (float[1, 1, n] x) => (float[] y) {
            a = Conv<strides=[2]>(x, w)
            b = Conv<pads=[2, 2]>(a, four)
            c = Slice(b, start, end, axis)
            y = Add(a, c)
        }""",
        w=random(1, 1, 7),
        four=random(1, 1, 4),
        start=np.int64([0]),
        end=np.int64([-1]),
        axis=np.int64([2]),
    )
    length = fs.read(model).graph.outputs[0].shape[2]
    assert "select" not in {call.function for call in symbolic.calls([length])}
    compare(model, {"x": random(1, 1, 21)})


def test_a_size_divided_by_a_size_is_known_to_the_build():
    model = parse("""m (float[n, k] x) => (float[] y) {
        all = Size(x)
        row = Shape<start=1>(x)
        rows = Div(all, row)
        y = ConstantOfShape(rows)
    }""")
    assert not any(isinstance(node.primitive, Bind) for node in fs.read(model).graph.nodes)
    engine = fs.build(model)
    assert engine.run({"x": random(3, 2)})["y"].shape == (3,)
    with pytest.raises(fs.DataError, match="divided by zero"):
        engine.run({"x": random(3, 0)})


def test_a_large_models_parsed_file_is_freed_before_its_build(tmp_path):
    def parsed_files():
        return sum(type(x) is onnx_ir.Model for x in gc.get_objects())

    (path := tmp_path / "model.onnx").write_bytes(large_models.wide(40).SerializeToString())
    gc.collect()
    gc.disable()
    try:
        before, network = parsed_files(), compiler.network_of(path, {})
        assert network.graph.nodes and parsed_files() == before
    finally:
        gc.enable()


@pytest.fixture
def no_room_in_memory(monkeypatch):
    monkeypatch.setattr(spill, "MOST_IN_MEMORY", 0)


@pytest.mark.heavy
def test_transformed_weights_wait_in_files(no_room_in_memory, tmp_path):
    model = large_models.convolutions(12, channels=128)
    fs.build(large_models.convolutions(1, channels=128))  # What a first build imports is not its.
    gc.collect()
    tracemalloc.start()
    try:
        engine = fs.build(model)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert engine.image.nbytes > 4 * 12e6
    assert peak < 3 * 12e6
    engine.save(tmp_path / "engine")
    inputs = {"x0": random(1, 128, 32, 32)}
    for each in (engine, fs.load(tmp_path / "engine")):
        assert_close(list(each.run(inputs).values()), onnxruntime_outputs(model, inputs), atol=1e-3)


def test_a_build_needs_no_temporary_folder(no_room_in_memory, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    model, inputs = large_models.convolutions(1, channels=128), {"x0": random(1, 128, 32, 32)}
    outputs = list(fs.build(model).run(inputs).values())
    assert_close(outputs, onnxruntime_outputs(model, inputs), atol=1e-3)
