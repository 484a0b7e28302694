"""Matrix products whose left operand is small and whose right one is very wide.

Packing all of such an operand first would send it through memory twice more. Here each task packs
strips of it into its own cache: the next one, a few rows with each tile, while it multiplies this.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from firesteel import lang, ops, symbolic
from firesteel.backends.cpu import dots, microkernel
from firesteel.backends.cpu.elements import Scope
from firesteel.backends.cpu.epilogue import Epilogue
from firesteel.backends.cpu.microkernel import Shape
from firesteel.backends.cpu.targets import Target
from firesteel.dtypes import FLOAT32, INT16, INT32
from firesteel.graph import Primitive, Value, emit
from firesteel.graph.core import Sizes, Type
from firesteel.graph.products import Conv, MatMul
from firesteel.lang import Pointer, Registers, instructions, kernel, parallel, unroll
from firesteel.passes.matching import unviewed
from firesteel.schedule.plan import Kernel, Strided
from firesteel.symbolic import Dim

# Two strips fit in the second-level cache beside the left operand.
_STRIP_BYTES, _WIDEST_STRIP = 128 * 1024, 256
# Each strip meets all of the left operand, which must therefore stay in cache.
_MOST_LEFT_ELEMENTS, _MOST_DEPTH = 256 * 1024, 1024
# With more, a convolution's products outweigh a copy of its input to channels last.
_MOST_FILTERS = 64
# With fewer, there would be too few tasks.
_LEAST_COLUMNS = 2048
# Only a task's first strip is fetched with nothing to hide the wait.
_MOST_STRIPS_PER_TASK, _LEAST_TASKS = 16, 32
_TINY = float(np.finfo(np.float32).tiny)
_LINE = lang.CACHE_LINE // FLOAT32.itemsize


@dataclass(frozen=True)
class StripMatMul(Primitive):
    """`MatMul` on a float32 right operand.

    With a `norm`, the left one is int16, with an even depth. Each column of the right one is scaled
    to that Euclidean norm and rounded, and its sums are scaled back.
    """

    norm: float = 0

    takes_epilogue = True

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [(FLOAT32, (*inputs[0].shape[:-1], inputs[1].shape[-1]))]

    def evaluate(self, sizes: Sizes, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        a, b = inputs
        if not self.norm:
            return MatMul().evaluate(sizes, a, b)
        steps = np.sqrt((b * b).sum(-2, keepdims=True) + b.shape[-2] * _TINY) / self.norm
        sums = a[..., : b.shape[-2]].astype(np.float64) @ np.rint(b / steps)
        return [sums.astype(FLOAT32) * steps]

    def products(self, result: symbolic.Shape, *inputs: symbolic.Shape) -> Dim:
        return MatMul().products(result, *inputs)


def suits(a: Value, b: Value) -> bool:
    """Beside weights, a free number of columns counts as many."""
    rows, depth = map(symbolic.hint, a.shape[-2:])
    has_weights = unviewed(a).data is not None
    columns = symbolic.bounds(b.shape[-1])[1] if has_weights else symbolic.hint(b.shape[-1])
    is_small = rows > 1 and 0 < depth <= _MOST_DEPTH and rows * depth <= _MOST_LEFT_ELEMENTS
    return is_small and b.dtype == FLOAT32 and b.data is None and columns >= _LEAST_COLUMNS


def lower_conv(conv: Conv, x: Value, w: Value, typical: symbolic.Shape) -> Value | None:
    """A 1 by 1 convolution as its weights times the planes of `x`, which stays channels first. If a
    reader wants channels last, the copy is then of the result, so that must be no larger."""
    (samples, depth, *space), filters = x.shape, w.shape[0]
    if (
        not (conv.is_pointwise and conv.groups == 1 and x.dtype == FLOAT32)
        or not 0 < symbolic.hint(filters) <= min(symbolic.hint(depth), _MOST_FILTERS)
        or symbolic.hint(depth) > _MOST_DEPTH
        or symbolic.hint(symbolic.product(typical[2:])) < _LEAST_COLUMNS
    ):
        return None
    weights = ops.broadcast_to(ops.reshape(w, (filters, depth)), (samples, filters, depth))
    planes = ops.reshape(x, (samples, depth, symbolic.product(space)))
    return ops.reshape(emit(StripMatMul(), weights, planes), (samples, filters, *space))


def in_int16(weights: Value, x: Value, norm: float) -> Value | None:
    """`StripMatMul` of an int16 matrix, if that suits."""
    if not suits(weights, x):
        return None
    even = ops.pad(weights, (0, 0), (0, weights.shape[1] % 2))
    return emit(StripMatMul(norm), ops.broadcast_to(even, (*x.shape[:-2], *even.shape)), x)


@dataclass(frozen=True)
class _Problem:
    tile: Shape
    a: Strided
    b: Strided
    norm: float
    strip: int
    row: Dim
    epilogue: Epilogue

    @property
    def depth(self) -> Dim:
        return self.a.shape[-1]

    def panel(self, strip: Pointer, column: Any) -> Pointer:
        return strip + column * self.depth


def generate(spec: Kernel, target: Target) -> Dim:
    (a, b), primitive = (x for x in spec.operands if isinstance(x, Strided)), spec.primitive
    assert isinstance(primitive, StripMatMul)
    dot = target.fastest(INT16) if primitive.norm else dots.FMA
    tile = microkernel.choose(target, _WIDEST_STRIP, dot)
    column_bytes = max(symbolic.hint(a.shape[-1]), 1) * dot.right.itemsize
    fitting = min(_STRIP_BYTES // column_bytes, _WIDEST_STRIP)
    strip = max(fitting // tile.width, 1) * tile.width
    extents = (symbolic.product(a.shape[:-2]), a.shape[-2], b.shape[-1])
    batch, row, column = map(symbolic.index, ("batch", "row", "column"), extents)
    position = (*symbolic.unflatten(batch, a.shape[:-2]), row, column)
    epilogue = Epilogue(spec, position, column, tile.lanes)
    _tasks(_Problem(tile, a, b, primitive.norm, strip, row, epilogue), Scope(target), batch)
    return symbolic.product(extents) * (a.shape[-1] + 8) // int(2 * tile.lanes * dot.speed)


@kernel
def _tasks(p: _Problem, scope: Scope, batch: Dim) -> None:
    matrix, columns = symbolic.unflatten(batch, p.a.shape[:-2]), p.b.shape[-1]
    span = p.strip * symbolic.clamp(columns // (p.strip * _LEAST_TASKS), 1, _MOST_STRIPS_PER_TASK)
    spans = symbolic.ceil_div(columns, span)
    staged = lang.scratch(FLOAT32, p.depth * p.strip)
    ready, steps = lang.scratch(p.tile.dot.right, p.depth * p.strip), lang.local(FLOAT32, p.strip)
    for task in parallel(symbolic.product(p.a.shape[:-2]) * spans):
        here, first = scope.at({batch: task // spans}), task % spans * span
        a = here.pointer(p.a, (*matrix, 0, 0))
        b = here.pointer(p.b, (*matrix[: len(p.b.shape) - 2], 0, 0))
        end = lang.minimum(first + span, columns)
        _stage(p, b, 0, p.b.shape[-2], first, staged)
        for start in range(first, end, p.strip):
            if p.norm:
                _quantize(p, scope.target, staged, ready, steps)
            else:
                staged, ready = ready, staged
            _multiply(p, here, (a, b), start, end, (ready, staged, steps))


@kernel
def _stage(p: _Problem, b: Pointer, low: Any, high: Any, start: Any, staged: Pointer) -> None:
    """Copy some rows of the strip that starts at this column, as panels."""
    width, left = p.tile.width, p.b.shape[-1] - start
    for k in range(low, high):
        source = b + (k * p.b.strides[-2] + start)
        if left >= p.strip:
            for j in unroll(0, p.strip, width):
                p.panel(staged, j).store(k * width, source.load(j, width))
        else:
            for at in range(0, p.strip, width):
                some = source.load(at, width, lang.first_lanes(left - at, width))
                p.panel(staged, at).store(k * width, some)


@kernel
def _quantize(p: _Problem, target: Target, staged: Pointer, ready: Pointer, steps: Pointer) -> None:
    width, depth, group = p.tile.width, p.b.shape[-2], p.tile.dot.group
    for j in range(0, p.strip, width):
        floats, words = p.panel(staged, j), p.panel(ready, j)
        if depth != p.depth:
            floats.store(depth * width, lang.splat(0.0, width))
        # A square that underflows must not make the norm look smaller than it is.
        squares = lang.splat(symbolic.hint(depth) * _TINY / 2, 2 * width)
        for k in range(0, p.depth, 2):
            pair = floats.load(k * width, 2 * width)
            squares = lang.fma(pair, pair, squares)
        norms = lang.unary("sqrt", lang.across(lambda x, y: x + y, squares, width))
        steps.store(j, norms / float(p.norm))
        scales = float(p.norm) / norms
        for k in range(0, p.depth, group):
            rows = (floats.load((k + n) * width, width) * scales for n in unroll(group))
            low, *high = (instructions.cvtps2dq(target.features, x) for x in rows)
            if high:
                (words + k * width).of(INT32).store(0, low & 0xFFFF | high[0] << 16)
            else:
                words.store(k * width, lang.cast(low, INT16))


@kernel
def _multiply(
    p: _Problem,
    scope: Scope,
    operands: tuple[Pointer, Pointer],
    start: Any,
    end: Any,
    strips: tuple[Pointer, Pointer, Pointer],
) -> None:
    """All rows by the ready strip, while the one after it is staged."""
    (a, b), (ready, staged, steps), tile, rows = operands, strips, p.tile, p.a.shape[-2]
    sums, heights = lang.local(tile.dot.sums, tile.rows * tile.width), tile.heights(rows)
    following, depth = start + p.strip, p.b.shape[-2]
    to_stage = lang.select(following < end, lang.number(depth), 0)
    share = symbolic.ceil_div(depth * tile.rows, symbolic.maximum(rows, 1))
    top, low = lang.number(0), lang.number(0)
    while top < rows:
        count, high = tile.next_height(rows - top), lang.minimum(low + share, to_stage)
        for j in range(0, lang.minimum(end - start, p.strip), tile.width):
            for k in range(low, high):
                for line in unroll(0, tile.width, _LINE):
                    b.prefetch(k * p.b.strides[-2] + following + j + line, 2)
            for i in unroll(tile.rows):
                # A line on, as a row that starts inside a line ends inside the next.
                p.epilogue.prefetch(
                    scope.at({p.row: top + i}), p.row, start + j + _LINE, tile.width
                )

            def accumulate(registers: Registers) -> None:
                stride = p.a.strides[-2]
                left = microkernel.strided_rows(heights, registers, a + top * stride, stride, count)
                right = [p.panel(ready, j)], tile.width * tile.dot.group
                microkernel.add_products(scope.target, tile, registers, left, *right, p.depth)

            def read(n: Any, offset: Any, lanes: int) -> lang.Number:
                held = sums.load(n * tile.width + offset, lanes)
                return lang.cast(held, FLOAT32) * steps.load(j + offset, lanes) if p.norm else held

            microkernel.multiply(tile, heights, count, accumulate, sums, tile.width)
            for n in range(count):
                row = scope.at({p.row: top + n}), functools.partial(read, n)
                p.epilogue.finish([row], start + j, tile.width)
        _stage(p, b, low, high, following, staged)
        top, low = top + count, high
