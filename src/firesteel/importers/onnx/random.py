"""Random tensors. ONNX fixes their distributions, not their values."""

from collections.abc import Sequence

from firesteel import dtypes, ops, symbolic
from firesteel.dtypes import DType
from firesteel.errors import ModelError
from firesteel.graph import Value
from firesteel.importers.onnx.refusals import invalid
from firesteel.importers.onnx.registry import element_type, operator
from firesteel.ops import random
from firesteel.symbolic import Dim


def _float_type(code: int | None, default: DType = dtypes.FLOAT32) -> DType:
    dtype = default if code is None else element_type(code)
    if not dtypes.is_float(dtype):
        raise invalid(f"it gives floats, not {dtype}")
    return dtype


def _template(shape: Sequence[Dim]) -> Value:
    for n in shape:
        ops.require(symbolic.at_least(n, 0), "a size is ", n, error=ModelError)
    return ops.full(shape, 0, dtypes.FLOAT32)


@operator("RandomUniformLike")
def uniform_like(
    x: Value,
    *,
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Value:
    result = _float_type(dtype, x.dtype)
    return ops.cast(ops.widen(random.uniform(x.shape, result, seed)) * (high - low) + low, result)


@operator("RandomNormalLike")
def normal_like(
    x: Value,
    *,
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Value:
    result = _float_type(dtype, x.dtype)
    return ops.cast(random.normal(x.shape, dtypes.accumulator(result), seed) * scale + mean, result)


@operator("RandomUniform")
def uniform(
    *,
    shape: Sequence[int],
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Value:
    return uniform_like(_template(shape), dtype=dtype, low=low, high=high, seed=seed)


@operator("RandomNormal")
def normal(
    *,
    shape: Sequence[int],
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Value:
    return normal_like(_template(shape), dtype=dtype, mean=mean, scale=scale, seed=seed)


@operator("Bernoulli")
def bernoulli(chance: Value, *, dtype: int | None = None, seed: float | None = None) -> Value:
    wide = ops.widen(chance)
    result = chance.dtype if dtype is None else element_type(dtype)
    return ops.cast(
        random.uniform(chance.shape, _float_type(None, wide.dtype), seed) < wide, result
    )


@operator("Multinomial")
def multinomial(
    logits: Value, *, dtype: int | None = None, sample_size: int = 1, seed: float | None = None
) -> Value:
    ops.require(int(sample_size >= 0), f"sample_size is {sample_size}", error=ModelError)
    result = dtypes.INT32 if dtype is None else element_type(dtype)
    return ops.cast(random.categorical(logits, sample_size, seed), result)
