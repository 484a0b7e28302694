"""What becomes one kernel, what is stored, and how much memory that takes."""

import numpy as np
import pytest

import firesteel as fs
from firesteel import ops, symbolic
from firesteel.ops import Window
from firesteel.schedule import schedule
from tests import graphs


def kernels(function, *inputs):
    return graphs.kinds(graphs.check(function, *inputs))


def weight(*shape):
    return ops.constant(graphs.random(*shape) / np.float32(np.sqrt(np.prod(shape) / shape[0])))


def gelu(x):
    return x * (ops.erf(x / 2**0.5) + 1) * 0.5


def test_views_and_pads_fold_into_their_reader():
    def body(x):
        return ops.exp(ops.pad(ops.transpose(x)[1::2], (1, 0), (2, 3))) + 1

    assert kernels(body, graphs.random(20, 9)) == ["map"]


@pytest.mark.parametrize(
    "function",
    [
        ops.softmax,
        ops.log_softmax,
        lambda x: ops.standardize(gelu(x) + x, -1, 1e-5) * 2,
        lambda x: x / ops.sqrt(ops.mean(x * x, -1, keepdims=True) + 1e-6),
        lambda x: ops.standardize(x, (1, 2), 1e-5),
        lambda x: ops.softmax(x, 1),
        lambda x: ops.arg_extreme("max", x, -1),
    ],
)
def test_reductions_over_one_row_are_one_kernel(function):
    assert kernels(function, graphs.random(3, 5, 77)) == ["reduce"]


def test_a_value_that_is_broadcast_is_computed_once():
    assert (
        kernels(lambda x, y: x * ops.exp(y), graphs.random(64, 64), graphs.random(64))
        == ["map"] * 2
    )


def test_bias_activation_residual_and_layout_are_the_products_epilogue():
    def body(x):
        y = gelu(x @ weight(32, 32) + weight(32)) + x
        return ops.transpose(ops.reshape(y, (2, 7, 2, 16)), (0, 2, 1, 3))

    assert kernels(body, graphs.random(2, 7, 32)) == ["packedmatmul"]


def test_an_epilogue_may_look_its_own_sums_up_in_a_table():
    def body(x):
        sums = x @ ops.constant(np.ones((3, 19), np.int64))
        return ops.take(weight(50), sums)

    assert kernels(body, np.arange(12).reshape(4, 3)) == ["packedmatmul"]


def test_channels_stay_last_between_convolutions():
    def body(x):
        a = ops.relu(ops.conv(x, weight(16, 16, 3, 3), [Window(3, 2, 1, 1, 1)] * 2))
        b = ops.reduce_max(ops.windows(a, [Window(3, 1, 1, 1, 1)] * 2, -np.inf), (-2, -1))
        c = ops.conv(a, weight(16, 16, 1, 1), [Window(1)] * 2)
        return ops.conv(ops.concat([b, c], 1), weight(16, 32, 1, 1), [Window(1)] * 2)

    # Only the input and the output are copied. The concatenation's parts are computed in place.
    expected = ["copy", "packedconv", "reduce", "thinconv", "thinconv", "copy"]
    assert kernels(body, graphs.random(1, 16, 9, 9)) == expected


def test_outputs_that_are_inputs_constants_or_each_other_get_their_own_memory():
    def body(x):
        y = x + 1
        return x, y, y, ops.constant(np.arange(3)), y * 2

    graphs.check(body, graphs.random(5))


def test_equal_layers_share_one_kernel_and_two_slots_of_the_arena():
    def body(x):
        for _ in range(12):
            x = ops.tanh(x @ weight(64, 64))
        return x

    traced = graphs.trace(body, ("n", 64))
    engine = graphs.build(traced)
    assert (len(engine.program.launches), len(engine.program.kernels)) == (12, 1)
    assert engine.workspace_size([(100, 64)]) == 2 * 100 * 64 * 4
    for rows in (0, 1, 100):
        graphs.agree(traced, engine, graphs.random(rows, 64), tolerance=1e-4)


def test_a_long_chain_builds():
    def body(x):
        for n in range(1500):
            x = x + n % 3 - 1
        return x

    graphs.check(body, np.arange(5, dtype=np.float32))


def test_a_broadcast_of_unrelated_sizes_is_decided_at_run_time():
    traced = graphs.trace(ops.add, ("a", "b"), ("c", "d"))
    engine = graphs.build(traced)
    for left, right in [((3, 20), (3, 20)), ((1, 20), (3, 1)), ((3, 1), (1, 20)), ((0, 1), (1, 0))]:
        graphs.agree(traced, engine, graphs.random(*left), graphs.random(*right, seed=1))
    with pytest.raises(fs.ShapeError, match=r"cannot broadcast.*'x0' has 2 along axis 0"):
        engine.run([graphs.random(2, 1), graphs.random(3, 1)])


def test_a_loop_carries_sizes_that_grow_and_stops_on_its_data():
    def body(x):
        def step(trip, carried):
            longer = ops.concat([carried[0], carried[0][-1:] * 2], 0)
            return ops.to_size(longer[-1] < 100), [longer], [longer[-1] + trip]

        (last,), (stacked,) = ops.loop(None, [x], step)
        return last, stacked

    traced = graphs.trace(body, ("n",))
    engine = graphs.build(traced)
    for start in ([1.0], [5.0, 1e-6], [200.0]):
        graphs.agree(traced, engine, np.array(start, np.float32))


def test_an_index_out_of_range_names_its_input_and_leaves_the_engine_usable():
    traced = graphs.trace(lambda ids: ops.take(weight(10, 40), ids), ("int64", ("n",)))
    engine = graphs.build(traced)
    for bad in (10, -11, 2**62):
        with pytest.raises(fs.DataError, match=f"index {bad} from input 'x0'.* size 10"):
            engine.run(np.array([1] * 20 + [bad]))
    graphs.agree(traced, engine, np.array([9, -10, 0]))


def test_a_stored_lookup_keeps_the_rows_of_its_table():
    def body(ids):
        rows = ops.take(weight(50, 64), ids)
        return rows[..., :32] * rows[..., 32:], rows + 1

    traced = graphs.trace(body, ("int64", ("n", "length")))
    stored = [buffer for launch in schedule(traced, 8).launches for buffer in launch.buffers]
    assert all(buffer.order == sorted(buffer.order) for buffer in stored)


def test_both_sides_of_a_branch_write_straight_into_an_output():
    def body(x):
        (y,) = ops.branch(symbolic.at_least(x.shape[0], 3), lambda: [x + 1], lambda: [x])
        return y, y * 2, y

    traced = graphs.trace(body, ("n", 4))
    engine = graphs.build(traced)
    assert sorted(graphs.kinds(engine)) == ["copy", "copy", "map", "map"]
    for rows in (0, 2, 5):
        graphs.agree(traced, engine, graphs.random(rows, 4))


def test_tensors_that_share_a_slot_share_its_middle():
    def body(x):
        for width in (256, 512, 64, 128, 32):
            x = ops.tanh(x @ weight(x.shape[1], width))
        return x

    (arena,) = (x for x in schedule(graphs.trace(body, (8, 32)), 8).steps if hasattr(x, "block"))
    assert len({offset + buffer.bytes // 2 for buffer, offset in arena.offsets.items()}) == 2


def test_a_pad_that_is_read_at_a_skew_is_stored():
    def shifted(x):
        n = x.shape[0]
        rows = ops.reshape(ops.pad(x, (0, 1), (0, 0)), (2 * n + 1, n))[1:]
        return ops.softmax(ops.reshape(rows, (n, 2 * n))[:, :n])

    engine = graphs.check(shifted, graphs.random(9, 18))
    assert graphs.kinds(engine) == ["map", "reduce"]
