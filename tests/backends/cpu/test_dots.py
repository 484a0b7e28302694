"""Products of narrow types, by every instruction of every target. An instruction that this machine
lacks runs as its portable meaning."""

import itertools
import re

import numpy as np
import pytest

from firesteel import dtypes, graph, ops
from firesteel.backends.cpu import assembler, dots, targets
from firesteel.backends.cpu.backend import CpuBackend
from firesteel.compiler import build
from firesteel.graph.products import Conv
from firesteel.ops import Window, quantization
from tests import graphs
from tests.backends.cpu.test_kernels import around

# A row that several targets share is tested with the last of them.
_SHARED = {
    (target.vector_bytes, *row): (name, row[0])
    for name, target in targets.TARGETS.items()
    for row in target.dots
}
ROWS = list(_SHARED.values())
every_row = pytest.mark.parametrize(
    ("tiles", "dot"), ROWS, ids=[f"{name}-{dot.name}-{dot.words}" for name, dot in ROWS]
)
WIDE_WEIGHTS = {0: 127, 1: 64, 2: 32}
_PICTURES = [(2, 13, 18), (1, 2, 3)]


def integers(dtype, *shape, limit=None):
    """Half of them are at the ends of the range, where an overflow would show."""
    low, high = dtypes.extremes(np.dtype(dtype)) if limit is None else (-limit, limit)
    rng = np.random.default_rng(shape)
    return np.clip(rng.integers(2 * low - high, 2 * high - low, shape), low, high).astype(dtype)


def operands(dot):
    """Makers of inputs and weights for which `dot` is the fastest exact way."""
    if dot.sums != dtypes.INT32:
        return [lambda *shape: graphs.random(*shape, dtype=dot.left)] * 2
    limit = WIDE_WEIGHTS[dot.short_words] if dot.right == dtypes.INT8 else None
    return (
        lambda *shape: integers(dot.left, *shape),
        lambda *shape: integers(dot.right, *shape, limit=limit),
    )


def centred(x, zero=None):
    x = x if isinstance(x, graph.Value) else ops.constant(x)
    if dtypes.is_float(x.dtype):
        return x
    return quantization.centre(x, None if zero is None else ops.constant(zero, x.dtype))


def chosen(traced, tiles):
    """The way that each product of the lowered graph multiplies."""
    lowered = CpuBackend(targets.TARGETS[tiles]).lower(traced)
    return [node.primitive.tile.dot for node in lowered.walk() if hasattr(node.primitive, "tile")]


def matmul(dot):
    make_input, make_weight = operands(dot)
    weights = [make_weight(56, n) for n in (7, 65)]
    traced = graphs.trace(
        lambda a: [centred(a) @ centred(w) for w in weights], (dot.left, ("m", 56))
    )
    return traced, [[make_input(m, 56)] for m in (*range(15), 145)]


def convolution(dot):
    make_input, make_weight = operands(dot)
    zero, windows = 3 if dot.left.itemsize == 1 else None, [Window(3, 2, 1, 1, 2)] * 2
    traced = graphs.trace(
        lambda x: ops.conv(centred(x, zero), centred(make_weight(34, 8, 3, 3)), windows, 2),
        (dot.left, ("n", 16, "h", 5)),
    )
    return traced, [[make_input(n, 16, h, 5)] for n, h in [(1, 1), (2, 9)]]


def check(traced, runs, tiles):
    engine = graphs.build(traced, tiles)
    lowered = CpuBackend(targets.TARGETS[tiles]).lower(traced)
    for inputs in runs:
        results = graphs.agree(traced, engine, *inputs, tolerance=2**-7)
        for result, meaning in zip(results, graph.evaluate(lowered, inputs), strict=True):
            graphs.assert_same(result, meaning, 2**-7)
    return engine


@pytest.mark.parametrize("make", [pytest.param(matmul, marks=pytest.mark.heavy), convolution])
@every_row
def test_row_of_the_table(tiles, dot, make):
    traced, runs = make(dot)
    assert set(chosen(traced, tiles)) == {dot}
    check(traced, runs, tiles)


@every_row
def test_llvm_selects_the_instruction(tiles, dot, monkeypatch):
    listings = []

    def listed(sources, machine, _):
        emitter = assembler._target_machine(machine)
        listings.extend(emitter.emit_assembly(assembler.optimize(s, machine)) for s in sources)
        raise StopIteration

    monkeypatch.setattr(assembler, "assemble_all", listed)
    _, make_weight = operands(dot)
    traced = graphs.trace(lambda a: centred(a) @ centred(make_weight(64, 64)), (dot.left, (60, 64)))
    with pytest.raises(StopIteration):
        build(graph.Network(traced, ["y"]), target=tiles)
    register = {16: r"(xmm|v\d)", 32: "ymm", 64: "zmm"}[targets.TARGETS[tiles].vector_bytes]
    assert re.search(rf"{dot.name}\s.*{register}", "".join(listings))
    assert ("pmaddwd" in "".join(listings)) == dot.name.startswith("pmadd")


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ([32, 32, 0, 0, 32, 32, 0, 0], dots.PMADDUBSW_TWICE),
        ([127, -128, 127, -128, 1, 0, 0, 0], dots.PMADDUBSW_TWICE),
        ([32, 32, 0, 0, 32, 33, 0, 0], dots.PMADDUBSW),
        ([0, 0, -64, -64, 0, 0, -1, 0], dots.PMADDUBSW),
        ([0, 0, 0, 0, 0, 0, 64, 65], dots.PMADDWD),
        ([-128, -1, 0, 0, 0, 0, 0, 0], dots.PMADDWD),
    ],
)
def test_sums_are_short_only_if_they_cannot_saturate(word, expected):
    w = np.zeros((16, 9), np.int8)
    w[8:, 5] = word
    traced = graphs.trace(lambda a: centred(a) @ centred(w), ("uint8", (256, 16)))
    assert chosen(traced, "x86-64-v3") == [expected]
    every_extreme = np.array(list(itertools.product((0, 255), repeat=8)), np.uint8)
    check(traced, [[np.tile(every_extreme, 2)]], "x86-64-v3")


@pytest.mark.parametrize(
    "tiles", ["x86-64-v3", pytest.param("aarch64+dotprod", marks=pytest.mark.heavy)]
)
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_zero_points_and_depths_that_are_not_whole_words(tiles, dtype):
    def products(x, zero):
        padded, plain = [Window(3, 1, 1, 1, 1)] * 2, [Window(2)] * 2
        results = []
        for left in (centred(x, 100), quantization.centre(x, zero)):
            for windows, groups in [(padded, 1), (plain, 1), (padded, 2), (padded, 6)]:
                shape = (6, 6 // groups, *(window.size for window in windows))
                w = centred(integers("int8", *shape, limit=32))
                results.append(ops.conv(left, w, windows, groups))
            results.append(left @ centred(integers("int8", 5, 3, limit=32)))
        return results

    traced = graphs.trace(products, (dtype, (2, 6, 4, 5)), (dtype, ()))
    assert dtypes.INT32 not in [dot.left for dot in chosen(traced, tiles)]
    check(traced, [[integers(dtype, 2, 6, 4, 5), np.array(77, dtype)]], tiles)


def test_two_inputs_of_any_size():
    types = ("uint8", ("b", "m", "k")), ("int8", ("b", "k", "n"))
    traced = graphs.trace(lambda a, b: centred(a, 255) @ centred(b, 127), *types)
    assert chosen(traced, "x86-64-v3") == [dots.PMADDWD]
    sizes = zip(around(5, 10), around(1, 8), around(8, 16), strict=True)
    runs = [[integers("uint8", 2, m, k), integers("int8", 2, k, n)] for m, k, n in sizes]
    check(traced, runs, "x86-64-v3")


@pytest.mark.parametrize(
    "left",
    [
        lambda x: centred(x, -1),
        lambda x: ops.cast(ops.cast(x, "uint16"), "int32"),
        lambda x: ops.cast(ops.cast(x, "uint8") - 200, "int32"),
        lambda x: ops.pad(centred(ops.cast(x, "uint8")), [1, 0], [0, 0], 40_000),
    ],
)
def test_what_only_looks_narrow_is_exact(left):
    w = integers("int8", 8, 9)
    graphs.check(lambda x: left(x) @ centred(w), integers("int16", 7, 8))


@pytest.mark.parametrize(
    ("dtype", "limit", "is_fast"),
    [("uint8", 127, True), ("int16", 50, True), ("int16", 999, False)],
)
def test_depthwise_sums_integers_as_floats_only_if_that_is_exact(dtype, limit, is_fast):
    w = integers("int16", 19, 1, 3, 3, limit=limit)
    engine = graphs.check(
        lambda x: ops.conv(
            centred(x, 9 if dtype == "uint8" else None), centred(w), [Window(3, 1, 1, 1, 1)] * 2, 19
        ),
        integers(dtype, 2, 19, 5, 11),
    )
    assert ("depthwiseconv" in graphs.kinds(engine)) == is_fast


def winograd(dtype="uint8", zero=128, channels=32, limit=127, taps=(3, 3), groups=1):
    """The first filters, and the first picture, make the largest sums and transforms."""
    w = integers("int16", 40, channels // groups, *taps, limit=limit)
    w[0], w[1] = limit, -limit
    windows = [Window(size, 1, 1, 1, size // 2) for size in taps]
    traced = graphs.trace(
        lambda x: ops.conv(centred(x, zero), centred(w), windows, groups),
        (dtype, ("n", channels, *"hw"[: len(taps)])),
    )
    pictures = [integers(dtype, n, channels, *size[: len(taps)]) for n, *size in _PICTURES]
    pictures[0][0] = np.iinfo(dtype).max
    return traced, [[x] for x in pictures]


@pytest.mark.parametrize(
    ("tiles", "keywords", "is_transformed"),
    [
        ("x86-64-v3", {}, True),
        ("x86-64-v3", {"dtype": "int8", "zero": 5, "limit": 227, "groups": 2}, True),
        ("x86-64-v3", {"limit": 228}, False),
        ("x86-64-v3", {"channels": 112, "zero": 0}, True),
        ("x86-64-v3", {"channels": 116, "zero": 0}, False),
        ("x86-64-v3", {"dtype": "int16", "zero": None}, False),
        ("x86-64-v3", {"taps": (3,), "channels": 100}, True),
        ("x86-64-v4", {"channels": 64}, True),
        ("aarch64", {"taps": (2, 3)}, True),
    ],
    ids=str,
)
def test_winograd_on_integers_only_where_it_is_exact(tiles, keywords, is_transformed):
    engine = check(*winograd(**keywords), tiles)
    assert ("winogradconv" in graphs.kinds(engine)) == is_transformed


def test_a_refit_may_bring_any_weights():
    small, large = (integers("int8", 16, 16, 3, 3, limit=limit) for limit in (3, 127))

    def traced(w):
        return graphs.trace(
            lambda x: ops.conv(centred(x, 7), centred(ops.constant(w, name="w")), [Window(3)] * 2),
            ("uint8", (1, 16, 14, 14)),
        )

    engine = graphs.build(traced(small), refittable=True)
    engine.refit({"w": large})
    graphs.agree(traced(large), engine, integers("uint8", 1, 16, 14, 14))


@pytest.mark.parametrize("tiles", ["x86-64-v2", "x86-64-v3"])
@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_half_weights_stay_half(tiles, half):
    w, x = graphs.random(301, 400, dtype=half), graphs.random(7, 301, dtype=half)
    engine = graphs.check(lambda a: a @ ops.constant(w), x, tiles=tiles, tolerance=2**-7)
    assert engine.image.nbytes < 1.5 * w.nbytes


@pytest.mark.parametrize("tiles", ["x86-64-v2", None])
def test_quantizing_casts(tiles):
    def casts(x):
        forms = (ops.rint(ops.clip(x, 0, 255)), ops.clip(x, 0, 255), ops.clip(x, 1, 255))
        wholes = [ops.cast(y, "int32") for y in (*forms, ops.rint(x))]
        return [ops.cast(y, "uint8") for y in wholes] + [ops.cast(ops.rint(-x), "int32")]

    edges = [np.nan, np.inf, -np.inf, 2**31, -(2**31), 1e10, -1e10, 65536, 40000, -40000]
    x = np.array([*edges, *np.arange(-3, 260, 0.25), *edges], np.float32)
    graphs.check(casts, x, tiles=tiles)


def test_what_the_quantizer_is_told():
    avx2, vnni = (CpuBackend(targets.TARGETS[name]) for name in ("x86-64-v3", "x86-64-v4+bf16"))
    assert (avx2.short_sum_words, vnni.short_sum_words) == (2, 0)
    x = (1, 128, 28, 28)
    for size, stride, expected in [(3, 1, True), (3, 2, False), (1, 1, False)]:
        conv, w = Conv((Window(size, stride, 1, size // 2, size // 2),) * 2), (128, 128, size, size)
        assert avx2.keeps_float(conv, x, w, "int16") == expected
        assert not avx2.keeps_float(conv, x, w)
    assert vnni.keeps_float(Conv((Window(3),) * 2, 128), x, (128, 1, 3, 3))
    assert "multiplied in float32" in avx2.describe("bf16")
    assert "vdpbf16ps" in vnni.describe("bf16")
    assert "vpdpwssd" in vnni.describe("int16")
