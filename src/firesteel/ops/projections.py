"""Linear layers and embeddings, with plain or block-quantized weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from firesteel import dtypes, symbolic
from firesteel.dtypes import FLOAT32, UINT8
from firesteel.errors import ModelError
from firesteel.graph import Value, builder, emit
from firesteel.graph.core import Type
from firesteel.ops import indexing, products, quantization, views
from firesteel.ops.block_weights import QuantizedWeights
from firesteel.ops.composite import Composite
from firesteel.ops.elementwise import cast, tensors, widen
from firesteel.ops.heads import require_rank
from firesteel.symbolic import Dim, Shape

SHORTEST_BLOCK = 16
"""A kernel takes blocks that are multiples of this."""


@dataclass(frozen=True)
class BlockMatMul(Composite):
    """Float32 `[..., K]` by the transpose of `QuantizedWeights`, whose blocks are all whole.

    The other inputs are the codes, the scales and, if there are any, the zeros.
    """

    bits: int
    block: int
    rounds: bool  # Whether a kernel may round the first input to 8 bits, a few dozen at a time.

    def infer(self, *inputs: Value) -> Sequence[Type]:
        x, codes, *tables = inputs
        assert x.dtype == FLOAT32 and x.shape[-1] * self.bits == codes.shape[1] * 8
        assert all(t.shape == (codes.shape[0], x.shape[-1] // self.block) for t in tables)
        return [(FLOAT32, (*x.shape[:-1], codes.shape[0]))]

    def expand(self, *inputs: Value) -> Sequence[Value]:
        x, *parts = inputs
        return [products.matmul(x, views.transpose(_real(self.bits, self.block, *parts)))]

    def products(self, result: Shape, *inputs: Shape) -> Dim:
        return symbolic.product(result) * inputs[0][-1]


def _real(bits: int, block: int, codes: Value, scales: Value, zeros: Value | None = None) -> Value:
    """Rows of weights as float32."""
    whole = quantization.unpack(codes, bits)
    blocks = views.reshape(whole, (*scales.shape, block))
    zero = builder.constant(1 << bits - 1, UINT8) if zeros is None else zeros[..., None]
    return views.reshape(quantization.dequantize(blocks, scales[..., None], zero), whole.shape)


def _parts(weight: QuantizedWeights) -> list[Value]:
    """The codes, the scales and any zeros, checked."""
    given = (weight.codes, weight.scales, weight.zeros)
    codes, scales, *zeros = (tensors(x)[0] for x in given if x is not None)
    if codes.dtype != UINT8 or not dtypes.is_float(scales.dtype):
        message = f"codes must be uint8 and scales floats, not {codes} and {scales}"
        raise builder.failure(ModelError, message).exception()
    require_rank(codes, "the table of codes", 2)
    outputs, size = codes.shape[0], weight.blocks * weight.block * weight.bits // 8
    return [
        views.conform(codes, (outputs, size), "the table of codes"),
        views.conform(scales, (outputs, weight.blocks), "the table of scales"),
        *(views.conform(x, (outputs, weight.blocks), "the table of zeros") for x in zeros),
    ]


def linear(x: Value, weight: Any, bias: Any = None, *, round_inputs: bool = True) -> Value:
    """`x @ weight.T + bias`, for a weight of `[outputs, inputs]` or `QuantizedWeights`.

    With quantized weights a CPU also rounds `x` to 8 bits, with a scale for every 32 elements, and
    multiplies integers. Without `round_inputs` it multiplies in float32, which is slower.
    """
    if isinstance(weight, QuantizedWeights):
        y = _quantized_product(x, weight, round_inputs)
    else:
        x, weight = tensors(x, weight)
        require_rank(weight, "the weight", 2)
        y = products.matmul(x, views.transpose(weight))
    if bias is None:
        return y
    y, bias = tensors(y, bias)
    return y + views.broadcast_to(bias, y.shape)


def _quantized_product(x: Value, weight: QuantizedWeights, rounds: bool) -> Value:
    if not dtypes.is_float(x.dtype):
        message = f"quantized weights multiply floats, not {x.dtype.name}"
        raise builder.failure(ModelError, message).exception()
    parts, depth = _parts(weight), weight.inputs
    x = views.conform(x, (*x.shape[:-1], depth), "the input")
    wide, outputs = widen(x), parts[0].shape[0]
    is_stored = isinstance(outputs, int) and outputs * depth > 0
    if wide.dtype != FLOAT32 or weight.block % SHORTEST_BLOCK or not is_stored:
        real = cast(_real(weight.bits, weight.block, *parts)[:, :depth], wide.dtype)
        return cast(products.matmul(wide, views.transpose(real)), x.dtype)
    padded = views.pad(wide, [0] * x.rank, [*[0] * (x.rank - 1), -depth % weight.block])
    return cast(emit(BlockMatMul(weight.bits, weight.block, rounds), padded, *parts), x.dtype)


def embedding(ids: Value, weight: Any) -> Value:
    """The rows of a `[vocabulary, width]` table at these ids. Quantized rows come as float32."""
    if not dtypes.is_integer(ids.dtype):
        raise builder.failure(ModelError, f"ids must be integers, not {ids}").exception()
    if not isinstance(weight, QuantizedWeights):
        (table,) = tensors(weight)
        require_rank(table, "the table", 2)
        return indexing.take(table, ids)
    rows = (indexing.take(part, ids) for part in _parts(weight))
    return _real(weight.bits, weight.block, *rows)[..., : weight.inputs]
