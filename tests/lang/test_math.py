"""The error bounds that `lang.math` states, on a million floats spread over every exponent."""

import math
import re

import numpy as np
import pytest

from firesteel import lang, ops
from tests import graphs

EXACT = {
    "exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf),
    "sin": np.sin,
    "cos": np.cos,
}
RANDOM = np.random.default_rng(0)
X = np.concatenate(
    [
        RANDOM.integers(0, 2**32, 400_000, np.uint32).view(np.float32),
        RANDOM.uniform(-10, 10, 400_000).astype(np.float32),
        RANDOM.uniform(-110, 110, 200_000).astype(np.float32),
        np.array([0.0, -0.0, 1.0, np.inf, -np.inf, np.nan, 88.72, 88.73, 1e-45], np.float32),
    ]
)


@pytest.mark.parametrize("tiles", ["x86-64-v3", "x86-64-v2"])
@pytest.mark.parametrize("name", EXACT)
def test_the_stated_bound_holds(name, tiles):
    bound = float(re.search(r"Within ([\d.]+) ULP", getattr(lang.math, name).__doc__)[1])
    (actual,) = graphs.build(graphs.trace(getattr(ops, name), ("n",)), tiles).run(X).values()
    with np.errstate(all="ignore"):
        exact = EXACT[name](X.astype(np.float64))
        rounded = exact.astype(np.float32)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(actual[exact == 0]), np.signbit(exact[exact == 0]))
    errors = np.abs(actual[finite] - exact[finite]) / np.spacing(np.abs(rounded[finite]))
    assert errors.max() <= bound


@pytest.mark.parametrize("function", [ops.erf, ops.tanh])
def test_saturation_is_exact(function):
    (y,) = graphs.build(graphs.trace(function, ("n",))).run(X).values()
    assert np.nanmax(np.abs(y)) == 1
    np.testing.assert_array_equal(y[np.abs(X) > 10], np.sign(X[np.abs(X) > 10]))
