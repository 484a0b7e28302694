"""What the language gives the kernels of custom operators: tensors, broadcasting and checks."""

import numpy as np
import pytest

import firesteel as fs
from firesteel import dtypes, lang, ops
from tests import graphs
from tests.graphs import random


def engine_of(kernel, *types, tiles=None, rule=lambda x, *_: x, **keywords):
    operator = fs.Operator("Mine", rule=rule, kernel=kernel, **keywords)
    return graphs.build(graphs.trace(operator, *types), tiles)


@lang.kernel
def subtract(x, y, out):
    lang.elementwise(lambda a, b: a - b, out, x, y)


def broadcast(x, y):
    return x.dtype, ops.broadcast_shapes(x.shape, y.shape)


def run_guarded(engine, shape, *inputs):
    out = graphs.guarded(np.full(shape, 77, inputs[0].dtype))
    return engine.run(list(map(graphs.guarded, inputs)), out={"y0": out})["y0"]


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((), ()),
        ((9001,), (9001,)),
        ((1, 37, 41, 3), (1, 1, 1, 3)),
        ((2, 700, 3), (2, 700, 1)),
        ((2, 5, 7, 32), (2, 1, 1, 32)),
        ((2, 3, 37, 5), (3, 1, 1)),
        ((19, 1), (1, 131)),
        ((4, 1, 6, 1), (1, 3, 1, 2)),
        ((0, 3), (3,)),
    ],
)
def test_elementwise_broadcasts(a, b):
    x, y = random(*a), random(*b, seed=1)
    engine = engine_of(subtract, a, b, rule=broadcast, check_bounds=len(a) == 3)
    np.testing.assert_array_equal(run_guarded(engine, (x - y).shape, x, y), x - y)


@pytest.mark.parametrize("tiles", graphs.TILE_TABLES)
def test_elementwise_decides_broadcasts_in_the_run(tiles):
    engine = engine_of(subtract, ("a", "b"), ("c", "d"), rule=broadcast, tiles=tiles)
    shapes = [(3, 4500), (1, 4500), (3, 1), (1, 1)]
    for a, b in [*((a, b) for a in shapes for b in shapes), ((0, 2), (1, 2)), ((2, 0), (2, 1))]:
        x, y = random(*a), random(*b, seed=1)
        np.testing.assert_array_equal(run_guarded(engine, (x - y).shape, x, y), x - y)
    with pytest.raises(fs.ShapeError, match="Mine: a size of 2 cannot be broadcast to 3"):
        engine.run([random(3, 4), random(2, 4)])


def test_elementwise_never_computes_on_lanes_past_the_end():
    @lang.kernel
    def divide(x, y, out):
        lang.elementwise(lambda a, b: a // b, out, x, y)

    x = np.arange(1, 22, dtype=np.int32)
    engine = engine_of(divide, ("int32", ("n",)), ("int32", ("n",)))
    assert engine.run([x * 3, x])["y0"].tolist() == [3] * 21


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "int8"])
def test_elementwise_on_other_types(dtype):
    x, y = ((random(*shape) * 20).astype(dtypes.of(dtype)) for shape in ((70, 3), (3,)))
    engine = engine_of(subtract, (dtype, x.shape), (dtype, y.shape))
    np.testing.assert_array_equal(engine.run([x, y])["y0"], x - y, strict=True)


def test_a_type_without_arithmetic_is_refused():
    with pytest.raises(fs.UnsupportedError, match="cannot compute with float8_e5m2"):
        engine_of(subtract, ("float8_e5m2", (4,)), ("float8_e5m2", (4,)))


def test_a_check_fails_the_run_and_quotes_the_lane():
    @lang.kernel
    def pick(ids, table, out):
        for row in lang.parallel(ids.shape[0]):
            wanted = ids.load((row, 0), 4)
            lang.check(wanted < table.size, "row ", row, " asks for ", wanted, " of ", table.size)
            out.store((row, 0), table.gather(wanted))

    types = ("int32", ("n", 4)), ("m",)
    engine = engine_of(pick, *types, rule=lambda ids, table: (table.dtype, ids.shape))
    ids, table = np.arange(8, dtype=np.int32).reshape(2, 4), random(8)
    with pytest.raises(fs.DataError, match="Mine: row 1 asks for 6 of 6"):
        engine.run([ids, graphs.guarded(table[:6])])
    np.testing.assert_array_equal(engine.run([ids, table])["y0"], table[ids])


@lang.kernel
def reach(x, at, out, *, how):
    i, last = at[0], lang.first_lanes(2, 4)
    pair = lang.vector([i, i * 0])
    front, back = lang.scratch(x.dtype, 8), lang.local(x.dtype, 8)
    for _ in range(3):
        front, back = back, front
    accesses = {
        "load": lambda: x[i],
        "vector": lambda: x.load(i - 3, 4),
        "masked": lambda: out.store(i - 1, 1.0, last),
        "gather": lambda: x.gather(pair),
        "scatter": lambda: out.scatter(pair, 1.0),
        "moved": lambda: (x + 100).of("int32")[i - 100],
        "swapped": lambda: front.store(i, 1.0),
    }
    accesses[how]()


@pytest.mark.parametrize(
    ("how", "what"),
    [
        *((how, "load reaches element {} of input 0") for how in ("load", "gather", "moved")),
        ("vector", r"load reaches element -?\d+ of input 0"),
        ("masked", r"store reaches element -?\d+ of output 0"),
        ("scatter", "store reaches element {} of output 0"),
        ("swapped", "store reaches outside a scratch array and a local array"),
    ],
)
def test_bounds_are_checked_when_asked(how, what):
    engine = engine_of(reach, ("n",), ("int64", (1,)), attributes={"how": how}, check_bounds=True)
    x = graphs.guarded(random(8))
    for outside in (8, -1, 2**40):
        message = rf"Mine: .*test_user_kernels\.py, line \d+: a {what.format(outside)}"
        with pytest.raises(fs.KernelError, match=message):
            engine.run([x, [outside]])
    assert engine.run([x, [7]])["y0"].shape == (8,)


def test_an_input_cannot_be_written():
    @lang.kernel
    def overwrite(x, out):
        (x + 1)[0] = 0.0

    with pytest.raises(fs.KernelError, match=r"line \d+: input 0 may only be read"):
        engine_of(overwrite, (4,))


def test_tasks_cannot_come_from_data():
    @lang.kernel
    def fickle(x, out):
        for task in lang.parallel(x[0]):
            out[task] = 0

    with pytest.raises(fs.KernelError, match="number of tasks must follow from shapes"):
        engine_of(fickle, ("int64", (4,)))


@pytest.mark.parametrize("size", [0, 1, 6, 7])
def test_a_loop_may_count_down(size):
    @lang.kernel
    def kernel(x, out):
        total = 0.0
        for i in range(x.size - 1, -1, -1):
            total += x[i] ** 5
            out[i] = total

    x = np.arange(size, dtype=np.float32)
    result = fs.Operator("Suffixes", rule=lambda x: x, kernel=kernel)(x)
    assert result.tolist() == np.cumsum(x[::-1] ** 5)[::-1].tolist()


@pytest.mark.parametrize(
    ("step", "index", "exponent", "words"),
    [(0, 0, 1, "cannot be 0"), (1, -1, 1, "count from the end"), (1, 0, 0.5, "an exponent")],
)
def test_what_a_kernel_cannot_do_as_python_would_is_refused(step, index, exponent, words):
    @lang.kernel
    def kernel(x, out):
        for i in range(0, x.size, step):
            out[i] = x[index] ** exponent

    with pytest.raises(fs.KernelError, match=words):
        fs.Operator("Wrong", rule=lambda x: x, kernel=kernel)(np.ones(3, np.float32))


@pytest.mark.parametrize(("dtype", "divisor"), [("float32", 2), ("float32", 1.5), ("int32", -2)])
def test_division_rounds_down(dtype, divisor):
    @lang.kernel
    def kernel(x, out):
        lang.elementwise(lambda a: a // divisor * 100 + a % divisor, out, x)

    x = np.arange(-5, 6).astype(dtype)
    result = fs.Operator("Parts", rule=lambda x: x, kernel=kernel)(x)
    assert result.tolist() == (x // divisor * 100 + x % divisor).tolist()
