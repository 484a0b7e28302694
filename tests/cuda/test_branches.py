"""Independent launches overlap in a graph. The simulator fails a test in which two of them race."""

from unittest import mock

import numpy as np
import pytest

import firesteel as fs
from firesteel import graph, ops
from firesteel.backends.cuda import tiles
from firesteel.format import cuda
from firesteel.graph import emit
from firesteel.graph.primitives import Scatter
from firesteel.schedule import memory
from tests import graphs
from tests.cuda import engines, simulator
from tests.graphs import random
from tests.quantize import networks
from tests.random_graphs import Generator


def tower(x, seed, width=16, height=3):
    for n in range(height):
        x = ops.tanh(x @ graph.constant(random(x.shape[-1], width, seed=10 * seed + n) / 4))
    return x


def towers(x):
    x = tower(x, 0, height=1)
    return tower(ops.concat([tower(ops.sin(x * (1 + n)), 1 + n) for n in range(3)], 1), 9, height=2)


def streams(engine):
    (program,) = engine.image.manifest.programs
    return {x for x, _ in cuda.Order.of(*engine.image.parts(f"{program.target}/order")).turns}


def test_branches_overlap_and_give_the_bits_of_a_chain(gpu, is_real):
    traced, x = graphs.trace(towers, ("n", 16)), random(5000 if is_real else 5, 16)
    chain, forked = (engines.build(traced, options={"streams": n}) for n in (1, 4))
    assert (streams(chain), streams(forked)) == ({0}, {0, 1, 2})
    engines.agree(traced, chain, x, runs=3)
    assert is_real or {"tiledmatmul"} not in simulator.DRIVER.timeline.overlaps
    engines.agree(traced, forked, x, runs=50 if is_real else 3)
    assert is_real or {"tiledmatmul"} in simulator.DRIVER.timeline.overlaps
    assert chain.run(x)["y0"].tobytes() == forked.run(x)["y0"].tobytes()


def test_more_branches_than_streams(gpu):
    traced = graphs.trace(lambda x: [tower(ops.sin(x * (1 + n)), n) for n in range(5)], ("n", 16))
    engine = engines.build(traced, options={"streams": 2})
    assert streams(engine) == {0, 1}
    engines.agree(traced, engine, random(3, 16), runs=3)


def test_each_stream_has_its_own_scratch_memory(gpu):
    traced = graphs.trace(lambda x, y: [tower(x, 1, 64), tower(y, 2, 64)], (3, 64), (3, 64))
    with mock.patch.object(tiles, "for_product", lambda *_: [tiles.Tile(16, 32, 16, splits=2)]):
        engine = engines.build(traced)
    assert streams(engine) == {0, 1}
    engines.agree(traced, engine, random(3, 64), random(3, 64, seed=1), runs=3)


def test_an_empty_launch_still_orders_its_neighbours(gpu):
    def function(x, y):
        joined = ops.concat([tower(x, 1), tower(y, 2)], 0)
        return [tower(joined, 3), tower(ops.sin(joined), 4)]

    traced = graphs.trace(function, ("m", 16), ("n", 16))
    engine = engines.build(traced)
    for m, n in [(0, 3), (3, 0), (2, 2)]:
        engines.agree(traced, engine, random(m, 16), random(n, 16), runs=2)


def test_an_update_in_place_follows_the_readers_of_the_old_values(gpu):
    def function(cache, row, at):
        old = [tower(ops.sin(cache * n), n) for n in (2, 3)]
        places = ops.broadcast(at[:, None], ops.arange(16)[None, :])
        return [*old, emit(Scatter(None), cache, tower(row, 1), *places)]

    traced = graphs.trace(function, (4, 16), (1, 16), ("int64", (1,)))
    engine, inputs = engines.build(traced), [random(4, 16), random(1, 16), np.array([2])]
    expected = graph.evaluate(traced, inputs)
    for _ in range(3):
        cache = fs.Buffer.from_array(inputs[0], gpu)
        outputs = engine.run([cache, *inputs[1:]], {"y2": cache})
        for got, wanted in zip(outputs.values(), expected, strict=True):
            graphs.assert_same(np.asarray(got), wanted)
    with fs.Profiler() as profiler:
        engine.run([cache, *inputs[1:]], {"y2": cache})
    calls = sum(row.calls for row in profiler.kernels())
    assert calls == len(engine.program.launches) - len(engine.program.updates)


@pytest.mark.parametrize("seed", range(100, 130))
def test_random_graphs_as_cuda_graphs(gpu, seed):
    generator = Generator(seed)
    engine = engines.build(generator.graph)
    engines.agree(generator.graph, engine, *generator.inputs(), tolerance=1e-4, runs=2)


@pytest.mark.parametrize("name", networks.CASES)
def test_a_lone_launch_stays_in_the_chain(gpu, name):
    assert streams(fs.build(networks.CASES[name][0](), target="cuda")) == {0}


@pytest.mark.heavy
def test_the_simulator_sees_a_race_on_the_arena():
    traced, take = graphs.trace(towers, ("n", 16)), memory._Free.take
    with pytest.raises(AssertionError, match="races with"), simulator.simulated():
        with mock.patch.object(
            memory._Free, "take", lambda *given: take(*given[:2], mock.MagicMock())
        ):
            engine = engines.build(traced)
        engines.agree(traced, engine, random(5, 16), runs=2)


@pytest.mark.parametrize("bad", [0, 17, "2", True])
def test_a_bad_number_of_streams(bad):
    with pytest.raises(fs.OptionError, match="streams must be from 1 to 16"):
        fs.build(networks.chain(), target="cuda:sm_90", options={"streams": bad})
