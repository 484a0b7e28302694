import numpy as np
import pytest

from firesteel import errors, graph
from firesteel.importers.onnx import read
from tests.onnx_models import evaluate, one_node, parse, run

COUNT = 40_000
# Six standard errors of a mean, for a variance of 1.
MARGIN = 6 / COUNT**0.5


@pytest.mark.parametrize("dtype", [1, 10, 11])
def test_uniform(dtype):
    (y,) = run(*one_node("RandomUniform", {}, shape=[COUNT], dtype=dtype, seed=1.0))
    assert y.min() >= 0 and y.max() < 1
    shares = np.histogram(y.astype(float), 8, (0, 1))[0] / COUNT
    np.testing.assert_allclose(shares, 1 / 8, atol=MARGIN / 3)
    assert abs(np.corrcoef(y[1:], y[:-1])[0, 1]) < MARGIN


def test_normal():
    inputs = {"x": np.zeros((COUNT // 8, 8), np.float32)}
    (y,) = run(*one_node("RandomNormalLike", inputs, free=["x"], mean=3.0, scale=2.0, seed=1.0))
    z = (y - 3) / 2
    np.testing.assert_allclose([z.mean(), z.std(), (z < 1).mean()], [0, 1, 0.8413], atol=MARGIN)


def test_bernoulli():
    chances = np.float32([0, 0.3, 1])
    (y,) = run(*one_node("Bernoulli", {"p": np.tile(chances, (COUNT, 1))}, dtype=9, seed=1.0))
    assert y.mean(0)[[0, 2]].tolist() == [0, 1]
    np.testing.assert_allclose(y.mean(0), chances, atol=MARGIN / 2)


def test_multinomial():
    logits = np.float32([[1000, -np.inf, 1000 + np.log(3), -np.inf]])
    (y,) = run(*one_node("Multinomial", {"x": logits}, sample_size=COUNT, seed=1.0))
    assert y.dtype == np.int32 and set(y[0]) == {0, 2}
    assert abs((y == 2).mean() - 0.75) < MARGIN / 2


def test_only_a_node_without_a_seed_differs_between_runs():
    model = parse("""g () => (a, b) {
        a = RandomUniform<shape = [8]>()
        b = RandomUniform<shape = [8], seed = 4.0>()
    }""")
    first, second = (graph.evaluate(read(model).graph, [], seed) for seed in (1, 2))
    assert (first[0] != second[0]).all() and (first[1] == second[1]).all()


@pytest.mark.parametrize("seed", ["", ", seed = 4.0"])
def test_each_node_and_each_trip_draws_new_numbers(seed):
    model = parse(f"""g (int64 n) => (a, b, c) {{
        a = RandomUniform<shape = [4]{seed}>()
        b = RandomUniform<shape = [4]{seed}>()
        c = Loop<body = body (int64 i, bool go) => (bool more, float[4] y) {{
            more = Identity(go)
            y = RandomUniform<shape = [4]{seed}>()
        }}>(n, "")
    }}""")
    outputs = (run if seed else evaluate)(model, {"n": np.int64(3)})
    assert len(np.unique(np.concatenate(outputs, None))) == 20


def test_integers_cannot_be_drawn_from_a_normal_distribution():
    with pytest.raises(errors.ModelError, match="floats"):
        read(one_node("RandomNormal", {}, shape=[2], dtype=7)[0])
