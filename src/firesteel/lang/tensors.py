"""What a user's kernel works with: tensors, the target's vector width, and checks."""

from __future__ import annotations

from typing import Any

from numpy.typing import DTypeLike

from firesteel import dtypes, symbolic
from firesteel.errors import DataError, Error, KernelError
from firesteel.lang import control, ir, values
from firesteel.lang.memory import Pointer
from firesteel.lang.values import Number
from firesteel.symbolic import Dim, Expr, Shape


class Tensor(Pointer):
    """A pointer to a row-major tensor. An offset is a flat one, or has an index for each axis."""

    __slots__ = ("shape",)
    shape: Shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return symbolic.product(self.shape)

    @property
    def strides(self) -> Shape:
        return tuple(symbolic.product(self.shape[axis + 1 :]) for axis in range(self.rank))

    def __add__(self, offset: Any) -> Pointer:
        if isinstance(offset, tuple):
            if len(offset) != self.rank:
                raise KernelError(f"{len(offset)} indices are given for a tensor of {self.shape}")
            pairs = zip(offset, self.strides, strict=True)
            offset = sum(_index(i) * stride for i, stride in pairs)
        return super().__add__(offset)

    def __getitem__(self, offset: Any) -> Number:
        return super().__getitem__(_from_the_start(offset))

    def __setitem__(self, offset: Any, value: Any) -> None:
        super().__setitem__(_from_the_start(offset), value)


def _from_the_start(offset: Any) -> Any:
    if any(isinstance(i, int) and i < 0 for i in (offset if type(offset) is tuple else [offset])):
        raise KernelError("a kernel's indices do not count from the end: subtract from the size")
    return offset


def _index(i: Any) -> Number:
    index = values.number(i)
    if not dtypes.is_integer(index.dtype):
        raise KernelError(f"an index must be an integer, not {index}")
    return values.cast(index, dtypes.INT64)


def tensor(start: Pointer, shape: Shape, name: str, is_read_only: bool) -> Tensor:
    result = Tensor(start.type, ir.block())
    ir.append(ir.Instruction("offset", result, [start, values.number(0)]))
    result.shape = shape
    ir.function().regions[result] = ir.Region(name, result.size, is_read_only)
    return result


def _setting() -> ir.Setting:
    if (setting := ir.function().setting) is None:
        raise KernelError("this is for the kernel of an `Operator`")
    return setting


def lanes(dtype: DTypeLike) -> int:
    """How many elements of a type fill one of the target's vector registers."""
    return _setting().vector_bytes // dtypes.of(dtype).itemsize


def features() -> tuple[str, ...]:
    """LLVM's names for the target's instruction sets, as `instructions` takes them."""
    return _setting().features


def check(condition: Any, *message: Any, error: type[Error] = DataError) -> None:
    """Fail the run unless the condition holds in every lane, and go no further in this task.

    The message is made of texts, sizes and integers. A vector is quoted at a lane that failed.
    """
    if not isinstance(condition, Number | Expr) and condition:
        return
    failed = ~values.cast(condition, dtypes.BOOL)
    with control.when(values.any_lane(failed)):
        _setting().report(error, [_quoted(part, failed) for part in message or ["a check failed"]])
        control.finish()


def _quoted(part: Any, failed: Number) -> Any:
    if not isinstance(part, Number):
        return part if isinstance(part, Expr) else str(part)
    if dtypes.is_float(part.dtype):
        raise KernelError("a check's message can quote integers, but not floats")
    picked = part[part.lanes - 1]
    for lane in reversed(range(part.lanes - 1)):
        picked = values.select(failed[lane], part[lane], picked)
    return values.cast(picked, dtypes.INT64)
