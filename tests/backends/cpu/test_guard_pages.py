"""The guard pages that `conftest` puts around each run do catch a kernel that strays."""

import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import firesteel as fs
from firesteel import lang, ops
from tests import guard_pages, pictures

WEIGHT = np.arange(16, dtype=np.float32)


def run(target, offset):
    """A kernel, between two others, that reads one element of a buffer wherever it is told to."""

    @lang.kernel
    def peek(x, temporary, weight, out):
        scratch = lang.scratch("float32", 16)
        scratch[0] = x[0]
        buffers = {"input": x, "temporary": temporary, "weight": weight, "scratch": scratch}
        for i in range(16):
            out[i] = buffers[target].load(offset)

    operator, network = fs.Operator("Peek", rule=lambda x, *_: x, kernel=peek), fs.Network()
    x = network.input("x", "float32", (16,))
    network.output("y", -operator(x, ops.exp(x), WEIGHT))
    return fs.build(network).run(WEIGHT)["y"]


def test_memory_that_was_never_written_shows():
    assert not run("scratch", 0).any()
    with pytest.raises(AssertionError, match="what it held"):
        run("scratch", 1)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("target", "offset"),
    [("input", -1), ("temporary", -1), ("temporary", 16), ("weight", 16), ("scratch", 16)],
)
def test_one_element_too_far_is_fatal(target, offset):
    command = [sys.executable, "-m", "tests.backends.cpu.test_guard_pages", target, str(offset)]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (-signal.SIGSEGV, "inside\n"), done.stderr


@pytest.mark.parametrize("settings", [{}, {"like": "opencv", "fit": "letterbox"}])
def test_resampling_reads_nothing_before_a_plane(settings, monkeypatch):
    """Planes are given by their addresses, so no run copies them. Others guard only their ends."""
    engine = pictures.engine(**settings)
    expected = engine.run(pictures.assorted())["y"]
    monkeypatch.setattr("tests.graphs.guarded", lambda x: guard_pages.guarded(x, at_start=True))
    np.testing.assert_array_equal(engine.run(pictures.assorted())["y"], expected)


if __name__ == "__main__":
    with guard_pages.watching(), guard_pages.temporaries_apart():
        run("input", 0)
        print("inside", flush=True)
        run(sys.argv[1], int(sys.argv[2]))
