import numpy as np
import pytest

from firesteel import errors
from tests.onnx_models import (
    assert_close,
    compare,
    evaluate,
    one_node,
    onnxruntime_outputs,
    random,
    run,
)

BOXES = np.float32([[1, 2, 14, 9], [-6, -5, 8, 7], [10, 8, 40, 31], [5, 5, 5.5, 5.2]])


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align", [0, 1])
def test_grid_sample_far_outside_the_image(mode, padding, align):
    inputs = {"x": random(2, 3, 4, 5), "grid": random(2, 6, 7, 2) * 2}
    options = {"mode": mode, "padding_mode": padding, "align_corners": align}
    model, _ = one_node("GridSample", inputs, free=inputs, **options)
    assert_close(evaluate(model, inputs), onnxruntime_outputs(model, inputs))


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_grid_sample_never_reads_outside_its_input(padding):
    grid = np.float32([1e30, -1e30, np.inf, -np.inf, np.nan]).reshape(1, 5, 1)
    inputs = {"x": np.float32([[[1, 2, 3]]]), "grid": grid}
    (y,) = run(*one_node("GridSample", inputs, padding_mode=padding))
    if padding != "reflection":
        assert y[0, 0, :4].tolist() == ([0] * 4 if padding == "zeros" else [3, 1, 3, 1])


def test_grid_sample_at_opset_16():
    inputs = {"x": random(1, 2, 4, 5), "grid": random(1, 3, 3, 2)}
    compare(*one_node("GridSample", inputs, opset=16, mode="bicubic"))


def test_affine_grid_with_a_constant_size():
    inputs = {"theta": random(2, 2, 3), "size": np.int64([2, 3, 4, 5])}
    compare(*one_node("AffineGrid", inputs, constant=["size"]))


@pytest.mark.parametrize(
    ("opset", "mode", "samples"), [(10, "avg", 0), (16, "avg", 2), (16, "max", 0), (10, "max", 2)]
)
def test_roi_align(opset, mode, samples):
    inputs = {"x": random(2, 3, 10, 12), "boxes": BOXES, "images": np.int64([0, 1, 1, 0])}
    options = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5, "mode": mode}
    compare(
        *one_node("RoiAlign", inputs, free=inputs, opset=opset, sampling_ratio=samples, **options)
    )


def test_roi_align_of_no_boxes_or_a_missing_image():
    inputs = {"x": random(1, 3, 4, 4), "boxes": BOXES[:0], "images": np.int64([])}
    model, _ = one_node("RoiAlign", inputs, free=["boxes", "images"])
    assert run(model, inputs)[0].shape == (0, 3, 1, 1)
    with pytest.raises(errors.DataError, match="index 1"):
        run(model, inputs | {"boxes": BOXES[:1], "images": np.int64([1])})


def test_max_roi_pool():
    inputs = {"x": random(2, 3, 10, 12), "boxes": np.insert(BOXES, 0, [0, 1, 1, 0], axis=1)}
    compare(*one_node("MaxRoiPool", inputs, free=inputs, pooled_shape=[2, 3], spatial_scale=0.5))


def test_deformable_conv_with_whole_offsets_is_a_conv():
    x, w = random(2, 4, 7, 8), random(6, 2, 3, 2)
    options = {"group": 2, "strides": [2, 1], "dilations": [1, 2], "constant": ["w"]}
    (expected,) = run(*one_node("Conv", {"x": x, "w": w}, pads=[1, 0, 1, 2], **options))
    offsets = np.tile(np.float32([0, 1]), 12)[:, None, None] * np.ones((2, 1, 4, 8), np.float32)
    inputs = {"x": x, "w": w, "offsets": offsets}
    model, inputs = one_node(
        "DeformConv", inputs, free=["x"], pads=[1] * 4, offset_group=2, **options
    )
    assert_close(run(model, inputs), [expected])


def test_col2im_with_constant_shapes():
    inputs = {"x": random(2, 12, 12), "image": np.int64([5, 6]), "block": np.int64([2, 3])}
    options = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 2, 0, 0], "free": ["x"]}
    compare(*one_node("Col2Im", inputs, constant=["image", "block"], **options))
    with pytest.raises(errors.ShapeError, match="the input has shape"):
        run(*one_node("Col2Im", inputs | {"x": random(2, 12, 11)}, **options))
