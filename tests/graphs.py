"""Small graphs for tests, and their engines checked against NumPy."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np

import firesteel as fs
from firesteel import dtypes, graph, symbolic
from firesteel.backends.cpu import targets
from firesteel.format import processor
from tests.guard_pages import guarded

# An extension changes only the products of narrow types, and whether products are paired.
TILE_TABLES = [name for name in targets.TARGETS if "+" not in name]


def trace(function, *types):
    """The graph of `function`. A type is a float32 shape or `(dtype, shape)`; names are sizes."""
    inputs = []
    for n, given in enumerate(types):
        dtype, shape = given if given and isinstance(given[-1], tuple) else ("float32", given)
        sizes = tuple(symbolic.symbol(size) if isinstance(size, str) else size for size in shape)
        inputs.append(graph.Value(dtypes.of(dtype), sizes, name=f"x{n}"))
    with graph.building(graph.Graph(inputs)) as result:
        outputs = function(*inputs)
        result.outputs = list(outputs) if isinstance(outputs, list | tuple) else [outputs]
    graph.check(graph.prune(result))
    return result


@contextmanager
def emulated(tiles):
    """The name of a target that runs on this machine, with that one's vectors and tile table."""
    host = targets.find("host")
    other = targets.TARGETS[tiles or host.name]
    if processor.lacks(other.architecture, other.features):
        other = replace(
            other, name=host.name, architecture=host.architecture, features=host.features
        )
    with mock.patch.dict(targets.TARGETS, {other.name: other}):
        yield other.name


def build(traced, tiles=None, **keywords):
    """An engine for this machine. With `tiles`, it has that target's vectors and tile table."""
    network = graph.Network(traced, [f"y{n}" for n in range(len(traced.outputs))])
    with emulated(tiles) as target:
        return fs.build(network, target=target, **keywords)


def kinds(engine):
    return [launch.kind for launch in engine.program.launches]


def primitives(traced):
    """The name of each node, a map's being its function's. Views are left out."""
    names = (
        getattr(n.primitive, "function", None)
        if type(n.primitive).__name__ == "Map"
        else type(n.primitive).__name__
        for n in traced.walk()
    )
    return [name for name in names if name != "View"]


def random(*shape, seed=0, dtype="float32"):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def assert_same(actual, expected, tolerance=1e-5):
    """Integers are equal. Floats are within `tolerance` of the largest finite one expected."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if not dtypes.is_float(expected.dtype):
        np.testing.assert_array_equal(actual, expected)
        return
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)


def agree(traced, engine, *inputs, tolerance=1e-5):
    """Run the engine between guard pages, check it against NumPy, and return its outputs."""
    expected = graph.evaluate(traced, inputs)
    out = {
        spec.name: guarded(np.full_like(y, 77))
        for spec, y in zip(engine.outputs, expected, strict=True)
    }
    actual = list(engine.run([guarded(np.asarray(x)) for x in inputs], out=out).values())
    for got, wanted in zip(actual, expected, strict=True):
        assert_same(got, wanted, tolerance)
    return actual


def check(function, *inputs, tiles=None, tolerance=1e-5):
    """Build `function` for the exact sizes of these arrays, and check it. Returns the engine."""
    traced = trace(function, *((x.dtype, x.shape) for x in inputs))
    engine = build(traced, tiles)
    agree(traced, engine, *inputs, tolerance=tolerance)
    return engine
