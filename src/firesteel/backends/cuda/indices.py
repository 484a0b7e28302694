"""Integer expressions as Triton source.

Whatever depends on sizes alone is computed by the plan, and arrives as a parameter. Its constant
factor stays in the source, which is how Triton proves that addresses are aligned.

A 32-bit sum may wrap on the way, and is still right if its own value fits. So only offsets and the
arguments of calls have to fit, and the plan checks a bound on each before the launch.
"""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Self

from firesteel import symbolic
from firesteel.backends.cuda.source import Code, Source
from firesteel.symbolic import Call, Dim, Expr, Index, Symbol

LIMIT = 2**31 - 2**16
"""The most that a 32-bit index may be. The lanes of a last block run a little further."""


class Indices:
    """A point in a kernel's loops, or a block of points."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.is_wide = source.settings.large_tensors
        # Each symbol that the kernel itself computes, and whether that has 64 bits.
        self.symbols: dict[Symbol, tuple[Code, bool]] = {}
        self.known: dict[Any, Code] = {}

    def inner(self) -> Self:
        """The scope of a nested statement. What is computed there is not known here."""
        inner = copy.copy(self)
        inner.symbols, inner.known = dict(self.symbols), dict(self.known)
        return inner

    def bind(self, symbol: Dim, value: Code, is_wide: bool | None = None) -> None:
        if isinstance(symbol, Symbol):
            assert symbol not in self.symbols, f"{symbol} already has a value"
            self.symbols[symbol] = value, self.is_wide if is_wide is None else is_wide

    def count(self, loop: Dim, text: str) -> None:
        """Give an index the value of an integer scalar."""
        if isinstance(loop, Index):
            self.source.limits[loop.extent] = None
            self.bind(loop, self.source.let(f"tl.cast({text}, {_type(self.is_wide)})"))

    def task(self, counts: Sequence[Dim], text: str = "tl.program_id(0)") -> Sequence[Dim]:
        """This block's position in a grid of blocks."""
        self.source.tasks = symbolic.product(counts)
        self.count(task := symbolic.index("task", self.source.tasks), text)
        position = [symbolic.index(f"block{n}", count) for n, count in enumerate(counts)]
        for block, value in zip(position, symbolic.unflatten(task, counts), strict=True):
            self.count(block, self.index(value).text)
        return position

    def cover(self, loop: Dim, first: Dim, lanes: int, axis: int = 0, rank: int = 1) -> Code | None:
        """Let an index run over some lanes, along one axis of a block. Returns the mask of those
        that are in its range, unless all are."""
        extent = loop.extent if isinstance(loop, Index) else 1
        self.source.limits[extent] = None
        start = self.index(first)
        if lanes > 1:
            where = ", ".join(":" if n == axis else "None" for n in range(rank))
            text = f"{start} + tl.arange(0, {lanes}).to({_type(self.is_wide)})[{where}]"
        else:
            text = f"tl.cast({start}, {_type(self.is_wide)})"
        name, mask = self.source.let(text).text, None
        fits = extent % lanes == 0 and first % lanes == 0
        if not (fits and symbolic.never_negative(extent - 1 - first)):
            inside = self.source.let(f"{name} < {self.index(extent)}").text
            mask = Code(inside, lanes > 1, frozenset([inside]))
        self.bind(loop, Code(name, lanes > 1, mask.masks if mask else frozenset()))
        return mask

    def index(self, dim: Dim, is_wide: bool = False) -> Code:
        """The value of an expression. One that is constant is a Python integer."""
        is_wide = is_wide or self.is_wide
        if not isinstance(dim, Expr):
            half = 2 ** (63 if is_wide else 31)
            return Code(str((dim + half) % (2 * half) - half))
        if (dim, is_wide) not in self.known:
            self.known[dim, is_wide] = self._compute(dim, is_wide)
        return self.known[dim, is_wide]

    def _varies(self, dim: Expr) -> bool:
        return not dim.symbols.isdisjoint(self.symbols)

    def _compute(self, dim: Expr, is_wide: bool) -> Code:
        if not self._varies(dim):
            assert not any(isinstance(s, Index) for s in dim.symbols), f"{dim} has no value"
            factor = math.gcd(*dim.terms.values())
            factor &= -factor
            size = self.source.parameter(dim // factor, "i64" if is_wide else "i32")
            return (
                self.source.let(f"{size} * {self.index(factor, is_wide)}") if factor > 1 else size
            )
        if isinstance(dim, Symbol | Call):
            value, has_64 = (
                self.symbols[dim] if isinstance(dim, Symbol) else self._call(dim, is_wide)
            )
            if has_64 == is_wide:
                return value
            return self.source.let(f"{value}.to({_type(is_wide)})", value)
        scales: dict[tuple[Expr, ...], Dim] = defaultdict(int)
        for monomial, scale in dim.terms.items():
            fixed = symbolic.product(atom for atom in monomial if not self._varies(atom))
            scales[tuple(filter(self._varies, monomial))] += scale * fixed
        products = [
            [*(self.index(atom, is_wide) for atom in atoms), self.index(scale, is_wide)]
            for atoms, scale in sorted(scales.items(), key=lambda item: self._age(item[0]))
        ]
        text = " + ".join(" * ".join(map(str, p)).removesuffix(" * 1") for p in products)
        return self.source.let(text, *(factor for factors in products for factor in factors))

    def _age(self, atoms: Sequence[Expr]) -> int:
        """Terms of outer loops come first in a sum, so that their part of it can be hoisted."""
        used = symbolic.symbols(*atoms)
        return max((n for n, symbol in enumerate(self.symbols) if symbol in used), default=-1)

    def _exactly(self, dims: Sequence[Dim], is_wide: bool) -> tuple[list[Code], bool]:
        """The true values, in one type, and whether that has 64 bits."""
        doubtful = [dim for dim in dims if max(map(abs, symbolic.bounds(dim))) > LIMIT]
        limits = [] if is_wide else [_magnitude(dim, self.symbols) for dim in doubtful]
        sure = [x for x in limits if x is not None and symbolic.hint(x) <= LIMIT]
        is_wide = self.is_wide or len(sure) < len(doubtful)
        self.source.limits.update(dict.fromkeys(() if is_wide else sure))
        return [self.index(dim, is_wide) for dim in dims], is_wide

    def _call(self, call: Call, is_wide: bool) -> tuple[Code, bool]:
        if call.function in ("nonnegative", "zero"):
            holds = self.condition(call, is_wide)
            return self.source.let(f"{holds}.to({_type(is_wide)})", holds), is_wide
        arguments = list(call.arguments)
        if call.function == "floordiv":
            arguments[1] = symbolic.maximum(arguments[1], 1)
        values, is_wide = self._exactly(arguments, is_wide)
        if call.function == "floordiv":
            form = (
                "{} // {}"
                if symbolic.never_negative(arguments[0])
                else "device.floor_divide({}, {})"
            )
        elif call.function == "select":
            form = f"tl.where({{}} != 0, tl.cast({{}}, {_type(is_wide)}), {{}})"
        else:
            form = f"tl.{call.function}imum({{}}, {{}})"
        return self.source.let(form.format(*values), *values), is_wide

    def condition(self, dim: Dim, is_wide: bool = False) -> Code:
        """An expression that is 0 or 1, as a boolean."""
        (factors, scale), *others = symbolic.terms(dim).items()
        if len(factors) > 1 and scale == 1 and not others:
            parts = [self.condition(factor, is_wide) for factor in factors]
            return self.source.let(" & ".join(map(str, parts)), *parts)
        if isinstance(dim, Call) and dim.function in ("nonnegative", "zero") and self._varies(dim):
            return self._compare(dim, is_wide)
        value = self.index(dim, is_wide)
        return self.source.let(f"{value} != 0", value)

    def _compare(self, call: Call, is_wide: bool) -> Code:
        """Triton sees that a mask is the same over a whole vector only in `rising < bound` and
        `rising >= bound`."""
        (gap,) = call.arguments
        parts = symbolic.terms(gap).items()
        moving = {atoms: scale for atoms, scale in parts if any(map(self._varies, atoms))}
        left = sum(scale * symbolic.product(atoms) for atoms, scale in moving.items())
        form, right = "==" if call.function == "zero" else ">=", left - gap
        if form == ">=" and moving[max(moving, key=self._age)] < 0:
            form, left, right = "<", -left, 1 - right
        (a, b), _ = self._exactly([left, right], is_wide)
        return self.source.let(f"{a} {form} {b}", a)


def _type(is_wide: bool) -> str:
    return "tl.int64" if is_wide else "tl.int32"


def _magnitude(dim: Dim, computed: Mapping[Symbol, Any]) -> Dim | None:
    """A bound on the absolute value, from sizes alone. None if more than sizes go into it."""
    total: Dim = 0
    for monomial, scale in symbolic.terms(dim).items():
        term: Dim = abs(scale)
        for atom in monomial:
            if (bound := _of_atom(atom, computed)) is None:
                return None
            term *= bound
        total += term
    return total


def _of_atom(atom: Expr, computed: Mapping[Symbol, Any]) -> Dim | None:
    low, high = atom.bounds
    if isinstance(atom, Index):
        return atom.extent
    if atom.symbols.isdisjoint(computed):
        return atom if low >= 0 and all(s.bounds[0] >= 0 for s in atom.symbols) else _small(atom)
    if not isinstance(atom, Call) or max(-low, high) <= 1:
        return _small(atom)
    parts = [_magnitude(argument, computed) for argument in atom.arguments]
    known = [part for part in parts if part is not None]
    if len(known) < len(parts):
        return _small(atom)
    if atom.function != "floordiv":
        return sum(known)
    divisor = atom.arguments[1]
    return known[0] // divisor + 1 if symbolic.symbols(divisor).isdisjoint(computed) else known[0]


def _small(atom: Expr) -> int | None:
    most = max(map(abs, atom.bounds))
    return most if most <= LIMIT else None
