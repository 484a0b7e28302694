"""The normal form: a polynomial whose atoms are symbols and calls (`//`, `min`, conditions).

There is no remainder atom. `a % b` is `a - b * (a // b)`, so an index that a reshape takes apart
and a buffer's strides put together again cancels with no rule of its own.
"""

from __future__ import annotations

import math
import threading
import weakref
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from functools import lru_cache
from numbers import Integral
from typing import Any, TypeAlias, TypeVar

from firesteel.errors import LimitError

MAX_SIZE = 2**40
"""No axis is longer than this, so a product of a size and a stride is far from overflow."""
MAX_DEPTH = 150
"""How deep divisions, minima and conditions may nest. Walks over them recurse."""
MAX_DEGREE = 256
"""How many sizes one product may have."""
MAX_TERMS = 1 << 14
"""How many terms a product of two sums may have."""

# Each step of a proof replaces one atom by a bound, and may fork. Few real proofs need more.
_PROOF_DEPTH = 5
# Shared parts print once per use, so the text of a small expression can be enormous.
_PRINT_DEPTH = 6

on_comparison: ContextVar[Callable[[Expr], None] | None] = ContextVar("on_comparison", default=None)
"""Told of each `==` that cannot be proved. Code that means "equal in this run" is misled."""


class Expr:
    """An integer that is known only at run time. Build one with operators and the functions."""

    __slots__ = ("__weakref__", "bounds", "order", "symbols", "terms")
    __array_ufunc__ = None  # NumPy integers then defer to the reflected operators.

    terms: dict[Monomial, int]
    bounds: tuple[int, int]
    symbols: frozenset[Symbol]
    order: tuple[int, int]  # Depth, then a digest: the same in every process, unlike `id`.

    def __add__(self, other: Dim) -> Dim:
        return _add(self, other, 1) if _is_dim(other) else NotImplemented

    def __sub__(self, other: Dim) -> Dim:
        return _add(self, other, -1) if _is_dim(other) else NotImplemented

    def __rsub__(self, other: Dim) -> Dim:
        return _add(other, self, -1) if _is_dim(other) else NotImplemented

    def __mul__(self, other: Dim) -> Dim:
        return _multiply(self, other) if _is_dim(other) else NotImplemented

    def __floordiv__(self, other: Dim) -> Dim:
        return _floor_divide(self, other) if _is_dim(other) else NotImplemented

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floor_divide(other, self) if _is_dim(other) else NotImplemented

    def __mod__(self, other: Dim) -> Dim:
        return self - other * (self // other) if _is_dim(other) else NotImplemented

    def __rmod__(self, other: Dim) -> Dim:
        return other - self * (other // self) if _is_dim(other) else NotImplemented

    def __neg__(self) -> Dim:
        return _multiply(self, -1)

    __radd__ = __add__
    __rmul__ = __mul__

    def __eq__(self, other: object) -> bool:
        if self is not other and (observe := on_comparison.get()):
            observe(self)
        return True if self is other else NotImplemented

    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        raise TypeError(f"the value of {self} is not known until run time")

    def __index__(self) -> int:
        raise TypeError(f"the value of {self} is not known until run time")

    def __repr__(self) -> str:
        return self.text(_PRINT_DEPTH)

    def text(self, depth: int) -> str:
        parts = []
        for monomial, scale in sorted(self.terms.items(), key=_degree, reverse=True):
            factors = [str(abs(scale))] if abs(scale) != 1 or not monomial else []
            body = "*".join(factors + [atom.text(depth) for atom in monomial])
            parts.append(f"{'-' if scale < 0 else '+'} {body}")
        return " ".join(parts).removeprefix("+ ")


Dim: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Dim, ...]
Monomial: TypeAlias = tuple[Expr, ...]


class Symbol(Expr):
    """A named size, or any other integer that is bound at run time."""

    __slots__ = ("hint", "name")
    name: str
    hint: int  # A typical value, for cost models only.

    def text(self, depth: int) -> str:
        return self.name


class Index(Symbol):
    """A loop index, from 0 up to but not including its extent."""

    __slots__ = ("extent",)
    extent: Dim


class Call(Expr):
    """One of floordiv, min, max, nonnegative, zero and select."""

    __slots__ = ("arguments", "function")
    function: str
    arguments: tuple[Dim, ...]

    def text(self, depth: int) -> str:
        if depth == 0:
            return "…"
        shown = [str(a) if isinstance(a, int) else a.text(depth - 1) for a in self.arguments]
        if self.function == "floordiv":
            pairs = zip(shown, self.arguments, strict=True)
            left, right = (f"({text})" if type(a) is Expr else text for text, a in pairs)
            return f"({left} // {right})"
        return f"{self.function}({', '.join(shown)})"


_interned: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()
_interning = threading.Lock()
_S = TypeVar("_S", bound=Symbol)
_E = TypeVar("_E", bound=Expr)


def _intern(key: Any, new: _E) -> _E:
    with _interning:  # Builds may run in several threads.
        return _interned.setdefault(key, new)


def symbol(
    name: str, low: int = 0, high: int = MAX_SIZE, hint: int = 64, kind: type[Symbol] = Symbol
) -> Symbol:
    """The symbol with this name and these bounds."""
    return _symbol(kind, name, (low, high), min(max(hint, low), high), 0)


def index(name: str, extent: Dim) -> Dim:
    """A loop index over `extent`, which is simply 0 where the extent is 1."""
    if extent == 1:
        return 0
    result = _symbol(Index, name, (0, max(bounds(extent)[1] - 1, 1)), 0, extent)
    result.extent = extent
    return result


def axes(shape: Sequence[Dim], prefix: str = "i") -> Shape:
    """The indices that run over `shape`."""
    return tuple(index(f"{prefix}{axis}", extent) for axis, extent in enumerate(shape))


def _symbol(kind: type[_S], name: str, limits: tuple[int, int], hint: int, extent: Dim) -> _S:
    key = (kind, name, limits, hint, extent)
    if (known := _interned.get(key)) is not None:
        return known
    new = kind()
    new.name, new.hint, new.bounds = name, hint, limits
    new.terms, new.symbols = {(new,): 1}, frozenset([new])
    new.order = (0, hash((zlib.crc32(name.encode()), limits, hint, _order(extent))))
    return _intern(key, new)


def _call(function: str, arguments: tuple[Dim, ...], low: int, high: int) -> Dim:
    if low == high:
        return low
    if (known := _interned.get((function, arguments))) is not None:
        return known
    new = Call()
    new.function, new.arguments, new.bounds = function, arguments, (low, high)
    new.terms, new.symbols = {(new,): 1}, symbols(*arguments)
    orders = tuple(map(_order, arguments))
    new.order = (max(orders)[0] + 1, hash((zlib.crc32(function.encode()), orders)))
    if depth(new) > MAX_DEPTH:
        raise _too_intricate(f"nests more than {MAX_DEPTH} deep")
    return _intern((function, arguments), new)


def _too_intricate(how: str) -> LimitError:
    return LimitError(f"the arithmetic on a free size {how}. Fix that size with `shapes`")


def _polynomial(parts: dict[Monomial, int]) -> Dim:
    parts = {monomial: scale for monomial, scale in parts.items() if scale}
    if not any(parts):
        return parts.get((), 0)
    if len(parts) == 1:
        ((monomial, scale),) = parts.items()
        if scale == 1 and len(monomial) == 1:
            return monomial[0]
    key = frozenset(parts.items())
    if (known := _interned.get(key)) is not None:
        return known
    new = Expr()
    new.terms = dict(sorted(parts.items(), key=_degree))
    new.symbols = symbols(*(atom for monomial in parts for atom in monomial))
    low = high = 0
    for monomial, scale in parts.items():
        ends = [scale]
        for atom in monomial:
            ends = [end * limit for end in (min(ends), max(ends)) for limit in atom.bounds]
        low, high = low + min(ends), high + max(ends)
    new.bounds = (low, high)
    digest = hash(tuple((_degree(term), _order(term[1])) for term in new.terms.items()))
    new.order = (max(atom.order[0] for monomial in parts for atom in monomial), digest)
    return _intern(key, new)


def _is_dim(value: object) -> bool:
    return isinstance(value, int | Expr | Integral)


def _order(dim: Dim) -> tuple[int, int]:
    # Doubled, as `hash(-1) == hash(-2)`, and atoms that tie have no normal order in a product.
    return dim.order if isinstance(dim, Expr) else (-1, 2 * dim)


def _degree(term: tuple[Monomial, int]) -> tuple[int, tuple[tuple[int, int], ...]]:
    return len(term[0]), tuple(atom.order for atom in term[0])


def terms(dim: Dim) -> dict[Monomial, int]:
    """The coefficient of each product of atoms, lowest degree first."""
    return dim.terms if isinstance(dim, Expr) else {(): int(dim)}


def bounds(dim: Dim) -> tuple[int, int]:
    """An interval that holds every value of `dim`."""
    return dim.bounds if isinstance(dim, Expr) else (dim, dim)


def depth(dim: Dim) -> int:
    """How deep its calls nest."""
    return max(_order(dim)[0], 0)


def symbols(*dims: Dim) -> frozenset[Symbol]:
    return frozenset().union(*(dim.symbols for dim in dims if isinstance(dim, Expr)))


@lru_cache(maxsize=1 << 14)
def _add(a: Dim, b: Dim, sign: int) -> Dim:
    parts = dict(terms(a))
    for monomial, scale in terms(b).items():
        parts[monomial] = parts.get(monomial, 0) + sign * scale
    return _polynomial(parts)


@lru_cache(maxsize=1 << 14)
def _multiply(a: Dim, b: Dim) -> Dim:
    if isinstance(a, Expr) and isinstance(b, Expr):
        degree = sum(len(next(reversed(x.terms))) for x in (a, b))
        if degree > MAX_DEGREE or len(a.terms) * len(b.terms) > MAX_TERMS:
            raise _too_intricate(f"multiplies over {MAX_DEGREE} sizes or {MAX_TERMS:,} terms")
    parts: dict[Monomial, int] = {}
    for left, x in terms(a).items():
        for right, y in terms(b).items():
            monomial = tuple(sorted(left + right, key=_order)) if left and right else left + right
            parts[monomial] = parts.get(monomial, 0) + x * y
    return _polynomial(parts)


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for factor in factors:
        if factor not in rest:
            return None
        rest.remove(factor)
    return tuple(rest)


def divide(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    """Polynomial division: `q` and `r` with `a == q * b + r`."""
    lead, lead_scale = next(reversed(terms(b).items()))
    quotient: Dim = 0
    while True:
        for monomial, scale in reversed(terms(a).items()):
            rest = _without(monomial, lead)
            exact = scale % lead_scale == 0 or not monomial
            if rest is not None and exact and scale // lead_scale:
                step = _polynomial({rest: scale // lead_scale})
                quotient, a = quotient + step, a - step * b
                break
        else:
            return quotient, a


@lru_cache(maxsize=1 << 14)
def _floor_divide(a: Dim, b: Dim) -> Dim:
    """`a // b` for a divisor that is not negative. A divisor of zero counts as one."""
    if not isinstance(b, Expr):
        b = int(b)
        if b < 0:
            return -a // -b
        if b <= 1:
            return a
    quotient, rest = divide(a, b)
    if _is_remainder(rest, b):
        return quotient
    for factor in _factors(b, rest):
        coarse, fine = divide(rest, factor)
        if coarse != 0 and _is_remainder(fine, factor):
            return quotient + coarse // divide(b, factor)[0]
    offset = terms(rest).get((), 0)
    inner = rest - offset
    if isinstance(inner, Call) and inner.function == "floordiv":
        dividend, divisor = inner.arguments
        return quotient + (dividend + offset * divisor) // (divisor * b)
    ends = [x // max(y, 1) for x in bounds(rest) for y in bounds(b)]
    low = max(min(ends), 0) if never_negative(rest) else min(ends)
    return quotient + _call("floordiv", (rest, b), low, max(ends))


def _is_remainder(a: Dim, b: Dim) -> bool:
    return a == 0 or (never_negative(a) and never_negative(b - 1 - a))


def _factors(divisor: Dim, dividend: Dim) -> list[Dim]:
    """The proper factors of `divisor` that may cancel against part of `dividend`."""
    content = math.gcd(*terms(divisor).values())
    shared = {math.gcd(content, scale) for scale in terms(dividend).values()}
    found: list[Dim] = [*sorted(shared - {1}, reverse=True)]
    if len(terms(divisor)) == 1:
        found += [atom for atom in next(iter(terms(divisor))) if atom.bounds[0] >= 0]
    found += [n for n in _free_extents(dividend) if divide(divisor, n)[1] == 0]
    return [factor for factor in found if factor != divisor]


def _free_extents(dim: Dim) -> list[Expr]:
    extents = (symbol.extent for symbol in symbols(dim) if isinstance(symbol, Index))
    return sorted((n for n in extents if isinstance(n, Expr)), key=_order)


@lru_cache(maxsize=1 << 16)
def never_negative(
    dim: Dim, depth: int = _PROOF_DEPTH, sizes: frozenset[Expr] = frozenset()
) -> bool:
    """Whether `dim >= 0` can be proved, given that `sizes` are. False only means that it cannot."""
    low, high = bounds(dim)
    if low >= 0 or high < 0 or depth == 0 or not isinstance(dim, Expr):
        return low >= 0
    # An extent such as `n - 2` is not negative wherever an index runs over it.
    sizes = sizes.union(n for n in _free_extents(dim) if n.bounds[0] < 0)
    for times, left in (divide(dim, size) for size in sizes):
        if left == 0 and never_negative(times, depth, sizes):
            return True
    atoms = {atom for monomial in dim.terms for atom in monomial}
    # An atom's bounds mention only the atoms that come before it in this order.
    atom = max(atoms, key=lambda a: (any(isinstance(s, Index) for s in a.symbols), a.order))
    scale, rest = divide(dim, atom)
    if any(atom in monomial for monomial in terms(scale)):
        return False
    rising = never_negative(scale, depth - 1, sizes)
    if not rising and not never_negative(-scale, depth - 1, sizes):
        return False

    def holds_at(value: Dim) -> bool:
        return never_negative(scale * value + rest, depth - 1, sizes)

    if isinstance(atom, Index):
        return never_negative(rest if rising else scale * (atom.extent - 1) + rest, depth, sizes)
    if isinstance(atom, Call) and atom.function in ("min", "max"):
        needs_all = rising == (atom.function == "min")
        return (all if needs_all else any)(map(holds_at, atom.arguments))
    if isinstance(atom, Call) and atom.function == "select":
        return all(map(holds_at, atom.arguments[1:]))
    if isinstance(atom, Call) and atom.function == "floordiv":
        a, b = atom.arguments
        multiple = a - b + 1 if rising else a  # A bound on `b * atom`.
        if isinstance(b, int) and never_negative(
            scale * multiple + b * rest + b - 1, depth - 1, sizes
        ):
            return True
        times, left = divide(scale, b)
        if left == 0 and never_negative(times * multiple + rest, depth - 1, sizes):
            return True
    return holds_at(atom.bounds[0 if rising else 1])


def minimum(a: Dim, b: Dim) -> Dim:
    return _extreme("min", a, b)


def maximum(a: Dim, b: Dim) -> Dim:
    return _extreme("max", a, b)


def _extreme(function: str, a: Dim, b: Dim) -> Dim:
    for small, large in ((a, b), (b, a)):
        if never_negative(large - small):
            return small if function == "min" else large
    pick = min if function == "min" else max
    low, high = map(pick, bounds(a), bounds(b))
    return _call(function, tuple(sorted((a, b), key=_order, reverse=True)), low, high)


def clamp(dim: Dim, low: Dim, high: Dim) -> Dim:
    return minimum(maximum(dim, low), high)


def at_least(a: Dim, b: Dim) -> Dim:
    """The condition `a >= b`."""
    if never_negative(a - b):
        return 1
    return 0 if never_negative(b - a - 1) else _call("nonnegative", (a - b,), 0, 1)


def equal(a: Dim, b: Dim) -> Dim:
    """The condition `a == b`."""
    gap = a - b
    if not isinstance(gap, Expr):
        return int(gap == 0)
    step = math.gcd(*(scale for monomial, scale in gap.terms.items() if monomial))
    if gap.terms.get((), 0) % step or never_negative(gap - 1) or never_negative(-gap - 1):
        return 0
    return _call("zero", (gap if next(reversed(gap.terms.values())) > 0 else -gap,), 0, 1)


def select(condition: Dim, a: Dim, b: Dim) -> Dim:
    """`a` where the condition holds, else `b`."""
    if isinstance(condition, int) or a == b:
        return b if condition == 0 else a
    if isinstance(a, int) and isinstance(b, int) and abs(a - b) == 1:
        return b + condition * (a - b)
    ends = bounds(a) + bounds(b)
    return _call("select", (condition, a, b), min(ends), max(ends))


def ceil_div(a: Dim, b: Dim) -> Dim:
    return (a + b - 1) // b


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def flatten(position: Sequence[Dim], shape: Sequence[Dim]) -> Dim:
    """The row-major offset of `position`."""
    offset: Dim = 0
    for at, extent in zip(position, shape, strict=True):
        offset = offset * extent + at
    return offset


def unflatten(offset: Dim, shape: Sequence[Dim]) -> Shape:
    """The position that has this row-major offset."""
    position: list[Dim] = []
    for extent in reversed(shape[1:]):
        outer = offset // extent if extent != 0 else 0
        position.append(offset - outer * extent if extent != 0 else 0)
        offset = outer
    if shape:
        position.append(0 if shape[0] == 1 else offset)
    return tuple(reversed(position))
