"""Other forms of the faults in `models/`, checked against ONNX Runtime with its optimizer off."""

import numpy as np
import pytest

from tests.onnx_models import assert_close, compare, one_node, parse, random, run

X = random(3, 19)
IMAGE = random(2, 4, 7, 6)
SPECIAL = np.resize(np.float32([np.nan, np.inf, -np.inf, 0, -0.0, 90, -110, 1e-3]), (3, 19))
INTEGERS = np.int32([[-9, -8, -1, 0, 7, 8, 2**31 - 1, -(2**31) + 1]])
WEIGHTS = {
    "filters": random(4, 4, 3, 3),
    "depthwise": random(4, 1, 3, 3),
    "channel": random(4),
    "positive": 1 + random(4, seed=1) ** 2,
    "square": random(19, 19),
    "row": random(19),
    "border": np.int64([0, 0, 1, 1, 0, 0, 1, 1]),
    "one": np.float32(1),
    "zero": np.float32(0),
    "two": np.float32(2),
    "axis0": np.int64([0]),
    "axis1": np.int64([1]),
    "four": np.int32(4),
    "minus_four": np.int32(-4),
}

# The input, and the nodes that lead from `x` to `y`.
SIBLINGS = {
    "softmax_over_columns_is_not_attention": (
        X,
        "t = Transpose (x) s = MatMul (x, t) p = Softmax <axis = 0> (s) y = MatMul (p, x)",
    ),
    "attention_weights_are_read_twice": (
        X,
        """t = Transpose (x) s = MatMul (x, t) p = Softmax (s) o = MatMul (p, x)
        y = Concat <axis = 1> (o, p)""",
    ),
    "average_counts_explicit_padding": (
        IMAGE,
        "p = Pad (x, border) y = AveragePool <kernel_shape = [3, 3], pads = [1, 0, 1, 0]> (p)",
    ),
    "average_counts_padding_but_not_overhang": (
        IMAGE,
        """y = AveragePool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1],
        ceil_mode = 1, count_include_pad = 1> (x)""",
    ),
    "padding_of_ones_before_conv": (IMAGE, "p = Pad (x, border, one) y = Conv (p, filters)"),
    "reflection_before_conv": (
        IMAGE,
        'p = Pad <mode = "reflect"> (x, border) y = Conv (p, filters)',
    ),
    "batch_norm_before_padded_conv": (
        IMAGE,
        """n = BatchNormalization (x, channel, channel, channel, positive)
        y = Conv <pads = [1, 1, 1, 1]> (n, filters)""",
    ),
    "conv_is_read_beside_its_batch_norm": (
        IMAGE,
        """c = Conv <group = 4> (x, depthwise)
        n = BatchNormalization (c, channel, channel, channel, positive) y = Mul (c, n)""",
    ),
    "scale_runs_along_width_not_channels": (
        IMAGE,
        "c = Conv (x, filters) s = Mul (c, channel) y = Add (s, channel)",
    ),
    "activation_comes_before_residual": (
        IMAGE,
        "c = Conv <pads = [1, 1, 1, 1]> (x, filters) r = Relu (c) y = Sub (x, r)",
    ),
    "weight_is_used_both_ways": (
        X,
        "a = MatMul (x, square) y = Gemm <transB = 1, alpha = 0.5, beta = 2.0> (a, square, row)",
    ),
    "transposes_do_not_cancel": (
        random(3, 3, 3),
        "a = Transpose <perm = [1, 2, 0]> (x) y = Transpose <perm = [1, 2, 0]> (a)",
    ),
    "row_mean_of_another_axis": (
        random(19, 19),
        """m = ReduceMean (x, axis0) c = Sub (x, m) q = Mul (c, c) v = ReduceMean (q, axis1)
        s = Sqrt (v) y = Div (c, s)""",
    ),
    "times_zero_is_not_zero": (SPECIAL, "y = Mul (x, zero)"),
    "minus_itself_is_not_zero": (SPECIAL, "y = Sub (x, x)"),
    "over_itself_is_not_one": (SPECIAL, "y = Div (x, x)"),
    "not_less_is_not_at_least": (SPECIAL, "a = Less (x, zero) y = Not (a)"),
    "root_of_square_is_not_identity": (X, "a = Pow (x, two) y = Sqrt (a)"),
    "sigmoid_of_extremes": (SPECIAL, "y = Sigmoid (x)"),
    "elu_of_extremes": (SPECIAL[:, 1:7], "y = Elu (x)"),
    "clip_with_crossed_bounds": (X, "y = Clip (x, one, zero)"),
    "two_clips_with_no_overlap": (X, "a = Clip (x, one, two) y = Min (a, zero)"),
    "integer_divide_then_multiply": (INTEGERS, "a = Div (x, four) y = Mul (a, four)"),
    "integer_negative_divisor": (
        INTEGERS,
        "a = Div (x, minus_four) b = Mod (x, minus_four) y = Concat <axis = 0> (a, b)",
    ),
    "integers_through_float": (INTEGERS // 2, "a = Cast <to = 1> (x) y = Cast <to = 6> (a)"),
    "integers_through_int8": (INTEGERS, "a = Cast <to = 3> (x) y = Cast <to = 6> (a)"),
    "last_of_tied_minima": (np.round(X), "y = ArgMin <axis = 1, select_last_index = 1> (x)"),
    "first_of_tied_pool_maxima": (np.round(IMAGE), "v, y = MaxPool <kernel_shape = [3, 2]> (x)"),
    "softmax_of_no_rows": (X[:0], "y = Softmax (x)"),
    "product_of_no_elements": (X[:0], "y = ReduceProd (x, axis0)"),
    "conv_of_no_samples": (IMAGE[:0], "y = Conv (x, filters, channel)"),
}


@pytest.mark.parametrize("name", SIBLINGS)
def test_sibling(name):
    x, nodes = SIBLINGS[name]
    sizes = ", ".join(["n", *map(str, x.shape[1:])])
    kind = "float" if x.dtype == np.float32 else x.dtype.name
    words = nodes.replace(",", " ").replace("(", " ").replace(")", " ").split()
    used = {key: data for key, data in WEIGHTS.items() if key in words}
    model = parse(f"g ({kind}[{sizes}] x) => (y) {{ {nodes} }}", **used)
    compare(model, {"x": x}, atol=1e-4)


def test_instance_norm_with_a_large_mean():
    """ONNX Runtime loses digits here, so the check is that a shift changes nothing."""
    x = np.round(random(2, 4, 8, 8) * 4)
    inputs = {"x": x, "scale": WEIGHTS["positive"], "bias": WEIGHTS["channel"]}
    model, _ = one_node("InstanceNormalization", inputs, free=["x"])
    assert_close(run(model, {**inputs, "x": x + 4096}), compare(model, inputs))
