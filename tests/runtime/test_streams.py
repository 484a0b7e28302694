import asyncio
import concurrent.futures
import gc
import threading
import time
import weakref

import numpy as np
import pytest

import firesteel as fs
from tests.engines import FOREVER, PATIENCE, Gate, counter, lookup, mlp, rows, same


def test_a_stream_runs_in_order_and_feeds_one_run_to_the_next():
    stream, expected = fs.Stream(), rows(30)
    buffer = fs.Buffer(expected.shape, "float32")
    buffer.copy_from(rows(30), stream)
    for _ in range(20):
        expected = mlp().run(expected)["y"]
        future = mlp().submit(buffer, out={"y": buffer}, stream=stream)
    buffer.copy_to(result := np.empty_like(expected), stream)
    stream.synchronize(PATIENCE)
    assert stream.done() and isinstance(future, concurrent.futures.Future)
    assert future.result(0)["y"] is buffer
    same(result, expected)


def test_callers_that_wait_and_so_do_work_themselves_keep_the_order():
    stream, total = fs.Stream(), np.zeros(1)

    def add(_):
        counter().submit({"trips": 1, "x": total}, {"y": total}, stream=stream).result()

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        list(threads.map(add, range(1000)))
    assert total == [1000]


def test_streams_run_side_by_side():
    gate, first = Gate(), fs.Stream()
    futures = [
        gate.engine.submit([[n]], stream=s) for n, s in enumerate([first, first, fs.Stream()])
    ]
    gate.await_arrival(), gate.await_arrival()
    assert sorted(gate.seen) == [[0], [2]] and not first.done()
    assert [future.running() for future in futures] == [True, False, True]
    gate.opened.set()
    assert [future.result(PATIENCE)["y"] for future in futures] == [0, 2, 4]


def test_a_thousand_streams_and_their_waits_take_few_threads():
    gate, start, before = Gate(), fs.Stream(), threading.active_count()
    gate.engine.submit([[0]], stream=start)
    event, futures = start.record(), []
    for n in range(1000):
        (stream := fs.Stream()).wait(event)
        futures.append(lookup().submit([[n % 10]], stream=stream))
    assert lookup().submit([[1]]).result(PATIENCE)["y"] == [2]
    assert not event.done() and not any(future.done() for future in futures)
    assert threading.active_count() - before <= len(fs.Device().cores) + 4
    gate.opened.set()
    assert [x.result(PATIENCE)["y"][0] for x in futures] == [n % 10 * 2 for n in range(1000)]


def test_events_measure_the_work_between_them():
    gate, stream = Gate(), fs.Stream()
    outer = time.perf_counter()
    start = stream.record()
    gate.engine.submit([[0]], stream=stream)
    end = fs.Event().record(stream)
    gate.await_arrival()
    inner = time.perf_counter()
    with pytest.raises(TimeoutError):
        end.synchronize(0.01)
    inner = time.perf_counter() - inner
    gate.opened.set()
    assert inner <= end.seconds_since(start) <= time.perf_counter() - outer


def test_misuse_is_refused():
    stream, gate, refusals = fs.Stream(), Gate(), []
    for misuse in (
        fs.Event().synchronize,
        lambda: stream.wait(fs.Event()),
        lambda: stream.wait(stream),
        lambda: mlp().submit(rows(1), stream=0),
    ):
        with pytest.raises(fs.OptionError):
            misuse()

    def wait_for_itself(_):
        for wait in (stream.synchronize, mlp().submit(rows(1), stream=stream).result):
            with pytest.raises(fs.OptionError) as refusal:
                wait()
            refusals.append(refusal)

    gate.engine.submit([[0]], stream=stream).add_done_callback(wait_for_itself)
    gate.opened.set()
    stream.synchronize(PATIENCE)
    assert len(refusals) == 2


@pytest.mark.parametrize("limit", [None, 10**6])
def test_an_error_belongs_to_its_own_future(limit):
    engine, stream = fs.load(lookup(), memory_limit=limit), fs.Stream()
    futures = [engine.submit(x, stream=stream) for x in ([[99]], {}, [[[1]]], [[4]])]
    kinds = [type(future.exception(PATIENCE)) for future in futures]
    assert kinds == [fs.DataError, fs.InputError, fs.ShapeError, type(None)]
    assert futures[3].result()["y"] == [8]


def test_the_caller_may_refill_its_dict():
    gate, stream, inputs = Gate(), fs.Stream(), {"ids": [1]}
    gate.engine.submit([[0]], stream=stream)
    future = lookup().submit(inputs, stream=stream)
    inputs["ids"] = [2]
    gate.opened.set()
    assert future.result(PATIENCE)["y"] == [2]


def test_cancel_drops_waiting_work_and_stops_running_work():
    gate, stream = Gate(), fs.Stream()
    running = counter().submit(FOREVER, stream=stream)
    waiting = gate.engine.submit([[1]], stream=stream)
    after = counter().submit({"trips": 3, "x": [1]}, stream=stream)
    while not running.running():
        time.sleep(0.001)
    time.sleep(0.01)
    assert waiting.cancel() and running.cancel()
    assert after.result(PATIENCE)["y"] == [4] and not after.cancel() and not gate.seen
    assert not concurrent.futures.wait([running, waiting], PATIENCE).not_done
    with pytest.raises(concurrent.futures.CancelledError):
        running.result()


def test_a_late_cancel_never_reaches_the_next_run():
    engine, stream = fs.load(counter()), fs.Stream()
    for n in range(200):
        future = engine.submit({"trips": 50, "x": [0]}, stream=stream)
        time.sleep(n * 1e-6)
        future.cancel()
        assert engine.submit({"trips": 2, "x": [0]}, stream=stream).result(PATIENCE)["y"] == [2]


def test_await():
    async def main():
        stream = fs.Stream()
        endless = counter().submit(FOREVER, stream=stream)
        event = stream.record()
        for slow in (event, endless):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(slow, 0.01)
            assert slow is endless or not event.done()
        await event
        assert endless.cancelled()
        return await asyncio.gather(*(lookup().submit([[n]]) for n in range(3)))

    assert [outputs["y"] for outputs in asyncio.run(main())] == [0, 2, 4]


def test_an_engine_dropped_in_mid_run_lasts_as_long_as_its_work():
    gate, stream = Gate(), fs.Stream()
    futures = [gate.engine.submit([[n]], stream=stream) for n in (1, 2)]
    unloaded = threading.Event()
    weakref.finalize(gate.engine._placed().module.library, unloaded.set)
    gate.await_arrival()
    del gate.engine
    gc.collect()
    assert not unloaded.is_set()
    gate.opened.set()
    assert [future.result(PATIENCE)["y"] for future in futures] == [2, 4]
    assert unloaded.wait(PATIENCE)  # The thread that ran the last one lets go just after it.


def test_at_the_memory_limit_submitting_waits():
    x = np.ones(1000, np.float32)
    each = 2 * x.nbytes + Gate().engine.workspace_size(x)
    gate = Gate(memory_limit=2 * each)
    futures = [gate.engine.submit(x), gate.engine.submit(x)]
    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        blocked = [threads.submit(call, x) for call in (gate.engine.submit, gate.engine.run)]
        gate.await_arrival(), gate.await_arrival()
        assert not concurrent.futures.wait(blocked, 0.05).done and len(gate.seen) == 2
        gate.opened.set()
        futures += [blocked[0].result(PATIENCE), blocked[1]]
    assert all((future.result(PATIENCE)["y"] == 2).all() for future in futures)
    too_large = gate.engine.submit(np.ones(3000, np.float32))
    assert isinstance(too_large.exception(0), fs.OutOfMemoryError)
    assert gate.engine.run(np.ones(1900, np.float32))["y"].size == 1900  # All was given back.


def test_the_memory_limit_reads_no_input_before_its_turn():
    gate, stream, x = Gate(), fs.Stream(), np.full((1, 160), 1e300)  # Too large for float32.
    gate.engine.submit([[0]], stream=stream)
    fs.Buffer.from_array(np.float64(rows(1))).copy_to(x, stream)
    future = fs.load(mlp(), memory_limit=10**6).submit(x, stream=stream)
    gate.opened.set()
    same(future.result(PATIENCE)["y"], mlp().run(rows(1))["y"])
