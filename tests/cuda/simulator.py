"""GPUs made of a mock libcuda and Triton's interpreter. All else is real: the generated source,
the native plan, the runtime, cuda-bindings and an exported library's C.
"""

import contextlib
import ctypes
import functools
import gc
import inspect
import os
import subprocess
import tempfile
import threading
from unittest import mock

import pytest

from firesteel.backends.cuda import toolchain
from firesteel.runtime import dlpack
from firesteel.runtime.cuda import driver
from tests.cuda import interpreter
from tests.cuda.mock_driver import Driver, Int

DRIVER = Driver()
_NAME, _MOST_ARGUMENTS, _UNKNOWN_ERROR = "libcuda.so.1", 12, 999
_SYMBOLS = [name for name in vars(Driver) if name.startswith("cu")]
_lock, _faults = threading.Lock(), []


def _source():
    """Each symbol hands its arguments to Python. cuda-bindings finds them by their plain names."""
    words = [f"a{n}" for n in range(_MOST_ARGUMENTS)]
    parameters, arguments = ", ".join(f"long {x}" for x in words), ", ".join(words)
    lines = ["#include <string.h>", "int (*serve)(long, long *);"]
    for n, name in enumerate(_SYMBOLS):
        lines.append(f"int {name}({parameters}) {{ return serve({n}, (long[]){{{arguments}}}); }}")
    lines.append("int cuGetProcAddress_v2(const char *name, void **found) { *found = 0;")
    lines += [f'if (!strcmp(name, "{x.removesuffix("_v2")}")) *found = {x};' for x in _SYMBOLS]
    return "\n".join([*lines, "return 0; }"])


@functools.cache
def _kinds(name):
    """The annotation of each argument."""
    parameters = list(inspect.signature(getattr(DRIVER, name)).parameters.values())
    rest = (
        [None]
        * (_MOST_ARGUMENTS - len(parameters))
        * (parameters[-1].kind.name == "VAR_POSITIONAL")
    )
    return [x.annotation for x in parameters] + rest


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_long, ctypes.POINTER(ctypes.c_long))
def _serve(number, words):
    name = _SYMBOLS[number]
    with _lock:
        was_collecting = gc.isenabled()
        gc.disable()  # A finalizer would call the driver from inside it.
        try:
            kinds = enumerate(_kinds(name))
            arguments = [words[n] & 0xFFFFFFFF if kind is Int else words[n] for n, kind in kinds]
            return getattr(DRIVER, name)(*arguments) or 0
        except Exception as fault:
            _faults.append(fault)
            return _UNKNOWN_ERROR
        finally:
            if was_collecting:
                gc.enable()


def is_loaded():
    """Whether this process has the mock. It can hold only one libcuda."""
    with contextlib.suppress(OSError):
        return hasattr(ctypes.CDLL(_NAME, os.RTLD_NOLOAD), "serve")
    return False


@functools.cache
def _load():
    with tempfile.TemporaryDirectory() as folder:
        command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{_NAME}", "-xc", "-", "-o", _NAME]
        subprocess.run(command, input=_source(), text=True, cwd=folder, check=True)
        library = ctypes.CDLL(f"{folder}/{_NAME}")
    ctypes.c_void_p.in_dll(library, "serve").value = ctypes.cast(_serve, ctypes.c_void_p).value


def _forget_gpus():
    driver.api.cache_clear()
    driver.gpu.cache_clear()
    dlpack._device.cache_clear()


@contextlib.contextmanager
def simulated(*capabilities):
    """A GPU of each capability, or else two of sm_90. The driver's first complaint is raised."""
    _load()
    if not is_loaded():
        pytest.skip("this process has already loaded NVIDIA's own driver")
    DRIVER.capabilities = capabilities or (90, 90)
    DRIVER.timeline.overlaps.clear()
    _forget_gpus()
    try:
        with mock.patch.object(
            toolchain, "compile_all", lambda jobs, done: list(map(interpreter.as_text, jobs))
        ):
            yield DRIVER
    finally:
        with _lock:
            DRIVER.timeline.pending.clear()
            DRIVER.timeline.finish()
        DRIVER.capabilities = ()
        _forget_gpus()
        if _faults:
            first, *_ = _faults
            _faults.clear()
            raise first
