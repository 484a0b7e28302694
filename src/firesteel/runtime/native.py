"""Link object code into this process."""

from __future__ import annotations

import ctypes
import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

_lock = threading.Lock()
_serial = itertools.count()


@functools.cache
def _linker() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    ctypes.CDLL("libm.so.6", ctypes.RTLD_GLOBAL)
    linker = llvm.create_lljit_compiler()
    leak(linker)
    return linker


def leak(thing: object) -> None:
    """Keep an object past the interpreter's end, which pool workers outlive."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


class Library:
    """Linked objects. Their code is unloaded when this is, so a run must hold on to it."""

    def __init__(self, objects: Iterable[np.ndarray], names: Sequence[str]) -> None:
        import llvmlite.binding as llvm

        builder = llvm.JITLibraryBuilder().add_current_process()
        for code in objects:
            builder.add_object_img(code.tobytes())
        for name in names:
            builder.export_symbol(name)
        with _lock:
            self._linked = builder.link(_linker(), f"firesteel{next(_serial)}")

    def address(self, name: str) -> int:
        return self._linked[name]

    def function(self, name: str, arguments: int) -> Callable[..., int]:
        """A function of words. A call releases the GIL."""
        return signature(arguments)(self.address(name))


def signature(arguments: int) -> Any:
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * arguments)


def words(values: Sequence[int]) -> Any:
    return (ctypes.c_int64 * len(values))(*values)


_word_at = ctypes.c_int64.from_address
_DATA_FIELD = object.__basicsize__


def address_of(array: np.ndarray) -> int:
    """`array.ctypes.data`, in a sixth of the time: it is the first field of NumPy's C struct."""
    return _word_at(id(array) + _DATA_FIELD).value


def array_at(address: int, dtype: np.dtype, shape: Sequence[int]) -> np.ndarray:
    """An array over memory that it does not own."""
    size = int(np.prod(shape, dtype=np.int64)) * dtype.itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype).reshape(shape)
