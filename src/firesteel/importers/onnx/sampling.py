"""Sampling images on grids and in regions, and folding patches back into one."""

import math
from collections.abc import Sequence

from firesteel import dtypes, ops, symbolic
from firesteel.errors import ModelError
from firesteel.graph import Value
from firesteel.importers.onnx.linear import sliding_windows, with_bias
from firesteel.importers.onnx.refusals import choice, invalid
from firesteel.importers.onnx.registry import microsoft, operator
from firesteel.ops import resize, sampling


@operator("GridSample")
@microsoft("GridSample")
def grid_sample(
    x: Value,
    grid: Value,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Value:
    mode = choice(mode.removeprefix("bi"), ("nearest", *resize.REACH), "mode")
    choice(padding_mode, ("zeros", "border", "reflection"), "padding_mode")
    ops.require(int(3 <= x.rank == grid.rank), f"a grid {grid} does not fit an image {x}")
    grid = ops.conform(grid, (x.shape[0], *grid.shape[1:-1], x.rank - 2), "the grid")
    pixels = x if mode == "nearest" else resize.to_float(x)
    y = sampling.grid_sample(pixels, ops.widen(grid), mode, padding_mode, bool(align_corners))
    return ops.cast(y, x.dtype)


@operator("AffineGrid")
def affine_grid(theta: Value, size: Value, *, align_corners: int = 0) -> Value:
    batch, _, *space = ops.to_sizes(size)
    for extent in space:
        ops.require(symbolic.at_least(extent, 0), "a size of the grid is ", extent)
    ops.require(symbolic.equal(batch, theta.shape[0]), "there are not ", batch, " matrices")
    theta = ops.conform(theta, (theta.shape[0], len(space), len(space) + 1), "theta")
    return ops.cast(sampling.affine_grid(ops.widen(theta), space, bool(align_corners)), theta.dtype)


def _check_regions(x: Value, bins: Sequence[int]) -> None:
    ops.require(int(x.rank == 4), f"it takes images of rank 4, not {x}")
    valid = len(bins) == 2 and min(bins) > 0
    ops.require(int(valid), f"cannot pool into {list(bins)} bins", error=ModelError)


@operator("RoiAlign")
def roi_align(
    x: Value,
    rois: Value,
    images: Value,
    *,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    coordinate_transformation_mode: str | None = None,
    opset: int,
) -> Value:
    modes = ("output_half_pixel", "half_pixel")
    alignment = coordinate_transformation_mode or modes[opset >= 16]
    shifted = choice(alignment, modes, "coordinate_transformation_mode") == "half_pixel"
    average = choice(mode, ("avg", "max"), "mode") == "avg"
    bins = (output_height, output_width)
    _check_regions(x, bins)
    boxes = ops.widen(ops.conform(rois, (rois.shape[0], 4), "rois")) * spatial_scale
    images = ops.conform(images, rois.shape[:1], "batch_indices")
    boxes, least_side = (boxes - 0.5, -math.inf) if shifted else (boxes, 1)
    samples = max(sampling_ratio, 0)
    y = sampling.roi_align(ops.widen(x), images, boxes, bins, samples, least_side, average)
    return ops.cast(y, x.dtype)


@operator("MaxRoiPool")
def max_roi_pool(
    x: Value, rois: Value, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Value:
    _check_regions(x, pooled_shape)
    rois = ops.widen(ops.conform(rois, (rois.shape[0], 5), "rois"))
    corners = rois[:, 1:] * spatial_scale
    rounded = ops.trunc(corners + ops.where(corners < 0, ops.constant(-0.5, rois.dtype), 0.5))
    return sampling.roi_max_pool(x, ops.cast(rois[:, 0], dtypes.INT64), rounded, pooled_shape)


@operator("DeformConv")
def deform_conv(
    x: Value,
    w: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    kernel_shape: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    group: int = 1,
    offset_group: int = 1,
) -> Value:
    taps = kernel_shape or w.shape[2:]
    sliding = sliding_windows(x, taps, strides=strides, dilations=dilations, pads=pads)
    w = ops.conform(w, (*w.shape[:2], *taps), "the weight")
    y = sampling.deformable_conv(x, w, offsets, mask, sliding, group, offset_group)
    return with_bias(y, bias)


@operator("Col2Im")
def col2im(
    columns: Value,
    image_shape: Value,
    block_shape: Value,
    *,
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
) -> Value:
    space, block = ops.to_sizes(image_shape), ops.to_sizes(block_shape, low=1, hint=3)
    # The block's sizes may come from data, so these windows only carry its steps and padding.
    like_image = ops.full((1, 1, *[1] * len(space)), 0, columns.dtype)
    steps = sliding_windows(
        like_image, [1] * len(space), strides=strides, dilations=dilations, pads=pads
    )
    if any(pad < 0 for pad in pads):
        raise invalid(f"its pads {list(pads)} are negative")
    padded, places = [], []
    for extent, size, step in zip(space, block, steps, strict=True):
        padded.append(extent + step.before + step.after)
        slack = padded[-1] - (size - 1) * step.dilation - 1
        fits = symbolic.product(symbolic.at_least(n, 0) for n in (extent, size - 1, slack))
        ops.require(fits, "a block of ", size, " does not fit in a size of ", extent)
        places.append(slack // step.stride + 1)
    batch, channels = columns.shape[0], columns.shape[1] // symbolic.product(block)
    needed = (batch, channels * symbolic.product(block), symbolic.product(places))
    shape = (batch, channels, *block, *places)
    patches = ops.reshape(ops.widen(ops.conform(columns, needed, "the input")), shape)
    _, _, *axes = symbolic.axes(shape)
    moves = zip(axes, axes[len(block) :], steps, strict=False)
    index = [ops.iota(shape, step.source(at, tap) + step.before) for tap, at, step in moves]
    canvas = ops.full((batch, channels, *padded), 0, patches.dtype)
    function = "max" if patches.dtype == dtypes.BOOL else "add"
    image = ops.scatter(canvas, patches, *ops.positions(shape)[:2], *index, function=function)
    for axis, (extent, step) in enumerate(zip(space, steps, strict=True), 2):
        image = ops.narrow(image, axis, step.before, extent)
    return ops.cast(image, columns.dtype)
