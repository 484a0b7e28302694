import functools
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import firesteel as fs
from tests import engines
from tests.engines import PATIENCE, WIDTH, Gate, mlp, rows
from tests.onnx_models import assert_close, parse


def watched(engine):
    """The engine placed anew, and the shape of the first input in each of its runs."""
    engine, shapes = fs.load(engine), []
    run = engine._run
    engine._run = lambda inputs, *rest: shapes.append(inputs[0].shape) or run(inputs, *rest)
    return engine, shapes


@functools.cache
def built(text, **shapes):
    return fs.build(parse(text, table=np.arange(10, dtype=np.float32)), shapes=shapes)


GATHER = "g (int64[n, m] ids) => (y) { y = Gather(table, ids) }"
CENTRE = "g (float[n, 2] x) => (y) { m = ReduceMax<axes = [0]>(x)  y = Sub(x, m) }"
CENTRE = '<ir_version: 8, opset_import: ["": 13]>\n' + CENTRE


@pytest.mark.parametrize(
    ("size", "options", "runs"),
    [(4, {}, [4, 4, 4]), (fs.Range(3, 8), {}, [8, 3]), ("n", {"max_batch": 6}, [6, 4])],
)
def test_any_number_of_rows_is_split_and_padded(size, options, runs):
    engine, shapes = watched(built(GATHER, ids=(size, 2)))
    batcher = fs.Batcher(engine, timeout=0, **options)
    for count in (10, 1, 0):
        ids = np.arange(2 * count).reshape(count, 2) % 10
        assert_close(batcher.run(ids)["y"], ids.astype(np.float32))
    assert [shape[0] for shape in shapes[: len(runs)]] == runs


def test_requests_merge_until_the_batch_is_full():
    engine, shapes = watched(mlp())
    batcher = fs.Batcher(engine, max_batch=6, timeout=PATIENCE)
    futures = [batcher.submit(rows(n)) for n in (1, 2, 4, 5)]
    for n, future in zip((1, 2, 4, 5), futures, strict=True):
        y = future.result(PATIENCE / 2)["y"]
        assert_close(y, engines.mlp_answer(rows(n)))
        assert y.base is None
    assert shapes == [(6, WIDTH)] * 2


def test_by_default_it_waits_only_for_as_many_callers_as_it_has_seen(monkeypatch):
    monkeypatch.setattr("firesteel.runtime.batcher._DEFAULT_TIMEOUT", PATIENCE)
    engine, shapes = watched(mlp())
    batcher = fs.Batcher(engine, max_batch=6)
    for counts in ([2, 2, 2], [1, 1, 1], [6], [1], [2]):
        for future in [batcher.submit(rows(n)) for n in counts]:
            future.result(PATIENCE / 2)
    assert [shape[0] for shape in shapes] == [6, 3, 6, 1, 2]


def test_many_callers_on_several_devices_each_get_their_own_rows():
    placed = [fs.load(mlp(), device=f"cpu:{core}") for core in fs.Device().cores[:2]]
    batcher = fs.Batcher(placed, max_batch=8)

    def call(seed):
        x = rows(seed % 13, seed)
        assert_close(batcher.run(x)["y"], mlp().run(x)["y"])

    with ThreadPoolExecutor(16) as threads:
        list(threads.map(call, range(200)))


def test_one_request_is_spread_over_the_engines():
    gates = [Gate(), Gate()]
    future = fs.Batcher([x.engine for x in gates], max_batch=2, independent=True).submit(
        [[1, 2, 3, 4]]
    )
    for gate in gates:
        gate.await_arrival()
    for gate in reversed(gates):
        gate.opened.set()
    assert future.result(PATIENCE)["y"].tolist() == [2, 4, 6, 8]


def test_a_bad_request_fails_alone_and_a_cancelled_one_is_left_out():
    engine, shapes = watched(built(GATHER, ids=("n", "m")))
    batcher = fs.Batcher(engine, max_batch=4, timeout=PATIENCE)
    cancelled = batcher.submit([[[9]]])
    assert cancelled.cancel()
    futures = [batcher.submit([x]) for x in ([[1]], [[99]], [2], [[0.5]], [[3]], [[4]])]
    results = [
        type(x.exception(PATIENCE / 2)) if x.exception() else x.result()["y"] for x in futures
    ]
    assert results == [1, fs.DataError, fs.ShapeError, fs.InputError, 3, 4]
    assert shapes[0] == (4, 1)


def test_a_cancelled_request_is_freed_while_the_engine_is_busy():
    gate, heard = Gate(), []
    batcher = fs.Batcher(gate.engine, on_batch=lambda requests, _: heard.append(requests))
    first = batcher.submit([[1]])
    gate.await_arrival()
    x = np.ones(3, np.float32)
    waiting, held = batcher.submit(x), weakref.ref(x)
    del x
    assert held() is not None
    assert waiting.cancel()
    assert held() is None
    gate.opened.set()
    assert first.result(PATIENCE)["y"].tolist() == [2]
    assert heard == [1]


def test_requests_that_run_whole_need_no_batch_axis():
    engine = built("g (float[2] a, float[3, 1] b) => (y) { y = Add(a, b) }")
    batcher = fs.Batcher(engine, independent=False)
    assert batcher.run([[1, 2], [[0], [1], [2]]])["y"].tolist() == [[1, 2], [2, 3], [3, 4]]


def test_a_run_stops_once_all_its_requests_are_cancelled():
    engine, shapes = watched(engines.counter())
    batcher = fs.Batcher(engine, max_batch=2, timeout=PATIENCE, independent=True)
    endless = [batcher.submit({"trips": 2**39, "x": [0]}) for _ in range(2)]
    while not shapes:
        time.sleep(0.001)
    assert all(future.cancel() for future in endless)
    assert batcher.submit({"trips": 2, "x": [0, 1]}).result(PATIENCE)["y"].tolist() == [2, 3]


def test_only_requests_that_agree_off_the_batch_axis_share_a_run():
    text = "g (float[m, n] x, float[m, 1] k) => (y, s) { y = Mul(x, k)  s = Neg(k) }"
    engine, shapes = watched(built(text))
    batcher = fs.Batcher(engine, max_batch=2, timeout=PATIENCE, input_axes={"x": -1})
    requests = [
        (np.full((m, 1), x), np.full((m, 1), k)) for x in (1, 2) for m in (3, 4) for k in (5, 6)
    ]
    for (x, k), future in zip(requests, list(map(batcher.submit, requests)), strict=True):
        assert_close(
            list(future.result(PATIENCE / 2).values()), [np.float32(x * k), np.float32(-k)]
        )
    assert sorted(shapes) == [(3, 2), (3, 2), (4, 2), (4, 2)]


def test_a_model_that_mixes_rows_gets_each_request_whole_and_alone():
    engine, shapes = watched(built(CENTRE))
    batcher = fs.Batcher(engine, max_batch=2, timeout=PATIENCE)
    requests = [np.float32(rows(n)[:, :2]) for n in (1, 1, 5)]
    for x, future in zip(requests, list(map(batcher.submit, requests)), strict=True):
        assert_close(future.result(PATIENCE / 2)["y"], x - x.max(0))
    assert not batcher.independent and shapes == [(1, 2), (1, 2), (5, 2)]
    with pytest.raises(fs.ShapeError, match="may mix its rows"):
        fs.Batcher(built(CENTRE, x=(4, 2))).run(np.ones((3, 2)))
    assert fs.Batcher(built(CENTRE, x=(1, 2))).run(requests[2])["y"].tolist() == [[0, 0]] * 5


def test_a_request_that_the_engine_takes_as_it_is_gets_that_answer():
    ones = np.ones((3, 5), np.float32)
    for text, inputs in [
        ("g (float[1, 5] x) => (y) { y = NonZero(x) }", [ones[:1]]),
        ("g (float[1, 5] x) => (y) { y = Squeeze(x) }", [ones[:1]]),
        ("g (float[m, 5] x, float[n, 5] z) => (y) { y = Add(x, z) }", [ones, ones[:1]]),
        (
            "g (float[m, 5] x, float[n, 5] z) => (y) { y = Concat<axis = 0>(x, z) }",
            [ones, ones[1:]],
        ),
    ]:
        assert_close(fs.Batcher(built(text)).run(inputs)["y"], built(text).run(inputs)["y"])
    with pytest.raises(fs.ShapeError, match="must be equal"):
        tied = built("g (float[n, 5] x, float[n, 5] z) => (y) { y = Add(x, z) }")
        fs.Batcher(tied).run([ones, ones[1:]])


def test_an_output_with_no_rows_is_never_just_that_of_the_first_run():
    batcher = fs.Batcher(built("g (float[1, 2] x) => (y) { y = ReduceSum<keepdims = 0>(x) }"))
    with pytest.raises(fs.ShapeError, match="differs between the 2 runs"):
        batcher.run([[[1, 2], [3, 4]]])
    assert np.isnan(batcher.run([[[1, np.nan], [np.nan, 4]]])["y"])


def test_an_output_that_turns_out_not_to_have_the_rows():
    batcher = fs.Batcher(engines.lookup(), independent=True)
    with pytest.raises(fs.ShapeError, match="'found' has 1 along axis 0, for 3 rows"):
        batcher.run([[1, 2, 3]])


@pytest.mark.parametrize(
    "options",
    [
        {"max_batch": 0},
        {"timeout": -1},
        {"timeout": float("nan")},
        {"timeout": float("inf")},
        {"input_axes": [1]},
        {"input_axes": {"z": 0}},
        {"input_axes": {"x": 2}},
        {"input_axes": {"x": None}},
        {"output_axes": {"x": 0}},
    ],
)
def test_bad_options(options):
    with pytest.raises(fs.OptionError):
        fs.Batcher(mlp(), **options)


def test_bad_engines():
    for given in ([], None, "a.engine", [mlp(), engines.lookup()]):
        with pytest.raises(fs.OptionError):
            fs.Batcher(given)
