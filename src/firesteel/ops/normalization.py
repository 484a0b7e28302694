"""Layer, RMS and group norm. Statistics of 16-bit floats are computed in float32."""

from typing import Any

from firesteel import dtypes, symbolic
from firesteel.errors import ModelError
from firesteel.graph import Value, builder
from firesteel.ops import reductions, views
from firesteel.ops.elementwise import cast, sqrt, tensors, widen
from firesteel.symbolic import Dim


def axes_from(axis: int, x: Value) -> range:
    return range(views.normalize_axis(axis, x.rank), x.rank)


def like(parameter: Any, x: Value) -> Value:
    """A scale or a bias, with the type and shape of `x`."""
    return views.broadcast_to(cast(tensors(parameter)[0], x.dtype), x.shape)


def _wide(x: Value) -> Value:
    if not dtypes.is_float(x.dtype):
        raise builder.failure(ModelError, f"a norm takes floats, not {x.dtype.name}").exception()
    return widen(x)


def layer_norm(
    x: Value, weight: Any = None, bias: Any = None, *, axis: int = -1, epsilon: float = 1e-5
) -> Value:
    """Zero mean and unit variance over the axes from `axis` on, then a scale and a shift."""
    y = reductions.standardize(_wide(x), axes_from(axis, x), epsilon)
    y = y if weight is None else y * like(weight, y)
    return cast(y if bias is None else y + like(bias, y), x.dtype)


def standardize_groups(x: Value, groups: Dim, epsilon: float) -> Value:
    """Zero mean and unit variance in each group of the channels of `[N, C, *space]`.

    Each channel is summed by itself first, and gets its own copy of its group's statistics. So
    vectors run along whole pixels where the channels come last, however few a group has.
    """
    wide, by_group = widen(x), (x.shape[0], groups, x.shape[1] // groups)
    if x.node is None:  # An input is row-major, so a group is one row, which stays in cache.
        rows = views.reshape(x, (*by_group, *x.shape[2:]))
        return views.reshape(reductions.standardize(rows, range(2, rows.rank), epsilon), x.shape)

    def mean(y: Value) -> Value:
        channels = reductions.reduce_sum(y, range(2, y.rank), keepdims=True)
        totals = reductions.reduce_sum(views.reshape(channels, by_group), 2, keepdims=True)
        spread = views.reshape(views.broadcast_to(totals, by_group), channels.shape)
        return spread / symbolic.product((by_group[2], *x.shape[2:]))

    centred = wide - mean(wide)
    return cast(centred * (1 / sqrt(mean(centred * centred) + epsilon)), x.dtype)


def rms_norm(x: Value, weight: Any = None, *, axis: int = -1, epsilon: float = 1e-5) -> Value:
    """`x / sqrt(mean(x * x) + epsilon) * weight`, over the axes from `axis` on."""
    wide = _wide(x)
    y = wide * (1 / sqrt(reductions.mean(wide * wide, axes_from(axis, x), True) + epsilon))
    return cast(y if weight is None else y * like(weight, y), x.dtype)
