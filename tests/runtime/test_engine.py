import dataclasses
import functools
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import firesteel as fs
from firesteel.format import processor
from firesteel.format.manifest import Processor
from tests import engines
from tests.engines import WIDTH, lookup, mlp, rows, same
from tests.onnx_models import assert_close, parse


@pytest.fixture(scope="module")
def pair():
    text = "g (float[n, 2] a, int8[n] b) => (y, z) { y = Neg(a)  z = Identity(b) }"
    return fs.build(parse(text), shapes={"a": (fs.Range(0, 4, "n"), 2)})


def test_outputs_are_named_in_order_and_right(pair):
    assert_close(mlp().run({"x": rows(7)})["y"], engines.mlp_answer(rows(7)))
    for inputs in ({"b": [5], "a": [[1, 2]]}, ([[1, 2]], [5]), [[[1, 2]], [5]]):
        outputs = pair.run(inputs)
        assert [(k, x.tolist()) for k, x in outputs.items()] == [("y", [[-1, -2]]), ("z", [5])]
    assert pair.run([np.zeros((0, 2)), []])["y"].shape == (0, 2)


class Foreign:
    """A tensor of another library, from before DLPack 1."""

    def __init__(self, array):
        self.__dlpack_device__ = array.__dlpack_device__
        self.__dlpack__ = lambda stream=None: array.__dlpack__()


def unaligned(x):
    return np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


@pytest.mark.parametrize(
    "form",
    [
        np.asfortranarray,
        lambda x: np.repeat(x, 2, 1)[:, ::2],
        lambda x: x[::-1].copy()[::-1],
        lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
        lambda x: x.astype(">f4"),
        lambda x: x.astype(np.float64),
        lambda x: x.tolist(),
        lambda x: x.view(np.recarray),
        memoryview,
        unaligned,
        Foreign,
        lambda x: Foreign(np.asfortranarray(x)),
        fs.Buffer.from_array,
        lambda x: fs.Buffer.from_array(x.astype(np.float64)),
    ],
)
def test_ordinary_forms_of_an_input(form):
    same(mlp().run({"x": form(rows(3))})["y"], mlp().run(rows(3))["y"])


@pytest.mark.parametrize("dtype", ["int32", "uint8", "uint64", ">i8"])
def test_other_integers(dtype):
    assert lookup().run(np.array([1, 9], dtype))["y"].tolist() == [2, 18]


GOOD = {"a": [[1.0, 2.0]], "b": [1]}


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ({"a": [[1, 2]], "c": [1]}, fs.InputError, r"no input 'c'.*'b' is missing.*int8\[n\]"),
        ({**GOOD, 3: 1}, fs.InputError, "no input 3"),
        ([[[1, 2]]], fs.InputError, "got 1 inputs by position"),
        (None, fs.InputError, "got 1 inputs"),
        ({**GOOD, "a": None}, fs.InputError, "'a' has type object"),
        ({**GOOD, "a": [["1", "2"]]}, fs.InputError, "needs float32"),
        ({**GOOD, "a": [[1j, 2]]}, fs.InputError, "complex128"),
        ({**GOOD, "a": [[1, 2], [3]]}, fs.InputError, "'a' cannot be read"),
        ({**GOOD, "a": [[1e300, 2]]}, fs.InputError, r"holds 1e\+300"),
        ({**GOOD, "b": [1.5]}, fs.InputError, "'b' has type float64, but needs int8"),
        ({**GOOD, "b": [128]}, fs.InputError, "holds 128, which int8 cannot"),
        ({**GOOD, "b": np.uint8([200])}, fs.InputError, "holds 200"),
        ({**GOOD, "b": [2**70]}, fs.InputError, "'b'"),
        ({**GOOD, "a": [1, 2]}, fs.ShapeError, "'a' has rank 1.*needs rank 2"),
        ({**GOOD, "a": [[1, 2, 3]]}, fs.ShapeError, "'a' has 3 along axis 1, but needs 2"),
        ({**GOOD, "b": [1, 2]}, fs.ShapeError, "'b' has 2 along axis 0, but input 'a' has 1"),
        ({"a": np.ones((5, 2)), "b": [1] * 5}, fs.ShapeError, "takes from 0 to 4"),
    ],
)
def test_a_bad_input_is_named_and_leaves_the_engine_usable(pair, inputs, error, message):
    pair.run(GOOD)
    with pytest.raises(error, match=message):
        pair.run(inputs)
    assert pair.run(GOOD)["y"].tolist() == [[-1, -2]]


def test_a_large_output_whose_size_comes_from_data_keeps_its_block():
    engine, counts = fs.load(engines.lookup()), (200_000, 200_000, 10, 90_000)
    results = [engine.run([np.arange(count + n) >= n])["found"] for n, count in enumerate(counts)]
    del engine
    assert [found.flags.owndata for found in results] == [False, False, True, False]
    for n, (count, found) in enumerate(zip(counts, results, strict=True)):
        engines.same(found, np.arange(n, count + n)[None])


def test_a_sequence_that_a_loop_extends_takes_memory_in_proportion():
    text = """g (int64 trips) => (seq(int64) one, seq(int64) other) {
        empty = SequenceEmpty<dtype = 7>()
        all = Loop(trips, "", empty) <body = b (int64 i, bool go, seq(int64) a) => (bool on, c) {
            on = Identity(go)  c = SequenceInsert(a, i)
        }>
        negated = Neg(trips)  one = SequenceInsert(all, trips)  other = SequenceInsert(all, negated)
    }"""
    engine = fs.build(parse(text))
    engine.run([1])
    tracemalloc.start()
    outputs, (_, peak) = engine.run([2000]), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert outputs == {"one": [*range(2000), 2000], "other": [*range(2000), -2000]}
    assert peak < 2000 * 1000


def test_an_index_out_of_range():
    with pytest.raises(fs.DataError, match="10"):
        lookup().run([[1, 10]])
    assert lookup().run([[0, 4]])["found"].tolist() == [[1]]


@pytest.mark.parametrize("size", [2**16, 2**21, 2**22, 2**32, 2**40])
def test_sizes_that_no_memory_holds_or_that_overflow(size):
    with pytest.raises(fs.OutOfMemoryError):
        cubes()[0].run(np.empty((size, 0), np.float32))
    with pytest.raises(fs.OutOfMemoryError):
        cubes()[1].run([[size] * 3])


@functools.cache
def cubes():
    """A cube whose side is a size of the input, and one whose sides are the input's values."""
    text = """g (float[n, 0] x) => (y) {
        n = Shape<end = 1>(x)  s = Concat<axis = 0>(n, n, n)  y = ConstantOfShape(s)
    }"""
    return fs.build(parse(text)), fs.build(parse("g (int64[3] s) => (y) {y = ConstantOfShape(s)}"))


def test_shapes_without_a_run():
    assert lookup().infer_shapes({"ids": [5]}) == {"y": (5,), "found": None}
    assert mlp().infer_shapes(rows(3)) == {"y": (3, WIDTH)}
    for shape in [(3,), (-1, WIDTH), (2**64, WIDTH), (3, 4), 5, (1.5, WIDTH)]:
        with pytest.raises(fs.ShapeError):
            mlp().workspace_size([shape])


def test_out_is_filled_whatever_its_layout_and_may_be_the_input():
    expected = mlp().run(rows(9))["y"]
    for out in (np.empty_like(expected), np.empty_like(expected, order="F")):
        assert mlp().run(rows(9), out={"y": out})["y"] is out
        same(out, expected)
    x = rows(9)
    mlp().run(x, out={"y": x})
    same(x, expected)
    found = np.empty((1, 2), np.int64)
    lookup().run([[3, 0, 1]], out={"found": found})
    assert found.tolist() == [[0, 2]]


def test_an_output_that_overlaps_an_input_it_reorders():
    engine = fs.build(parse("g (float[n, n] x) => (y) { y = Transpose(x) }"))
    x = rows(WIDTH)
    engine.run(x, out={"y": x})
    same(x, rows(WIDTH).T)


def test_a_bad_out_is_refused_before_anything_is_written():
    good = np.zeros(1, np.float32)
    frozen = np.broadcast_to(good, 1)
    for bad in (np.zeros(2, np.float32), np.zeros(1), [0.0], frozen, None):
        with pytest.raises(fs.InputError, match=r"out\['y'\]"):
            lookup().run([[3]], out={"y": bad})
    for out in ({"y": good, "z": good}, [good], good):
        with pytest.raises(fs.InputError):
            lookup().run([[3]], out=out)
    assert good == [0]


def test_the_caller_supplies_the_workspace():
    engine, x = fs.load(mlp()), rows(50)
    size = engine.workspace_size([x.shape])
    assert size >= x.nbytes
    memory = np.full(size + 64, 255, np.uint8)
    same(engine.run(x, workspace=memory[:size])["y"], mlp().run(x)["y"])
    assert (memory[:size] != 255).any() and (memory[size:] == 255).all()
    with engine._placed().context() as context:
        assert not any(context.blocks[:-2])  # It allocated only the kernels' scratch.
    memory[:] = 255
    engine.run(x)
    assert (memory == 255).all()
    with pytest.raises(fs.OutOfMemoryError, match=f"needs {size}"):
        engine.run(x, workspace=memory[: size - 1])
    for bad in (np.zeros(2 * size, np.uint8)[::2], bytes(size)):
        with pytest.raises(fs.InputError, match="workspace"):
            engine.run(x, workspace=bad)
    with pytest.raises(fs.InputError, match="overlaps"):
        engine.run(memory[: x.nbytes].view(x.dtype).reshape(x.shape), workspace=memory)


@pytest.mark.parametrize("threads", [2, 3, 16])
def test_any_thread_count_gives_the_same_bits(threads):
    for count in (1, 37, 500):
        one, many = (fs.load(mlp(), threads=n).run(rows(count))["y"] for n in (1, threads))
        same(many, one)


def test_eight_threads_on_one_engine():
    engine, inputs = fs.load(mlp(), threads=4), [rows(10 * n + 1) for n in range(8)]
    expected = [mlp().run(x)["y"] for x in inputs]

    def work(first):
        for n in range(first, first + 60):
            same(engine.run(inputs[n % 8])["y"], expected[n % 8])

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8)))


@pytest.mark.parametrize("option", ["threads", "memory_limit"])
@pytest.mark.parametrize("value", [0, -1, 1.5, "2", True, 2**64])
def test_bad_options(option, value):
    with pytest.raises(fs.OptionError, match=option):
        fs.load(mlp(), **{option: value})


def test_a_pickle_keeps_the_options():
    copy = pickle.loads(pickle.dumps(fs.load(mlp(), threads=np.int64(3), memory_limit=10**5)))
    assert copy.threads == 3
    same(copy.run(rows(4))["y"], mlp().run(rows(4))["y"])
    with pytest.raises(fs.OutOfMemoryError, match="memory_limit"):
        copy.run(rows(400))


def test_operators_of_the_user():
    with pytest.raises(fs.HostOperatorError, match=r"'hook'.*`operators`"):
        fs.load(engines.calling())
    answers = iter([lambda x: [x + 1], lambda x: 1 / 0, lambda x: [x[1:]], lambda x: [x]])
    engine = fs.load(engines.calling(), operators={"hook": lambda x: next(answers)(x)})
    assert engine.run([[1, 2]])["y"].tolist() == [4, 6]
    with pytest.raises(fs.HostOperatorError, match="ZeroDivisionError") as caught:
        engine.run([[1, 2]])
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    with pytest.raises(fs.ShapeError, match=r"gave shape \[1\]"):
        engine.run([[1, 2]])
    assert engine.run([[1, 2]])["y"].tolist() == [2, 4]


def test_text_in_any_form():
    engine = fs.build(parse("g (string[n] a) => (y) { y = StringConcat(a, a) }"))
    for given in (["é"], np.array(["é".encode()]), np.array(["é"], object), np.array(["é"], "T")):
        assert engine.run({"a": given})["y"].tolist() == ["éé"]
    with pytest.raises(fs.InputError):
        engine.run({"a": np.array([b"\xff"])})


@pytest.mark.skipif(processor.lacks("x86_64", ["avx2"]) != [], reason="it runs x86-64-v3 code")
def test_load_picks_the_best_target_that_the_cpu_runs(monkeypatch):
    model = parse("g (float[n] x) => (y) { y = Neg(x) }")
    data = fs.build(model, target=["aarch64", "x86-64-v2", "x86-64-v4", "x86-64-v3"]).image.data
    features = {x for x in processor._features() if "avx512" not in x}
    for missing, best in [(set(), "x86-64-v3"), ({"avx2"}, "x86-64-v2")]:
        monkeypatch.setattr(processor, "_features", (features - missing).copy)
        engine = fs.load(data)
        assert engine.program.target == best and engine.run([[1]])["y"] == [-1]
    monkeypatch.setattr(processor, "_features", set)
    with pytest.raises(fs.TargetError, match=r"x86-64-v4, but this machine lacks .*avx512f"):
        fs.load(data)


def test_an_engine_for_another_cpu_saves_but_does_not_run(tmp_path):
    image = lookup().image
    foreign = dataclasses.replace(lookup().program, processor=Processor("vax", ()))
    manifest = dataclasses.replace(image.manifest, programs=(foreign,))
    engine = fs.Engine(dataclasses.replace(image, manifest=manifest))
    engine.save(tmp_path / "a")
    for use in (lambda: engine.run([[1]]), lambda: fs.load(tmp_path / "a")):
        with pytest.raises(fs.TargetError, match="lacks vax"):
            use()


def test_an_empty_output_whose_other_sizes_overflow():
    engine = fs.build(parse("g (int64[3] shape) => (y) { y = ConstantOfShape(shape) }"))
    with pytest.raises(fs.OutOfMemoryError, match="output 'y'"):
        engine.run([[2**39, 2**39, 0]])
    assert engine.run([[2, 0, 3]])["y"].shape == (2, 0, 3)
    with pytest.raises(fs.OptionError):
        fs.Buffer((2**62, 2**62, 0), "float32")
