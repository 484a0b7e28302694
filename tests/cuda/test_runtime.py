"""Engines on a GPU: graphs, tensors in place, sizes from data, and errors that leave it usable."""

import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import firesteel as fs
from firesteel import graph, ops
from firesteel.runtime.cuda import launches, staging
from firesteel.runtime.cuda.graphs import Graph
from tests import graphs, onnx_models
from tests.cuda import engines, foreign
from tests.graphs import random

W = random(16, 16)
LAYERS = """layers (float[n, 16] x) => (float[n, 16] y) {
    a = MatMul(x, w)  b = Relu(a)  c = MatMul(b, w)  y = Softmax(c)
}"""


def layers(**keywords):
    return fs.build(onnx_models.parse(LAYERS, w=W), target="cuda", **keywords)


def assert_layers(y, x, w=W):
    (expected,) = onnx_models.evaluate(onnx_models.parse(LAYERS, w=w), {"x": x})
    graphs.assert_same(np.asarray(y), expected)


def replays(engine):
    with engine._placed().context() as context:
        return context.server.launcher.replays


def test_one_graph_serves_a_shape_wherever_its_tensors_are(gpu):
    engine = layers()
    held = [
        (fs.Buffer.from_array(random(3, 16, seed=n), gpu), fs.Buffer((3, 16), "f", gpu))
        for n in range(4)
    ]
    for x, y in held:
        engine.run(x, {"y": y})
    for x, y in held:
        assert_layers(y, x.numpy())
    assert_layers(engine.run(random(3, 16))["y"], random(3, 16))
    assert len(replays(engine)) == 1


def test_a_repeated_run_changes_only_the_launches_whose_tensors_moved(gpu):
    engine, x = layers(), fs.Buffer.from_array(random(3, 16), gpu)
    ys = [fs.Buffer((3, 16), "f", gpu) for _ in range(2)]
    for _ in range(3):
        engine.run(x, {"y": ys[0]})
    with engine._placed().context() as context:
        context.entry = None  # The plan would only queue the same launches again.
    with mock.patch.object(Graph, "move", autospec=True, side_effect=Graph.move) as move:
        for y in (ys[0], ys[1], ys[1], ys[0]):
            y.write(np.zeros((3, 16), "f"))
            assert_layers(engine.run(x, {"y": y})["y"], random(3, 16))
    assert [call.args[1] for call in move.call_args_list] == [len(engine.program.launches) - 1] * 2


def test_a_repeat_follows_its_workspace_and_its_random_seed(gpu):
    engine, x = layers(), random(3, 16)
    for _ in range(2):
        workspace = fs.Buffer(engine.workspace_size([x.shape]), "uint8", gpu)
        for given in (workspace, workspace, workspace, None, None):
            assert_layers(engine.run(x, workspace=given)["y"], x)
    model = onnx_models.parse("noise (float[3, 16] x) => (y) { y = RandomUniformLike(x) }")
    noise = fs.build(model, target="cuda")
    assert len({noise.run(x)["y"].tobytes() for _ in range(4)}) == 4


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("has_stream", [False, True])
def test_host_arrays_of_every_size_and_kind(gpu, is_real, monkeypatch, threads, has_stream):
    """Small ones cross together, large ones in shares, and pinned ones with no copy on the host."""
    if not is_real:
        for name in ("_PIECE", "_LEAST_SHARE", "_LEAST_PINNED"):
            monkeypatch.setattr(staging, name, 512)
    traced = graphs.trace(lambda *given: [-x for x in given], *((x,) for x in "abcde"))
    engine, large = fs.load(engines.build(traced), threads=threads), 1 << 21 if is_real else 700
    theirs, stream = foreign.Stream(gpu), fs.Stream() if has_stream else None
    for seed in range(2):
        inputs = [random(n, seed=seed) for n in (3, large + 1, 0, large, 5)]
        inputs[3], out = theirs.pinned(inputs[3]), {"y1": theirs.pinned(inputs[1])}
        with mock.patch.object(gpu.gpu, "copy", wraps=gpu.gpu.copy) as copy:
            outputs = engine.submit(inputs, out, stream=stream).result()
        assert [x.tobytes() for x in outputs.values()] == [(-x).tobytes() for x in inputs]
        reached = {address for call in copy.call_args_list for address in call.args[:2]}
        assert {inputs[3].ctypes.data, out["y1"].ctypes.data} <= reached


def test_the_cache_of_graphs_is_bounded(gpu, monkeypatch):
    monkeypatch.setattr(launches, "MOST_GRAPHS", 2)
    monkeypatch.setattr(launches, "SIGHTINGS_TO_REPLACE", 4)
    engine, kept = layers(), []
    for sizes in [(9, 9, 1, 1), (2, 2, 0, 0, 2, 9, 1), (2,)]:
        for n in sizes:
            assert_layers(engine.run(random(n, 16))["y"], random(n, 16))
        kept.append(set(replays(engine)))
    assert kept[0] == kept[1] != kept[2] and len(kept[2]) == 2


def test_sizes_that_creep_up_seldom_allocate(gpu):
    engine = layers()
    for n in (100, 110):
        engine.run(random(n, 16))
    with mock.patch.multiple(gpu.gpu, allocate=None, pinned=None):
        for n in (114, 120):
            assert_layers(engine.run(random(n, 16))["y"], random(n, 16))


def test_a_run_that_the_driver_refuses_leaves_nothing_behind(gpu):
    engine, x, y = layers(), random(3, 16), np.zeros((3, 16), "f")
    engine.run(x)
    wait = gpu.gpu.wait

    def refuse():
        wait()
        raise fs.DeviceError("refused")

    with mock.patch.object(gpu.gpu, "wait", refuse), pytest.raises(fs.DeviceError):
        engine.run(x, {"y": y})
    assert_layers(engine.run(x)["y"], x)
    assert not y.any()


def test_unaligned_tensors_are_staged(gpu):
    whole, x = fs.Buffer(200, "f", gpu), random(3, 16)
    given, result = (fs.Buffer.at(whole.address + at, x.shape, x.dtype, gpu) for at in (4, 404))
    given.write(x)
    layers().run(given, {"y": result})
    assert_layers(result, x)


def test_a_workspace_a_refit_and_a_profile(gpu):
    engine, x = layers(refittable=True), random(5, 16)
    workspace = fs.Buffer(engine.workspace_size([x.shape]), "uint8", gpu)
    assert_layers(engine.run(x, workspace=workspace)["y"], x)
    engine.refit({"w": W.T})
    assert_layers(engine.run(x)["y"], x, W.T)
    seconds = engine.time_launches(x)
    assert len(seconds) == len(engine.program.launches) and min(seconds) > 0


def test_threads_share_an_engine(gpu, is_real):
    engine = layers()
    inputs = [random(1 + n % 3, 16, seed=n) for n in range(200 if is_real else 6)]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(engine.run, inputs))
    for x, result in zip(inputs, results, strict=True):
        assert_layers(result["y"], x)


@pytest.mark.parametrize(
    "text",
    [
        "late (float[n] x) => (y) { a = Relu(x)  b = NonZero(a)  y = Add(b, b) }",
        """branch (float[n] x) => (y) {
            total = ReduceSum<keepdims = 0>(x)  zero = Constant<value = float {0}>()
            up = Greater(total, zero)
            y = If(up) <then_branch = a () => (r) { r = Concat<axis = 0>(x, x) },
                        else_branch = b () => (r) { r = Neg(x) }>
        }""",
        """stacked (float[n] x) => (last, each) {
            trips = Constant<value = int64 {9}>()  go = Constant<value = bool {1}>()
            last, each = Loop(trips, go, x) <body = f (int64 i, bool c, float[n] v) => (c, w, s) {
                w = Add(v, x)  s = Sin(w)
            }>
        }""",
        """python (float[n] x) => (y) {
            a = Abs(x)  text = Cast<to = 8>(a)  back = Cast<to = 1>(text)  y = Add(back, x)
        }""",
    ],
    ids=lambda text: text.split()[0],
)
def test_plans_that_wait_for_the_gpu(gpu, text):
    model = onnx_models.parse(text)
    engine = fs.build(model, target="cuda")
    for x in [np.float32([1, -2, 3]), np.float32([-1, -2, 0.5, -4, 1])] * 2:
        expected = onnx_models.evaluate(model, {"x": x})
        onnx_models.assert_close(list(engine.run(x).values()), expected)


def test_an_index_out_of_range(gpu):
    text = "lookup (int64[n] i) => (y) { rows = Gather(w, i)  y = MatMul(rows, w) }"
    engine = fs.build(onnx_models.parse(text, w=W), target="cuda")
    for bad in (16, -17, 2**40):
        with pytest.raises(fs.DataError, match=f"index {bad} .* out of range"):
            engine.run(np.array([0, bad, 3]))
        graphs.assert_same(engine.run(np.array([0, -1, 3]))["y"], W[[0, -1, 3]] @ W)


def test_out_of_memory(gpu):
    def pairs(x):
        table = ops.exp(x[:, None, :] * x[None, :, :])
        return ops.reduce_sum(table, 0) + ops.reduce_max(table, 1)

    traced = graphs.trace(pairs, ("n", 2))
    engine = engines.build(traced, options={"large_tensors": True})
    with pytest.raises(fs.OutOfMemoryError, match="on the GPU"):
        engine.run(np.zeros((1 << 19, 2), "f"))
    with pytest.raises(fs.OutOfMemoryError, match="on the GPU"):
        fs.Buffer(1 << 42, "uint8", gpu)
    engines.agree(traced, engine, random(5, 2))


def test_indices_past_32_bits_need_the_option(gpu, is_real):
    traced = graphs.trace(
        lambda x: ops.reduce_max(ops.reshape(x[:, None] - x, (x.size * x.size,)), 0), ("n",)
    )
    x = random(50_000)
    with pytest.raises(fs.LimitError, match="large_tensors"):
        engines.build(traced).run(x)
    x = x if is_real else x[:50]
    assert engines.build(traced, options={"large_tensors": True}).run(x)["y0"] == x.max() - x.min()


def test_dropping_an_engine_frees_its_memory_at_once(gpu):
    engine = layers()
    engine.run(random(2, 16))
    weights = weakref.ref(engine._placed().module._weights)
    gc.disable()
    try:
        del engine
        assert weights() is None
    finally:
        gc.enable()


def test_tuning_times_each_tile_once(gpu, is_real, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("firesteel.backends.cuda.tuning.FINALISTS", 2)
    stages = []
    for _ in range(2):
        stages.append(set())
        engine = layers(
            options={"tune": [{"n": 4}]}, progress=lambda stage, *_: stages[-1].add(stage)
        )
        assert_layers(engine.run(random(4, 16))["y"], random(4, 16))
    assert ["timing tiles" in heard for heard in stages] == [True, False]
    for bad in ([{"batch": 4}], [{"n": 0}], {"n": 4}, [{"n": "4"}]):
        with pytest.raises(fs.OptionError, match="tune"):
            layers(options={"tune": bad})


def test_the_wrong_architecture_and_a_missing_device(gpu, monkeypatch):
    model = onnx_models.parse(LAYERS, w=W)
    both, only = (fs.build(model, target=["cuda:sm_90", *more]) for more in (["host"], []))
    with pytest.raises(fs.DeviceError, match="the last is"):
        fs.load(only, device="cuda:99")
    monkeypatch.setattr(gpu.gpu, "capability", 86)
    with pytest.raises(fs.TargetError, match=r"sm_90.*cuda:0 is sm_86"):
        fs.load(only)
    assert both.device.kind == "cpu"


@pytest.mark.gpu
def test_a_saved_engine_runs_without_the_compiler_or_a_visible_gpu(tmp_path):
    layers().save(path := tmp_path / "layers.engine")
    script = f"""
import os, sys, numpy, firesteel as fs
if sys.argv[1:]:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
try:
    print(fs.load({str(path)!r}).run(numpy.ones((2, 16), "f"))["y"].sum().round())
except fs.DeviceError as error:
    print(error)
assert not {{"triton", "torch", "onnx", "firesteel.compiler"}} & set(sys.modules)
"""
    seen = [
        subprocess.check_output([sys.executable, "-c", script, *x], text=True) for x in ([], ["x"])
    ]
    assert seen[0] == "2.0\n" and "finds no GPU" in seen[1]


@pytest.mark.gpu
def test_pytorch_tensors_are_awaited_on_their_own_streams():
    import torch

    traced = graphs.trace(lambda x: ops.exp(x) @ graph.constant(W), ("n", 16))
    engine = engines.build(traced)
    for n, stream in enumerate([torch.cuda.default_stream(), torch.cuda.Stream()] * 3):
        with torch.cuda.stream(stream):
            x, y = (torch.zeros(4, 16, device="cuda") for _ in range(2))
            torch.cuda._sleep(50_000_000)
            x += n
            engine.run(x, {"y0": y})
            graphs.assert_same(y.cpu().numpy(), np.full((4, 16), np.exp(n), "f") @ W)
    buffer = fs.Buffer.from_array(W, "cuda")
    assert torch.from_dlpack(buffer).data_ptr() == buffer.address
    with pytest.raises(fs.InputError, match="contiguous"):
        engine.run(torch.zeros(16, 16, device="cuda").T)


@pytest.mark.gpu
def test_cupy_arrays():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        x, y = cupy.asarray(random(3, 16)), cupy.empty((3, 16), "f")
        layers().run(x, {"y": y})
        assert_layers(y.get(), x.get())
