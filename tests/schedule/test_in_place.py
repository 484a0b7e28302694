"""Outputs that update the memory of an input."""

import numpy as np
import pytest

import firesteel as fs
from firesteel.ops import indexing
from tests import graphs

PLACES, NEW = np.int64([4, 1]), np.float32([-1, -2])


def put(x, places, new):
    return indexing.scatter(x, new, indexing.checked_index(places, x.shape[0]))


def engine_of(function, *more):
    traced = graphs.trace(function, ("n",), ("int64", (2,)), (2,), *more)
    return traced, graphs.build(traced)


def agrees_in_place(function):
    """Check it with fresh outputs and with the first in the input's memory. Returns the updates."""
    traced, engine = engine_of(function)
    x = np.arange(6, dtype=np.float32)
    expected = graphs.agree(traced, engine, x, PLACES, NEW)
    found = engine.run([x, PLACES, NEW], out={"y0": x})
    assert found["y0"] is x
    for got, wanted in zip(found.values(), expected, strict=True):
        np.testing.assert_array_equal(got, wanted)
    return engine.program.updates


@pytest.fixture(scope="module")
def engine():
    return engine_of(put)[1]


def copies(engine, *arguments, **keywords):
    with fs.Profiler() as profiler:
        engine.run(*arguments, **keywords)
    launches = zip(engine.program.launches, profiler.launch_seconds(engine.program), strict=True)
    return sum(seconds > 0 for launch, seconds in launches if launch.kind == "copy")


def test_the_same_memory_is_not_copied(engine):
    x = np.arange(6, dtype=np.float32)
    assert copies(engine, [x, PLACES, NEW]) == 1
    assert x.tolist() == [0, 1, 2, 3, 4, 5]
    assert copies(engine, [x, PLACES, NEW], out={"y0": x[:]}) == 0
    assert x.tolist() == [0, -2, 2, 3, -1, 5]
    buffer = fs.Buffer.from_array(x)
    assert copies(engine, [buffer, PLACES, NEW * 2], out={"y0": buffer}) == 0
    assert buffer.numpy().tolist() == [0, -4, 2, 3, -2, 5]


def test_memory_that_overlaps_in_any_other_way_is_safe(engine):
    memory = np.arange(7, dtype=np.float32)
    engine.run([memory[:6], PLACES, NEW], out={"y0": memory[1:]})
    assert memory.tolist() == [0, 0, -2, 2, 3, -1, 5]
    x = np.arange(6, dtype=np.float32)
    engine.run([x, np.int64([1, 0]), x[:2]], out={"y0": x})
    assert x.tolist() == [1, 0, 2, 3, 4, 5]
    x = np.arange(6, dtype=np.float32)
    engine.run([x, PLACES, NEW], out={"y0": x[::-1]})
    assert x.tolist() == [5, -1, 3, 2, -2, 0]


def test_a_chain_of_updates_with_readers_between():
    def twice(x, places, new):
        first = put(x, places, new)
        return put(first, places - 1, new + fs.ops.reduce_sum(first * first))

    assert agrees_in_place(twice) == ((0, 0),)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, places, new: (y := put(x, places, new), y - x),
        lambda x, places, new: put(x, places, indexing.take(x, places[::-1])),
        lambda x, places, new: (z := put(y := put(x, places, new), places, -new), x + y + z),
    ],
)
def test_old_contents_that_are_still_needed_are_kept(function):
    assert agrees_in_place(function) == ()


def test_two_outputs_cannot_both_take_one_input():
    def both(x, places, new):
        return put(x, places, new), put(x, places, -new)

    assert len(agrees_in_place(both)) == 1


def test_a_temporary_is_scattered_into_where_it_lies():
    traced, engine = engine_of(lambda x, places, new: put(x * 2, places, new) + 1)
    graphs.agree(traced, engine, np.arange(6, dtype=np.float32), PLACES, NEW)
    assert "copy" not in graphs.kinds(engine)


def refuses_and_writes_nothing(build, device, width):
    def function(x, places, new, divisors):
        return indexing.scatter(x, new / divisors, *indexing.along_axis(x, places, 0))

    x, shape = np.arange(6 * width).reshape(6, width), (2, width)
    engine = build(graphs.trace(function, ("int64", x.shape), *[("int64", shape)] * 3))
    assert engine.program.updates == ((0, 0),)
    held, ones = fs.Buffer.from_array(x, device), np.ones(shape, np.int64)
    for places, divisors in ([[4], [6]], 1), ([[4], [1]], 0), ([[-7], [1]], 1):
        with pytest.raises(fs.DataError):
            engine.run([held, places * ones, -ones, divisors * ones], out={"y0": held})
        np.testing.assert_array_equal(held.numpy(), x)
    engine.run([held, [[4], [1]] * ones, -ones, ones], out={"y0": held})
    x[[4, 1]] = -1
    np.testing.assert_array_equal(held.numpy(), x)


def test_a_refused_update_writes_nothing():
    refuses_and_writes_nothing(graphs.build, "cpu", 3)
