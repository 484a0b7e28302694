"""The kernels, at sizes below, at and above their blocks."""

from itertools import product
from unittest import mock

import numpy as np
import pytest

from firesteel import dtypes, graph, ops, symbolic
from firesteel.backends.cuda import loop_kernel, sorting, tiles
from firesteel.backends.cuda.targets import HOPPER, PORTABLE, Settings
from firesteel.graph import emit
from firesteel.graph.primitives import Iota, Scatter
from firesteel.graph.products import Conv, Window
from firesteel.graph.serial import Scan, Sort, Suppress
from tests import graphs
from tests.cuda import engines
from tests.graphs import random
from tests.random_graphs import Generator

TILES = [
    pytest.param(target, dtype, tf32, tile, id=f"{target.capability} {dtype} {tf32} {tile}")
    for target, dtype, tf32 in [
        *product((HOPPER, PORTABLE), ("float16", "int8"), [False]),
        *product([HOPPER], ["float32"], (False, True)),
    ]
    for tile in tiles.for_product(dtypes.of(dtype), Settings(target, tf32))
]


def softmax(x):
    exponentials = ops.exp(x - ops.reduce_max(x, -1, keepdims=True))
    return exponentials / ops.reduce_sum(exponentials, -1, keepdims=True)


@pytest.mark.parametrize(("target", "dtype", "tf32", "tile"), TILES)
def test_every_tile_with_ragged_edges(gpu, is_real, target, dtype, tf32, tile):
    if target.is_hopper and gpu.gpu.capability != 90:
        pytest.skip("needs an sm_90 GPU")
    is_bytes = dtype == "int8"
    depth, columns = tile.depth * (tile.splits + 2) - (16 if is_bytes else 8), tile.columns + 8

    def values(*shape):
        return (
            (random(*shape) * 60).astype("i").astype(dtype)
            if is_bytes
            else random(*shape, dtype=dtype)
        )

    def wide(x):
        return ops.cast(x, "int32") if is_bytes else x

    w, bias, filters = values(depth, columns), values(columns), values(columns, 24, 3, 3)
    conv = Conv((Window(3, 1, 1, 1, 1), Window(3, 2, 1, 0, 1)))
    traced = graphs.trace(
        lambda x, image: [
            ops.relu(wide(x) @ wide(graph.constant(w)) + wide(graph.constant(bias))),
            emit(conv, wide(image), wide(graph.constant(filters))),
        ],
        (dtype, ("n", depth)),
        (dtype, ("m", 24, 7, 9)),
    )
    with mock.patch.object(tiles, "for_product", lambda *_: [tile]):
        engine = engines.build(traced, target.name, options={"tf32": tf32})
    for rows, images in [(tile.rows + 1, 1), *[(1, 3), (140 * tile.rows, 600)] * is_real]:
        inputs = values(rows, depth), values(images, 24, 7, 9)
        engines.agree(traced, engine, *inputs, tolerance=4e-3 if tf32 else None)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float64", "int32", "int8"])
@pytest.mark.parametrize(
    "shapes", [((1, 1), (1, 2)), ((2, 3, 19, 37), (2, 3, 37, 21)), ((5, 0), (0, 7))]
)
def test_products_of_activations(gpu, dtype, shapes):
    a, b = ((random(*shape) * 4).astype(dtypes.of(dtype)) for shape in shapes)
    engines.check(lambda a, b: [a @ b, a @ b[..., :1]], a, b)


def test_a_transposed_right_operand_is_read_in_place(gpu):
    a, b = random(24, 40, dtype="float16"), random(56, 40, dtype="float16")
    engine = engines.check(lambda a, b: a @ ops.transpose(b), a, b)
    assert graphs.kinds(engine) == ["tiledmatmul"]


def test_float32_is_tf32_only_by_the_option(gpu, is_real):
    a, b = random(64, 256), random(256, 64)
    traced = graphs.trace(lambda a: a @ graph.constant(b), a.shape)
    errors = [
        np.linalg.norm(
            engines.build(traced, options={"tf32": tf32}).run(a)["y0"] - a.astype("d") @ b
        )
        / np.linalg.norm(a @ b)
        for tf32 in (False, True)
    ]
    assert errors[0] < 1e-6 and errors[1] < 2e-3
    assert errors[1] > 1e-5 or not is_real


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    ("shape", "filters", "windows", "groups"),
    [
        ((2, 3, 17, 18), 10, [Window(7, 2, 1, 3, 3)] * 2, 1),
        ((1, 64, 9, 9), 72, [Window(3, 1, 1, 1, 1)] * 2, 1),
        ((3, 13, 40), 5, [Window(4, 3, 2, 2, 5)], 1),
        ((1, 16, 5, 6, 7), 8, [Window(2, 1, 1, 1, 0)] * 3, 2),
        ((2, 24, 9, 10), 24, [Window(3, 2, 1, 1, 1)] * 2, 24),
        ((2, 8, 12, 12), 16, [Window(7, 1, 1, 3, 3)] * 2, 8),
        ((2, 32, 8, 8), 16, [Window(1, 2)] * 2, 1),
    ],
)
def test_convolutions(gpu, dtype, shape, filters, windows, groups):
    w = random(filters, shape[1] // groups, *(window.size for window in windows), dtype=dtype)
    conv = Conv(tuple(windows), groups)
    engines.check(
        lambda x: emit(conv, x, graph.constant(w)), random(*shape, dtype=dtype), free=True
    )


def test_each_lane_takes_a_large_window_among_many_rows(gpu):
    w, conv = random(8, 1, 7, 7), Conv((Window(7, 1, 1, 3, 3),) * 2, 8)
    with mock.patch.object(loop_kernel, "_MANY_ROWS", 1):
        engines.check(lambda x: emit(conv, x, graph.constant(w)), random(2, 8, 5, 9))


def attention(q, k, v, mask):
    scores = ops.widen(q @ ops.transpose(k, (0, 2, 1))) * 0.2 + mask
    return ops.cast(softmax(scores), v.dtype) @ v


@pytest.mark.parametrize(
    ("dtype", "tile"),
    [
        (name, tile)
        for name in ("float16", "float32")
        for tile in tiles.for_attention(dtypes.of(name))
    ],
    ids=str,
)
@pytest.mark.parametrize("head", [40, 136])
def test_every_attention_tile(gpu, dtype, tile, head):
    types = [(dtype, (2, size, head)) for size in "mnn"]
    traced = graphs.trace(attention, *types, (1, "m", "n"))
    with mock.patch.object(tiles, "for_attention", lambda *_: [tile]):
        engine = engines.build(traced)
    assert graphs.kinds(engine) == ["flashattention"]
    for m, n in [(tile.rows + 3, 2 * tile.columns + 1), (3, 1), (2, 0)]:
        q, k, v = (random(2, size, head, dtype=dtype, seed=s) for s, size in enumerate((m, n, n)))
        mask = random(1, m, n)
        mask[0, 0], mask[0, 1], mask[0, 2:, : n - 1] = -np.inf, -3.4e38, -np.inf
        mask[0, 3:] = 0
        engines.agree(traced, engine, q, k, v, mask, tolerance=4e-3 if dtype == "float16" else None)


@pytest.mark.parametrize("length", [1, 7, 384, 1025, 9001])
def test_rows(gpu, length):
    def function(x):
        centered = x - ops.reduce_sum(x, -1, keepdims=True) / length
        return [softmax(x), ops.reduce_sum(centered * centered, -1), ops.reduce_min(x, 0)]

    x = random(5, length)
    x[3, length // 2] = np.nan
    engines.check(function, x, free=True)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", "bool"])
def test_reductions_with_every_size_free(gpu, dtype):
    reduce = ops.reduce_max if dtype == "bool" else ops.reduce_sum
    traced = graphs.trace(
        lambda x: [reduce(x, a) for a in (0, 2, (0, 2), None)], (dtype, tuple("abc"))
    )
    engine = engines.build(traced)
    for shape in [(70, 3, 300), (1, 1, 1), (0, 2, 5), (2, 3, 0)]:
        engines.agree(traced, engine, (random(*shape) * 9).astype("i").astype(dtype))


def test_a_few_long_rows_are_shared_among_blocks(gpu):
    traced = graphs.trace(lambda x: [softmax(x), ops.reduce_min(x, (0, 2))], ("n", 2, 20001))
    engine = engines.build(traced)
    assert "float32[n, 2, 10]" in [launch.result for launch in engine.program.launches]
    for n in (0, 2):
        engines.agree(traced, engine, random(n, 2, 20001))


def test_transposes_and_pads(gpu):
    def function(x):
        return [ops.transpose(x, (2, 0, 1)), ops.pad(ops.flip(x, 2), (0, 1, 2), (1, 0, 3), 7.0)]

    engines.check(function, random(3, 45, 70), free=True)


@pytest.mark.parametrize("function", [None, "add", "max"])
@pytest.mark.parametrize(("count", "width"), [(150, 1), (150, 3), (4, 200)])
def test_scatters_keep_their_order(gpu, function, count, width):
    def scatter(x, updates, rows):
        places = ops.broadcast(rows[:, None], emit(Iota((1, width), axis, dtypes.INT64)))
        return emit(Scatter(function), x, updates, *places)

    axis = symbolic.axes((1, width))[1]
    rows = np.random.default_rng(0).integers(0, min(count - 1, 9), count)
    engines.check(scatter, random(11, width), random(count, width), rows, tolerance=1e-30)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int64", "uint8"])
@pytest.mark.parametrize("length", [1, 33, 1100])
def test_scans_and_sorts(gpu, dtype, length):
    x = (random(2, length) * 3).round().astype("i").astype(dtype)
    if x.dtype.kind == "f":
        x[1, ::7], x[0, -1] = np.nan, -0.0

    def function(x):
        sorts = [Sort(length, False), Sort(min(length, 5), True)]
        return [emit(primitive, x) for primitive in (Scan("add"), Scan("max"), *sorts)]

    engines.check(function, x, free=True)


@pytest.mark.parametrize("large_tensors", [False, True])
def test_long_rows_are_sorted_in_passes(gpu, is_real, large_tensors):
    def function(x):
        count = x.shape[-1]
        return [emit(Sort(count, False), x), emit(Sort(symbolic.minimum(count, 70), True), x)]

    traced = graphs.trace(function, (2, "n"))
    with mock.patch.object(sorting, "RUNS", sorting.RUNS if is_real else (32, 128)):
        engine = engines.build(traced, options={"large_tensors": large_tensors})
    assert graphs.kinds(engine).count("merge") == 6
    for length in [0, 1, 128, 301, *[32768, 200_001] * is_real]:
        x = (random(2, length) * length / 8).round()
        x[1, ::7] = np.nan
        engines.agree(traced, engine, x)


@pytest.mark.parametrize(("count", "most"), [(1, 5), (50, 0), (50, 7), (1300, 40)])
def test_suppression(gpu, count, most):
    corners = np.random.default_rng(0).random((2, count, 2), np.float32) * 6
    boxes = np.concatenate([corners, corners + 1], -1)
    scalars = np.array([count, count // 2]), np.array(most), np.array(0.2, np.float32)
    engines.check(lambda *inputs: emit(Suppress(), *inputs), boxes, *scalars)


@pytest.mark.parametrize("seed", range(60))
def test_random_graphs(gpu, seed):
    generator = Generator(seed)
    engine = engines.build(generator.graph, options={"large_tensors": seed % 4 == 3})
    for _ in range(2):
        engines.agree(generator.graph, engine, *generator.inputs(), tolerance=1e-4)
