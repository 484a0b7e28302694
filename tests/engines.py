"""Small engines for the runtime's tests, each built once, and ways to use them from outside."""

import functools
import os
import subprocess
import sys
import textwrap
import threading

import numpy as np

import firesteel as fs
from firesteel import dtypes, graph, symbolic
from firesteel.graph.control import HostCall
from tests.onnx_models import parse, random

WIDTH = 160  # Enough that a weight is shared between engines, and a product between threads.
PATIENCE = 60  # Seconds, after which a wait counts as a hang.
WEIGHTS = {"w": random(WIDTH, WIDTH) / 8, "b": random(WIDTH), "v": random(WIDTH, WIDTH, seed=1) / 8}


def mlp_model(**changes):
    text = f"""mlp (float[n, {WIDTH}] x) => (y) {{
        p = MatMul(x, w)  q = Add(p, b)  h = Relu(q)  s = MatMul(h, v)  y = Softmax(s)
    }}"""
    return parse(text, **{**WEIGHTS, **changes})


def mlp_answer(x, **changes):
    w, b, v = {**WEIGHTS, **changes}.values()
    scores = np.exp(np.maximum(x.astype(np.float64) @ w + b, 0) @ v)
    return (scores / scores.sum(1, keepdims=True)).astype(np.float32)


def rows(count, seed=0):
    return random(count, WIDTH, seed=seed)


@functools.cache
def mlp(**options):
    return fs.build(mlp_model(), **options)


@functools.cache
def lookup(target="host"):
    """Its indices are checked as it runs, and the size of `found` comes from data."""
    text = "lookup (int64[n] ids) => (y, found) { y = Gather(table, ids)  found = NonZero(ids) }"
    return fs.build(parse(text, table=np.arange(10, dtype=np.float32) * 2), target=target)


@functools.cache
def counter(target="host"):
    """It adds `trips` to `x`, one at a time, and so runs for as long as it is asked to."""
    text = """counter (int64 trips, double[n] x) => (y) {
        y = Loop(trips, "", x) <body = body (int64 i, bool go, double[n] a) => (bool on, b) {
            on = Identity(go)  b = Add(a, one)
        }>
    }"""
    return fs.build(parse(text, one=np.float64(1)), target=target)


FOREVER = {"trips": 2**39, "x": np.zeros(1000)}


@functools.cache
def calling():
    """`y = hook(x) * 2`, where the operator `hook` is for whoever loads it to give."""
    x = graph.Value(dtypes.FLOAT32, (symbolic.symbol("n"),), name="x")
    with graph.building(graph.Graph([x])) as body:
        body.outputs = [fs.ops.cast(graph.emit(HostCall("hook", "", (x.type,)), x), x.dtype) * 2]
    return fs.build(graph.Network(body, ["y"]))


class Gate:
    """An engine whose runs stop in the middle until the gate opens."""

    def __init__(self, **options):
        self.opened, self.arrivals, self.seen = threading.Event(), threading.Semaphore(0), []
        self.engine = fs.load(calling(), operators={"hook": self._hook}, **options)

    def _hook(self, x):
        self.seen.append(x.tolist())
        self.arrivals.release()
        assert self.opened.wait(PATIENCE)
        return [x]

    def await_arrival(self):
        assert self.arrivals.acquire(timeout=PATIENCE)


def same(actual, expected):
    """Bit for bit."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes()


def python(folder, script, status=0, **engines):
    """Run a script in a new interpreter, with each engine in a file of its name."""
    for name, engine in engines.items():
        engine.save(folder / name)
    header = "import os, signal, sys, threading, time\nimport numpy as np\nimport firesteel as fs\n"
    header += f"x = np.sin(np.arange(64 * {WIDTH}, dtype=np.float32)).reshape(64, -1)\n"
    (folder / "script.py").write_text(header + textwrap.dedent(script))
    done = subprocess.run(
        [sys.executable, "-W", "ignore::DeprecationWarning", "script.py"],
        cwd=folder,
        env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=10 * PATIENCE,
    )
    assert (done.returncode, done.stderr) == (status, "")
    return done.stdout
