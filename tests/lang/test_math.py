"""The error bounds that `lang.math` states, on a million floats spread over every exponent."""

import math
import re
from unittest import mock

import numpy as np
import pytest

import firesteel as fs
from firesteel import lang, ops
from tests import graphs

EXACT = {
    "exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf),
    "sin": np.sin,
    "cos": np.cos,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
}
RANDOM = np.random.default_rng(0)
X = np.concatenate(
    [
        RANDOM.integers(0, 2**32, 400_000, np.uint32).view(np.float32),
        RANDOM.uniform(-10, 10, 400_000).astype(np.float32),
        RANDOM.uniform(-87, 87, 50_000).astype(np.float32),
        RANDOM.uniform(-110, 110, 200_000).astype(np.float32),
        np.array([0.0, -0.0, 1.0, np.inf, -np.inf, np.nan, 88.72, 88.73, 1e-45], np.float32),
    ]
)


def assert_within_bound(name, actual, exact):
    bound = float(re.search(r"Within ([\d.]+) ULP", getattr(lang.math, name).__doc__)[1])
    rounded = exact.astype(actual.dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(actual[exact == 0]), np.signbit(exact[exact == 0]))
    errors = np.abs(actual[finite] - exact[finite]) / np.spacing(np.abs(rounded[finite]))
    assert errors.max() <= bound


@pytest.mark.parametrize("tiles", ["x86-64-v3", "x86-64-v2"])
@pytest.mark.parametrize("name", EXACT)
def test_the_stated_bound_holds(name, tiles):
    engine = graphs.build(graphs.trace(lambda x: ops.apply(name, x), ("n",)), tiles)
    with np.errstate(all="ignore"):
        assert_within_bound(name, engine.run(X)["y0"], EXACT[name](X.astype(np.float64)))


@pytest.mark.parametrize("tiles", ["x86-64-v3", "x86-64-v2"])
def test_the_bound_of_powers_holds(tiles):
    special = np.float32([0, -0.0, 1, -1, 2, -3, 0.5, np.inf, -np.inf, np.nan, 1e-45, 3e38])
    near_one = 1 + RANDOM.uniform(-1e-3, 1e-3, 100_000).astype(np.float32)
    x = np.concatenate([abs(X), near_one, special.repeat(len(special))])
    some = RANDOM.standard_normal(len(X)) * 10 ** RANDOM.uniform(-2, 2, len(X))
    y = np.concatenate([some, RANDOM.uniform(-1e5, 1e5, 100_000), np.tile(special, len(special))])
    y = y.astype(np.float32)
    engine = graphs.build(graphs.trace(ops.power, ("n",), ("n",)), tiles)
    with np.errstate(all="ignore"):
        assert_within_bound("pow", engine.run([x, y])["y0"], x.astype(float) ** y.astype(float))


@pytest.mark.parametrize("tiles", ["x86-64-v3", "x86-64-v2"])
@pytest.mark.parametrize("name", ["exp", "tanh"])
def test_the_bound_holds_in_float64(name, tiles):
    any_bits = RANDOM.integers(0, 2**64, 100_000, np.uint64).view(float)
    spread = [RANDOM.uniform(-limit, limit, 100_000) for limit in (1, 20, 700, 760)]
    x = np.concatenate([any_bits, *spread, X[-9:], [709.78, 709.79, -745.13, -745.14]])
    engine = graphs.build(graphs.trace(lambda x: ops.apply(name, x), ("float64", ("n",))), tiles)
    with np.errstate(all="ignore"):
        assert_within_bound(name, engine.run(x)["y0"], EXACT[name](x.astype(np.longdouble)))


@pytest.mark.parametrize("tiles", ["x86-64-v3", "x86-64-v2"])
@pytest.mark.parametrize(("dtype", "lowest"), [("float32", -110), ("float64", -760)])
def test_the_exponential_of_a_softmax_keeps_the_bound(dtype, lowest, tiles):
    traced = graphs.trace(lambda x: ops.exp(x - ops.reduce_max(x, 1, True)), (dtype, ("m", 1000)))
    x = RANDOM.uniform(lowest, 0, (200, 1000)).astype(dtype)
    x[:, :4] = 0, -np.inf, -1e4, np.finfo(dtype).min
    (y,) = graphs.build(traced, tiles).run(x).values()
    assert_within_bound("exp_nonpositive", y, np.exp(x.astype(np.longdouble)))


@pytest.mark.parametrize("tiles", ["x86-64-v3", "x86-64-v2"])
def test_the_bound_of_the_sigmoid_holds(tiles):
    (y,) = graphs.build(graphs.trace(ops.sigmoid, ("n",)), tiles).run(X).values()
    with np.errstate(all="ignore"):
        exact = 1 / (1 + np.exp(-X.astype(float)))
    is_flushed = (X < -88) & (y == 0)
    assert_within_bound("sigmoid", y[~is_flushed], exact[~is_flushed])
    assert (y[X > 17.5] == 1).all()


@pytest.mark.parametrize("tiles", ["x86-64-v3", "x86-64-v2"])
def test_the_bound_of_gelu_holds(tiles):
    (y,) = graphs.build(graphs.trace(ops.gelu, ("n",)), tiles).run(X).values()
    with np.errstate(all="ignore"):
        exact = X.astype(float) / 2 * (1 + EXACT["erf"](X.astype(float) / math.sqrt(2)))
    finite = np.isfinite(X)
    np.testing.assert_array_equal(y[~finite], exact[~finite])
    assert (np.abs(y[finite] - exact[finite]) <= 2 * np.spacing(np.abs(X[finite]))).all()
    np.testing.assert_array_equal(y[finite & (abs(X) > 6)], X[finite & (abs(X) > 6)].clip(0))


@pytest.mark.parametrize(
    ("body", "is_gelu"),
    [
        (lambda x: x * (ops.erf(x / 1.4142135381698608) + 1) * 0.5, True),
        (lambda x: x * (0.5 * (1 + ops.erf(math.sqrt(0.5) * x))), True),
        (lambda x: x * 0.5 * (1 + ops.erf(x / 1.414)), False),
        (lambda x: x * 0.5 * (1 + ops.erf(math.sqrt(2) / x)), False),
        (lambda x: abs(x) * 0.5 * (1 + ops.erf(x / math.sqrt(2))), False),
    ],
)
def test_gelu_is_found_in_any_order_but_not_in_look_alikes(body, is_gelu):
    with mock.patch.object(lang.math, "gelu", wraps=lang.math.gelu) as gelu:
        graphs.check(body, graphs.random(100))
    assert gelu.called == is_gelu


@pytest.mark.parametrize("tiles", ["x86-64-v3", "x86-64-v2"])
def test_a_remainder_is_exact(tiles):
    with np.errstate(all="ignore"):
        y = np.concatenate([X[::-1], (X / np.linspace(1, 2**29, len(X)).round()).astype("f")])
        x = np.tile(X, 2)
        engine = graphs.build(graphs.trace(ops.fmod, ("n",), ("n",)), tiles)
        np.testing.assert_array_equal(engine.run([x, y])["y0"], np.fmod(x, y))


@pytest.mark.parametrize("function", [ops.erf, ops.tanh])
def test_saturation_is_exact(function):
    (y,) = graphs.build(graphs.trace(function, ("n",))).run(X).values()
    assert np.nanmax(np.abs(y)) == 1
    np.testing.assert_array_equal(y[np.abs(X) > 10], np.sign(X[np.abs(X) > 10]))


@pytest.mark.parametrize(
    ("name", "dtype"), [("sigmoid", "float64"), ("erf", "float64"), ("exp", "int32")]
)
def test_another_type_is_refused(name, dtype):
    with pytest.raises(fs.KernelError, match=f"{name} takes float32.*, not {dtype}"):
        getattr(lang.math, name)(lang.number(1, dtype))
