"""Choose how the CPU computes each product, convolution, attention and long reduction.

Packing is itself a part of the graph. For weights it is folded at build time, and for any other
operand it fuses into whatever produces it.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace

from firesteel import dtypes, ops, symbolic
from firesteel.backends import convolutions
from firesteel.backends.cpu import (
    attention,
    block_product,
    depthwise,
    dots,
    operands,
    paged_attention,
    pairing,
    polyphase,
    product,
    serial,
    strip_product,
    thin_conv,
    winograd,
)
from firesteel.backends.cpu.targets import Target
from firesteel.dtypes import FLOAT16, FLOAT32, INT8, INT16, INT32, DType
from firesteel.graph import Primitive, Rule, Value, emit, terms
from firesteel.graph.primitives import Map, View
from firesteel.graph.products import Attention, Conv, MatMul
from firesteel.graph.rewriting import original
from firesteel.graph.serial import Scan
from firesteel.graph.terms import Term
from firesteel.ops.paging import PagedAttention
from firesteel.ops.projections import BlockMatMul
from firesteel.passes.matching import applied, assume_below, unviewed
from firesteel.schedule.storage import arrives_row_major
from firesteel.symbolic import Shape, loops

# With this few channels a tap is too short a loop, so the input is padded and its taps merge.
_FEW_CHANNELS = 8
# In smaller groups, Winograd's transforms would cost what its products save.
_WIDE_GROUP = 16
# A depthwise window up to this size is less work than putting the channels last.
_PLANAR_TAPS = 9
# So few filters of one plane, as in a blur, fill a vector with pixels better than with channels.
_FEW_FILTERS = (1, 2)
_CELL_SIDES = (1, 2, 4)
# To move one vector into a cell, or out of it.
_COPY_CYCLES = 4
# Cells make the weights many times larger, so they must be clearly faster.
_CELL_GAIN = 0.85
# As in a classifier, which has 64 channels at a side of about 64, and 512 at about 8.
_SIDE_BY_CHANNELS, _LEAST_SIDE = 4096, 8


@dataclass(frozen=True)
class Choices:
    """Which algorithms a product may take, and on what evidence."""

    uses_winograd: bool = True
    fits_sizes: bool = True
    pairs_products: bool = True

    def typical(self, x: Shape) -> Shape:
        """The input to choose for. Without its sizes, every engine of a model stores the same
        weights. Networks then are taken to halve a picture's sides as they double its channels."""
        if self.fits_sizes:
            return x
        side = max(_SIDE_BY_CHANNELS // max(symbolic.hint(x[1]), 1), _LEAST_SIDE)
        return 1, x[1], *[side] * (len(x) - 2)


def rules(target: Target, choices: Choices) -> list[Rule]:
    target = target if choices.pairs_products else replace(target, has_spare_adders=False)
    return [functools.partial(_lower, target, choices)]


def _lower(target: Target, choices: Choices, primitive: Primitive, *inputs: Value) -> Value | None:
    if isinstance(primitive, BlockMatMul):
        return block_product.lower(primitive, inputs, target)
    if isinstance(primitive, PagedAttention):
        return paged_attention.lower(primitive, inputs)
    if isinstance(primitive, Scan):
        return serial.lower_scan(primitive, inputs[0])
    if primitive == Map("cast", FLOAT32) and _is_half_product(original().inputs[0]):
        return next(iter(applied(inputs[0], "cast")), None)  # Its float32 sums need not round.
    if not isinstance(primitive, MatMul | Conv | Attention):
        return None
    if isinstance(primitive, MatMul):
        result = _matmul(inputs[0], inputs[1], target)
    elif isinstance(primitive, Conv):
        result = _conv(primitive, inputs[0], inputs[1], target, choices)
    else:
        wide = [x if primitive.inlines(n) else ops.widen(x) for n, x in enumerate(inputs)]
        score = _on_float32(primitive.score)
        result = attention.lower(replace(primitive, score=score), wide, target)
    return ops.cast(result, inputs[0].dtype)


def _is_half_product(x: Value) -> bool:
    return dtypes.is_half(x.dtype) and isinstance(x.primitive, MatMul | Conv | Attention)


def _on_float32(score: Term) -> Term:
    def widen(term: Term) -> Term:
        if term.kind == "argument" and term.detail == 0 and term.dtype != dtypes.FLOAT32:
            return terms.apply("cast", term.dtype, terms.argument(0, dtypes.FLOAT32))
        return term

    (score,) = terms.transform([score], widen)
    return score if score.dtype == dtypes.FLOAT32 else terms.apply("cast", dtypes.FLOAT32, score)


def _matmul(a: Value, b: Value, target: Target) -> Value:
    if (result := _with_shared_matrices(a, b, target)) is not None:
        return result
    is_one_row = symbolic.product(a.shape[b.rank - 2 : -1]) == 1
    if b.shape[-1] == 1 or (is_one_row and b.data is None):
        # Each element of one operand is used once, so packing would cost as much as the product.
        wide = operands.widened(a, b)
        return ops.reduce_sum(wide.left[..., None] * wide.right[..., None, :, :], -2)
    if strip_product.suits(a, b):
        return emit(strip_product.StripMatMul(), a, b)
    if (result := pairing.lower_matmul(a, b, target)) is not None:
        return result
    form = operands.choose(a, b, -2, target, is_padded=False)
    sums = product.lower_matmul(form.left, form.right, target, form.dot)
    return form.centred(sums, (-2,), (*b.shape[:-2], 1, b.shape[-1]))


def _with_shared_matrices(a: Value, b: Value, target: Target) -> Value | None:
    """Where the right operand repeats along a leading axis, as weights for each head do along the
    batch, that axis joins the rows. So each matrix is packed once, a constant by the build."""
    if not isinstance(view := b.primitive, View):
        return None
    if unviewed(b).data is None and symbolic.hint(a.shape[-2]) > symbolic.hint(b.shape[-1]):
        return None  # To put the rows in order could cost more than the packing.
    digits = [
        each for axis in symbolic.axes(b.shape)[:-2] for each in loops.digits(axis, view.index)
    ]
    own, shared = (
        [n for n, (_, uses) in enumerate(digits) if bool(uses) is x] for x in (True, False)
    )
    if not shared:
        return None
    extents, order = [extent for extent, _ in digits], [*own, *shared, len(digits), len(digits) + 1]
    left, right = (ops.transpose(ops.reshape(x, (*extents, *x.shape[-2:])), order) for x in (a, b))
    outer, rows = left.shape[: len(own)], left.shape[len(own) : -1]
    for axis in range(len(own), len(digits)):
        right = ops.narrow(right, axis, 0, 1)
    left = ops.reshape(left, (*outer, symbolic.product(rows), a.shape[-1]))
    y = _matmul(left, ops.reshape(right, (*outer, *b.shape[-2:])), target)
    y = ops.reshape(y, (*outer, *rows, b.shape[-1]))
    y = ops.transpose(y, [order.index(axis) for axis in range(y.rank)])
    return ops.reshape(y, (*a.shape[:-1], b.shape[-1]))


def _conv(conv: Conv, x: Value, w: Value, target: Target, choices: Choices) -> Value:
    is_stored = w.data is not None and w.node is None and w.size != 0
    is_float32 = dtypes.accumulator(w.dtype) == dtypes.FLOAT32
    typical = choices.typical(x.shape)
    uses_winograd = choices.uses_winograd and is_stored and _suits_winograd(conv, w.shape)
    if uses_winograd and is_float32:
        if (result := _with_fewer_products(conv, ops.widen(x), w, typical, target)) is not None:
            return result
    is_planar = w.shape[1] == 1 and w.shape[0] in _FEW_FILTERS
    is_planar &= all(window.stride == 1 for window in conv.windows)
    if (conv.groups > 1 or is_planar) and (
        result := _along_channels(conv, x, w, target)
    ) is not None:
        return result
    if arrives_row_major(x) and symbolic.hint(x.shape[1]) >= _FEW_CHANNELS:
        if (result := strip_product.lower_conv(conv, x, w, typical)) is not None:
            return result
    form = operands.choose(x, w, 1, target, convolutions.is_padded(conv))
    if uses_winograd and (whole := operands.for_winograd(x, w, target)) is not None:
        _, method = winograd.choose(conv, typical, int(w.shape[0]), target, form.dot, whole.dot)
        if method and w.data is not None and winograd.is_exact(method, whole.largest, w.data):
            arguments = (whole.left, whole.right, method, target, whole.dot, whole.fill or 0)
            return _centred(whole, winograd.lower(conv, *arguments), w)
    return _centred(form, _directly(conv, form, typical, target), w)


def _centred(form: operands.Operands, sums: Value, w: Value) -> Value:
    return form.centred(sums, tuple(range(1, w.rank)), (w.shape[0], *[1] * (w.rank - 2)))


def _along_channels(conv: Conv, x: Value, w: Value, target: Target) -> Value | None:
    """A convolution whose groups are too small for matrix products."""
    is_single = w.shape[1] == 1
    is_small = is_single and symbolic.hint(symbolic.product(w.shape[1:])) <= _PLANAR_TAPS
    if not (is_small and arrives_row_major(x)):
        form = operands.for_depthwise(x, w)
        sums = depthwise.lower(conv, form.left, form.right, target, form.fill or 0)
        if sums is not None:
            return sums if dtypes.is_float(x.dtype) else _centred(form, ops.cast(sums, INT32), w)
    if not is_single:
        return None
    wide = operands.widened(x, w)
    return convolutions.depthwise(conv, wide.left, wide.right)


def _directly(conv: Conv, form: operands.Operands, typical: Shape, target: Target) -> Value:
    x, fill = form.left, form.fill or 0
    has_few_channels = symbolic.hint(x.shape[1]) < _FEW_CHANNELS and conv.groups == 1
    if has_few_channels and arrives_row_major(unviewed(x)):
        sums = product.lower_conv(conv, x, form.right, target, form.dot, fill)
        if (in_place := thin_conv.lower(sums, reads_any_layout=True)) is not None:
            return in_place
    if has_few_channels or math.prod(w.size for w in conv.windows) > product.MAX_PADDED_TAPS:
        before, after = [w.before for w in conv.windows], [w.after for w in conv.windows]
        x = ops.pad(x, (0, 0, *before), (0, 0, *after), fill)
        conv = replace(conv, windows=tuple(replace(w, before=0, after=0) for w in conv.windows))
    if (paired := pairing.lower_conv(conv, x, form.right, typical, target)) is not None:
        return paired
    sums = product.lower_conv(conv, x, form.right, target, form.dot, fill)
    thin = thin_conv.lower(sums)
    return sums if thin is None else thin


def _suits_winograd(conv: Conv, weights: Shape) -> bool:
    return conv.groups == 1 or symbolic.hint(weights[1]) >= _WIDE_GROUP


def gains_from_integers(conv: Conv, x: Shape, w: Shape, target: Target, weights: DType) -> bool:
    """Whether a convolution is likely to be faster with such weights than by float32 Winograd."""
    if not _suits_winograd(conv, w) or not all(isinstance(n, int) for n in w):
        return True
    floats, method = winograd.choose(conv, x, int(w[0]), target)
    dot = target.fastest(weights)
    # Whole transforms stay within int16 only for bytes, and for windows up to 3.
    has_room = weights == INT8 and all(window.size <= 3 for window in conv.windows)
    whole = target.fastest(INT16) if has_room else None
    return method is None or winograd.choose(conv, x, int(w[0]), target, dot, whole)[0] < floats


def _with_fewer_products(
    conv: Conv, x: Value, w: Value, typical: Shape, target: Target
) -> Value | None:
    """Winograd's algorithm, on the convolution itself or on its cells, if that is cheaper."""
    # Transforms magnify the rounding of filters, so bfloat16 ones are stored as float16.
    dot = dots.widening(FLOAT16) if dtypes.is_half(w.dtype) else dots.FMA
    method, cells = _fewest_products(conv, typical, int(w.shape[0]), target, dot)
    if method is None or (filters := assume_below(ops.widen(w), winograd.LARGEST_WEIGHT)) is None:
        return None
    scale = None if dot == dots.FMA else _largest_powers(filters)
    filters = (filters if scale is None else filters / scale) + 0.0  # This leaves no -0.0.
    if cells is None:
        y = winograd.lower(conv, x, filters, method, target, dot)
    else:
        spread = cells.gather_input(x), cells.spread_filters(filters)
        y = winograd.lower(cells.conv, *spread, method, target, dot)
        y = cells.scatter_output(y, (x.shape[0], w.shape[0], *conv.places(x.shape)))
    return y if scale is None else y * ops.reshape(scale, (-1, *scale.shape[2:]))


def _largest_powers(filters: Value) -> Value:
    """For each filter, the power of two that brings it well within the range of float16."""
    largest = ops.reduce_max(abs(filters), range(1, filters.rank), keepdims=True)
    return ops.bitcast(ops.bitcast(ops.maximum(largest, 2.0**-100), INT32) & 0xFF << 23, FLOAT32)


def _fewest_products(
    conv: Conv, x: Shape, filters: int, target: Target, dot: dots.Dot
) -> tuple[winograd.Method | None, polyphase.Form | None]:
    lanes, y = target.lanes(FLOAT32), (x[0], filters, *conv.places(x))
    cycles, method = winograd.choose(conv, x, filters, target, dot, dot)
    best: polyphase.Form | None = None
    enough = _CELL_GAIN * cycles
    has_runs = conv.groups == 1 and len(conv.windows) > 0 and conv.windows[-1].size > 1
    forms: list[polyphase.Form] = []
    if conv.groups == 1 and all(1 in (window.dilation, window.stride) for window in conv.windows):
        forms += [polyphase.Cells(conv, side) for side in _CELL_SIDES]
        if has_runs and len(conv.windows) > 1:
            forms += [polyphase.RunsOfCells(conv, side) for side in _CELL_SIDES]
    for cells in forms:
        estimate, theirs = winograd.choose(
            cells.conv, cells.input_shape(x), filters * math.prod(cells.outputs), target, dot, dot
        )
        for moved in (x, y) if math.prod(cells.outputs) > 1 else (x,):
            estimate += (
                _COPY_CYCLES * symbolic.hint(symbolic.product(moved)) / math.gcd(moved[1], lanes)
            )
        if theirs is not None and estimate < min(cycles, enough):
            cycles, method, best = estimate, theirs, cells
    if method is None and has_runs:
        runs = polyphase.Runs(conv)
        estimate, theirs = winograd.choose(
            runs.conv, runs.input_shape(x), filters, target, dot, dot
        )
        estimate += _COPY_CYCLES * symbolic.hint(symbolic.product(x)) / math.gcd(x[1], lanes)
        if theirs is not None and estimate < enough:
            return theirs, runs
    return method, best
