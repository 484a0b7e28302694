"""Every scalar function and cast, on the awkward values of every type."""

import itertools
import math

import numpy as np
import pytest

from firesteel import dtypes, graph, ops
from firesteel.graph.functions import FUNCTIONS
from tests import graphs
from tests.backends.cpu.test_arithmetic import TYPES, awkward
from tests.cuda import engines


def assert_agree(function, inputs, half_ulps=0):
    traced = graphs.trace(function, *((x.dtype, ("n",)) for x in inputs))
    actual = engines.build(traced).run(inputs).values()
    for n, (got, wanted) in enumerate(zip(actual, graph.evaluate(traced, inputs), strict=True)):
        which = str(traced.outputs[n].primitive)
        if not dtypes.is_float(wanted.dtype):
            np.testing.assert_array_equal(got, wanted, which)
            continue
        half = half_ulps * 2.0 ** (-10 if wanted.dtype == np.float16 else -7)
        tolerance = {2: half, 4: 1e-6, 8: 1e-14}[wanted.itemsize]
        with np.errstate(invalid="ignore"):
            got, wanted = got.astype("d"), wanted.astype("d")
            floor = 1e-6 * (half > 0 and tolerance == half)
            np.testing.assert_allclose(got, wanted, tolerance, floor, err_msg=which)
        if "'neg'" in which:
            assert (np.signbit(got) == np.signbit(wanted))[wanted == 0].all()


@pytest.mark.parametrize("name", TYPES)
def test_functions(gpu, name):
    dtype = dtypes.of(name)
    pairs = np.array(list(itertools.product(awkward(dtype), repeat=2)), dtype).T.copy()
    taken = {name: f.arity for name, f in FUNCTIONS.items() if f.takes(dtype)}
    assert_agree(
        lambda *x: [ops.apply(name, *x[:arity]) for name, arity in taken.items()], list(pairs), 1
    )


@pytest.mark.parametrize("name", TYPES)
def test_casts(gpu, name):
    assert_agree(lambda x: [ops.cast(x, other) for other in TYPES], [awkward(dtypes.of(name))])


@pytest.mark.parametrize("name", ["int8", "uint8"])
def test_floats_that_are_clipped_to_bytes(gpu, name):
    def function(x):
        clipped = ops.clip(x, *dtypes.extremes(dtypes.of(name)))
        forms = clipped, ops.rint(clipped), ops.clip(x, 1, 100)
        scalar = ops.clip(x[-1], *dtypes.extremes(dtypes.of(name)))
        return [ops.cast(ops.cast(y, "int32"), name) for y in (*forms, scalar)]

    quarters = np.arange(-1100, 1100, dtype=np.float32)[::-1] / 4
    assert_agree(function, [np.concatenate([awkward(dtypes.FLOAT32), quarters, np.float32([7.5])])])


def test_float32_keeps_subnormals_and_rounds_each_product(gpu):
    tiny, near = np.float32([1e-40, 3e-39]), np.float32([1 + 2**-12, 1 - 2**-13])
    assert_agree(lambda x: [ops.sqrt(x), ops.log(x), x / 3, ops.floor(-x)], [tiny])
    assert_agree(lambda x, y: x * x + y, [near, -(near * near)])


def test_a_quotient_that_is_rounded_down_is_exact_in_a_16_bit_kernel(gpu):
    multiples = np.arange(1, 1000, dtype=np.float32)
    for divisor in (41, 47):
        assert_agree(lambda x: ops.cast(ops.floor(x / divisor), "float16"), [multiples * divisor])  # noqa: B023


def test_the_rough_erf_is_within_a_millionth(gpu):
    x = np.linspace(-6, 6, 4001, dtype=np.float32)
    exact = np.float32([math.erf(v) for v in x])
    traced = graphs.trace(lambda x, y: ops.cast(ops.erf(x) - y, "bfloat16"), ("n",), ("n",))
    error = engines.build(traced).run([x, exact])["y0"].astype("f")
    assert 0 < np.abs(error).max() < 1e-6
