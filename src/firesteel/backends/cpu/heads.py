"""The keys and values of attention, which its kernel reads where they lie.

A decoder's step has a few queries and a long cache, so a packed copy would cost more than its use.
With many queries, each thread packs a head into its own cache, which spares a pass over memory.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from firesteel import lang, ops, symbolic
from firesteel.backends.cpu.microkernel import Shape
from firesteel.backends.cpu.transposing import transposed
from firesteel.dtypes import FLOAT32
from firesteel.graph import Value
from firesteel.graph.primitives import View
from firesteel.lang import Pointer, kernel, unroll
from firesteel.passes.matching import applied, unviewed
from firesteel.schedule.plan import Strided
from firesteel.symbolic import Dim


def reads_in_place(x: Value) -> bool:
    """Whether `Panels` suits `[..., keys, features]`. Constants are better packed by the build."""
    return unviewed(x).data is None and isinstance(x.shape[-1], int) and x.shape[-1] > 1


def with_scale_on_queries(q: Value, k: Value) -> tuple[Value, Value]:
    """PyTorch scales the keys too, which would write a whole cache again."""
    for order in (1, -1) if applied(k, "mul") else ():
        plain, scale = k.operands[::order]
        if unviewed(scale).size == 1:
            return q * ops.reshape(unviewed(scale), ()), plain
    return q, k


def by_key_head(attend: Callable[..., Value], inputs: Sequence[Value]) -> Value:
    """`attend(q, k, v, *extras)`, in which the queries of heads that share their keys and values
    are the rows of one matrix, token by token."""
    q, k, v, *extras = inputs
    if (group := _group(k, v)) == 1:
        return attend(*inputs)

    def as_rows(x: Value) -> Value:
        shape = (*x.shape[:-3], x.shape[-3] // group, x.shape[-2] * group, x.shape[-1])
        *lead, head, row, column = symbolic.axes(shape)
        return ops.view(x, shape, (*lead, head * group + row % group, row // group, column))

    shared = (ops.narrow(x, -3, 0, x.shape[-3] // group, group) for x in (k, v))
    y = attend(as_rows(q), *shared, *map(as_rows, extras))
    shape = (*q.shape[:-1], v.shape[-1])
    *lead, head, token, column = symbolic.axes(shape)
    return ops.view(y, shape, (*lead, head // group, token * group + head % group, column))


def _group(k: Value, v: Value) -> int:
    """How many neighbouring heads are views of the same keys and values."""
    views = [x.primitive for x in (k, v) if isinstance(x.primitive, View)]
    if k.rank < 3 or len(views) < 2 or not isinstance(heads := k.shape[-3], int):
        return 1
    head, index = symbolic.axes(k.shape)[-3], [at for view in views for at in view.index]
    if head not in symbolic.symbols(*index):
        return max(heads, 1)
    divisors = (call.arguments[1] for call in symbolic.calls(index) if call.function == "floordiv")
    for group in sorted(n for n in divisors if isinstance(n, int) and heads % n == 0):
        member = symbolic.index("member", group)
        split = {head: symbolic.index("shared", heads // group) * group + member}
        if member not in symbolic.symbols(*(symbolic.substitute(at, split) for at in index)):
            return group
    return 1


class Panels:
    """The panels of one head's keys or values, from `[..., keys, features]`.

    Where a head has several blocks of queries, each thread packs it once and keeps it.
    """

    def __init__(self, x: Strided, tile: Shape, blocks: Dim) -> None:
        self.tile, self.is_kept = tile, symbolic.at_least(blocks, 2)
        self.stride, (self.count, features) = x.strides[-2], x.shape[-2:]
        self.features = int(features)
        room = symbolic.ceil_div(self.count * self.is_kept + 1, tile.width) * tile.width
        self.packed = lang.scratch(FLOAT32, room * features)

    @kernel
    def of_keys(self, head: Pointer, panel: Any, is_new: Any) -> Pointer:
        """The transposition of some keys. The last key fills up the last panel."""
        lanes, width = self.tile.lanes, self.tile.width
        result = self.packed + panel * (self.is_kept * self.features * width)
        whole = self.features // lanes * lanes
        for column in range(0, lang.select(is_new, width, 0), lanes):
            keys = [lang.minimum(panel * width + column + n, self.count - 1) for n in unroll(lanes)]
            rows = [head + key * self.stride for key in keys]

            def turn(first: Any, count: int) -> None:
                square = [row.load(first, lanes, lang.first_lanes(count, lanes)) for row in rows]
                for n, vector in enumerate(transposed(square)[:count]):
                    result.store((first + n) * width + column, vector)

            for first in range(0, whole, lanes):
                turn(first, lanes)
            if whole < self.features:
                turn(whole, self.features - whole)
        return result

    @kernel
    def of_values(
        self, head: Pointer, panel: Any, is_new: Any, use: Callable[[Pointer, Dim], None]
    ) -> None:
        """Call `use` with some columns of the values, and the stride between their rows. Each
        stride has code of its own: a variable one takes a register that the tile cannot spare."""
        width = self.tile.width
        given, kept = head + panel * width, self.packed + panel * (self.count * width)
        if lang.number(self.is_kept) == 0:
            use(given, self.stride)
        else:
            for key in range(lang.select(is_new, lang.number(self.count), 0)):
                kept.store(key * width, given.load(key * self.stride, width))
            use(kept, width)
