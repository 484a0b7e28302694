"""Run-time scalars and vectors, and their arithmetic.

A Python number takes the type of the other operand, a scalar spreads over the other's lanes, and
a symbolic size becomes an argument of the kernel. Different element types never mix.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from firesteel import dtypes, symbolic
from firesteel.errors import KernelError
from firesteel.lang import ir
from firesteel.lang.ir import INDEX, Instruction, Operand, Type
from firesteel.symbolic import Call, Dim, Expr

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_INTEGER_ONLY = ("and", "or", "xor", "shl", "shr")


def _operator(name: str, reflected: bool = False) -> Callable[[Any, Any], Any]:
    return (lambda a, b: binary(name, b, a)) if reflected else (lambda a, b: binary(name, a, b))


class Number(Operand):
    """A scalar or a vector. `//` and `%` round down, as Python's do, for a positive divisor."""

    __slots__ = ()
    __array_ufunc__ = None
    __hash__ = Operand.__hash__

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", True)
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", True)
    __rshift__, __rrshift__ = _operator("shr"), _operator("shr", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __eq__, __ne__ = _operator("eq"), _operator("ne")
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("lt", "le", "gt", "ge"))

    @property
    def dtype(self) -> np.dtype:
        return self.type.dtype

    @property
    def lanes(self) -> int:
        return self.type.lanes

    def __floordiv__(self, other: Any) -> Number:
        if dtypes.is_float(self.dtype):
            return unary("floor", self / other)
        if isinstance(other, int) and other < 0:
            return -self // -other
        if isinstance(other, int) and other.bit_count() == 1:
            return self >> (other.bit_length() - 1)
        return binary("div", self, other) - cast(binary("rem", self, other) < 0, self.dtype)

    def __rfloordiv__(self, other: Any) -> Number:
        return number(other, self.dtype) // self

    def __mod__(self, other: Any) -> Number:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Number:
        return number(other, self.dtype) % self

    def __pow__(self, exponent: int) -> Number:
        if type(exponent) is not int or exponent < 1:
            raise KernelError(f"an exponent must be a positive Python integer, not {exponent!r}")
        if exponent == 1:
            return self
        root = self ** (exponent // 2)
        return root * root * self if exponent % 2 else root * root

    def __neg__(self) -> Number:
        return unary("neg", self) if dtypes.is_float(self.dtype) else 0 - self

    def __abs__(self) -> Number:
        return unary("abs", self) if dtypes.is_float(self.dtype) else select(self < 0, -self, self)

    def __invert__(self) -> Number:
        return self ^ ~np.zeros((), self.dtype)

    def __getitem__(self, lane: int) -> Number:
        return self if self.lanes == 1 else emit("extract", Type(self.dtype), [self], lane)

    def __bool__(self) -> bool:
        raise KernelError("this value is known only at run time: use `if`, `select`, `&` or `|`")

    def __index__(self) -> int:
        raise KernelError("this value is known only at run time, and a constant is needed here")

    def __repr__(self) -> str:
        return f"<{self.type}>"


def emit(operation: str, type: Type, operands: Sequence[Operand], detail: Any = None) -> Number:
    result = Number(type, ir.block())
    ir.append(Instruction(operation, result, operands, detail))
    return result


def number(x: Any, dtype: DTypeLike | None = None) -> Number:
    """A run-time value from a Python number, a list of them (a vector), or a symbolic size."""
    if isinstance(x, Number):
        return x
    if isinstance(x, Expr):
        return size(x) if dtype is None else cast(size(x), dtype)
    if not isinstance(x, int | float | list | np.generic | np.ndarray):
        raise KernelError(f"expected a number, not {x!r}")
    if dtype is None:
        dtype = dtypes.FLOAT32 if type(x) is float else np.asarray(x).dtype
    elif type(x) is float and not dtypes.is_float(dtypes.of(dtype)):
        raise KernelError(f"{x} is not a {dtypes.of(dtype).name}: cast the other operand")
    elif type(x) is int and dtypes.is_integer(held := dtypes.of(dtype)):
        # Masks of bits are written with or without a sign, so both ranges count.
        if not -(1 << 8 * held.itemsize - 1) <= x < 1 << 8 * held.itemsize:
            raise KernelError(f"{x} does not fit {held.name}: cast the other operand")
    array = np.asarray(x).astype(dtype)
    return Number(Type(array.dtype, array.size), constant=array)


def splat(x: Any, lanes: int, dtype: DTypeLike | None = None) -> Number:
    """A vector with `x` in every lane. A vector of that length is returned as it is."""
    x = number(x, dtype)
    if x.lanes == lanes:
        return x
    if x.lanes != 1:
        raise KernelError(f"a vector of {x.lanes} lanes meets one of {lanes}")
    if x.constant is not None:
        return Number(Type(x.dtype, lanes), constant=x.constant)
    return emit("splat", Type(x.dtype, lanes), [x])


def unify(*operands: Any) -> list[Number]:
    """The operands with one type."""
    dtype = next((x.dtype for x in operands if isinstance(x, Number)), None)
    values = [number(x, dtype) for x in operands]
    if any(x.dtype != values[0].dtype for x in values):
        raise KernelError(f"the operands {values} differ in type: cast one of them")
    lanes = max(x.lanes for x in values)
    return [splat(x, lanes) for x in values]


def binary(operation: str, a: Any, b: Any) -> Any:
    """On integers, div and rem round toward zero, and the divisor must not be zero."""
    if any(isinstance(x, Operand) and not isinstance(x, Number) for x in (a, b)):
        return NotImplemented
    for x, other in ((a, b), (b, a)):
        neutral = 1 if operation == "mul" else 0 if operation == "add" else None
        if type(other) is int and other == neutral and dtypes.is_integer(x.dtype):
            return x
    a, b = unify(a, b)
    if operation in _INTEGER_ONLY and dtypes.is_float(a.dtype):
        raise KernelError(f"`{operation}` does not take {a.dtype}")
    compares = operation in _COMPARISONS
    return emit(operation, Type(dtypes.BOOL, a.lanes) if compares else a.type, [a, b])


def unary(operation: str, x: Number) -> Number:
    """One of neg, abs, sqrt, floor, ceil, trunc and round, on floats."""
    if not dtypes.is_float(x.dtype):
        raise KernelError(f"`{operation}` does not take {x.dtype}")
    return emit(operation, x.type, [x])


def fma(a: Any, b: Any, c: Any) -> Number:
    """`a * b + c`, in one instruction where the target has it. Nothing else is ever contracted."""
    a, b, c = unify(a, b, c)
    return emit("fma", a.type, [a, b, c]) if dtypes.is_float(a.dtype) else a * b + c


def select(condition: Any, a: Any, b: Any) -> Any:
    """`a` where the condition holds, else `b`. Both are computed."""
    if not isinstance(condition, Number | Expr):
        return a if condition else b
    condition = cast(condition, dtypes.BOOL)
    if isinstance(a, Operand) and a.type.is_pointer:
        result = type(a)(a.type, ir.block())
        ir.append(Instruction("select", result, [condition, a, b]))
        return result
    a, b = (splat(x, max(x.lanes, condition.lanes)) for x in unify(a, b))
    return emit("select", a.type, [condition, a, b])


def minimum(a: Any, b: Any) -> Any:
    """The smaller. If either is NaN, this is `a`."""
    if not isinstance(a, Number) and not isinstance(b, Number):
        return symbolic.minimum(a, b)
    return select(binary("lt", b, a), b, a)


def maximum(a: Any, b: Any) -> Any:
    """The larger. If either is NaN, this is `a`."""
    if not isinstance(a, Number) and not isinstance(b, Number):
        return symbolic.maximum(a, b)
    return select(binary("gt", b, a), b, a)


def cast(x: Any, dtype: DTypeLike) -> Number:
    """Convert. A float that the integer type cannot hold gives some value of that type."""
    x, dtype = number(x), dtypes.of(dtype)
    if x.dtype == dtype:
        return x
    return x != 0 if dtype == dtypes.BOOL else emit("cast", Type(dtype, x.lanes), [x])


def bitcast(x: Number, dtype: DTypeLike) -> Number:
    dtype = dtypes.of(dtype)
    if dtype.itemsize != x.dtype.itemsize or dtypes.BOOL in (dtype, x.dtype):
        raise KernelError(f"cannot read {x.dtype} as {dtype}")
    return emit("bitcast", Type(dtype, x.lanes), [x])


def reinterpret(x: Number, dtype: DTypeLike) -> Number:
    """The same bytes, as more lanes of a narrower type or fewer of a wider one."""
    dtype = dtypes.of(dtype)
    lanes, rest = divmod(x.lanes * x.dtype.itemsize, dtype.itemsize)
    if rest or dtypes.BOOL in (dtype, x.dtype):
        raise KernelError(f"cannot read {x.type} as {dtype}")
    return x if dtype == x.dtype else emit("bitcast", Type(dtype, lanes), [x])


def lane_numbers(lanes: int, dtype: DTypeLike = dtypes.INT64) -> Number:
    """The vector 0, 1, 2..."""
    return number(list(range(lanes)), dtype)


def first_lanes(count: Any, lanes: int) -> Number | None:
    """The mask of the first `count` lanes, or None if that is certainly all of them."""
    if isinstance(count, int):
        return None if count >= lanes else number([n < count for n in range(lanes)])
    return lane_numbers(lanes, dtypes.INT32) < cast(minimum(number(count), lanes), dtypes.INT32)


def shuffle(a: Number, b: Number, picks: Sequence[int]) -> Number:
    """The vector of these lanes of `a` followed by `b`."""
    return emit("shuffle", Type(a.dtype, len(picks)), unify(a, b), tuple(picks))


def vector(scalars: Sequence[Number]) -> Number:
    """One vector from its lanes."""
    result = splat(scalars[0], len(scalars))
    for lane, scalar in enumerate(scalars[1:], 1):
        result = emit("insert", result.type, [result, scalar], lane)
    return result


def join(vectors: Sequence[Number]) -> Number:
    """One long vector from several. The code generator splits it again as it must."""
    if len(vectors) == 1 or vectors[0].lanes == 1:
        return vector(vectors) if len(vectors) > 1 else vectors[0]
    half = (len(vectors) + 1) // 2
    a, b = join(vectors[:half]), join(vectors[half:])
    padded = b if b.lanes == a.lanes else shuffle(b, b, [n % b.lanes for n in range(a.lanes)])
    return shuffle(a, padded, range(a.lanes + b.lanes))


def part(x: Number, first: int, lanes: int) -> Number:
    """Some neighbouring lanes of a vector."""
    if lanes == x.lanes:
        return x
    return x[first] if lanes == 1 else shuffle(x, x, range(first, first + lanes))


def across(combine: Callable[[Number, Number], Number], x: Number, lanes: int = 1) -> Number:
    """Combine the parts of a vector until it is a scalar, or has this many lanes."""
    if x.lanes <= lanes:
        return x
    if x.lanes % lanes:
        raise KernelError(f"a vector of {x.lanes} lanes has no parts of {lanes}")
    half = x.lanes // lanes // 2 * lanes
    total = across(combine, combine(part(x, 0, half), part(x, half, half)), lanes)
    return total if x.lanes == 2 * half else combine(total, part(x, 2 * half, lanes))


def any_lane(mask: Number) -> Number:
    return mask if mask.lanes == 1 else emit("any", Type(dtypes.BOOL), [mask])


def argument(key: Hashable) -> Number:
    """A word that the kernel's launcher supplies. It finds the key in `Function.arguments`."""
    function = ir.function()
    if key not in function.arguments:
        with ir.at_entry():
            words = Number(Type(dtypes.INT64, is_pointer=True), ir.block())
            position = number(len(function.arguments))
            ir.append(Instruction("offset", words, [function.parameters[0], position]))
            function.arguments[key] = emit("load", INDEX, [words])
    return function.arguments[key]


def known_at_launch(x: Any, role: str) -> Dim:
    """`x`, which the launcher has to know, and so may not come from data or a loop."""
    if not isinstance(x, int | np.integer | Expr):
        raise KernelError(f"{role} must follow from shapes and attributes, but it is {x!r}")
    return x if isinstance(x, Expr) else int(x)


def size(dim: Dim, known: dict[Any, Any] | None = None) -> Any:
    """The value of an expression. `known` holds its loop indices, and gains each part computed.
    The parts that use none of those are the launcher's to compute, and arrive as arguments."""
    if not isinstance(dim, Expr):
        return dim
    known = {} if known is None else known
    # What a branch computed is gone once the branch ends.
    for part in (dim, *(atom for monomial in dim.terms for atom in monomial)):
        if isinstance(known.get(part), Operand) and not ir.is_usable(known[part]):
            if not isinstance(part, symbolic.Symbol):
                del known[part]
    for monomial in dim.terms:
        for atom in monomial:
            if atom in known:
                continue
            if isinstance(atom, Call) and any(s in known for s in atom.symbols):
                known[atom] = _call(atom, [size(part, known) for part in atom.arguments])
            else:
                known[atom] = argument(atom)
    return symbolic.evaluate(dim, known)


def _call(call: Call, arguments: list[Any]) -> Any:
    if not any(isinstance(x, Number) for x in arguments):
        return symbolic.call_on_numbers(call, arguments)
    a, *rest = arguments
    match call.function:
        case "floordiv":
            divisor = rest[0] if symbolic.bounds(call.arguments[1])[0] > 0 else maximum(rest[0], 1)
            if symbolic.never_negative(call.arguments[0]):
                return emit("unsigned_div", (both := unify(a, divisor))[0].type, both)
            return number(a) // divisor
        case "min" | "max":
            return (minimum if call.function == "min" else maximum)(*unify(a, *rest))
        case "nonnegative" | "zero":
            return cast(a >= 0 if call.function == "nonnegative" else a == 0, a.dtype)
    return select(a, *rest)
