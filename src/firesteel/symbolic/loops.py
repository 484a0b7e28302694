"""Reshaping loops so that the indices over them need no division."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from firesteel import symbolic
from firesteel.symbolic import Dim, Index, Shape

Changes: TypeAlias = dict[Any, Dim]
"""Each old loop, as an expression over the new ones."""


def _compose(first: Changes, then: Changes) -> Changes:
    return {loop: symbolic.substitute(dim, then) for loop, dim in first.items()}


def split(loops: Sequence[Index], dims: Sequence[Dim]) -> tuple[list[Index], Changes]:
    """Cut each loop that `dims` divide by a factor of its extent in two, at that factor."""
    loops, changes = list(loops), Changes(zip(loops, loops, strict=True))
    while cut := _find_cut(loops, dims):
        loop, factor = cut
        outer = symbolic.index(f"{loop.name}o", loop.extent // factor)
        inner = symbolic.index(f"{loop.name}i", factor)
        at = loops.index(loop)
        loops[at : at + 1] = [part for part in (outer, inner) if isinstance(part, Index)]
        step: Changes = {loop: outer * factor + inner}
        dims, changes = [symbolic.substitute(dim, step) for dim in dims], _compose(changes, step)
    return loops, changes


def digits(loop: Dim, dims: Sequence[Dim]) -> list[tuple[Dim, set[int]]]:
    """The parts that `split` cuts one loop into, outermost first: the extent of each, and the
    places in `dims` that depend on it."""
    parts, changes = split([loop] if isinstance(loop, Index) else [], dims)
    used = [symbolic.symbols(symbolic.substitute(dim, changes)) for dim in dims]
    return [(part.extent, {n for n, x in enumerate(used) if part in x}) for part in parts]


def _find_cut(loops: Sequence[Index], dims: Sequence[Dim]) -> tuple[Index, Dim] | None:
    for call in symbolic.calls(dims):
        if call.function != "floordiv" or symbolic.symbols(call.arguments[1]) & set(loops):
            continue
        dividend, divisor = call.arguments
        offset, strides = symbolic.affine(dividend, loops) or (None, ())
        for loop, stride in zip(loops, strides, strict=False):
            if offset == 0 and stride != 0 and divisor % stride == 0:
                factor = divisor // stride
                if factor not in (1, loop.extent) and loop.extent % factor == 0:
                    return loop, factor
    return None


def merge(loops: Sequence[Index], dims: Sequence[Dim]) -> tuple[list[Index], Changes]:
    """Join neighbouring loops that `dims` only ever use as one row-major offset."""
    loops, changes = list(loops), Changes(zip(loops, loops, strict=True))
    for at in reversed(range(len(loops) - 1)):
        outer, inner = loops[at : at + 2]
        forms = [symbolic.affine(dim, (outer, inner)) for dim in dims]
        if all(form and form[1][0] == form[1][1] * inner.extent for form in forms):
            joined = symbolic.index(outer.name, outer.extent * inner.extent)
            assert isinstance(joined, Index)
            loops[at : at + 2] = [joined]
            step: Changes = {outer: 0, inner: joined}
            dims, changes = (
                [symbolic.substitute(dim, step) for dim in dims],
                _compose(changes, step),
            )
    return loops, changes


def invert(loops: Sequence[Index], position: Shape, axes: Shape) -> tuple[Changes, Shape] | None:
    """If `position` visits each place of `axes` exactly once, the loops in terms of those axes.

    Also returns, for each axis, how many of its neighbouring places one loop steps through.
    """
    parts, changes = split(loops, position)
    found: Changes = {}
    runs: list[Dim] = []
    for dim, axis in zip(position, axes, strict=True):
        form = symbolic.affine(symbolic.substitute(dim, changes), parts)
        if form is None or form[0] != 0:
            return None
        digits = {stride: loop for loop, stride in zip(parts, form[1], strict=True) if stride != 0}
        runs.append(digits[1].extent if 1 in digits else 1)
        covered: Dim = 1
        while covered in digits and digits[covered] not in found:
            loop = digits.pop(covered)
            found[loop] = axis // covered % loop.extent
            covered *= loop.extent
        if digits or covered != (axis.extent if isinstance(axis, Index) else 1):
            return None
    return (_compose(changes, found), tuple(runs)) if len(found) == len(parts) else None
