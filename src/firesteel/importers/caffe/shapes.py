"""Layers that only move elements."""

import itertools
from collections.abc import Sequence

from firesteel.importers.caffe.definition import shape_of
from firesteel.importers.caffe.registry import layer
from firesteel.importers.caffe.text import Message
from firesteel.importers.caffe.writer import INT64, Tensor, Writer, check


@layer("Split")
def split(net: Writer, x: Tensor) -> list[Tensor]:
    return [x] * len(net.layer.tops)


@layer("Parameter", section="parameter_param")
def parameter(net: Writer, *, shape: Message) -> Tensor:
    return net.weights(weight=shape_of(shape))[0]


@layer("Concat", section="concat_param")
def concat(
    net: Writer, x: Tensor, *others: Tensor, axis: int = 1, concat_dim: int | None = None
) -> Tensor:
    check(all(other.rank == x.rank for other in others), "its bottoms differ in rank")
    return x.then("Concat", *others, axis=x.axis(axis if concat_dim is None else concat_dim))


@layer("Slice", section="slice_param")
def slices(
    net: Writer,
    x: Tensor,
    *,
    axis: int = 1,
    slice_dim: int | None = None,
    slice_point: Sequence[int] = (),
) -> list[Tensor]:
    axis, count = x.axis(axis if slice_dim is None else slice_dim), len(net.layer.tops)
    size = x.sizes(axis, axis + 1)
    if slice_point:
        check(len(slice_point) == count - 1, "it needs one slice_point less than it has tops")
        lengths = [end - start for start, end in itertools.pairwise([0, *slice_point])]
        check(min(lengths) > 0, "each slice_point must be larger than the one before")
        parts = net.vector(*lengths, size - slice_point[-1])
    else:
        parts = net.vector(*[size / count] * count)
    return net.many(count, "Split", [x, parts], {"axis": axis})


@layer("Flatten", section="flatten_param")
def flatten(net: Writer, x: Tensor, *, axis: int = 1, end_axis: int = -1) -> Tensor:
    start, end = x.axis(axis), x.axis(end_axis) + 1
    check(start < end, "its end_axis is before its axis")
    return x.reshape(x.sizes(0, start), x.count(start, end), x.sizes(end))


@layer("Reshape", section="reshape_param")
def reshape(
    net: Writer, x: Tensor, *, shape: Message | None = None, axis: int = 0, num_axes: int = -1
) -> Tensor:
    start = axis if axis >= 0 else x.rank + axis + 1
    end = x.rank if num_axes == -1 else start + num_axes
    check(0 <= start <= end <= x.rank, "its axis and num_axes do not fit its bottom")
    sizes = shape_of(shape) if shape else ()
    return x.then("Reshape", net.vector(x.sizes(0, start), *sizes, x.sizes(end)))


@layer("Permute", section="permute_param")
def permute(net: Writer, x: Tensor, *, order: Sequence[int] = ()) -> Tensor:
    is_valid = len(set(order) & set(range(x.rank))) == len(order)
    check(is_valid, f"{list(order)} is no order of {x.rank} axes")
    rest = [axis for axis in range(x.rank) if axis not in order]
    return x.then("Transpose", perm=[*order, *rest]) if order else x


@layer("ShuffleChannel", section="shuffle_channel_param")
def shuffle_channel(net: Writer, x: Tensor, *, group: int = 1) -> Tensor:
    check(group > 0 and x.rank >= 2, "it needs channels, and a positive group")
    grouped = x.reshape(x.sizes(0, 1), group, x.sizes(1, 2) / group, x.sizes(2))
    return grouped.then("Transpose", perm=[0, 2, 1, *range(3, x.rank + 1)]).reshape(x.sizes())


@layer("Tile", section="tile_param")
def tile(net: Writer, x: Tensor, *, tiles: int, axis: int = 1) -> Tensor:
    check(tiles > 0, "tiles must be positive")
    axis = x.axis(axis)
    return x.then("Tile", [tiles if n == axis else 1 for n in range(x.rank)])


@layer("Crop", section="crop_param")
def crop(
    net: Writer, x: Tensor, like: Tensor, *, axis: int = 2, offset: Sequence[int] = ()
) -> Tensor:
    axes = list(range(x.axis(axis), x.rank))
    starts = list(offset) if len(offset) > 1 else list(offset or [0]) * len(axes)
    check(like.rank == x.rank, "its bottoms differ in rank")
    check(len(starts) == len(axes) and min(starts) >= 0, f"{starts} are no offsets for axes {axes}")
    sizes = like.sizes(axes[0])
    # A slice past the end would just be short, but then this reshape fails.
    return x.then("Slice", starts, sizes + starts, axes).reshape(x.sizes(0, axes[0]), sizes)


@layer("BatchReindex")
def batch_reindex(net: Writer, x: Tensor, rows: Tensor) -> Tensor:
    return x.then("Gather", rows.reshape(-1).then("Cast", to=INT64))


@layer("Filter")
def filter_rows(net: Writer, first: Tensor, *others: Tensor) -> list[Tensor]:
    *tensors, selector = first, *others
    chosen = selector.reshape(first.count(0, 1)).then("Abs") > 0
    return [x.then("Compress", chosen, axis=0) for x in tensors]
