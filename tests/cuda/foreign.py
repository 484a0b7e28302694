"""Another library, which treats streams and DLPack as PyTorch does. It runs on any driver."""

import contextlib
import ctypes
import threading

import numpy as np

import firesteel as fs
from firesteel.runtime import dlpack, native
from firesteel.runtime.cuda import driver


class _Current(threading.local):
    stream = None


_current = _Current()


class Stream:
    """Nothing but an event orders it with another."""

    def __init__(self, device):
        self.gpu, self.device_index = device.gpu, device.index
        with self.gpu:
            self.own = self.gpu.stream(is_blocking=False)
        self.cuda_stream, self._held = int(self.own.handle), []

    def __enter__(self):
        _current.stream = self
        return self

    def __exit__(self, *_):
        _current.stream = None

    def pinned(self, values):
        """A copy that the GPU can reach."""
        with self.gpu:
            memory = self.gpu.pinned(values.nbytes)
        array = native.array_at(memory.address, values.dtype, values.shape, None, memory)
        array[...] = values
        self._held.append(array)
        return array

    def fill(self, buffer, values):
        """It returns before the copy is made."""
        source = native.address_of(self.pinned(values))
        with self.gpu:
            self.gpu.copy(buffer.address, source, values.nbytes, self.own.handle)

    def read(self, buffer):
        """It waits for this stream alone."""
        result = self.pinned(np.zeros(buffer.shape, buffer.dtype))
        with self.gpu, self.gpu.on(self.own.handle):
            self.gpu.copy(native.address_of(result), buffer.address, buffer.nbytes)
            self.gpu.wait()
        return np.array(result)

    @contextlib.contextmanager
    def capturing(self):
        api = self.gpu.api
        with self.gpu:
            mode = api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            driver.checked(api.cuStreamBeginCapture(self.own.handle, mode))
            try:
                yield
            finally:
                api.cuGraphDestroy(driver.checked(api.cuStreamEndCapture(self.own.handle)))


class Tensor:
    def __init__(self, shape, device):
        self.buffer = fs.Buffer(shape, "f", device)
        self.__dlpack_device__ = self.buffer.__dlpack_device__

    def __dlpack__(self, *, stream, max_version):
        """The consumer's stream waits for the one that is current on the calling thread."""
        assert stream not in (0, driver.THREAD_STREAM)
        if (current := _current.stream) is not None and stream != current.cuda_stream:
            with current.gpu:
                (event := driver.Event(current.gpu)).record(current.own.handle)
                event.hold_back(stream)
        return self.buffer.__dlpack__(stream=-1, max_version=max_version)


@ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.POINTER(ctypes.c_int64))
def _export(tensor, result):
    capsule = tensor.buffer.__dlpack__(stream=-1, max_version=(1, 0))
    result[0] = dlpack._pointer(capsule, dlpack._VERSIONED)
    _rename(capsule, _USED)
    return 0


@ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int32, ctypes.c_int32, ctypes.POINTER(ctypes.c_int64))
def _work_stream(kind, index, result):
    result[0] = _current.stream.cuda_stream if _current.stream else 0
    return 0


_USED = b"used_dltensor_versioned"
_rename = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_SetName", ctypes.pythonapi)
)
_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_TABLE = (ctypes.c_void_p * 7)(1)
_TABLE[3], _TABLE[6] = (ctypes.cast(x, ctypes.c_void_p) for x in (_export, _work_stream))


class QuickTensor(Tensor):
    """It is lent through DLPack's C functions, which leave the ordering to the consumer."""

    __dlpack_c_exchange_api__ = _capsule(_TABLE, dlpack._EXCHANGE, None)
    __dlpack__ = None
