"""A result that would be stored lane by lane is stored in its own layout, and then turned."""

import numpy as np
import pytest

from firesteel import ops
from firesteel.ops import Window
from firesteel.schedule import schedule
from tests import graphs
from tests.graphs import random


def features(x, filters):
    y = ops.conv(x, ops.constant(random(filters, 3, 1, 1)), [Window(1)] * 2)
    return ops.relu(y + ops.constant(random(filters, 1, 1)))


@pytest.mark.parametrize("tiles", graphs.TILE_TABLES)
@pytest.mark.parametrize("filters", [9, 16, 21, 70])
def test_many_channels_leave_through_a_copy(filters, tiles):
    traced = graphs.trace(lambda x: features(x, filters), ("n", 3, "h", "w"))
    engine = graphs.build(traced, tiles)
    assert graphs.kinds(engine) == ["thinconv", "copy"]
    for n, h, w in (0, 2, 2), (1, 1, 1), (2, 3, 5), (1, 16, 16), (2, 23, 25):
        graphs.agree(traced, engine, random(n, 3, h, w))


@pytest.mark.parametrize(("filters", "side"), [(2, 20), (32, 1)])
def test_few_channels_or_few_pixels_need_no_copy(filters, side):
    engine = graphs.check(lambda x: features(x, filters), random(2, 3, side, side))
    assert "copy" not in graphs.kinds(engine)


def test_a_pool_leaves_through_a_copy_too():
    def body(x):
        return ops.reduce_max(ops.windows(features(x, 32), [Window(2)] * 2), (-2, -1))

    assert graphs.kinds(graphs.check(body, random(1, 3, 20, 19))) == ["thinconv", "reduce", "copy"]


def test_each_part_of_a_concatenation_is_copied_to_its_place():
    def body(x):
        return ops.concat([features(x, 20), x, features(x, 17)], 1)

    assert graphs.kinds(graphs.check(body, random(2, 3, 9, 8))).count("copy") == 3


def test_the_copy_is_of_the_narrow_result():
    def body(x):
        return ops.cast(features(x, 40) > 1, np.uint8)

    assert graphs.kinds(graphs.check(body, random(1, 3, 12, 11))) == ["thinconv", "copy"]


def test_a_device_that_turns_no_squares_gets_no_copy():
    traced = graphs.trace(lambda x: features(x, 32), (1, 3, 20, 20))
    last = [list(schedule(traced, 8, square=n).launches)[-1].kernel.name for n in (0, 8)]
    assert last == ["conv", "copy"]
