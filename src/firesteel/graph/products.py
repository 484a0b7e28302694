"""The primitives that multiply matrices. Back ends schedule each by hand."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from firesteel import dtypes, symbolic
from firesteel.graph import functions, terms
from firesteel.graph.core import Primitive, Sizes, Type, Value
from firesteel.graph.primitives import concrete
from firesteel.graph.terms import Term
from firesteel.symbolic import Dim, Shape


def _exact(x: np.ndarray) -> np.ndarray:
    return x.astype(np.float64) if dtypes.is_float(x.dtype) else x


def _agree(x: Value, w: Value) -> bool:
    return x.dtype == w.dtype or (x.dtype == dtypes.FLOAT32 and dtypes.is_half(w.dtype))


@dataclass(frozen=True)
class MatMul(Primitive):
    """`[..., M, K] @ [..., K, N]`. The leading sizes are equal, or the second input has none.

    Here and in `Conv`, float32 may meet weights that are stored in 16 bits."""

    takes_epilogue = True

    def infer(self, *inputs: Value) -> Sequence[Type]:
        a, b = inputs
        assert _agree(a, b) and a.rank >= 2 and a.shape[-1] == b.shape[-2]
        assert b.shape[:-2] in ((), a.shape[:-2]), "the leading sizes differ"
        return [(a.dtype, (*a.shape[:-1], b.shape[-1]))]

    def evaluate(self, sizes: Sizes, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        a, b = inputs
        return [(_exact(a) @ _exact(b)).astype(a.dtype)]

    def products(self, result: Shape, *inputs: Shape) -> Dim:
        return symbolic.product(result) * inputs[0][-1]


@dataclass(frozen=True)
class Window:
    """How a window slides along one axis."""

    size: int
    stride: int = 1
    dilation: int = 1
    before: Dim = 0
    after: Dim = 0

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def count(self, extent: Dim) -> Dim:
        """How many places it takes along an axis of this extent."""
        return (extent + self.before + self.after - self.span) // self.stride + 1

    def source(self, place: Dim, tap: Dim) -> Dim:
        """The position, in the input before padding, under one tap."""
        return place * self.stride + tap * self.dilation - self.before


@dataclass(frozen=True)
class Conv(Primitive):
    """Convolve `[N, C, *space]` with `[O, C / groups, *taps]`, padding with zeros."""

    windows: tuple[Window, ...]
    groups: int = 1

    takes_epilogue = True

    def infer(self, *inputs: Value) -> Sequence[Type]:
        x, w = inputs
        assert _agree(x, w) and x.shape[1] == w.shape[1] * self.groups
        assert w.shape[2:] == tuple(window.size for window in self.windows)
        return [(x.dtype, (x.shape[0], w.shape[0], *self.places(x.shape)))]

    def places(self, shape: Shape) -> Shape:
        return tuple(w.count(n) for w, n in zip(self.windows, shape[2:], strict=True))

    def evaluate(self, sizes: Sizes, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        x, w = inputs
        places = concrete(self.places(x.shape), sizes)
        pads = [concrete((window.before, window.after), sizes) for window in self.windows]
        padded = np.pad(_exact(x), [(0, 0), (0, 0), *pads])
        grouped = _exact(w).reshape(self.groups, len(w) // self.groups, *w.shape[1:])
        count = int(np.prod(places))
        total = np.zeros((len(x), *grouped.shape[:2], count), padded.dtype)
        for tap in np.ndindex(w.shape[2:]):
            under: Any = [
                slice(t * window.dilation, t * window.dilation + n * window.stride, window.stride)
                for t, window, n in zip(tap, self.windows, places, strict=True)
            ]
            pixels = padded[(..., *under)].reshape(len(x), self.groups, w.shape[1], count)
            total += np.ascontiguousarray(grouped[(..., *tap)]) @ pixels
        return [total.reshape(len(x), len(w), *places).astype(x.dtype)]

    def products(self, result: Shape, *inputs: Shape) -> Dim:
        taps = (window.size for window in self.windows)
        return symbolic.product([*result, *taps, inputs[0][1] // self.groups])

    def inner_axis(self, operand: int | None) -> int | None:
        return 1

    @property
    def is_pointwise(self) -> bool:
        """Whether each output reads only the input's pixel at its own place."""
        return set(self.windows) == {Window(1)}

    @property
    def symbols(self) -> frozenset[symbolic.Symbol]:
        return symbolic.symbols(*(pad for w in self.windows for pad in (w.before, w.after)))


@dataclass(frozen=True)
class Attention(Primitive):
    """`softmax(score(q @ k, *extras)) @ v`, for `[..., M, D]`, `[..., D, N]` and `[..., N, E]`.

    `score` is a term whose argument 0 is the product, and whose other arguments are the extra
    inputs, each of shape `[..., M, N]`. Scale, masks and biases all live in it.
    """

    score: Term
    # A row whose softmax is NaN, as when all of it is masked, weighs every value by zero.
    zeroes_nan: bool = False

    takes_epilogue = True

    def infer(self, *inputs: Value) -> Sequence[Type]:
        q, k, v, *extras = inputs
        scores = (*q.shape[:-1], k.shape[-1])
        assert q.dtype == k.dtype == v.dtype and q.shape[:-2] == k.shape[:-2] == v.shape[:-2]
        assert k.shape[-2:] == (q.shape[-1], v.shape[-2]), "the keys do not match"
        assert all(extra.shape == scores for extra in extras), "an extra input does not match"
        return [(q.dtype, (*q.shape[:-1], v.shape[-1]))]

    def evaluate(self, sizes: Sizes, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        q, k, v, *extras = inputs
        products = MatMul().evaluate(sizes, q, k)[0]
        scores = _exact(_compute(self.score, [products, *extras]))
        weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
        weights /= weights.sum(-1, keepdims=True)
        if self.zeroes_nan:
            weights[np.isnan(weights)] = 0
        return [(weights @ _exact(v)).astype(q.dtype)]

    def products(self, result: Shape, *inputs: Shape) -> Dim:
        return symbolic.product(result[:-1]) * inputs[2][-2] * (inputs[0][-1] + result[-1])

    def inlines(self, operand: int) -> bool:
        return operand >= 3


def _compute(root: Term, arguments: list[np.ndarray]) -> np.ndarray:
    values: dict[Term, np.ndarray] = {}
    for term in terms.walk([root]):
        if term.kind == "apply":
            operands = [values[operand] for operand in term.operands]
            values[term] = functions.compute(term.detail, term.dtype, operands)
        else:
            is_argument = term.kind == "argument"
            values[term] = arguments[term.detail] if is_argument else np.asarray(terms.number(term))
    return values[root]
