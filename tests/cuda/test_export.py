"""The C interface on a GPU. It is called through ctypes, so that it sees this process's driver."""

import ctypes
import subprocess
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_int64, c_size_t, c_void_p
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import firesteel as fs
from firesteel import errors, export, graph, ops
from firesteel.backends.cuda import tiles
from firesteel.runtime import native
from tests import graphs, onnx_models
from tests.cuda import engines, foreign, simulator, test_branches, test_cpu_kernels
from tests.cuda.test_runtime import W, assert_layers, layers
from tests.custom import bodies
from tests.export.test_export import STRICT, call, needs
from tests.graphs import random

pytestmark = needs("cc")
X = random(3, 16)
TYPES = {"float32": 1, "int8": 3, "int32": 6, "int64": 7, "float16": 10}


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("bytes", c_size_t),
        ("dtype", c_int),
        ("rank", c_int),
        ("shape", c_int64 * 16),
    )


def tensors(values):
    """None stands for an output that is to get new memory."""

    def described(x):
        address = x.address if isinstance(x, fs.Buffer) else native.address_of(x)
        return Tensor(address, x.nbytes, TYPES[x.dtype.name], x.ndim, x.shape)

    return (Tensor * len(values))(*(Tensor() if x is None else described(x) for x in values))


class Exported:
    def __init__(self, engine, folder, **keywords):
        self.specs = engine.outputs
        (self.path, *_) = export.to_c(engine, folder, compiler=f"cc {STRICT}", **keywords)
        self.c, self.engine = ctypes.CDLL(self.path), c_void_p()
        for name in ("fs_last_error", "fs_engine_device"):
            getattr(self.c, name).restype = ctypes.c_char_p

    def call(self, name, *arguments):
        if status := getattr(self.c, name)(*arguments):
            raise errors.BY_CODE[status](self.c.fs_last_error().decode())

    def open(self, device=None):
        self.c.fs_engine_destroy(self.engine)
        self.call("fs_engine_create_on", self.c.model_model, device, 2, byref(self.engine))
        return self

    def run(self, *inputs, out=None):
        results = tensors(out or [None] * len(self.specs))
        self.call("fs_run", self.engine, tensors(inputs), results)
        pairs = zip(results, self.specs, strict=True)
        return out or [native.array_at(x.data, s.dtype, x.shape[: x.rank]) for x, s in pairs]

    def enqueue(self, stream, inputs, outputs):
        future, handle = c_void_p(), c_void_p(stream.cuda_stream)
        self.call(
            "fs_enqueue", self.engine, handle, tensors(inputs), tensors(outputs), byref(future)
        )
        return future


@pytest.fixture
def exported(gpu, tmp_path):
    """At the end it checks that the engine gives back all that it took."""
    made = []

    def make(engine, **keywords):
        made.append(Exported(engine, tmp_path, **keywords))
        return made[0].open()

    yield make
    for each in made:
        before = set(simulator.DRIVER.live(0))
        each.open()
        opened = set(simulator.DRIVER.live(0)) - before
        each.c.fs_engine_destroy(each.engine)
        assert not opened & set(simulator.DRIVER.live(0))


def test_tensors_anywhere_refits_and_threads(gpu, is_real, exported):
    engine = layers(refittable=True)
    c, whole = exported(engine), fs.Buffer(200, "f", gpu)
    assert c.c.fs_engine_device(c.engine) == b"cuda:0"
    wanted = engine.run(X)["y"].tobytes()
    assert [c.run(X)[0].tobytes() for _ in range(3)] == [wanted] * 3
    for first, second in [(0, 256), (4, 260), (256, 0), (0, 0)]:
        x, y = (fs.Buffer.at(whole.address + at, X.shape, X.dtype, gpu) for at in (first, second))
        x.write(X)
        assert c.run(x, out=[y])[0].numpy().tobytes() == wanted
    x, y = map(foreign.Stream(gpu).pinned, (X, X * 0))
    assert c.run(x, out=[y])[0].tobytes() == c.run(x)[0].tobytes() == wanted
    assert c.run(X[:0])[0].shape == (0, 16)
    c.call("fs_refit", c.engine, 1, (ctypes.c_char_p * 1)(b"w"), tensors([new := W.T.copy()]))
    inputs = [
        random(1 + n % (40 if is_real else 2), 16, seed=n) for n in range(400 if is_real else 6)
    ]
    with ThreadPoolExecutor(3) as threads:
        for x, (y,) in zip(inputs, threads.map(c.run, inputs), strict=True):
            assert_layers(y, x, new)


def test_a_callers_stream(gpu, exported):
    model = onnx_models.parse("g (int64[n] i) => (y) { r = Gather(w, i)  y = MatMul(r, w) }", w=W)
    c, theirs = exported(fs.build(model, target="cuda")), foreign.Stream(gpu)
    i, y, futures = fs.Buffer(2, "int64", gpu), fs.Buffer((2, 16), "f", gpu), []
    for rows in ([1, 2], [0, 77], [5, 3]):
        theirs.fill(i, np.array(rows))
        futures.append(c.enqueue(theirs, [i], [y]))
    assert not simulator.is_loaded() or not c.c.fs_future_done(futures[0])
    graphs.assert_same(theirs.read(y), W[[5, 3]] @ W)
    assert all(map(c.c.fs_future_done, futures))
    assert [c.c.fs_future_wait(x) for x in futures] == [0, fs.DataError.code, 0]
    with pytest.raises(fs.DataError, match=r"index 77 .* out of range"):
        c.call("fs_future_wait", futures[1])
    futures.append(c.enqueue(theirs, [i], [on_host := np.zeros((2, 16), "f")]))
    graphs.assert_same(on_host, W[[5, 3]] @ W)
    list(map(c.c.fs_future_destroy, futures))
    with theirs.capturing(), pytest.raises(fs.OptionError, match="being captured"):
        c.enqueue(theirs, [i], [y])
    with pytest.raises(fs.DataError, match="index -17"):
        c.run(np.array([-17]))
    graphs.assert_same(c.run(np.array([4]))[0], W[[4]] @ W)


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_branches_tensor_maps_and_scratch_memory(gpu, is_real, exported, dtype):
    if gpu.gpu.capability != 90:
        pytest.skip("needs an sm_90 GPU")

    def tower(x, seed):
        for n in range(2):
            w = graph.constant((random(128, 128, seed=seed + n) * 2).astype(dtype))
            x = ops.cast(ops.cast(x @ w, "float32") / 16, dtype)
        return x

    def function(x, y):
        return tower(ops.concat([tower(x, 0), tower(y, 2)], 0), 4)

    traced = graphs.trace(function, (dtype, ("m", 128)), (dtype, ("n", 128)))
    tile = tiles.Tile(64, 128, 32, splits=2, uses_maps=True)
    with mock.patch.object(tiles, "for_product", lambda *_: [tile]):
        engine = engines.build(traced)
    assert test_branches.streams(engine) == {0, 1}
    c = exported(engine)
    for sizes in [(2, 3), (0, 3)]:
        inputs = [(random(n, 128) * 3).astype(dtype) for n in sizes]
        wanted = engine.run(inputs)["y0"].tobytes()
        assert [c.run(*inputs)[0].tobytes() for _ in range(3)] == [wanted] * 3
    assert is_real or {"tiledmatmul"} in simulator.DRIVER.timeline.overlaps


def test_control_flow_and_sizes_from_data(gpu, exported):
    model = onnx_models.parse(
        """both (float[n] x) => (last, each, found) {
            trips = Constant<value = int64 {5}>()  go = Constant<value = bool {1}>()
            last, each = Loop(trips, go, x) <body = f (int64 i, bool c, float[n] v) => (c, w, s) {
                w = Add(v, x)  s = Sin(w)
            }>
            up = Relu(last)  found = NonZero(up)
        }"""
    )
    c = exported(fs.build(model, target="cuda"))
    for x in [np.float32([1, -2, 3]), np.float32([-1, 2, 0.5, -4, 1])] * 2:
        onnx_models.assert_close(c.run(x), expected := onnx_models.evaluate(model, {"x": x}))
    out = [None, None, fs.Buffer((1, 3), "int64", gpu)]
    graphs.assert_same(c.run(x, out=out)[2].numpy(), expected[2])


def test_an_update_in_place_needs_no_copy(gpu, is_real, exported):
    model = onnx_models.parse(
        "g (float[3, 16] x, int64[1, 1] i, float[1, 16] row) => (y) { y = ScatterND(x, i, row) }"
    )
    c, theirs = exported(fs.build(model, target="cuda")), foreign.Stream(gpu)
    cache, *rest = (fs.Buffer.from_array(x, gpu) for x in (X, np.array([[1]]), W[:1]))
    future = c.enqueue(theirs, [cache, *rest], [cache])
    assert is_real or not c.c.fs_future_done(future)  # A copy through the host would have waited.
    graphs.assert_same(theirs.read(cache), np.stack([X[0], W[0], X[2]]))
    c.c.fs_future_destroy(future)


@pytest.mark.parametrize("kind", ["kernel", "library"])
def test_kernels_on_the_cpu(gpu, exported, kind, tmp_path):
    operators = [test_cpu_kernels.with_body(kind, tmp_path)]
    c = exported(fs.build(bodies.MODEL, target="cuda", operators=operators))
    for n in (7, 7, 0, 2):
        x, y = random(n, 5), random(n, 5, seed=1)
        for got, wanted in zip(c.run(x, y), bodies.expected(x, y).values(), strict=True):
            graphs.assert_same(got, np.asarray(wanted))


def test_out_of_memory(gpu, exported):
    def pairs(x):
        table = ops.exp(x[:, None, :] * x[None, :, :])
        return ops.reduce_sum(table, 0) + ops.reduce_max(table, 1)

    traced = graphs.trace(pairs, ("n", 2))
    c = exported(engines.build(traced, options={"large_tensors": True}))
    with pytest.raises(fs.OutOfMemoryError, match="bytes on the GPU"):
        c.run(np.zeros((1 << 19, 2), "f"))
    graphs.assert_same(*c.run(random(5, 2)), *graph.evaluate(traced, [random(5, 2)]))


@needs("c++")
def test_the_wrapper(gpu, exported, tmp_path):
    c, theirs, source = (
        exported(layers()),
        foreign.Stream(gpu),
        Path(__file__).with_name("wrapper.cpp"),
    )
    flags = "-std=c++17", "-shared", "-fPIC", "-I.", *STRICT.split()
    export.to_c(layers(), tmp_path, shared=False)
    call(tmp_path, "c++", *flags, source, "model.o", "-o", "wrapper.so")
    x, y, on_host = fs.Buffer.from_array(X, gpu), fs.Buffer(X.shape, "f", gpu), np.zeros_like(X)
    addresses = x.address, y.address, native.address_of(on_host), theirs.cuda_stream
    assert ctypes.CDLL(tmp_path / "wrapper.so").through_wrapper(*map(c_void_p, addresses)) == 0
    assert theirs.read(y).tobytes() == on_host.tobytes() == c.run(X)[0].tobytes()


@pytest.mark.heavy
def test_the_choice_of_a_device(tmp_path):
    model = onnx_models.parse("g (float[n, 16] x) => (y) { y = Neg(x) }")
    with simulator.simulated(86, 90) as driver:
        c = Exported(fs.build(model, target=["cuda:sm_90", "host"]), tmp_path)
        for asked, taken in [(None, b"cpu"), (b"cuda:1", b"cuda:1"), (b"cpu", b"cpu")]:
            assert c.c.fs_engine_device(c.open(asked).engine) == taken
            graphs.assert_same(c.run(X)[0], -X)
        with pytest.raises(fs.OptionError, match="not on a GPU"):
            c.enqueue(foreign.Stream(fs.Device("cuda")), [X], [None])
        elsewhere = fs.Buffer.from_array(X, "cuda:0")
        graphs.assert_same(c.open(b"cuda:1").run(elsewhere, out=[elsewhere])[0].numpy(), -X)
        assert len(driver.live(1)) == 2
        for asked, error, text in [
            (b"cuda", fs.TargetError, "sm_90, but cuda:0 is sm_86"),
            (b"cuda:2", fs.DeviceError, "the last is 'cuda:1'"),
            (b"cuda:", fs.DeviceError, "no device 'cuda:'"),
        ]:
            with pytest.raises(error, match=text):
                c.open(asked)
        assert not driver.live(1)
        with (
            mock.patch.object(driver, "version", 12040),
            pytest.raises(fs.DeviceError, match="old"),
        ):
            c.open(b"cuda:1")
    with pytest.raises(fs.DeviceError, match="finds no GPU"):
        c.open(b"cuda")


@pytest.mark.heavy
@needs("c++")
def test_a_program_with_no_gpu_says_so(tmp_path, monkeypatch):
    with simulator.simulated():
        export.to_c(layers(), tmp_path, shared=False)
    call(
        tmp_path, "c++", "-std=c++17", "example.cpp", "model.o", "-pthread", "-ldl", "-o", "example"
    )
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "NVIDIA driver" in call(tmp_path, "./example", status=1)


@pytest.mark.heavy
def test_the_declarations_are_those_of_nvidias_header(tmp_path):
    """Triton ships cuda.h. A declaration that differs from its own is an error."""
    header = Path(find_spec("triton").origin).with_name("backends") / "nvidia/include/cuda.h"
    fields = {
        "CUDA_KERNEL_NODE_PARAMS": "func gridDimX blockDimX sharedMemBytes kernelParams extra ctx",
        "CUgraphEdgeData": "from_port to_port type",
    }
    facts = [f"offsetof({kind}, {x})" for kind, names in fields.items() for x in names.split()]
    facts += [f"sizeof({kind})" for kind in (*fields, "CUtensorMap")]
    facts += ["_Alignof(CUtensorMap)", "(long)CU_STREAM_PER_THREAD"]
    (tmp_path / "facts.c").write_text(
        f"""#include <stddef.h>
        #include <stdint.h>
        #include <stdio.h>
        #include "{Path(export.__file__).with_name("native")}/gpu_driver.h"
        #define DECLARE(name, ...) CUresult name(__VA_ARGS__);
        #define COMPARE(name, value) _Static_assert(name == value, #name);
        DRIVER_FUNCTIONS(DECLARE) DRIVER_CONSTANTS(COMPARE)
        int main(void) {{ {"".join(f'printf("%ld ", (long){x});' for x in facts)} }}"""
    )
    printed = []
    for more in ([], ["-include", header]):
        call(tmp_path, "cc", *more, "facts.c", "-o", "facts")
        printed.append(subprocess.check_output(tmp_path / "facts"))
    assert printed[0] == printed[1]
