"""A GPU made of Triton's interpreter. It stands in for `driver.Gpu` and for Triton's compiler, and
all the rest is real: the generated source, the native plan, the queue and the staging.

New memory is full of NaNs, and an access outside every allocation fails the test.
"""

import contextlib
import ctypes
import json
import math
import re
import threading
import time
import types
import weakref
from unittest import mock

import ml_dtypes
import numpy as np

from firesteel.backends.cuda import toolchain
from firesteel.errors import OutOfMemoryError
from firesteel.runtime import native
from firesteel.runtime.cuda import driver

MEMORY_BYTES = 1 << 30
_LIBRARY = {
    **{name: getattr(np, f"arc{name[1:]}") for name in ("asin", "acos", "atan", "atan2")},
    **{name: getattr(np, f"arc{name[1:]}") for name in ("asinh", "acosh", "atanh")},
    "pow": np.power,
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
}
_COMBINERS = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}
_one_at_a_time = threading.Lock()


@contextlib.contextmanager
def simulated(capability=90):
    gpu = Gpu(capability)
    with (
        mock.patch.object(driver, "count", lambda: 1),
        mock.patch.object(driver, "Gpu", lambda index: gpu),
        mock.patch.object(toolchain, "compile_all", lambda jobs, done: list(map(_as_text, jobs))),
    ):
        driver.gpu.cache_clear()
        try:
            yield gpu
        finally:
            driver.gpu.cache_clear()


def _as_text(job):
    code = json.dumps([job.text, job.signature, sorted(job.unaligned)]).encode()
    boxes = [re.search(r"\[.*\]", x) for x in job.signature.values() if "tensordesc" in x]
    maps = [{"swizzle": 0, "block_size": json.loads(box[0])} for box in boxes]
    return toolchain.Binary(code, code, 32 * job.warps, 0, maps)


class Gpu:
    name, processors = "Triton's interpreter", 1

    def __init__(self, capability):
        self.capability, self.live = capability, weakref.WeakSet()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def memory(self):
        return MEMORY_BYTES - sum(x.size for x in self.live), MEMORY_BYTES

    def allocate(self, size):
        if size > self.memory()[0]:
            raise OutOfMemoryError(f"could not get {size} bytes on the GPU")
        data = np.full(size + 256, 0xFF, np.uint8)
        memory = driver.Memory(-(-native.address_of(data) // 256) * 256, size)
        memory.data = data
        self.live.add(memory)
        return memory

    pinned = allocate

    def copy(self, destination, source, size):
        ctypes.memmove(destination, source, size)

    def clear(self, address, size):
        ctypes.memset(address, 0, size)

    def wait(self):
        pass

    def load(self, variant, built_for):
        text, signature, unaligned = json.loads(variant.cubin)
        return driver.Function(
            variant, (toolchain.define(variant.name, text), signature, unaligned)
        )

    def launch(self, call):
        from triton.runtime import interpreter

        function, builder = call.function.handle[0], interpreter.interpreter_builder
        with _one_at_a_time, _interpreting(function, list(self.live)), np.errstate(all="ignore"):
            arguments = _arguments(call)
            builder.set_grid_dim(call.tasks, 1, 1)
            # No kernel may count on the order of its blocks.
            for task in np.random.default_rng(0).permutation(call.tasks):
                builder.set_grid_idx(task, 0, 0)
                function.fn(*arguments)

    def graph(self, calls, marks=()):
        return _Graph(self, list(calls), marks)


class _Graph:
    def __init__(self, gpu, calls, marks):
        self.gpu, self.calls, self.marks = gpu, calls, marks
        self.change = calls.__setitem__

    def launch(self):
        self.clock = [time.perf_counter()]
        for call in self.calls:
            self.gpu.launch(call)
            self.clock.append(time.perf_counter())

    def times(self):
        return [self.clock[n] - self.clock[self.marks[0]] for n in self.marks]


def _arguments(call):
    import triton.language as tl
    from triton.runtime import interpreter

    def scalar(word, kind):
        held = np.array([word], np.int64).astype({"i32": np.int32, "i64": np.int64}.get(kind, "u8"))
        element = tl.str_to_ty(kind, None)
        return tl.tensor(interpreter.TensorHandle(held, element), element)

    variant, (_, signature, unaligned) = call.function.variant, call.function.handle
    kinds, found = list(signature.items()), []
    for described in variant.maps:
        address, offset, rows, columns, stride = (call.arguments[n] for n in described.arguments)
        base = scalar(address + 2 * offset, "*" + re.search(r"<(\w+)", kinds.pop(0)[1])[1])
        layout = [scalar(rows, "i32"), scalar(columns, "i32")], [scalar(stride, "i64"), 1]
        box = list(map(tl.constexpr, described.box))
        found.append(interpreter.interpreter_semantic.make_tensor_descriptor(base, *layout, box))
    for (name, kind), n in zip(kinds, variant.parameters, strict=True):
        assert kind[0] != "*" or name in unaligned or call.arguments[n] % 16 == 0
        found.append(scalar(call.arguments[n], kind))
    return found


@contextlib.contextmanager
def _interpreting(function, allocations):
    """Triton's interpreter, with what it lacks or gets wrong made good."""
    import triton
    import triton.language as tl
    from triton.runtime import interpreter

    from firesteel.backends.cuda import device

    Handle, builder = interpreter.TensorHandle, interpreter.interpreter_builder
    plain = {n: getattr(builder, n) for n in ("binary_op", "create_dot", "create_masked_load")}
    starts, ends = np.array(sorted((x.address, x.address + x.size) for x in allocations), "u8").T

    def numbers(x):
        is_bfloat = x.dtype.scalar == tl.bfloat16
        return x.data.view(ml_dtypes.bfloat16).astype(np.float32) if is_bfloat else x.data

    def cast(x, kind):
        if kind.scalar == tl.bfloat16:
            return Handle(numbers(x).astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)
        return Handle(numbers(x).astype(interpreter._get_np_dtype(kind)), kind.scalar)

    def binary_op(a, b, function):
        result = plain["binary_op"](a, b, function)
        return Handle(result.data, tl.int1) if result.data.dtype == bool else result

    def ones(kind):
        return Handle(np.full(1, -1).astype(interpreter._get_np_dtype(kind)), kind.scalar)

    def dot(a, b, *rest):
        return plain["create_dot"](
            *(Handle(numbers(x).astype("f4"), tl.float32) for x in (a, b)), *rest
        )

    def checked(access, mask_at):
        def within(*arguments, **keywords):
            used = np.broadcast_to(arguments[mask_at].data, arguments[0].data.shape)
            addresses = arguments[0].data[used.astype(bool)]
            owners = np.searchsorted(starts, addresses, "right") - 1
            assert ((owners >= 0) & (addresses < ends[owners])).all(), "an access is out of bounds"
            return access(*arguments, **keywords)

        return within

    def library(name):
        def apply(*operands):
            arrays = np.broadcast_arrays(*(x.handle.data for x in operands))
            result = (_LIBRARY.get(name) or getattr(np, name))(*arrays).astype(arrays[0].dtype)
            is_block = any(x.type.is_block() for x in operands)
            kind = operands[0].dtype
            return tl.tensor(
                Handle(result, kind), tl.block_type(kind, list(result.shape)) if is_block else kind
            )

        return apply

    def combining(kind, method):
        slowly = kind.apply_impl

        def apply(self, inputs):
            if (ufunc := _COMBINERS.get(self.combine_fn.__name__)) is None:
                return slowly(self, inputs)
            data, more = (
                inputs[0].handle.data,
                {"keepdims": self.keep_dims} if method == "reduce" else {},
            )
            return [
                self.to_tensor(
                    getattr(ufunc, method)(data, self.axis, data.dtype, **more), inputs[0].dtype
                )
            ]

        return mock.patch.object(kind, "apply_impl", apply)

    libdevice = type("Library", (), {"__getattr__": lambda _, name: library(name)})()
    nothing = types.SimpleNamespace(gdc_wait=lambda: None, gdc_launch_dependents=lambda: None)
    with contextlib.ExitStack() as stack:
        for module in (function.fn, tl.standard.zeros.fn):
            stack.callback(interpreter._patch_lang(module).restore)
        for patch in (
            mock.patch.object(
                triton.JITFunction, "__call__", lambda self, *a, **k: self.fn(*a, **k)
            ),
            mock.patch.object(tl.tensor, "__index__", lambda self: int(self.handle.data.item())),
            mock.patch.multiple(
                builder,
                binary_op=binary_op,
                cast_impl=cast,
                create_dot=dot,
                create_masked_load=checked(plain["create_masked_load"], 1),
                create_masked_store=checked(builder.create_masked_store, 2),
                get_bf16=lambda x: cast(builder.get_fp32(x), tl.bfloat16),
                get_all_ones_value=ones,
                options=interpreter.InterpreterOptions(sanitize_overflow=False),
                create=True,
            ),
            mock.patch.multiple(
                device,
                libdevice=libdevice,
                cuda=nothing,
                exp2=library("exp2"),
                prefetch=lambda _: None,
            ),
            mock.patch.dict(function.fn.__globals__, libdevice=libdevice),
            combining(interpreter.ReduceOps, "reduce"),
            combining(interpreter.ScanOps, "accumulate"),
        ):
            stack.enter_context(patch)
        yield
