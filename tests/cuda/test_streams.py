"""Streams and events on a GPU, alone and beside another library's."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import firesteel as fs
from firesteel import graph, ops
from firesteel.runtime.cuda import staging
from tests import graphs, onnx_models
from tests.cuda import engines, foreign, simulator
from tests.cuda.test_runtime import W, assert_layers, layers
from tests.graphs import random

X = random(3, 16)


def adder(device=None):
    engine = engines.build(graphs.trace(lambda x: x + 1, ("n", 16)))
    return fs.load(engine, device=device)


@pytest.fixture
def stalled(gpu, monkeypatch):
    """While the event is clear, no run can be finished, though runs can be sent."""
    from firesteel.runtime.cuda.context import CudaContext

    go_on, finish = threading.Event(), CudaContext.finish
    monkeypatch.setattr(CudaContext, "finish", lambda self: (go_on.wait(60), finish(self)))
    yield go_on
    go_on.set()


def test_copies_overlap_the_kernels_of_the_run_before(gpu, is_real, stalled):
    engine, stream = layers(), fs.Stream()
    inputs = [random(3, 16, seed=n) for n in range(200 if is_real else 5)]
    futures = [engine.submit(x, stream=stream) for x in inputs]
    stalled.set()
    for x, future in zip(inputs, futures, strict=True):
        assert_layers(future.result()["y"], x)
    assert len(engine._placed()._idle) == 2
    overlaps = simulator.DRIVER.timeline.overlaps
    assert is_real or {"upload", "tiledmatmul"} in overlaps
    assert is_real or {"download", "tiledmatmul"} in overlaps


@pytest.mark.parametrize("kind", ["host", "pinned", "gpu", "strided", "unaligned", "list"])
def test_a_run_reads_what_the_one_before_it_wrote(gpu, stalled, monkeypatch, kind):
    monkeypatch.setattr(staging, "_LEAST_PINNED", 1)
    engine, stream, whole = adder(), fs.Stream(), fs.Buffer(400, "f", gpu)

    def tensor(n):
        if kind in ("gpu", "unaligned"):
            return fs.Buffer.at(
                whole.address + 256 * n + 4 * (kind != "gpu"), X.shape, X.dtype, gpu
            )
        if kind == "pinned":
            return foreign.Stream(gpu).pinned(X * 0)
        return np.zeros((16, 3), "f").T if kind == "strided" else np.zeros_like(X)

    given = X
    for y in map(tensor, range(4)):
        future = engine.submit({"x0": given}, {"y0": y}, stream=stream)
        given = list(y) if kind == "list" else y
    stalled.set()
    graphs.assert_same(np.asarray(future.result()["y0"]), X + 4)


def test_the_later_of_two_runs_has_the_last_word_in_pinned_memory(gpu, stalled, monkeypatch):
    """The GPU writes all of it by itself, and the host writes a small part at the run's end."""
    monkeypatch.setattr(staging, "_LEAST_PINNED", X.nbytes)
    engine, stream, y = adder(), fs.Stream(), foreign.Stream(gpu).pinned(X)
    engine.submit(X[:1] + 5, {"y0": y[:1]}, stream=stream)
    last = engine.submit(X, {"y0": y}, stream=stream)
    assert not stream.upcoming(2)[1][1].is_sent
    stalled.set()
    graphs.assert_same(last.result()["y0"], X + 1)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_events_order_streams_without_the_host(gpu, stalled, device):
    engine, first, second = adder(), fs.Stream(device=gpu), fs.Stream(device=gpu)
    between, result = fs.Buffer(X.shape, "f", device), fs.Buffer(X.shape, "f", gpu)
    start = first.record()
    engine.submit(X, {"y0": between}, stream=first)
    second.wait(middle := first.record())
    future = engine.submit(between, {"y0": result}, stream=second)
    assert result.writer.is_sent == (device == "cuda")
    end = second.record()
    stalled.set()
    graphs.assert_same(future.result()["y0"].numpy(), X + 2)
    assert 0 < middle.seconds_since(start) < end.seconds_since(start)
    assert end.seconds_since(start) == end._mark.seconds_since(start._mark)


def test_cpu_engines_and_copies_keep_their_turns(gpu):
    on_gpu, on_cpu = adder(), graphs.build(graphs.trace(lambda x: x * 2, ("n", 16)))
    stream, a, b, c = fs.Stream(), fs.Buffer(X.shape, "f", gpu), np.zeros_like(X), np.zeros_like(X)
    for _ in range(2):
        a.copy_from(X, stream)
        on_gpu.submit(a, {"y0": b}, stream=stream)
        on_cpu.submit(b, {"y0": a}, stream=stream)
        on_gpu.submit(a, {"y0": a}, stream=stream)
        a.copy_to(c, stream)
    stream.synchronize()
    graphs.assert_same(c, (X + 1) * 2 + 1)


def test_many_streams_at_once(gpu, is_real):
    """Each thread passes a count between its two streams, through tensors of every kind."""
    engine = adder()

    def count(seed):
        choices, steps = np.random.default_rng(seed), 500 if is_real else 20
        pair = [fs.Stream(), fs.Stream.wrap(foreign.Stream(gpu)) if seed % 2 else fs.Stream()]
        x = X
        for _ in range(steps):
            if choices.random() < 0.3:
                pair[1].wait(pair[0].record())
                pair.reverse()
            if choices.random() < 0.2:
                engine.submit(X, stream=pair[0]).cancel()
            y = fs.Buffer(X.shape, "f", choices.choice(["cpu", "cuda", "cuda"]).item())
            engine.submit(x, {"y0": y}, stream=pair[0])
            x = y
        pair[0].synchronize()
        graphs.assert_same(x.numpy(), X + steps)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(count, range(4)))


def test_each_failure_is_its_own_futures(gpu, stalled):
    model = onnx_models.parse("lookup (int64[n] i) => (y) { y = Gather(w, i) }", w=W)
    engine, stream = fs.build(model, target="cuda"), fs.Stream()
    given = [np.array([1]), np.array([99]), np.array([[1]]), {"j": 1}, np.array([2]), np.array([3])]
    futures = [engine.submit(x, stream=stream) for x in given]
    stalled.set()
    kinds = [type(future.exception()).__name__ for future in futures[1:4]]
    assert kinds == ["DataError", "ShapeError", "InputError"]
    for n in (0, 4, 5):
        graphs.assert_same(futures[n].result()["y"], W[given[n]])


def test_a_cancelled_run_is_still_waited_for(gpu, stalled):
    engine, stream = adder(), fs.Stream()
    futures = [engine.submit(X + n, stream=stream) for n in range(5)]
    assert futures[1].cancel() and futures[3].cancel()
    stalled.set()
    for n in (0, 2, 4):
        graphs.assert_same(futures[n].result()["y0"], X + n + 1)
    assert len(engine._placed()._idle) == 2


def test_a_plan_that_waits_runs_in_its_turn(gpu):
    model = onnx_models.parse("late (float[n, 16] x) => (y) { a = Relu(x)  y = NonZero(a) }")
    late, stream, between = (
        fs.build(model, target="cuda"),
        fs.Stream(),
        fs.Buffer(X.shape, "f", gpu),
    )
    adder().submit(X, {"y0": between}, stream=stream)
    graphs.assert_same(
        late.submit(between, stream=stream).result()["y"], np.array((X > -1).nonzero())
    )


def test_a_finished_run_holds_nothing(gpu):
    engine, stream, y = adder(), fs.Stream(), fs.Buffer(X.shape, "f", gpu)
    held = weakref.ref(y), weakref.ref(engine._placed().module)
    gc.disable()
    try:
        engine.submit(X, {"y0": y}, stream=stream)
        stream.synchronize()
        del engine, y
        assert [x() for x in held] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("how", ["run", "no stream", "own stream", "other wrapped", "copy"])
@pytest.mark.parametrize("kind", [foreign.Tensor, foreign.QuickTensor])
def test_a_tensor_is_awaited_on_the_callers_current_stream(gpu, how, kind):
    engine, x, y = adder(), kind(X.shape, gpu), kind(X.shape, gpu)
    engine.run(X)
    stream = {"own stream": fs.Stream()}.get(how)
    stream = fs.Stream.wrap(foreign.Stream(gpu)) if how in ("other wrapped", "copy") else stream
    with foreign.Stream(gpu) as theirs:
        theirs.fill(x.buffer, X + (how == "copy"))
        theirs.fill(y.buffer, X * 0)
        if how == "run":
            engine.run(x, {"y0": y})
        elif how == "copy":
            fs.Buffer.from_dlpack(y).copy_from(x, stream).result()
        else:
            assert engine.submit(x, {"y0": y}, stream=stream).result()["y0"] is y
        graphs.assert_same(theirs.read(y.buffer), X + 1)


def test_a_wrapped_stream_needs_no_wait_on_the_host(gpu, stalled):
    engine, theirs = adder(), foreign.Stream(gpu)
    stream, x, y = fs.Stream.wrap(theirs), *(fs.Buffer(X.shape, "f", gpu) for _ in range(2))
    for n in range(6):
        theirs.fill(x, X + n)
        future = engine.submit(x, {"y0": y}, stream=stream)
        graphs.assert_same(theirs.read(y), X + n + 1)
        if n == 1:  # A third has to wait for the first.
            assert not future.done()
            stalled.set()
    stream.synchronize()


def test_another_library_can_take_over_a_stream(gpu, stalled):
    engine, stream, y = adder(), fs.Stream(device="cuda"), fs.Buffer(X.shape, "f", gpu)
    stalled.set()
    for n in range(4):
        engine.submit(X + n, {"y0": y}, stream=stream)
    theirs, (version, handle) = foreign.Stream(gpu), stream.__cuda_stream__()
    theirs.own.handle = handle
    assert version == 0
    graphs.assert_same(theirs.read(y), X + 4)
    stream.synchronize()


@pytest.mark.parametrize("has_stream", [False, True])
def test_a_consumer_waits_for_the_run_that_writes_a_buffer(gpu, stalled, has_stream):
    engine, theirs, y = adder(), foreign.Stream(gpu), fs.Buffer(X.shape, "f", gpu)
    future = engine.submit(X, {"y0": y}, stream=fs.Stream() if has_stream else None)
    y.__dlpack__(stream=theirs.cuda_stream)
    graphs.assert_same(theirs.read(y), X + 1)
    assert future.done() != has_stream
    stalled.set()
    future.result()


def test_streams_that_cannot_be_used(gpu):
    engine, theirs = adder(), foreign.Stream(gpu)
    for bad in ("default", 2, -1, None):
        with pytest.raises(fs.OptionError, match="CUDA stream"):
            fs.Stream.wrap(bad)
    with pytest.raises(fs.OptionError, match="cannot be on 'cpu'"):
        fs.Stream.wrap(theirs, device="cpu")
    with pytest.raises(fs.OptionError, match='device="cuda"'):
        fs.Stream().__cuda_stream__()
    stream = fs.Stream.wrap(theirs)
    with theirs.capturing(), pytest.raises(fs.OptionError, match="being captured"):
        engine.submit(X, stream=stream).result()
    for usable in (stream, fs.Stream.wrap(0)):
        graphs.assert_same(engine.submit(X, stream=usable).result()["y0"], X + 1)


def test_several_devices(gpu):
    if len(gpus := [device for device in fs.devices() if device.kind == "cuda"]) < 2:
        pytest.skip("needs two GPUs")
    first = layers()
    with gpus[1]:
        second, between = fs.load(first), fs.Buffer(X.shape, "f")
    assert (first.device, second.device, between.device) == (gpus[0], gpus[1], gpus[1])
    for _ in range(3):
        assert_layers(second.run(fs.Buffer.from_array(X, gpus[0]), {"y": between})["y"], X)
        assert_layers(first.run(X, {"y": between})["y"], X)
    adders, streams = list(map(adder, gpus[:2])), [fs.Stream(device=x) for x in gpus[:2]]
    adders[0].submit(X, {"y0": between}, stream=streams[0])
    streams[1].wait(streams[0].record())
    future = adders[1].submit(
        between, {"y0": (last := fs.Buffer(X.shape, "f", gpus[1]))}, stream=streams[1]
    )
    graphs.assert_same(adders[0].submit(last, stream=streams[1]).result()["y0"], X + 3)
    assert future.done()
    with pytest.raises(fs.OptionError, match="not in the primary context of cuda:0"):
        fs.Stream.wrap((theirs := foreign.Stream(gpus[1])).cuda_stream)
    assert fs.Stream.wrap(theirs).channel_on(gpus[1])


@pytest.mark.gpu
def test_pytorch_streams():
    import torch

    engine = engines.build(graphs.trace(lambda x: ops.exp(x) @ graph.constant(W), ("n", 16)))
    for theirs in (torch.cuda.default_stream(), torch.cuda.Stream()):
        shared, own = fs.Stream.wrap(theirs), fs.Stream()
        for n, stream in enumerate([shared, shared, shared, own, None]):
            with torch.cuda.stream(theirs):
                x, y = torch.zeros(4, 16, device="cuda"), fs.Buffer((4, 16), "f", "cuda")
                torch.cuda._sleep(50_000_000)
                x += n
                engine.submit(x, {"y0": y}, stream=stream)
                result = torch.from_dlpack(y) * 2
                graphs.assert_same(result.cpu().numpy(), np.full((4, 16), 2 * np.exp(n), "f") @ W)


@pytest.mark.gpu
def test_cupy_streams():
    cupy = pytest.importorskip("cupy")
    engine = adder()
    with cupy.cuda.Stream(non_blocking=True) as theirs:
        stream, x, y = fs.Stream.wrap(theirs), cupy.asarray(X), cupy.empty(X.shape, "f")
        for _ in range(5):
            engine.submit(x, {"y0": y}, stream=stream)
            x = y * 1
        graphs.assert_same(x.get(), X + 5)
