"""Each layer against OpenCV, or against Caffe's formula where OpenCV lacks it or differs."""

import numpy as np
import pytest

import firesteel as fs
from tests.caffe_models import caffemodel, declared, layer, opencv_outputs
from tests.onnx_models import assert_close, evaluate, onnxruntime_outputs, random, run

X, Y = random(2, 4, 7, 10), random(2, 4, 7, 10, seed=1)
POSITIVE = abs(X) + 0.1


def model(kind, section, inputs, blobs=(), tops="y"):
    """The prototxt and caffemodel of one layer, and its inputs by name."""
    inputs = {f"x{n}": np.asarray(x, np.float32) for n, x in enumerate(inputs)}
    text = declared(inputs) + layer(kind, "y", " ".join(inputs), section, tops)
    arrays = [
        random(*blob, seed=n) if isinstance(blob, tuple) else blob for n, blob in enumerate(blobs)
    ]
    return text.encode(), caffemodel({"y": arrays}), inputs


def outputs(text, weights, inputs, how=evaluate):
    """With every size but the channels free, too. The translation must also be valid ONNX."""
    translated = fs.read(text, weights=weights).origin
    found = how(translated, inputs)
    assert_close(onnxruntime_outputs(translated, inputs), found, atol=1e-4)
    free = {k: ["n", None, "h", "w"] for k, x in inputs.items() if x.shape == X.shape}
    assert_close(evaluate(fs.read(text, weights=weights, shapes=free).origin, inputs), found)
    return found


def conv(fields, *blobs, kind="Convolution"):
    return kind, f"convolution_param {{ {fields} }}", [X], blobs


def pool(fields, x=X):
    return "Pooling", f"pooling_param {{ {fields} }}", [x]


LIKE_OPENCV = [
    *(
        (kind, "", [X])
        for kind in [
            "AbsVal",
            "BNLL",
            "Sigmoid",
            "TanH",
            "ReLU",
            "ELU",
            "Exp",
            "Softmax",
            "Dropout",
        ]
    ),
    *((kind, "", [X]) for kind in ["Flatten", "MVN"]),
    ("ReLU6", "", [X * 5]),
    ("ReLU", "relu_param { negative_slope: 0.1 }", [X]),
    ("PReLU", "", [X], [(4,)]),
    ("PReLU", "prelu_param { channel_shared: true }", [X], [(1,)]),
    ("ELU", "elu_param { alpha: 0.5 }", [X]),
    ("Exp", "exp_param { base: 2 scale: 0.5 shift: 1 }", [X]),
    ("Power", "power_param { power: 0.75 scale: 2 shift: 1 }", [POSITIVE]),
    ("Power", "power_param { scale: -1 }", [X]),
    ("Dropout", "dropout_param { dropout_ratio: 0.25 scale_train: false }", [X]),
    ("Eltwise", "", [X, Y, X]),
    ("Eltwise", "eltwise_param { coeff: 1 coeff: -0.5 }", [X, Y]),
    ("Eltwise", "eltwise_param { operation: PROD }", [X, Y]),
    ("Eltwise", "eltwise_param { operation: MAX }", [X, Y]),
    ("Scale", "", [X], [(4,)]),
    ("Scale", "scale_param { bias_term: true }", [X], [(4,), (4,)]),
    ("Scale", "scale_param { axis: 0 }", [X, random(2, 4)]),
    ("Softmax", "softmax_param { axis: -1 }", [X]),
    ("BatchNorm", "batch_norm_param { eps: 0.01 }", [X], [(4,), abs(random(4)), [2.5]]),
    ("BatchNorm", "", [X], [(4,), abs(random(4)), [0]]),
    (
        "BatchNorm",
        "batch_norm_param { scale_bias: true }",
        [X],
        [(4,), [1, 2, 3, 4], [1], (4,), (4,)],
    ),
    ("LRN", "lrn_param { local_size: 3 alpha: 0.3 beta: 0.6 }", [X]),
    ("LRN", "lrn_param { local_size: 3 alpha: 0.3 norm_region: WITHIN_CHANNEL }", [X]),
    ("MVN", "mvn_param { across_channels: true }", [X]),
    ("MVN", "mvn_param { normalize_variance: false }", [X]),
    ("Normalize", "norm_param { across_spatial: false channel_shared: false }", [X], [(4,)]),
    ("Normalize", "norm_param { across_spatial: true }", [X], [(1,)]),
    conv("num_output: 6 kernel_size: 3", (6, 4, 3, 3), (6,)),
    conv("num_output: 6 kernel_size: 3 pad: 2 dilation: 2 group: 2", (6, 2, 3, 3), (6,)),
    conv("num_output: 3 kernel_size: [1, 3] stride: [2, 1] bias_term: false", (3, 4, 1, 3)),
    conv("num_output: 3 kernel_h: 3 kernel_w: 2 pad_h: 1 pad_w: 0 stride: 2", (3, 4, 3, 2), (3,)),
    conv("num_output: 4 kernel_size: 3 group: 4", (4, 1, 3, 3), (4,), kind="ConvolutionDepthwise"),
    conv("num_output: 3 kernel_size: 4 stride: 2 pad: 1", (4, 3, 4, 4), (3,), kind="Deconvolution"),
    conv(
        "num_output: 4 kernel_size: 2 stride: 2 group: 4", (4, 1, 2, 2), (4,), kind="Deconvolution"
    ),
    ("InnerProduct", "inner_product_param { num_output: 5 }", [X], [(5, 280), (5,)]),
    (
        "InnerProduct",
        "inner_product_param { num_output: 5 axis: 2 bias_term: false }",
        [X],
        [(5, 70)],
    ),
    *(
        pool(f"pool: {method} {window}")
        for method in ("MAX", "AVE")
        for window in (
            "kernel_size: 2 stride: 2",
            "kernel_size: 3 stride: 2",
            "kernel_size: 3 stride: 2 pad: 1",
            "kernel_size: 2 stride: 2 pad: 1",
            "kernel_size: 3 stride: 3 pad: 2",
            "kernel_size: 1 stride: 3",
            "kernel_h: 3 kernel_w: 2 stride_h: 1 stride_w: 2 pad_h: 1 pad_w: 0",
            "kernel_size: 2 stride: 2 ceil_mode: false",
            "global_pooling: true",
        )
    ),
    (*pool("kernel_size: 2 stride: 2"), (), "y mask"),
    (
        "ROIPooling",
        "roi_pooling_param { pooled_h: 2 pooled_w: 2 spatial_scale: 0.5 }",
        [POSITIVE, [[0, 0, 0, 14, 10], [1, 4, 2, 18, 12]]],
    ),
    ("Interp", "interp_param { zoom_factor: 2 }", [X]),
    ("Interp", "interp_param { height: 5 width: 13 }", [X]),
    ("Concat", "", [X, Y]),
    ("Concat", "concat_param { axis: -1 }", [X, Y]),
    ("Slice", "slice_param { axis: 3 slice_point: 2 slice_point: 7 }", [X], (), "y z w"),
    ("Flatten", "flatten_param { axis: 1 end_axis: 2 }", [X]),
    ("Reshape", "reshape_param { shape { dim: 0 dim: -1 dim: 2 } }", [X]),
    ("Reshape", "reshape_param { shape { dim: 2 dim: 2 } axis: 1 num_axes: 1 }", [X]),
    ("Permute", "permute_param { order: 0 order: 2 order: 3 order: 1 }", [X]),
    ("ShuffleChannel", "shuffle_channel_param { group: 2 }", [X]),
    ("Crop", "crop_param { offset: 1 }", [X, random(2, 1, 4, 5)]),
    ("Crop", "crop_param { axis: 1 offset: [1, 0, 3] }", [X, random(2, 2, 4, 5)]),
    (
        "PriorBox",
        "prior_box_param { min_size: 8 variance: 0.1 clip: false }",
        [X, random(2, 3, 56, 64)],
    ),
    (
        "PriorBox",
        "prior_box_param { min_size: [8, 12] max_size: [20, 30] aspect_ratio: [2, 3] clip: true "
        "flip: true variance: [0.1, 0.1, 0.2, 0.2] step: 8 offset: 0.25 }",
        [X, random(2, 3, 56, 64)],
    ),
]


@pytest.mark.parametrize("case", LIKE_OPENCV, ids=lambda case: f"{case[0]} {case[1]}")
def test_like_opencv(case):
    files = model(*case)
    found = outputs(*files)
    assert_close(found, opencv_outputs(*files)[: len(found)])  # Its max pool always has a mask.


def windows(x, size):
    view = np.lib.stride_tricks.sliding_window_view(x, (size, size), (2, 3))
    return view.reshape(*view.shape[:4], -1)


W, B, FLAT = random(5, 280), random(4, 7), X.reshape(2, -1)
TIED = np.float32([[1, 3, 3, 2], [5, 0, 5, 5]])
CUBE, FILTER = random(2, 2, 3, 4, 5), random(3, 2, 3, 4, 5)
CENTRED = X - X.mean((0, 2, 3), keepdims=True)
BY_FORMULA = [
    (("Clip", "clip_param { min: -1 max: 0.5 }", [X]), X.clip(-1, 0.5)),
    (("Axpy", "", [B[:2, :4], X, Y]), B[:2, :4, None, None] * X + Y),
    (("Split", "", [X]), X),
    (("Swish", "swish_param { beta: 2 }", [X]), X / (1 + np.exp(-2 * X))),
    (("Threshold", "threshold_param { threshold: 0.2 }", [X]), X > 0.2),
    (("Log", "log_param { base: 10 scale: 2 shift: 1 }", [POSITIVE]), np.log10(1 + 2 * POSITIVE)),
    (("Bias", "bias_param { num_axes: 2 }", [X], [B]), X + B[..., None]),
    (("Bias", "bias_param { axis: -1 }", [X, X[0, 0, 0]]), X + X[0, 0, 0]),
    (("Scale", "scale_param { num_axes: 0 }", [X], [np.float32(3)]), X * 3),
    (("Scale", "scale_param { axis: 1 num_axes: -1 }", [X], [Y[0]]), X * Y[0]),
    (("Reduction", "", [POSITIVE]), POSITIVE.sum()),
    (("Reduction", "reduction_param { operation: ASUM axis: 1 }", [X]), abs(FLAT).sum(1)),
    (("Reduction", "reduction_param { operation: SUMSQ axis: -1 }", [X]), (X * X).sum(-1)),
    (
        ("Reduction", "reduction_param { operation: MEAN axis: 2 coeff: 2 }", [X]),
        X.mean((2, 3)) * 2,
    ),
    (("ArgMax", "", [X]), FLAT.argmax(1).reshape(2, 1, 1, 1)),
    (("ArgMax", "argmax_param { axis: 1 }", [TIED]), [[2], [3]]),
    (("ArgMax", "argmax_param { axis: 1 out_max_val: true }", [X]), X.max(1, keepdims=True)),
    (
        ("ArgMax", "argmax_param { top_k: 2 out_max_val: true }", [TIED]),
        [[[2, 1], [3, 3]], [[3, 2], [5, 5]]],
    ),
    (
        ("BatchNorm", "batch_norm_param { use_global_stats: false }", [X], [(4,), (4,), [1]]),
        CENTRED / np.sqrt((CENTRED**2).mean((0, 2, 3), keepdims=True) + 1e-5),
    ),
    (("LRN", "lrn_param { local_size: 1 k: 2 beta: 1 }", [X]), X / (2 + X * X)),
    (pool("kernel_size: 7 stride: 7 round_mode: FLOOR"), X[..., :7].max((2, 3), keepdims=True)),
    (
        pool("pool: STOCHASTIC kernel_size: 2", POSITIVE),
        windows(POSITIVE**2, 2).sum(-1) / windows(POSITIVE, 2).sum(-1),
    ),
    (pool("pool: AVE kernel_size: 11 stride: 5"), X.mean((2, 3), keepdims=True)),
    # The last window starts past the end, and is empty.
    (pool("kernel_size: 1 stride: 2", [[[[1, 2]]]]), [[[[1, np.finfo(np.float32).min]]]]),
    (
        ("SPP", "spp_param { pyramid_height: 2 }", [np.arange(12).reshape(1, 1, 3, 4)]),
        [[11, 1, 3, 9, 11]],
    ),
    (conv("kernel_size: 2", kind="Im2col"), np.moveaxis(windows(X, 2), 4, 2).reshape(2, 16, 6, 9)),
    (
        (
            "Convolution",
            "convolution_param { num_output: 3 kernel_size: [3, 4, 5] }",
            [CUBE],
            [FILTER, [0] * 3],
        ),
        np.einsum("ncdhw,ocdhw->no", CUBE, FILTER).reshape(2, 3, 1, 1, 1),
    ),
    (
        conv("num_output: 4 kernel_size: 1 axis: 2 bias_term: false", B[..., None]),
        np.einsum("nchw,oh->ncow", X, B),
    ),
    (
        (
            "InnerProduct",
            "inner_product_param { num_output: 5 transpose: true }",
            [X],
            [W.T, [1] * 5],
        ),
        FLAT @ W.T + 1,
    ),
    (
        ("Embed", "embed_param { num_output: 7 input_dim: 4 }", [[[3, 0], [1, 1]]], [B, [1] * 7]),
        B[[[3, 0], [1, 1]]] + 1,
    ),
    (("Concat", "concat_param { concat_dim: 0 }", [X, Y]), np.concatenate([X, Y])),
    (("Reshape", "reshape_param { shape { dim: 1 } axis: -1 }", [X]), X[..., None]),
    (("Permute", "permute_param { order: 2 }", [X]), X.transpose(2, 0, 1, 3)),
    (("Tile", "tile_param { axis: 2 tiles: 3 }", [X]), np.tile(X, (1, 1, 3, 1))),
    (("BatchReindex", "", [X, [1, 1, 0]]), X[[1, 1, 0]]),
    (("Filter", "", [X, [[0], [1]]]), X[1:]),
    (("Parameter", "parameter_param { shape { dim: 4 dim: 7 } }", [], [B]), B),
    # SSD drops the fraction of a size.
    (
        ("PriorBox", "prior_box_param { min_size: 4.9 img_size: 8 }", [X[:, :, :1, :1], X]),
        [[[0.25, 0.25, 0.75, 0.75], [0.1] * 4]],
    ),
]


@pytest.mark.parametrize(
    ("case", "expected"), BY_FORMULA, ids=[f"{c[0]} {c[1]}" for c, _ in BY_FORMULA]
)
def test_by_formula(case, expected):
    assert_close(outputs(*model(*case)), [np.asarray(expected, np.float32)], atol=1e-4)


def test_slices_without_points_are_equal():
    assert_close(outputs(*model("Slice", "", [X], (), "y z")), np.split(X, 2, 1))
    with pytest.raises(fs.ShapeError):
        outputs(*model("Slice", "", [X], (), "y z w"))


def test_a_convolution_shares_its_weights_between_bottoms():
    kind, section, _, blobs = conv("num_output: 2 kernel_size: 3", (2, 4, 3, 3), (2,))
    apart = [opencv_outputs(*model(kind, section, [x], blobs))[0] for x in (X, Y)]
    assert_close(outputs(*model(kind, section, [X, Y], blobs, "y z")), apart)


@pytest.mark.parametrize("has_extras", [False, True])
@pytest.mark.parametrize("kind", ["LSTM", "RNN"])
def test_recurrent(kind, has_extras):
    width, count = (12, 2) if kind == "LSTM" else (3, 1)
    x, continues, static = random(5, 2, 4), np.ones((5, 2), np.float32), random(2, 6)
    continues[2, 1] = 0
    w, b, w_static, feedback = random(width, 4), random(width), random(width, 6), random(width, 3)
    last = [] if kind == "LSTM" else [random(3, 3, seed=1), random(3, seed=1)]
    first = [random(1, 2, 3, seed=n) * has_extras for n in range(count)]
    hidden, cell, rows = first[0][0], first[-1][0], []
    for row, keep in zip(x, continues[..., None], strict=True):
        sums = row @ w.T + b + (hidden * keep) @ feedback.T + static @ w_static.T * has_extras
        if kind == "LSTM":
            i, f, o = np.split(1 / (1 + np.exp(-sums[:, :9])), 3, 1)
            cell = keep * f * cell + i * np.tanh(sums[:, 9:])
            rows.append(hidden := o * np.tanh(cell))
        else:
            hidden = np.tanh(sums)
            rows.append(np.tanh(hidden @ last[0].T + last[1]))
    expected = [np.stack(rows), hidden[None], cell[None]][: 1 + count * has_extras]
    files = model(
        kind,
        f"recurrent_param {{ num_output: 3 expose_hidden: {has_extras} }}",
        [x, continues, *[static, *first] * has_extras],
        [w, b, *[w_static] * has_extras, feedback, *last],
        " ".join("yhc"[: len(expected)]),
    )
    assert_close(outputs(*files, how=run if has_extras else evaluate), expected)


def detector(fields, classes=4, locations=1):
    prior = "prior_box_param { min_size: 16 aspect_ratio: 2 variance: [0.1, 0.1, 0.2, 0.2] }"
    (priors,) = opencv_outputs(*model("PriorBox", prior, [X, random(2, 3, 56, 64)]))
    count, priors = priors.shape[2] // 4, priors[:, : 1 if "in_target" in fields else 2]
    scores = np.random.default_rng(0).random((2, count * classes))
    section = f"detection_output_param {{ num_classes: {classes} {fields} }}"
    return model("DetectionOutput", section, [random(2, count * locations * 4) / 2, scores, priors])


@pytest.mark.parametrize(
    ("fields", "locations"),
    [
        ("code_type: CENTER_SIZE keep_top_k: 20 nms_param { nms_threshold: 0.45 top_k: 30 }", 1),
        ("code_type: CENTER_SIZE keep_top_k: 900 nms_param { nms_threshold: 0.3 } clip: true", 1),
        ("code_type: CORNER keep_top_k: 50 nms_param { nms_threshold: 0.2 top_k: 9 }", 1),
        (
            "share_location: false code_type: CORNER keep_top_k: 40 "
            "nms_param { nms_threshold: 0.4 }",
            4,
        ),
        (
            "variance_encoded_in_target: true code_type: CENTER_SIZE keep_top_k: 9 "
            "nms_param { nms_threshold: 0.4 }",
            1,
        ),
    ],
)
def test_detection_output(fields, locations):
    usual = "" if "share_location" in fields else "share_location: true"
    usual += " background_label_id: 0 confidence_threshold: 0.6"
    files = detector(f"{fields} {usual}", locations=locations)
    (expected,) = opencv_outputs(*files)
    # OpenCV has its own order, and fills up with zeros.
    rows = sorted((row for row in expected[0, 0] if row[2]), key=lambda x: (x[0], x[1], -x[2]))
    expected = np.array([[rows]])
    assert len(set(expected[0, 0, :, 0])) == 2
    assert_close(outputs(*files, how=run if "top_k: 30" in fields else evaluate), [expected])


def test_no_detection_gives_a_row_for_each_image():
    found = outputs(*detector("confidence_threshold: 2 keep_top_k: 5"), how=run)
    assert_close(found, [np.float32([[[[0] + [-1] * 6, [1] + [-1] * 6]]])])
