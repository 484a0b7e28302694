"""Every code of every narrow type, and every number at or beside a rounding boundary."""

import ml_dtypes
import numpy as np
import pytest

import firesteel as fs
from firesteel import errors, graph
from firesteel.ops.narrow_types import convert

EIGHT_BITS = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
FLOATS = [*EIGHT_BITS, "float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"]
INTEGERS = ["int4", "uint4", "int2", "uint2"]
POWER = "float8_e8m0fnu"


def converted(x, dtype, **options):
    with graph.building(graph.Graph([graph.Value(x.dtype, x.shape, name="x")])) as built:
        built.outputs = [convert(built.inputs[0], dtype, **options)]
    return fs.build(graph.Network(built, ["y"])).run({"x": x})["y"]


def every_code(name):
    info = ml_dtypes.iinfo if name in INTEGERS else ml_dtypes.finfo
    return np.arange(1 << info(np.dtype(name)).bits).astype(np.uint8).view(name)


def around_boundaries(name, source):
    exact = np.unique(every_code(name).astype(source))
    exact = exact[np.isfinite(exact)]
    past = 2 * exact[-1] - exact[-2]
    exact = np.concatenate([[-past], exact, [past]]).astype(source)
    points = np.concatenate([exact, (exact[1:] + exact[:-1]) / 2])
    beside = [np.nextafter(points, source(end)) for end in (-np.inf, np.inf)]
    special = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, 3e38, -3e38, 1e-40], source)
    return np.concatenate([points, *beside, special])


@pytest.mark.parametrize("name", [*FLOATS, *INTEGERS, POWER])
def test_every_code_decodes(name):
    codes = every_code(name)
    actual, expected = converted(codes, np.float32), codes.astype(np.float32)
    np.testing.assert_array_equal(actual, expected)
    assert (np.signbit(actual) == np.signbit(expected))[expected == 0].all()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("saturate", [True, False])
@pytest.mark.parametrize("name", FLOATS)
def test_floats_round_as_ml_dtypes_does(name, saturate):
    every_half = np.arange(1 << 16).astype(np.uint16).view(np.float16)
    largest = float(ml_dtypes.finfo(np.dtype(name)).max)
    x = np.concatenate([around_boundaries(name, np.float32), every_half])
    x = x if name in EIGHT_BITS else x[~np.isnan(x)]
    expected = (np.clip(x, -largest, largest) if saturate else x).astype(name)
    actual = converted(x, name, saturate=saturate)
    np.testing.assert_array_equal(actual.view(np.uint8), expected.view(np.uint8))


def test_a_float64_is_rounded_once():
    just_past_a_tie = np.array([1.0625 + 1e-12, 1.0625])
    assert converted(just_past_a_tie, "float8_e4m3fn").astype(float).tolist() == [1.125, 1.0]


@pytest.mark.parametrize("name", INTEGERS)
def test_integers_wrap_and_floats_are_truncated(name):
    limits = ml_dtypes.iinfo(np.dtype(name))
    whole = np.arange(-300, 300)
    wrapped = (whole - limits.min) % (1 << limits.bits) + limits.min
    np.testing.assert_array_equal(converted(whole, name).astype(int), wrapped)
    inside = np.arange(limits.min - 0.75, limits.max + 1, 0.25, dtype=np.float32)
    np.testing.assert_array_equal(converted(inside, name).astype(int), inside.astype(int))


@pytest.mark.parametrize(
    ("mode", "expected"),
    [("up", [1, 2, 2, 2, 0.5]), ("down", [1, 1, 1, 1, 0.25]), ("nearest", [1, 1, 2, 2, 0.25])],
)
def test_powers_of_two_round_as_asked(mode, expected):
    x = np.array([1, 1.49, 1.5, 1.99, 0.3], np.float32)
    assert converted(x, POWER, round_mode=mode).astype(float).tolist() == expected


def test_powers_of_two_out_of_range_follow_the_specification():
    x = np.array([0, 1e-42, 2.0**-127, 2.0**127, 3e38, np.inf, np.nan], np.float32)
    assert converted(x, POWER).view(np.uint8).tolist() == [0, 0, 0, 254, 254, 254, 255]
    strict = converted(x, POWER, saturate=False, round_mode="nearest")
    assert strict.view(np.uint8).tolist() == [255, 255, 0, 254, 255, 255, 255]


def test_one_narrow_type_converts_to_another():
    codes = every_code("int4")
    np.testing.assert_array_equal(converted(codes, "float8_e4m3fn").astype(int), codes.astype(int))


def test_an_unknown_rounding_mode_is_refused():
    with pytest.raises(errors.ModelError, match="sideways"):
        converted(np.ones(2, np.float32), POWER, round_mode="sideways")
