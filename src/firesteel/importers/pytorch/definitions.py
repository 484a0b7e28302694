"""Operators in terms of others, where PyTorch's exporter has no function for one, or has one that
misses a case or is slow. A definition that returns `NotImplemented` leaves the call as it is."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from firesteel.errors import UnsupportedError
from firesteel.importers.pytorch import layouts

aten, prims = torch.ops.aten, torch.ops.prims
Definition = Callable[..., Any]

DEFINITIONS: dict[Any, Definition] = {
    aten._cdist_forward.default: lambda a, b, p, _: torch.linalg.vector_norm(
        a[..., None, :] - b[..., None, :, :], p, -1
    ),
    aten.fmax.default: lambda a, b: torch.where(b.isnan() | (a > b), a, b),
    aten.fmin.default: lambda a, b: torch.where(b.isnan() | (a < b), a, b),
    # Ties keep their order in ONNX.
    aten.sort.stable: lambda x, *, stable, dim=-1, descending=False: aten.sort(x, dim, descending),
    prims.view_of.default: aten.alias.default,
}


def _defines(*targets: Any) -> Callable[[Definition], Definition]:
    def register(function: Definition) -> Definition:
        DEFINITIONS.update({target: partial(function, target) for target in targets})
        return function

    return register


@_defines(aten.copy.default)
def _copy(_: Any, x: Any, source: Any, non_blocking: bool = False) -> Any:
    """It broadcasts, and its result has the strides of `x`, which later views rely on."""
    order = layouts.memory_order(x) or list(range(x.ndim))
    spread = source.to(x.dtype).expand(x.shape).permute(order)
    return spread.clone(memory_format=torch.contiguous_format).permute(layouts.inverse(order))


@_defines(aten.as_strided_scatter.default)
def _scatter_strided(
    _: Any, x: Any, source: Any, size: Any, stride: Any, storage_offset: Any = None
) -> Any:
    """This is how a trace writes to one of two inputs that overlap."""
    order = layouts.dense_order(x)
    memory = x.permute(order)
    places = torch.arange(x.numel(), device=x.device).as_strided(size, stride, storage_offset)
    changed = memory.flatten().index_put([places.flatten()], source.flatten())
    return changed.view(memory.shape).permute(layouts.inverse(order))


@_defines(aten.diagonal_scatter.default)
def _scatter_diagonal(
    _: Any, x: Any, source: Any, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Any:
    chosen = torch.diag_embed(torch.ones_like(source, dtype=torch.bool), offset, dim1, dim2)
    placed = torch.diag_embed(source, offset, dim1, dim2)
    # Those are square, and `x` need not be.
    sides = [n for have, need in zip(placed.shape, x.shape, strict=True) for n in (need - have, 0)]
    chosen, placed = (torch.constant_pad_nd(each, sides[::-1]) for each in (chosen, placed))
    return torch.where(chosen, placed, x)


@_defines(aten.squeeze.dim)
def _squeeze(_: Any, x: Any, dim: int) -> Any:
    return NotImplemented if x.ndim and x.shape[dim] == 1 else aten.alias(x)


@_defines(aten.add.Tensor)
def _add_masks(_: Any, a: Any, b: Any, *, alpha: Any = 1) -> Any:
    are_masks = all(getattr(x, "dtype", None) == torch.bool for x in (a, b))
    return a | b if are_masks and alpha else NotImplemented


@_defines(aten.searchsorted.Tensor)
def _search_sorted(
    _: Any,
    row: Any,
    x: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Any = None,
) -> Any:
    """A count of what comes before, so the order does not matter. NaN comes last."""
    row, x = row[..., None, :] if row.ndim > 1 else row, x[..., None]
    is_after = row > x if right or side == "right" else row >= x
    return (~is_after).sum(-1, dtype=torch.int32 if out_int32 else torch.int64)


@_defines(aten.amax.default, aten.amin.default)
def _extreme(target: Any, x: Any, dim: Sequence[int] = (), keepdim: bool = False) -> Any:
    if x.ndim == 0:
        return x.clone()
    return NotImplemented if dim else target(x, list(range(x.ndim)), keepdim)


@_defines(aten.avg_pool2d.default, aten.avg_pool3d.default)
def _average_pool(
    target: Any,
    x: Any,
    size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    if divisor_override is None:
        return NotImplemented
    if ceil_mode:
        raise UnsupportedError(f"{target} cannot have both ceil_mode and divisor_override")
    rank = 2 if target is aten.avg_pool2d.default else 3
    taps = math.prod(size) if len(size) == rank else size[0] ** rank
    return target(x, size, stride, padding) * (taps / divisor_override)


def _bins(x: Any, axis: int, count: int) -> list[Any]:
    """The slices that an adaptive pool reduces along one axis."""
    n = x.shape[axis]
    return [aten.slice(x, axis, k * n // count, -(-(k + 1) * n // count)) for k in range(count)]


@_defines(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def _adaptive_average_pool(_: Any, x: Any, counts: Sequence[int]) -> Any:
    for axis, count in enumerate(counts, x.ndim - len(counts)):
        if statically_known_true(x.shape[axis] % count == 0):
            x = x.unflatten(axis, (count, x.shape[axis] // count)).mean(axis + 1)
        else:
            x = torch.cat([part.mean(axis, True) for part in _bins(x, axis, count)], axis)
    return x


@_defines(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def _adaptive_max_pool(_: Any, x: Any, counts: Sequence[int]) -> Any:
    """The innermost axis goes first, so that of equal elements the first in memory wins."""
    space = x.shape[-len(counts) :]
    places = torch.arange(math.prod(space), device=x.device).view(space).expand(x.shape)
    for axis in range(-1, -len(counts) - 1, -1):
        parts, origins = _bins(x, axis, counts[axis]), _bins(places, axis, counts[axis])
        picks = zip(parts, origins, strict=True)
        places = torch.cat([at.gather(axis, part.argmax(axis, True)) for part, at in picks], axis)
        x = torch.cat([part.amax(axis, True) for part in parts], axis)
    return x, places


@_defines(aten.masked_select.default)
def _masked_select(_: Any, x: Any, mask: Any) -> Any:
    x, mask = torch.broadcast_tensors(x, mask)
    return x.flatten()[mask.flatten().nonzero()[:, 0]]


@_defines(aten.scatter_reduce.two)
def _scatter_mean(
    _: Any, x: Any, dim: int, index: Any, source: Any, reduce: str, *, include_self: bool = True
) -> Any:
    if reduce != "mean":
        return NotImplemented
    totals = x.scatter_reduce(dim, index, source, "sum", include_self=include_self)
    counts = torch.full_like(x, int(include_self)).scatter_add(dim, index, torch.ones_like(source))
    return totals.div(counts.clamp(min=1), rounding_mode=None if x.is_floating_point() else "floor")


@_defines(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def _embedding_bag(
    _: Any,
    table: Any,
    indices: Any,
    offsets: Any,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Any = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> Any:
    """The last three results are for gradients."""
    indices, starts = indices.long(), offsets.long()
    count = starts.shape[0] - int(include_last_offset)
    marks = starts.new_zeros(indices.shape[0] + 1).scatter_add(0, starts, torch.ones_like(starts))
    # Padding goes into a spare bag, as does whatever follows the last offset.
    bags = torch.where(indices == padding_idx, count, marks.cumsum(0)[:-1] - 1)
    rows = (
        table[indices]
        if per_sample_weights is None
        else table[indices] * per_sample_weights[:, None]
    )
    empty, reduce = table.new_zeros(count + 1, table.shape[1]), ("sum", "mean", "amax")[mode]
    pooled = empty.scatter_reduce(
        0, bags[:, None].expand_as(rows), rows, reduce, include_self=False
    )
    return pooled[:count], bags, starts.clone(), starts.clone()


@_defines(aten._native_multi_head_attention.default)
def _fused_attention(
    _: Any,
    query: Any,
    key: Any,
    value: Any,
    width: int,
    heads: int,
    weight: Any,
    bias: Any,
    out_weight: Any,
    out_bias: Any,
    mask: Any = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> Any:
    """What `nn.MultiheadAttention` calls where no gradient is needed."""
    q, k, v = (
        aten.linear(x, w, b).unflatten(-1, (heads, width // heads)).transpose(1, 2)
        for x, w, b in zip((query, key, value), weight.chunk(3), bias.chunk(3), strict=True)
    )
    scores = q @ k.mT * (width // heads) ** -0.5
    if mask is not None:
        is_padding = mask_type == 1 and mask.ndim == 2
        scores = scores.masked_fill((mask[:, None, None] if is_padding else mask).bool(), -math.inf)
    weights = scores.softmax(-1)
    y = aten.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return y, weights.mean(1) if average_attn_weights else weights


@_defines(aten._transformer_encoder_layer_fwd.default)
def _fused_encoder_layer(_: Any, x: Any, width: int, heads: int, *rest: Any) -> Any:
    """The same for `nn.TransformerEncoderLayer`."""
    projections, (use_gelu, norm_first, epsilon), norms = rest[:4], rest[4:7], rest[7:11]
    dense, (mask, mask_type) = rest[11:15], (*rest[15:], None, None)[:2]

    def attend(x: Any) -> Any:
        operands = (x, x, x, width, heads, *projections, mask)
        return _fused_attention(None, *operands, mask_type=mask_type)[0]

    def feed_forward(x: Any) -> Any:
        hidden = aten.linear(x, *dense[:2])
        return aten.linear(aten.gelu(hidden) if use_gelu else hidden.relu(), *dense[2:])

    for block, (scale, bias) in ((attend, norms[:2]), (feed_forward, norms[2:])):
        norm = partial(
            torch.layer_norm, normalized_shape=[width], weight=scale, bias=bias, eps=epsilon
        )
        x = x + block(norm(x)) if norm_first else norm(x + block(x))
    return x
