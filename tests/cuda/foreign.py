"""Another library, which treats streams and DLPack as PyTorch does. It runs on any driver."""

import contextlib
import threading

import numpy as np

import firesteel as fs
from firesteel.runtime import native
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

    def _pinned(self, like):
        memory = self.gpu.pinned(like.nbytes)
        self._held.append(
            array := native.array_at(memory.address, like.dtype, like.shape, None, memory)
        )
        return array

    def fill(self, buffer, values):
        """It returns before the copy is made."""
        with self.gpu:
            (source := self._pinned(values))[...] = values
            self.gpu.copy(buffer.address, native.address_of(source), values.nbytes, self.own.handle)

    def read(self, buffer):
        """It waits for this stream alone."""
        with self.gpu, self.gpu.on(self.own.handle):
            result = self._pinned(buffer)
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
