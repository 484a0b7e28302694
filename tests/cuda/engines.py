"""Engines for a GPU from small graphs, checked against NumPy."""

import numpy as np

import firesteel as fs
from firesteel import graph
from tests import graphs
from tests.cuda import simulator

TOLERANCES = {"float64": 1e-13, "float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}


def build(traced, target="cuda", **keywords):
    network = graph.Network(traced, [f"y{n}" for n in range(len(traced.outputs))])
    return fs.build(network, target=target, **keywords)


def agree(traced, engine, *inputs, tolerance=None, runs=1):
    """Launch by launch, and then as a graph, which gives the same bits. Hardware does both."""
    runs = runs if simulator.is_loaded() else max(runs, 3)
    first, *repeats = (list(engine.run(list(inputs)).values()) for _ in range(runs))
    for got, wanted in zip(first, graph.evaluate(traced, inputs), strict=True):
        graphs.assert_same(got, wanted, tolerance or TOLERANCES.get(wanted.dtype.name))
    for again in repeats:
        assert [x.tobytes() for x in again] == [x.tobytes() for x in first]


def check(function, *inputs, free=False, tolerance=None, **keywords):
    """With `free`, the first size of the first input is left open."""
    types = [(x.dtype, x.shape) for x in map(np.asarray, inputs)]
    if free:
        types[0] = (inputs[0].dtype, ("n", *inputs[0].shape[1:]))
    traced = graphs.trace(function, *types)
    engine = build(traced, **keywords)
    agree(traced, engine, *inputs, tolerance=tolerance)
    return engine
