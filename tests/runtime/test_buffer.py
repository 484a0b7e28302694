import ctypes
import gc
import pickle
import struct
import weakref

import ml_dtypes
import numpy as np
import pytest

import firesteel as fs
from firesteel.runtime import dlpack
from tests.engines import mlp, rows, same


def test_one_engine_writes_where_the_next_reads(monkeypatch):
    middle = fs.Buffer(mlp().infer_shapes(rows(5))["y"], "float32")
    monkeypatch.setattr("firesteel.runtime.buffer.assign", None)  # Any copy would now fail.
    assert mlp().run(rows(5), out={"y": middle})["y"] is middle
    assert mlp()._placed().tensors(middle)[0].ctypes.data == middle.address
    same(mlp().run(middle)["y"], mlp().run(mlp().run(rows(5))["y"])["y"])


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "complex64", "bfloat16"])
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_dlpack_both_ways_shares_memory(dtype, shape):
    dtype = ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype
    buffer = fs.Buffer.from_array(np.zeros(shape, dtype))
    twin = fs.Buffer.from_dlpack(buffer)
    twin.copy_from(np.ones(shape, dtype))
    same(buffer.numpy(), np.ones(shape, dtype))
    same(pickle.loads(pickle.dumps(twin)).numpy(), buffer.numpy())
    assert twin.device == buffer.device == fs.Device("cpu")


def test_dlpack_with_numpy_keeps_memory_alive_and_then_lets_go():
    array = np.arange(6.0)
    buffer, source = fs.Buffer.from_dlpack(array), weakref.ref(array)
    back = np.from_dlpack(buffer)
    assert back.ctypes.data == array.ctypes.data != np.from_dlpack(buffer, copy=True).ctypes.data
    del array, buffer
    gc.collect()
    assert source() is not None and back.tolist() == [0, 1, 2, 3, 4, 5]
    del back
    assert source() is None


@pytest.mark.heavy
def test_dlpack_with_pytorch():
    torch = pytest.importorskip("torch")
    x, out = torch.from_numpy(rows(4)), torch.empty(rows(4).shape)
    assert mlp().run(x.T.contiguous().T, out={"y": out})["y"] is out
    same(out.numpy(), mlp().run(rows(4))["y"])
    same(mlp().run(x.bfloat16())["y"], mlp().run(x.bfloat16().float())["y"])
    half = x.bfloat16()
    back = torch.from_dlpack(fs.Buffer.from_dlpack(half))
    assert back.data_ptr() == half.data_ptr() and back.equal(half)
    storage = torch.multiprocessing.reductions.StorageWeakRef(out.untyped_storage())
    shared, out = fs.Buffer.from_dlpack(out), None
    assert not storage.expired()
    del shared
    assert storage.expired()
    for bad, reason in [
        (x.clone().requires_grad_(), "gradient"),
        (x.cfloat().conj(), "conjugate"),
        (x.to_sparse(), "cannot be read"),
        (x.to("meta"), "cannot be read"),
    ]:
        with pytest.raises(fs.InputError, match=reason):
            mlp().run(bad)


def test_a_capsule_names_the_device_and_reads_no_memory():
    class Gpu(fs.Device):
        kind, name, index = "cuda", "cuda:3", 3

        def __init__(self):
            pass

    capsule = fs.Buffer.at(64, (2, 5), np.dtype("f4"), Gpu()).__dlpack__()
    tensor, _ = dlpack._open(capsule)
    assert struct.unpack("Pii", ctypes.string_at(tensor, 16)) == (64, 2, 3)


def test_what_a_buffer_refuses():
    buffer = fs.Buffer(3, "float32")
    assert buffer.address % 64 == 0
    for error, misuse in [
        (fs.OptionError, lambda: fs.Buffer((-1,), "float32")),
        (fs.OptionError, lambda: fs.Buffer((1.5,), "float32")),
        (fs.OptionError, lambda: fs.Buffer(1, "nonsense")),
        (fs.OptionError, lambda: fs.Buffer(1, object)),
        (fs.OutOfMemoryError, lambda: fs.Buffer((2**40, 2**40), "float32")),
        (fs.OutOfMemoryError, lambda: fs.Buffer(2**50, "float32")),
        (fs.DeviceError, lambda: fs.Buffer(1, "float32", "tpu")),
        (fs.InputError, lambda: fs.Buffer.from_dlpack([1])),
        (fs.InputError, lambda: fs.Buffer.from_dlpack(np.ones(4)[::2])),
        (fs.InputError, lambda: fs.Buffer.from_dlpack(np.frombuffer(bytes(8)))),
        (fs.InputError, lambda: buffer.copy_from(np.ones(3))),
        (fs.ShapeError, lambda: buffer.copy_from(np.ones(1, np.float32))),
        (fs.InputError, lambda: buffer.copy_to([0, 0, 0])),
    ]:
        with pytest.raises(error):
            misuse()
