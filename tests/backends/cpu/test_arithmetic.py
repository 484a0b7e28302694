"""Every scalar function and cast, on the awkward values of every type."""

import itertools

import numpy as np
import pytest

from firesteel import dtypes, graph, ops
from firesteel.graph.functions import FUNCTIONS
from tests import graphs

TYPES = [
    "bool",
    "int8",
    "uint8",
    "int16",
    "uint16",
    "int32",
    "uint32",
    "int64",
    "uint64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
]


def awkward(dtype):
    if dtypes.is_float(dtype):
        values = [
            0.0,
            -0.0,
            0.5,
            -1.5,
            2.5,
            1,
            -1,
            3.7,
            290,
            -70000,
            3e9,
            1e19,
            1e-7,
            1 + 2**-11 + 2**-40,
            np.inf,
            -np.inf,
            np.nan,
        ]
    else:
        values = np.array([0, 1, -1, 2, -7, 7, 31, 64, 100]).astype(dtype).tolist() + list(
            dtypes.extremes(dtype)
        )
    with np.errstate(over="ignore"):
        return np.array(values, dtype)


def assert_agree(function, inputs, tiles=None):
    traced = graphs.trace(function, *((x.dtype, ("n",)) for x in inputs))
    actual = graphs.build(traced, tiles).run(inputs).values()
    for got, wanted in zip(actual, graph.evaluate(traced, inputs), strict=True):
        if dtypes.is_float(wanted.dtype):
            tolerance = {2: 0, 4: 1e-6, 8: 1e-14}[wanted.itemsize]
            with np.errstate(invalid="ignore"):
                np.testing.assert_allclose(got.astype("d"), wanted.astype("d"), rtol=tolerance)
        else:
            np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize(
    "name", ["bool", "int8", "uint8", "int32", "uint64", "int64", "float16", "float32", "float64"]
)
def test_functions(name):
    dtype = dtypes.of(name)
    pairs = np.array(list(itertools.product(awkward(dtype), repeat=2)), dtype).T.copy()
    taken = {name: f.arity for name, f in FUNCTIONS.items() if f.takes(dtype)}
    assert_agree(
        lambda *x: [ops.apply(name, *x[:arity]) for name, arity in taken.items()], list(pairs)
    )


@pytest.mark.parametrize("name", TYPES)
def test_casts(name):
    assert_agree(lambda x: [ops.cast(x, other) for other in TYPES], [awkward(dtypes.of(name))])


@pytest.mark.parametrize("tiles", ["x86-64-v3", "x86-64-v2"])
@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_every_16_bit_float_and_the_ties_between_them(name, tiles):
    halves = np.arange(2**16, dtype=np.uint16).view(dtypes.of(name))
    assert_agree(ops.widen, [halves], tiles)
    with np.errstate(all="ignore"):
        ties = ((halves[:-1].astype("d") + halves[1:].astype("d")) / 2).astype("f")
        near = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    assert_agree(lambda x: ops.cast(x, name), [near], tiles)
