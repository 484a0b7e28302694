"""Terms: the scalar expressions that say what one element of a tensor is.

Terms are interned, so equal terms are the same object: that removes common subexpressions
inside a kernel, and makes kernels of equal structure compare equal.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from firesteel import symbolic
from firesteel.dtypes import DType
from firesteel.symbolic import Dim, Symbol


@dataclass(frozen=True, eq=False)
class Term:
    """One node of a scalar expression. The functions below make each kind."""

    kind: str
    dtype: DType
    operands: tuple[Term, ...]
    indices: tuple[Dim, ...]
    detail: Any
    symbols: frozenset[Symbol]  # In the indices, here and below.

    def __repr__(self) -> str:
        if self.kind == "constant":
            return str(number(self))
        name = self.detail if self.kind == "apply" else f"{self.kind} {self.detail or ''}".strip()
        return f"{name}({', '.join(map(repr, (*self.indices, *self.operands)))})"


_interned: weakref.WeakValueDictionary[Hashable, Term] = weakref.WeakValueDictionary()
_interning = threading.Lock()


def make(
    kind: str,
    dtype: DType,
    operands: Sequence[Term] = (),
    indices: Sequence[Dim] = (),
    detail: Hashable = None,
) -> Term:
    if kind == "masked" and isinstance(indices[0], int):
        return operands[0] if indices[0] else operands[1]
    key = (kind, dtype, tuple(operands), tuple(indices), detail)
    if (known := _interned.get(key)) is not None:
        return known
    used = symbolic.symbols(*indices).union(*(operand.symbols for operand in operands))
    with _interning:
        return _interned.setdefault(key, Term(*key, used))


def constant(value: Any, dtype: DType) -> Term:
    # Bytes, because 0.0 equals -0.0 and NaN does not equal itself.
    return make("constant", dtype, detail=np.asarray(value, dtype).tobytes())


def number(term: Term) -> Any:
    """The value of a constant."""
    return np.frombuffer(term.detail, term.dtype)[0]


def integer(dim: Dim, dtype: DType) -> Term:
    """The value of an index expression."""
    return make("integer", dtype, indices=[dim])


def apply(function: str, dtype: DType, *operands: Term) -> Term:
    """A function of `functions.compute`."""
    return make("apply", dtype, operands, detail=function)


def masked(condition: Dim, inside: Term, outside: Term) -> Term:
    """`inside` where the condition holds. Elsewhere it reads no memory and raises no error."""
    return make("masked", inside.dtype, [inside, outside], [condition])


def checked(value: Term, valid: Term, details: Sequence[Dim], failure: Hashable) -> Term:
    """`value` where it is valid. Elsewhere it is 0, and the run fails."""
    return make("checked", value.dtype, [value, valid], details, failure)


def reduced(function: str, element: Term) -> Term:
    """The reduction of `element` over all the columns of its kernel's row."""
    return make("reduced", element.dtype, [element], detail=function)


def argument(position: int, dtype: DType) -> Term:
    """A value that a hand-scheduled kernel supplies, such as its accumulator."""
    return make("argument", dtype, detail=position)


def element(tensor: Hashable, dtype: DType, position: Sequence[Dim], *picks: Term) -> Term:
    """An element of a tensor. Each pick is an int64 from data, which stands for `pick(n)` in the
    position."""
    return make("element", dtype, picks, position, tensor)


def pick(n: int) -> Symbol:
    return symbolic.symbol(f"pick{n}")


def walk(roots: Iterable[Term]) -> list[Term]:
    """Every term under `roots` once, operands first."""
    order: dict[Term, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        term, expanded = stack.pop()
        if expanded:
            order[term] = None
        elif term not in order:
            stack += [(term, True), *((operand, False) for operand in reversed(term.operands))]
    return list(order)


def transform(roots: Sequence[Term], change: Callable[[Term], Term]) -> list[Term]:
    """Rebuild terms from the leaves up. `change` sees each with its new operands."""
    new: dict[Term, Term] = {}
    for term in walk(roots):
        operands = [new[operand] for operand in term.operands]
        new[term] = change(make(term.kind, term.dtype, operands, term.indices, term.detail))
    return [new[root] for root in roots]


def substitute(roots: Sequence[Term], changes: Mapping[Any, Dim]) -> list[Term]:
    """Replace symbols in every index."""

    def change(term: Term) -> Term:
        indices = [symbolic.substitute(dim, changes) for dim in term.indices]
        return make(term.kind, term.dtype, term.operands, indices, term.detail)

    return transform(roots, change)
