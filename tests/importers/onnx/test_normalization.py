import numpy as np
import pytest

import firesteel as fs
from firesteel import symbolic
from firesteel.graph.primitives import View
from firesteel.importers.onnx import read
from tests.onnx_models import assert_close, compare, evaluate, one_node, parse, random, run

X = random(2, 6, 3, 5)
AFFINE = {"scale": random(6), "bias": random(6, seed=1)}
STATISTICS = {"mean": random(6, seed=2), "variance": 1 + random(6) ** 2}


@pytest.mark.parametrize(
    ("operator", "parameters", "attributes"),
    [
        ("BatchNormalization", AFFINE | STATISTICS, {"opset": 7}),
        ("BatchNormalization", AFFINE | STATISTICS, {"training_mode": 1, "outputs": 3}),
        ("InstanceNormalization", AFFINE, {}),
        ("GroupNormalization", AFFINE, {"num_groups": 2}),
        ("LayerNormalization", {"scale": random(3, 5)}, {"axis": -2, "outputs": 3}),
        ("LRN", {}, {"size": 3, "alpha": 0.5}),
        ("LRN", {}, {"size": 5, "alpha": 0.5, "beta": 0.6}),
        ("LpNormalization", {}, {"axis": 1, "p": 1}),
        ("MeanVarianceNormalization", {}, {"opset": 8, "across_channels": 1}),
    ],
)
def test_free_sizes(operator, parameters, attributes):
    compare(*one_node(operator, {"x": X, **parameters}, free=["x"], **attributes))


def test_batch_norm_with_statistics_for_each_position():
    scale, bias, mean = (random(6, 3, 5, seed=n) for n in range(3))
    inputs = {"x": X, "scale": scale, "bias": bias, "mean": mean, "variance": 1 + mean**2}
    compare(*one_node("BatchNormalization", inputs, spatial=0, opset=7))


def test_group_norm_scales_whole_groups_before_opset_21():
    scale, bias = random(2), random(2, seed=1)
    old = one_node("GroupNormalization", {"x": X, "s": scale, "b": bias}, num_groups=2, opset=18)
    spread = {"x": X, "s": scale.repeat(3), "b": bias.repeat(3)}
    assert_close(evaluate(*old), evaluate(*one_node("GroupNormalization", spread, num_groups=2)))


@pytest.mark.parametrize("operator", ["LayerNormalization", "RMSNormalization"])
def test_squares_of_halves_do_not_overflow(operator):
    inputs = {"x": np.float16([[-3000, 3000]]), "scale": np.float16([1, 2])}
    assert_close(run(*one_node(operator, inputs, opset=23)), [np.float16([[-1, 2]])])


def test_scale_of_the_wrong_length():
    with pytest.raises(fs.ShapeError, match="LayerNormalization"):
        evaluate(*one_node("LayerNormalization", {"x": X, "scale": random(4)}))


def exported_group_norm(groups, kind="float"):
    """As PyTorch spells it, after a convolution that shortens both free sides."""
    text = f"""g ({kind}[n, 3, h, w] x) => ({kind}[n, 12, a, b] y) {{
        c = Conv(x, filters)
        rows = Reshape(c, by_group)
        normal = InstanceNormalization(rows, scale, bias)
        shape = Shape(c)
        y = Reshape(normal, shape)
    }}"""
    weights = {"filters": random(12, 3, 3, 2), "scale": random(groups), "bias": -random(groups)}
    weights = {
        name: x.astype("float32" if kind == "float" else kind) for name, x in weights.items()
    }
    return parse(text, by_group=np.int64([0, groups, -1]), **weights)


@pytest.mark.parametrize("groups", [1, 3, 12, 8])
def test_a_group_norm_spelled_as_an_instance_norm(groups):
    compare(exported_group_norm(groups), {"x": random(2, 3, 6, 8) + 3})


def test_a_group_norm_of_halves():
    compare(
        exported_group_norm(3, "float16"), {"x": random(2, 3, 6, 8, dtype="float16")}, atol=4e-3
    )


@pytest.mark.parametrize("groups", [1, 3])
def test_a_group_norm_keeps_the_channels_last_and_a_nan_in_its_sample(groups):
    model, x = exported_group_norm(groups), random(2, 3, 6, 8)
    views = (node.primitive for node in read(model).graph.nodes if isinstance(node.primitive, View))
    assert not symbolic.calls(dim for view in views if len(view.index) == 4 for dim in view.index)
    x[0, 0, 0, 0] = np.nan
    (y,) = run(model, {"x": x})
    assert np.isnan(y[0]).all() and np.isfinite(y[1]).all()
