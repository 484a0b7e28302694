import itertools

import numpy as np
import pytest

from firesteel import errors, graph
from firesteel.graph.primitives import Gather, View
from firesteel.importers.onnx import read
from tests.onnx_models import (
    assert_close,
    compare,
    evaluate,
    one_node,
    onnxruntime_outputs,
    parse,
    random,
    run,
)

ALIGNMENTS = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


def resize(x, scales=None, sizes=None, roi=None, constant=("roi", "scales", "sizes"), **options):
    inputs = {
        "x": x,
        "roi": None if roi is None else np.float32(roi),
        "scales": None if scales is None else np.float32(scales),
        "sizes": None if sizes is None else np.int64(sizes),
    }
    return one_node("Resize", inputs, constant=constant, **{"free": ["x"], **options})


@pytest.mark.parametrize("alignment", ALIGNMENTS)
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_every_alignment_matches_onnx_runtime(alignment, mode):
    targets = [
        {"scales": [1, 1, 2, 0.5]},
        {"scales": [1, 1, 0.7, 1.5]},
        {"sizes": [1, 2, 16, 5]},
    ]
    roundings = ROUNDINGS if mode == "nearest" else ROUNDINGS[:1]
    for target, rounding in itertools.product(targets, roundings):
        model, inputs = resize(
            random(1, 2, 11, 10),
            **target,
            mode=mode,
            nearest_mode=rounding,
            coordinate_transformation_mode=alignment,
        )
        assert_close(evaluate(model, inputs), onnxruntime_outputs(model, inputs))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"},
        {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "nearest_mode": "floor"},
    ],
)
def test_nearest_by_a_whole_factor_is_one_view(options):
    model, inputs = resize(random(1, 2, 3, 5), [1, 1, 2, 3], **options)
    body = graph.prune(read(model).graph)
    (node,) = body.nodes
    batch, channels, height, width = body.inputs[0].shape
    assert isinstance(node.primitive, View)
    assert node.primitive.shape == (batch, channels, 2 * height, 3 * width)
    assert str(node.primitive.index) == "(i0, i1, (i2 // 2), (i3 // 3))"
    assert_close(run(model, inputs), [inputs["x"].repeat(2, 2).repeat(3, 3)])


def test_constant_scales_beside_computed_ones_leave_their_axes_alone():
    model = parse(
        """g (float[1, 2, H, W] x, float[2] s) => (y) {
            scales = Concat<axis = 0>(ones, s)
            y = Resize<mode = "linear">(x, , scales)
        }""",
        ones=np.ones(2, np.float32),
    )
    body = read(model).graph
    assert body.outputs[0].shape[:2] == (1, 2)
    assert sum(isinstance(node.primitive, Gather) for node in body.nodes) == 4
    compare(model, {"x": random(1, 2, 5, 6), "s": np.float32([1.3, 0.6])})


def test_a_decimal_scale_gives_the_size_that_was_meant():
    (y,) = compare(*resize(random(10), [0.7]))
    assert y.shape == (7,)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("free", [[], ["x"]])
def test_antialiasing(mode, free):
    options = {"mode": mode, "antialias": 1, "exclude_outside": 1, "free": free}
    compare(*resize(random(1, 2, 23, 9), sizes=[1, 2, 5, 12], **options))


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_keeping_the_aspect_ratio_of_free_sizes(policy):
    options = {"axes": [2, 3], "keep_aspect_ratio_policy": policy, "mode": "linear"}
    compare(*resize(random(1, 1, 6, 9), sizes=[12, 12], **options))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_crop_and_resize_fills_what_is_outside(mode):
    options = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0}
    roi = [0, 0, -0.2, 0.3, 1, 1, 0.9, 1.4]
    compare(*resize(random(1, 2, 6, 7), sizes=[1, 2, 4, 9], roi=roi, mode=mode, **options))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_old_opsets(mode):
    x, scales = random(1, 2, 6, 7), np.float32([1, 1, 2, 2.5])
    compare(*one_node("Upsample", {"x": x}, opset=7, mode=mode, scales=scales.tolist()))
    compare(*one_node("Upsample", {"x": x, "s": scales}, opset=9, mode=mode, constant=["s"]))
    for constant in ([], ["s"]):
        inputs = {"x": x, "s": np.float32([1, 1, 0.75, 1.5])}
        compare(*one_node("Resize", inputs, opset=10, mode=mode, constant=constant))


def test_integers_round_and_saturate():
    (y,) = run(*resize(np.uint8([0, 0, 255, 255]), [2], mode="cubic"))
    assert y.tolist() == [0, 0, 0, 58, 197, 255, 255, 255]


def test_nan_does_not_cross_an_axis_whose_scale_turns_out_to_be_one():
    x = np.float32([[1, 1], [np.nan, np.nan]])
    (y,) = run(*resize(x, [1, 2], constant=[], mode="cubic"))
    assert_close(y, x.repeat(2, 1))


def test_empty_axes():
    assert run(*resize(random(0, 4), [1, 2], mode="linear"))[0].shape == (0, 8)
    assert run(*resize(random(3, 0), [1, 2], mode="linear"))[0].shape == (3, 0)
    with pytest.raises(errors.ShapeError, match="empty axis"):
        run(*resize(random(3, 0), sizes=[3, 2]))


@pytest.mark.parametrize("constant", [[], ["scales"]])
@pytest.mark.parametrize("scale", [0, -2, np.nan, np.inf])
def test_a_bad_scale_is_an_error(scale, constant):
    with pytest.raises(errors.ShapeError, match="positive and finite"):
        run(*resize(random(4), [scale], constant=constant))


def test_bad_nodes_are_errors():
    with pytest.raises(errors.ShapeError, match="too large"):
        read(resize(random(4), [1e30], free=[])[0])
    with pytest.raises(errors.ModelError, match="both scales and sizes"):
        read(resize(random(4), [2], [8])[0])
    with pytest.raises(errors.ModelError, match="area"):
        read(resize(random(4), [2], mode="area")[0])
    with pytest.raises(errors.ShapeError, match="scales has shape"):
        read(resize(random(4), [2, 2])[0])


def test_center_crop_pad_of_free_sizes():
    inputs = {"x": random(3, 8, 2), "shape": np.int64([6, 5])}
    compare(*one_node("CenterCropPad", inputs, constant=["shape"], free=["x"], axes=[0, 1]))
