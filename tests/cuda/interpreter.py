"""Kernels under Triton's interpreter. A "cubin" is the generated source and its signature."""

import contextlib
import ctypes
import json
import math
import re
import types
from unittest import mock

import ml_dtypes
import numpy as np

from firesteel.backends.cuda import toolchain

_LIBRARY = {
    **{name: getattr(np, f"arc{name[1:]}") for name in ("asin", "acos", "atan", "atan2")},
    **{name: getattr(np, f"arc{name[1:]}") for name in ("asinh", "acosh", "atanh")},
    "pow": np.power,
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
}
_COMBINERS = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}
_SCALARS = {"i32": np.int32, "i64": np.int64, "fp32": np.float32}
_MAP_BYTES = 128


def as_text(job):
    """In the place of Triton's compiler. It claims much shared memory for a pipelined kernel."""
    boxes = [re.search(r"\[.*\]", x) for x in job.signature.values() if "tensordesc" in x]
    maps = [{"swizzle": 0, "block_size": json.loads(box[0])} for box in boxes]
    threads, shared_bytes = 32 * job.warps, (64 << 10) * (job.stages > 2)
    about = [job.name, job.text, job.signature, sorted(job.unaligned), job.capability]
    code = json.dumps([*about, threads, shared_bytes]).encode() + b"\0"
    return toolchain.Binary(code, code, threads, shared_bytes, maps)


class Kernel:
    def __init__(self, code):
        self.name, text, self.signature, self.unaligned, *rest = json.loads(code)
        self.capability, self.threads, self.shared_bytes = rest
        self.function = toolchain.define(self.name, text)

    def read(self, parameters):
        """The values behind a launch's pointers, in the order of Triton's own launcher."""
        pointers = (ctypes.c_int64.from_address(parameters + 8 * n).value for n in range(999))

        def scalar(kind):
            held = np.dtype(_SCALARS.get(kind, np.uint64))
            return np.frombuffer(ctypes.string_at(next(pointers), held.itemsize), held).item()

        values = []
        for name, kind in self.signature.items():
            if kind.startswith("tensordesc"):
                address, size, *layout = np.frombuffer(
                    ctypes.string_at(next(pointers), _MAP_BYTES), np.int64
                ).tolist()[:5]
                assert 8 * size == int(re.search(r"\d+", kind)[0]), "a map has another type"
                assert [*map(scalar, ("i32", "i32", "i64", "i64"))] == [*layout, 1]
                values.append((address, *layout))
            else:
                values.append(scalar(kind))
                assert kind[0] != "*" or name in self.unaligned or values[-1] % 16 == 0
        assert scalar("*") == scalar("*") == 0
        return values

    def run(self, values, tasks, watcher):
        from triton.runtime import interpreter

        builder = interpreter.interpreter_builder
        with _interpreting(self.function, watcher), np.errstate(all="ignore"):
            arguments = list(map(_argument, self.signature.values(), values))
            builder.set_grid_dim(tasks, 1, 1)
            # No kernel may count on the order of its blocks.
            for task in np.random.default_rng(0).permutation(tasks):
                builder.set_grid_idx(task, 0, 0)
                with watcher.block():
                    self.function.fn(*arguments)


def _argument(kind, value):
    import triton.language as tl
    from triton.runtime import interpreter

    if not kind.startswith("tensordesc"):
        element = tl.str_to_ty(kind, None)
        held = np.array([value], _SCALARS.get(kind, np.uint64))
        return tl.tensor(interpreter.TensorHandle(held, element), element)
    address, rows, columns, stride = value
    element, box = re.fullmatch(r"tensordesc<(\w+)(.*)>", kind).groups()
    return interpreter.interpreter_semantic.make_tensor_descriptor(
        _argument(f"*{element}", address),
        [_argument("i32", rows), _argument("i32", columns)],
        [_argument("i64", stride), 1],
        list(map(tl.constexpr, json.loads(box))),
    )


@contextlib.contextmanager
def _interpreting(function, watcher):
    """Triton's interpreter, with what it lacks or gets wrong made good."""
    import triton
    import triton.language as tl
    from triton.runtime import interpreter

    from firesteel.backends.cuda import device

    Handle, builder = interpreter.TensorHandle, interpreter.interpreter_builder
    plain = {n: getattr(builder, n) for n in ("binary_op", "create_dot", "create_masked_load")}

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
        if a.dtype.scalar != tl.int8:
            a, b = (Handle(numbers(x).astype("f4"), tl.float32) for x in (a, b))
        return plain["create_dot"](a, b, *rest)

    def watched(access, kind, pointers_at, mask_at):
        def within(*arguments, **keywords):
            arguments = list(arguments)
            pointers = arguments[pointers_at]
            used = np.broadcast_to(arguments[mask_at].data if mask_at else 1, pointers.data.shape)
            size = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
            watcher.touch(kind, pointers.data[used.astype(bool)], size)
            arguments[pointers_at] = Handle(watcher.on_host(pointers.data), pointers.dtype)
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

    def saturate(x, kind, rounding):
        held = interpreter._get_np_dtype(kind)
        whole = {"rni": np.rint, "rzi": np.trunc}[rounding](np.nan_to_num(x.handle.data))
        result = whole.clip(np.iinfo(held).min, np.iinfo(held).max).astype(held)
        return tl.tensor(Handle(result, kind), x.type.with_element_ty(kind) if x.shape else kind)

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
    waits = types.SimpleNamespace(gdc_wait=watcher.wait, gdc_launch_dependents=lambda: None)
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
                create_masked_load=watched(plain["create_masked_load"], "read", 0, 1),
                create_masked_store=watched(builder.create_masked_store, "write", 0, 2),
                create_atomic_cas=watched(builder.create_atomic_cas, "atomic", 0, None),
                create_atomic_rmw=watched(builder.create_atomic_rmw, "atomic", 1, 3),
                get_bf16=lambda x: cast(builder.get_fp32(x), tl.bfloat16),
                get_all_ones_value=ones,
                options=interpreter.InterpreterOptions(sanitize_overflow=False),
                create=True,
            ),
            mock.patch.multiple(
                device,
                libdevice=libdevice,
                cuda=waits,
                exp2=library("exp2"),
                saturate=saturate,
                prefetch=lambda _: None,
            ),
            mock.patch.dict(function.fn.__globals__, libdevice=libdevice),
            combining(interpreter.ReduceOps, "reduce"),
            combining(interpreter.ScanOps, "accumulate"),
        ):
            stack.enter_context(patch)
        yield
