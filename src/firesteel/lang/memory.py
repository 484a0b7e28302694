"""Pointers, variables and scratch memory. Offsets count elements, and only `bounds` checks them."""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from firesteel import dtypes, symbolic
from firesteel.errors import KernelError
from firesteel.lang import ir, values
from firesteel.lang.ir import CACHE_LINE, INDEX, Instruction, Operand, Type
from firesteel.lang.values import Number, emit, number
from firesteel.symbolic import Dim

# An eighth of a thread's usual stack, whose overflow would end the process.
_LOCAL_BYTES = 1 << 20


class Pointer(Operand):
    """The address of elements of one type. `p[i]` reads or writes one, and `p + i` moves on."""

    __slots__ = ()

    @property
    def dtype(self) -> np.dtype:
        return self.type.dtype

    @property
    def address(self) -> Number:
        return emit("address", INDEX, [self])

    def of(self, dtype: DTypeLike) -> Pointer:
        """The same address, as a pointer to another type."""
        return _pointer("offset", dtype, [self, number(0)])

    def __add__(self, offset: Any) -> Pointer:
        if type(offset) is int and offset == 0:
            return self
        step = number(offset)
        if step.lanes != 1 or not dtypes.is_integer(step.dtype):
            raise KernelError(f"an offset must be one integer, not {step}")
        return _pointer("offset", self.dtype, [self, values.cast(step, dtypes.INT64)])

    def __getitem__(self, offset: Any) -> Number:
        return self.load(offset)

    def __setitem__(self, offset: Any, value: Any) -> None:
        self.store(offset, value)

    def load(self, offset: Any, lanes: int = 1, mask: Number | None = None) -> Number:
        """Adjacent elements. Lanes outside the mask are zero, and their memory is not touched."""
        if self.dtype == dtypes.BOOL:
            return (self + offset).of(dtypes.UINT8).load(0, lanes, mask) != 0
        return emit("load", Type(self.dtype, lanes), [self + offset, *_masks(mask, lanes)])

    def store(self, offset: Any, value: Any, mask: Number | None = None) -> None:
        value = self._storable(value, 1 if mask is None else mask.lanes)
        ir.append(Instruction("store", None, [self + offset, value, *_masks(mask, value.lanes)]))

    def gather(self, offsets: Number, mask: Number | None = None) -> Number:
        """One element for each lane of `offsets`."""
        if self.dtype == dtypes.BOOL:
            return self.of(dtypes.UINT8).gather(offsets, mask) != 0
        active = _masks(True if mask is None else mask, offsets.lanes)
        return emit("gather", Type(self.dtype, offsets.lanes), [self, offsets, *active])

    def scatter(self, offsets: Number, value: Any, mask: Number | None = None) -> None:
        """Store each lane at its own offset, the lowest lane first."""
        active = _masks(True if mask is None else mask, offsets.lanes)
        value = self._storable(value, offsets.lanes)
        ir.append(Instruction("scatter", None, [self, offsets, value, *active]))

    def _storable(self, value: Any, lanes: int) -> Number:
        value = number(value, self.dtype)
        if value.dtype != self.dtype:
            raise KernelError(f"cannot store {value.dtype} through a {self.type}: cast it")
        value = values.cast(value, dtypes.UINT8) if self.dtype == dtypes.BOOL else value
        return values.splat(value, max(lanes, value.lanes))

    def prefetch(self, offset: Any, level: int = 1, to_write: bool = False) -> None:
        """Start to bring one line into cache level 1, 2 or 3, and if it is `to_write`, to take it
        from any other core that holds it. Any address is harmless."""
        if level not in (1, 2, 3):
            raise KernelError(f"a prefetch is into cache level 1, 2 or 3, not {level!r}")
        ir.append(Instruction("prefetch", None, [self + offset], (level, to_write)))

    def atomic(self, operation: str, offset: Any, *operands: Any) -> Number:
        """Atomically load, add, exchange or compare_exchange, and return what was there."""
        rest = [number(x, self.dtype) for x in operands]
        return emit("atomic", Type(self.dtype), [self + offset, *rest], operation)


def _masks(mask: Any, lanes: int) -> list[Number]:
    return [] if mask is None else [values.splat(mask, lanes)]


def _pointer(
    operation: str, dtype: DTypeLike, operands: list[Operand], detail: Any = None
) -> Pointer:
    result = Pointer(Type(dtypes.of(dtype), is_pointer=True), ir.block())
    ir.append(Instruction(operation, result, operands, detail))
    return result


def pointer(address: Any, dtype: DTypeLike) -> Pointer:
    """The pointer to an address that is held as an int64."""
    return _pointer("pointer", dtype, [number(address)])


def pointer_argument(key: Hashable, dtype: DTypeLike) -> Pointer:
    with ir.at_entry():
        return pointer(values.argument(key), dtype)


def local(dtype: DTypeLike, count: int) -> Pointer:
    """A small array on the stack, aligned to a cache line."""
    most = _LOCAL_BYTES // dtypes.of(dtype).itemsize
    if not isinstance(count, int | np.integer) or not 0 <= count <= most:
        message = f"a local array holds a constant count of up to {most} elements, not {count!r}"
        raise KernelError(f"{message}: use `scratch`")
    with ir.at_entry():
        return _region(_pointer("stack", dtype, [], count), "a local array", count)


def scratch(dtype: DTypeLike, count: Dim) -> Pointer:
    """An aligned array of any size, for the running thread alone. It starts undefined."""
    function, count = ir.function(), values.known_at_launch(count, "the size of a scratch array")
    start = function.scratch_bytes
    lines = symbolic.ceil_div(count * dtypes.of(dtype).itemsize, CACHE_LINE)
    function.scratch_bytes = start + lines * CACHE_LINE
    base: Any = function.parameters[3]
    with ir.at_entry():
        return _region((base + start).of(dtype), "a scratch array", count)


def _region(start: Pointer, name: str, count: Dim) -> Pointer:
    ir.function().regions[start] = ir.Region(name, count)
    return start


def memo() -> Pointer:
    """One int64 of the running thread's, which is zero when a launch starts and then lasts from
    task to task. With it, a thread knows what its scratch memory already holds."""
    base: Any = ir.function().parameters[3]
    return base.of(dtypes.INT64)


class Variable:
    """A register whose value can change in a loop or a branch."""

    def __init__(self, initial: Any) -> None:
        initial = initial if isinstance(initial, Operand) else number(initial)
        self._kind = Pointer if initial.type.is_pointer else Number
        self._slot = Operand(initial.type)
        with ir.at_entry():
            ir.append(Instruction("variable", self._slot, []))
        self.set(initial)

    def get(self) -> Any:
        result = self._kind(self._slot.type, ir.block())
        ir.append(Instruction("get", result, [self._slot]))
        return result

    def set(self, value: Any) -> None:
        held = self._slot.type
        if not isinstance(value, Pointer):
            value = values.splat(value, held.lanes, held.dtype)
        if value.type != held:
            raise KernelError(f"a variable that holds {held} is given {value.type}")
        ir.append(Instruction("set", None, [self._slot, value]))


class Registers:
    """An array of variables, such as a tile of sums. Its indices are compile-time integers."""

    def __init__(self, shape: tuple[int, ...], initial: Any) -> None:
        self.shape = shape
        self._cells = {at: Variable(initial) for at in itertools.product(*map(range, shape))}

    def __getitem__(self, at: Any) -> Any:
        return self._cells[at if isinstance(at, tuple) else (at,)].get()

    def __setitem__(self, at: Any, value: Any) -> None:
        self._cells[at if isinstance(at, tuple) else (at,)].set(value)
