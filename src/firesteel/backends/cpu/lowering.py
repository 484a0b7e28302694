"""Choose how the CPU computes each product, convolution, attention and long reduction.

Packing is itself a part of the graph. For weights it is folded at build time, and for any other
operand it fuses into whatever produces it.
"""

from __future__ import annotations

import functools
import math
from dataclasses import replace

from firesteel import dtypes, ops, symbolic
from firesteel.backends import convolutions
from firesteel.backends.cpu import attention, depthwise, polyphase, product, winograd
from firesteel.backends.cpu.targets import Target
from firesteel.graph import Primitive, Rule, Value, terms
from firesteel.graph.products import Attention, Conv, MatMul
from firesteel.graph.terms import Term
from firesteel.passes.matching import assume_below

# With this few channels a tap is too short a loop, so the input is padded and its taps merge.
_FEW_CHANNELS = 8
# In smaller groups, Winograd's transforms would cost what its products save.
_WIDE_GROUP = 16
_CELL_SIDES = (1, 2, 4)
# To move one vector into a cell, or out of it.
_COPY_CYCLES = 4
# Cells make the weights many times larger, so they must be clearly faster.
_CELL_GAIN = 0.85


def rules(target: Target, uses_winograd: bool) -> list[Rule]:
    return [functools.partial(_lower, target, uses_winograd)]


def _lower(
    target: Target, uses_winograd: bool, primitive: Primitive, *inputs: Value
) -> Value | None:
    if not isinstance(primitive, MatMul | Conv | Attention):
        return None
    dtype = inputs[0].dtype
    # Integer sums wrap to the same result in a wider type.
    wide = (
        dtypes.accumulator(dtype) if dtype.itemsize >= 4 or dtypes.is_float(dtype) else dtypes.INT32
    )
    operands = [x if primitive.inlines(n) else ops.cast(x, wide) for n, x in enumerate(inputs)]
    if isinstance(primitive, MatMul):
        result = _matmul(operands[0], operands[1], target)
    elif isinstance(primitive, Conv):
        result = _conv(primitive, operands[0], operands[1], target, uses_winograd)
    else:
        result = attention.lower(
            replace(primitive, score=_on_float32(primitive.score)), operands, target
        )
    return ops.cast(result, dtype)


def _on_float32(score: Term) -> Term:
    def widen(term: Term) -> Term:
        if term.kind == "argument" and term.detail == 0 and term.dtype != dtypes.FLOAT32:
            return terms.apply("cast", term.dtype, terms.argument(0, dtypes.FLOAT32))
        return term

    (score,) = terms.transform([score], widen)
    return score if score.dtype == dtypes.FLOAT32 else terms.apply("cast", dtypes.FLOAT32, score)


def _matmul(a: Value, b: Value, target: Target) -> Value:
    is_one_row = symbolic.product(a.shape[b.rank - 2 : -1]) == 1
    if b.shape[-1] == 1 or (is_one_row and b.data is None):
        # Each element of one operand is used once, so packing would cost as much as the product.
        return ops.reduce_sum(a[..., None] * b[..., None, :, :], -2)
    return product.lower_matmul(a, b, target)


def _conv(conv: Conv, x: Value, w: Value, target: Target, uses_winograd: bool) -> Value:
    is_stored = w.data is not None and w.node is None and w.size != 0
    is_wide = conv.groups == 1 or symbolic.hint(w.shape[1]) >= _WIDE_GROUP
    if uses_winograd and is_wide and w.dtype == dtypes.FLOAT32 and is_stored:
        if (result := _with_fewer_products(conv, x, w, target)) is not None:
            return result
    if (result := depthwise.lower(conv, x, w, target)) is not None:
        return result
    if conv.groups > 1 and w.shape[1] == 1:
        return convolutions.depthwise(conv, x, w)
    taps = math.prod(window.size for window in conv.windows)
    is_thin = symbolic.hint(x.shape[1]) < _FEW_CHANNELS and conv.groups == 1
    if is_thin or taps > product.MAX_PADDED_TAPS:
        before, after = zip(
            *((window.before, window.after) for window in conv.windows), strict=True
        )
        x = ops.pad(x, (0, 0, *before), (0, 0, *after))
        conv = replace(
            conv, windows=tuple(replace(window, before=0, after=0) for window in conv.windows)
        )
    return product.lower_conv(conv, x, w, target)


def _with_fewer_products(conv: Conv, x: Value, w: Value, target: Target) -> Value | None:
    """Winograd's algorithm, on the convolution itself or on its cells, if that is cheaper."""
    filters, lanes = int(w.shape[0]), target.lanes(dtypes.FLOAT32)
    shape = (x.shape[0], filters, *conv.places(x.shape))
    cycles, transforms = winograd.choose(conv, x.shape, filters, target)
    best, enough = None, _CELL_GAIN * cycles
    has_cells = conv.groups == 1 and all(window.dilation == 1 for window in conv.windows)
    for side in _CELL_SIDES if has_cells else ():
        cells = polyphase.Cells(conv, side)
        estimate, theirs = winograd.choose(
            cells.conv, cells.input_shape(x.shape), filters * math.prod(cells.outputs), target
        )
        for moved in (x.shape, shape) if side > 1 else (x.shape,):
            estimate += (
                _COPY_CYCLES * symbolic.hint(symbolic.product(moved)) / math.gcd(moved[1], lanes)
            )
        if theirs is not None and estimate < min(cycles, enough):
            cycles, transforms, best = estimate, theirs, cells
    if transforms is None or (bounded := assume_below(w, winograd.LARGEST_WEIGHT)) is None:
        return None
    bounded = bounded + 0.0  # This leaves no weight of -0.0.
    if best is None:
        return winograd.lower(conv, x, bounded, transforms, target)
    y = winograd.lower(
        best.conv, best.gather_input(x), best.spread_filters(bounded), transforms, target
    )
    return best.scatter_output(y, shape)
