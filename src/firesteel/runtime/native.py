"""Link object code into this process."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any

import numpy as np

from firesteel.errors import TargetError

# A fork must not happen while LLVM links or unloads, or the child would inherit its lock held.
_lock = threading.RLock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(
    before=lambda: _lock.acquire(),
    after_in_parent=lambda: _lock.release(),
    after_in_child=_renew_lock,
)


@functools.cache
def _llvm() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    leak(ctypes.CDLL("libm.so.6", ctypes.RTLD_GLOBAL))
    return llvm


def leak(thing: object) -> None:
    """Keep an object past the interpreter's end, which pool workers outlive."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


class Library:
    """Linked objects. Their code is unloaded when this is, so a run must hold on to it."""

    def __init__(self, objects: Iterable[np.ndarray], names: Sequence[str]) -> None:
        builder = _llvm().JITLibraryBuilder().add_current_process()
        for code in objects:
            builder.add_object_img(code.tobytes())
        for name in names:
            builder.export_symbol(name)
        with _lock:
            # A linker of its own, as a shared one keeps 10 kB of each library that it unloads.
            # JITLink keeps an object's sections together. The default linker maps each alone, and
            # aborts the process if they land over 2 GB apart.
            linker = _llvm().create_lljit_compiler(use_jit_link=True)
            try:
                self._linked = builder.link(linker, "firesteel")
            except RuntimeError as error:
                raise TargetError(f"the engine's code cannot be linked here: {error}") from error
        weakref.finalize(self, _unload, self._linked, linker).atexit = False

    def address(self, name: str) -> int:
        return self._linked[name]

    def function(self, name: str, arguments: int) -> Callable[..., int]:
        """A function of words. A call releases the GIL."""
        return signature(arguments)(self.address(name))


def _unload(linked: Any, linker: Any) -> None:
    with _lock:
        linked.close()
        linker.close()


@functools.cache
def signature(arguments: int) -> Any:
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * arguments)


def words(values: Sequence[int]) -> Any:
    return (ctypes.c_int64 * len(values))(*values)


_word_at = ctypes.c_int64.from_address
_DATA_FIELD = object.__basicsize__


def address_of(array: np.ndarray) -> int:
    """`array.ctypes.data`, in a sixth of the time: it is the first field of NumPy's C struct."""
    return _word_at(id(array) + _DATA_FIELD).value


class _Described:
    """Memory, in the form that NumPy takes, together with whatever keeps it alive."""

    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__array_interface__, self.owner = interface, owner


def array_at(
    address: int,
    dtype: np.dtype,
    shape: Sequence[int],
    strides: Sequence[int] | None = None,
    owner: object = None,
) -> np.ndarray:
    """An array over memory that lasts as long as `owner` does. Making it reads none of that."""
    if 0 in shape:
        return np.empty(shape, dtype)
    interface = {
        "data": (address, False),
        "shape": tuple(shape),
        "strides": tuple(strides) if strides else None,
        "typestr": f"V{dtype.itemsize}",
        "version": 3,
    }
    return np.asarray(_Described(interface, owner)).view(dtype)


class Callback:
    """A Python function that native code calls with one word. It returns 0, or else `failure`.

    Python raises a waiting signal's exception as it enters a function, which is before any `try`,
    and ctypes would drop it and return garbage. So the entry point resumes a generator that is
    already inside its `try`.
    """

    def __init__(self, function: Callable[[], None], failure: int) -> None:
        self._raised: list[BaseException] = []
        calls = _calls(function, failure, self._raised)
        next(calls)
        self._entry = signature(1)(calls.send)
        self.address = _word_at(ctypes.addressof(self._entry)).value  # `cast` would make a cycle.

    def take_error(self) -> BaseException | None:
        return self._raised.pop() if self._raised else None


def _calls(
    function: Callable[[], None], failure: int, raised: list[BaseException]
) -> Generator[int, int, None]:
    status = 0
    while True:
        try:
            while True:
                yield status
                function()
                status = 0
        except GeneratorExit:
            return
        except BaseException as error:
            raised[:], status = [error], failure
