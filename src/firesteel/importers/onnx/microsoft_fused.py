"""The fused operators that ONNX Runtime's optimizer writes. Each is taken apart again here, since
fusion by composition does not need them."""

from collections.abc import Sequence
from typing import Any

from firesteel import dtypes, ops
from firesteel.graph import Value
from firesteel.graph.core import VALUE
from firesteel.importers.onnx.linear import conv, gemm
from firesteel.importers.onnx.microsoft_quantized import real
from firesteel.importers.onnx.normalization import layer_norm, rms_norm
from firesteel.importers.onnx.refusals import unsupported
from firesteel.importers.onnx.registry import microsoft, operator
from firesteel.importers.onnx.standard import standard
from firesteel.ops import activations


def _total(*terms: Value | None) -> Value:
    """The sum of those that are given, in float32 if they have 16 bits."""
    first, *rest = (ops.widen(term) for term in terms if term is not None)
    return sum(rest, first)


@microsoft("Gelu", "BiasGelu")
def gelu(x: Value, bias: Value | None = None) -> Value:
    return ops.cast(activations.gelu(_total(x, bias)), x.dtype)


@microsoft("FastGelu")
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return ops.cast(activations.gelu(_total(x, bias), approximate=True), x.dtype)


@microsoft("QuickGelu")
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return activations.swish(x, alpha)


@microsoft("SimplifiedLayerNormalization")
@operator("SimplifiedLayerNormalization")  # ONNX Runtime puts it in the standard domain.
def simplified_layer_normalization(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Sequence[Value]:
    wide, axes = ops.widen(x), range(ops.normalize_axis(axis, x.rank), x.rank)
    inverse = 1 / ops.sqrt(ops.mean(wide * wide, axes, keepdims=True) + epsilon)
    return rms_norm(x, scale, axis=axis, epsilon=epsilon), ops.cast(inverse, dtypes.FLOAT32)


def _with_skip(x: Value, skip: Value, bias: Value | None) -> Value:
    return _total(x, ops.broadcast_to(skip, x.shape), bias)


@microsoft("SkipLayerNormalization")
def skip_layer_normalization(
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> Sequence[Value]:
    total = _with_skip(x, skip, bias)
    y, mean, inverse = layer_norm(total, gamma, beta, epsilon=epsilon)
    return ops.cast(y, x.dtype), mean, inverse, ops.cast(total, x.dtype)


@microsoft("SkipSimplifiedLayerNormalization")
def skip_simplified_layer_normalization(
    x: Value, skip: Value, gamma: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> Sequence[Value]:
    total = _with_skip(x, skip, bias)
    y, inverse = simplified_layer_normalization(total, gamma, epsilon=epsilon)
    return y, ops.full(inverse.shape, 0, inverse.dtype), inverse, ops.cast(total, x.dtype)


def _rows(table: Value, ids: Value) -> Value:
    """Unlike Gather's, these indices never count from the end."""
    return ops.take(table, ops.check(ids, ids >= 0, "the id ", VALUE, " is negative"))


@microsoft("EmbedLayerNormalization")
def embed_layer_normalization(
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    places: Value,
    segments: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> Sequence[Value]:
    batch, tokens = ids.shape
    if position_ids is None:
        position_ids = ops.arange(tokens)
    parts = [_rows(words, ids), _rows(places, ops.broadcast_to(position_ids, ids.shape))]
    if segment_ids is not None and segments is not None:
        parts.append(_rows(segments, ops.conform(segment_ids, ids.shape, "segment_ids")))
    total = _total(*parts)
    lengths = ops.full([batch], 0, dtypes.INT32)
    if mask is not None:
        ones = ops.equal(ops.conform(mask, ids.shape, "the mask"), 1)
        lengths = ops.reduce_sum(ops.cast(ones, dtypes.INT32), 1)
    y = layer_norm(total, gamma, beta, epsilon=epsilon)[0]
    return ops.cast(y, words.dtype), lengths, ops.cast(total, words.dtype)


@microsoft("QEmbedLayerNormalization")
def quantized_embed_layer_normalization(
    ids: Value, segment_ids: Value | None, *rest: Any, epsilon: float = 1e-12
) -> Sequence[Value]:
    stored, mask, scales, zeros = rest[:5], rest[5], rest[6:11], rest[11:]
    triples = zip(stored, scales, zeros, strict=True)
    tables: list[Any] = [None if triple[0] is None else real(*triple) for triple in triples]
    return embed_layer_normalization(ids, segment_ids, *[*tables, mask], epsilon=epsilon)[:2]


# The attributes that each activation's parameters stand for, in order.
_ACTIVATIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}


def _activate(x: Value, name: str, parameters: dict[str, float]) -> Value:
    if not name:
        return x
    if name not in _ACTIVATIONS:
        raise unsupported(f"the activation {name!r}")
    if name == "Clip":
        return ops.clip(x, parameters.get("min"), parameters.get("max"))
    return standard(name, x, **parameters)


@microsoft("FusedConv")
def fused_conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **window: Any,
) -> Value:
    y = conv(x, w, bias, **window)
    if residual is not None:
        y = y + ops.conform(residual, y.shape, "the residual")
    parameters = zip(_ACTIVATIONS.get(activation, ()), activation_params, strict=False)
    return _activate(y, activation, dict(parameters))


@microsoft("FusedGemm")
def fused_gemm(*inputs: Any, activation: str = "", **attributes: Any) -> Value:
    own = [name for name in attributes if name.startswith("activation_")]
    parameters = {name.removeprefix("activation_"): attributes.pop(name) for name in own}
    return _activate(gemm(*inputs, **attributes), activation, parameters)


@microsoft("FusedMatMul", "TransposeMatMul")
def fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arranged(x: Value, rows_first: int, transposed: int) -> Value:
        x = ops.move_axis(x, 0, -2) if rows_first else x
        return ops.move_axis(x, -1, -2) if transposed and x.rank > 1 else x

    product = arranged(a, transBatchA, transA) @ arranged(b, transBatchB, transB)
    return product if alpha == 1 else ops.cast(ops.widen(product) * alpha, a.dtype)
