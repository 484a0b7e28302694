"""A dense tensor in a device's memory."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from firesteel import dtypes
from firesteel.errors import InputError, OptionError, ShapeError
from firesteel.runtime import dlpack, inputs, native
from firesteel.runtime.device import KINDS, Device, chosen
from firesteel.runtime.dlpack import View

if TYPE_CHECKING:
    from firesteel.runtime.cuda.submission import Submission
    from firesteel.runtime.futures import Future
    from firesteel.runtime.streams import Stream


class Buffer:
    """Row-major memory on a device. Engines read and write it with no copy."""

    writer: Submission | None = None  # The last run on a GPU that has yet to write it.
    _array: np.ndarray | None = None  # `extent` makes it.

    def __init__(
        self, shape: Sequence[int] | int, dtype: DTypeLike, device: Device | str | None = None
    ) -> None:
        """New memory, whose contents are undefined."""
        try:
            sizes = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
            element = dtypes.of(dtype)
        except TypeError as error:
            raise OptionError(f"a buffer needs integer sizes and a type: {error}") from None
        if min(sizes, default=0) < 0 or element.hasobject or element.kind in "SUT":
            raise OptionError(f"a buffer cannot be {element.name}{list(sizes)}")
        place = chosen(device) or Device()
        address, owner = place.allocate(math.prod(sizes) * element.itemsize)
        try:
            extent(self._adopt(View(place, address, element, sizes, owner)))
        except ValueError as error:
            raise OptionError(f"a buffer cannot have shape {list(sizes)}: {error}") from None

    def _adopt(self, view: View) -> Buffer:
        self.device, self.address, self.dtype, self.shape, _, _, self.is_writable = view
        self.nbytes, self.ndim = math.prod(self.shape) * self.dtype.itemsize, len(self.shape)
        self._view = view
        return self

    @staticmethod
    def at(
        address: int, shape: Sequence[int], dtype: np.dtype, device: Device, owner: object = None
    ) -> Buffer:
        """Memory that exists already, and lasts as long as `owner` does."""
        view = View(device, address, dtype, tuple(map(operator.index, shape)), owner)
        return Buffer.__new__(Buffer)._adopt(view)

    @staticmethod
    def from_array(array: Any, device: Device | str | None = None) -> Buffer:
        """A new buffer with a copy of an array, a list, a buffer or anything with DLPack."""
        source = as_tensor(array, "the array")
        buffer = Buffer(source.shape, source.dtype.newbyteorder("="), device)
        buffer.write(source)
        return buffer

    @staticmethod
    def from_dlpack(tensor: Any) -> Buffer:
        """A buffer over the memory of a dense, writable tensor, with no copy."""
        view = _borrow(tensor, "the tensor")
        if view.strides or not view.is_writable:
            raise InputError("a buffer can only share a tensor that is contiguous and writable")
        return Buffer.__new__(Buffer)._adopt(view)

    def __repr__(self) -> str:
        return f"<Buffer {self.dtype.name}{list(self.shape)} on {self.device.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Buffer.from_array, (self.numpy(), self.device)

    def __dlpack_device__(self) -> tuple[int, int]:
        return KINDS[self.device.kind][2], self.device.index

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: Any = None,
        dl_device: Any = None,
        copy: Any = None,
    ) -> Any:
        """On a GPU, the consumer's `stream` waits for a submitted run that writes this buffer."""
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            raise BufferError(f"{self} cannot be shared with another device")
        if (writer := self.writer) is not None and (copy or stream != -1):
            writer.hold_back(None if copy else stream)
        source = Buffer.from_array(self, self.device) if copy else self
        return dlpack.lend(extent(source), self.device, max_version)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype, copy=copy)

    def numpy(self, *, copy: bool = False) -> np.ndarray:
        """The contents. On a CPU this is the buffer's own memory, unless `copy` is set."""
        if self.device.kind == "cpu":
            return extent(self).copy() if copy else extent(self).view()
        array = np.empty(self.shape, self.dtype)
        self.device.copy(native.address_of(array), self.address, self.nbytes)
        return array

    def write(self, source: np.ndarray | Buffer) -> None:
        """Take the contents of a tensor that is known to fit."""
        if self.device.kind == "cpu":
            extent(self)[...] = source
        elif isinstance(source, Buffer) and source.device == self.device:
            self.device.copy(self.address, source.address, self.nbytes)
        else:
            dense = np.require(source, self.dtype, "C")
            self.device.copy(self.address, native.address_of(dense), self.nbytes)

    def copy_from(self, source: Any, stream: Stream | None = None) -> Future[None]:
        """Fill this buffer from a tensor of its shape and type: now, or in its turn on `stream`."""
        return _copy(stream, lambda: (self, as_tensor(source, "the source")))

    def copy_to(self, destination: Any, stream: Stream | None = None) -> Future[None]:
        """Fill a tensor of this buffer's shape and type: now, or in its turn on `stream`."""
        return _copy(stream, lambda: (as_destination(destination, "the destination"), self))


def as_tensor(value: Any, what: str) -> np.ndarray | Buffer:
    """An array if the value is in the host's memory, and otherwise a buffer. Neither is a copy."""
    if isinstance(value, Buffer):
        return value.numpy() if value.device.kind == "cpu" else value
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    if not hasattr(value, "__dlpack__"):
        with inputs.reading(what):
            return np.asarray(value)
    view = _borrow(value, what)
    if view.device.kind == "cpu":
        return view.array()
    if view.strides:
        raise InputError(f"{what} is on {view.device.name}, so it must be contiguous")
    return Buffer.__new__(Buffer)._adopt(view)


def _borrow(value: Any, what: str) -> View:
    try:
        return dlpack.borrow(value)
    except Exception:
        with inputs.reading(what):  # Only now, as to enter it takes as long as the exchange.
            raise


def as_destination(value: Any, what: str) -> np.ndarray | Buffer:
    if hasattr(value, "__dlpack__"):
        tensor = as_tensor(value, what)
        if tensor.is_writable if isinstance(tensor, Buffer) else tensor.flags.writeable:
            return tensor
    raise InputError(f"{what} must be a writable array, a Buffer or a tensor with DLPack")


def extent(tensor: np.ndarray | Buffer) -> np.ndarray:
    """An array with a tensor's address and layout. Off the CPU, it must never be read."""
    if not isinstance(tensor, Buffer):
        return tensor
    if tensor._array is None:
        tensor._array = tensor._view.array()
    return tensor._array


def assign(destination: np.ndarray | Buffer, source: np.ndarray | Buffer) -> None:
    if isinstance(destination, Buffer):
        destination.write(source)
    else:
        destination[...] = source


def _copy(stream: Stream | None, borrow: Callable[[], tuple[Any, Any]]) -> Future[None]:
    from firesteel.runtime import streams

    with streams.borrowing(stream):
        destination, source = borrow()
    if (destination.dtype, destination.shape) != (source.dtype, source.shape):
        have, need = (f"{x.dtype.name}{list(x.shape)}" for x in (source, destination))
        kind = InputError if destination.dtype != source.dtype else ShapeError
        raise kind(f"cannot copy {have} into {need}")
    return streams.perform(stream, "copy", lambda: assign(destination, source))
