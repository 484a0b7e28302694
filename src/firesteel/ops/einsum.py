"""Einstein summation, as views and matrix products of two operands at a time."""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from firesteel import ops, symbolic
from firesteel.errors import ModelError
from firesteel.graph import Value, builder
from firesteel.ops.elementwise import tensors
from firesteel.symbolic import Dim

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


class _Operand(NamedTuple):
    value: Value
    labels: list[str]


def einsum(equation: str, *values: Value) -> Value:
    """NumPy's `einsum`."""
    terms, result = _parse(equation, values)
    sizes: dict[str, Dim] = {}
    for x, term in zip(values, terms, strict=True):
        for label, n in zip(term, x.shape, strict=True):
            (sizes[label],) = ops.broadcast_shapes([sizes.get(label, 1)], [n])
    operands = [_distinct(x, term, sizes) for x, term in zip(tensors(*values), terms, strict=True)]

    def needed(*without: int) -> set[str]:
        return set(result).union(*(x.labels for n, x in enumerate(operands) if n not in without))

    def work(pair: tuple[int, int]) -> int:
        labels = {label for n in pair for label in operands[n].labels}
        return symbolic.hint(symbolic.product(sizes[label] for label in labels))

    operands = [_sum_others(x, needed(n)) for n, x in enumerate(operands)]
    while len(operands) > 1:
        a, b = min(itertools.combinations(range(len(operands)), 2), key=work)
        operands[a] = _contract(operands[a], operands[b], needed(a, b), sizes)
        del operands[b]
    return _arrange(operands[0], result, sizes)


def _parse(equation: str, values: Sequence[Value]) -> tuple[list[list[str]], list[str]]:
    """The labels of each operand and of the result. An ellipsis is digits that count down to 1."""

    def fail(reason: str) -> Exception:
        return builder.failure(ModelError, f"the equation {equation!r} {reason}").exception()

    def expand(term: str, rank: int | None, spread: int = 0) -> list[str]:
        if (match := _TERM.fullmatch(term)) is None:
            raise fail(f"has the invalid term {term!r}")
        before, dots, after = match.groups()
        if rank is not None:
            spread = rank - len(before + after)
            if spread < 0 or (spread and not dots):
                raise fail(f"has the term {term!r} for an operand of rank {rank}")
        return [*before, *map(str, range(spread if dots else 0, 0, -1)), *after]

    left, arrow, right = equation.replace(" ", "").partition("->")
    if left.count(",") + 1 != len(values):
        raise fail(f"does not have {len(values)} operands")
    terms = [expand(term, x.rank) for term, x in zip(left.split(","), values, strict=True)]
    uses = Counter(label for term in terms for label in term)
    if not arrow:
        right = "..." + "".join(sorted(c for c, n in uses.items() if n == 1 and c.isalpha()))
    result = expand(right, None, sum(label.isdigit() for label in uses))
    if len(set(result)) < len(result) or not set(result) <= set(uses):
        raise fail("has a result whose labels repeat, or are in no operand")
    return terms, result


def _distinct(x: Value, term: list[str], sizes: dict[str, Dim]) -> _Operand:
    """The diagonal where a label repeats, without the axes that would only be broadcast."""
    ones = [axis for axis, n in enumerate(x.shape) if n == 1]
    term = [label for axis, label in enumerate(term) if axis not in ones]
    x = ops.broadcast_to(ops.squeeze(x, ones), [sizes[label] for label in term])
    labels = list(dict.fromkeys(term))
    return _Operand(_arrange(_Operand(x, term), labels, sizes), labels)


def _arrange(x: _Operand, labels: Sequence[str], sizes: dict[str, Dim]) -> Value:
    shape = [sizes[label] for label in labels]
    axes = dict(zip(labels, symbolic.axes(shape), strict=True))
    return ops.view(x.value, shape, [axes[label] for label in x.labels])


def _sum_others(x: _Operand, kept: Collection[str]) -> _Operand:
    gone = [axis for axis, label in enumerate(x.labels) if label not in kept]
    return _Operand(ops.reduce_sum(x.value, gone), [c for c in x.labels if c in kept])


def _contract(a: _Operand, b: _Operand, kept: Collection[str], sizes: dict[str, Dim]) -> _Operand:
    if a.value.data is not None and b.value.data is None:
        a, b = b, a  # A constant on the right is packed once, at build time.
    batch = [c for c in a.labels if c in b.labels and c in kept]
    depth = [c for c in a.labels if c not in kept]
    rows = [c for c in a.labels if c not in b.labels]
    columns = [c for c in b.labels if c not in a.labels]
    labels = batch + rows + columns
    if not depth:
        return _Operand(_arrange(a, labels, sizes) * _arrange(b, labels, sizes), labels)

    def matrices(x: _Operand, *groups: list[str]) -> Value:
        merged = [symbolic.product(sizes[c] for c in group) for group in groups]
        ordered = _arrange(x, [*batch, *itertools.chain(*groups)], sizes)
        return ops.reshape(ordered, [*(sizes[c] for c in batch), *merged])

    product = matrices(a, rows, depth) @ matrices(b, depth, columns)
    return _Operand(ops.reshape(product, [sizes[c] for c in labels]), labels)
