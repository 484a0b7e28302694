"""The examples of custom operators and of the kernel language. Each checks its own results."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.heavy


def example(folder, name, *arguments):
    command = [sys.executable, Path(__file__).parents[2] / "examples" / name, *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_custom_operator(tmp_path):
    from PIL import Image

    printed = example(tmp_path, "custom_operator.py", "--size", "64", "--output", "my results")
    assert "with the kernel in 15 instance norms" in printed
    assert "field 0 has the id 100, but only 100 rows" in printed
    python, cpp = (Image.open(tmp_path / "my results" / name) for name in ("python.png", "cpp.ppm"))
    assert python.tobytes() == cpp.tobytes() and len(set(python.tobytes())) > 100


def test_matmul_steps(tmp_path):
    # One task of the last step is whole, and the other is short.
    printed = example(tmp_path, "matmul_steps.py", "--columns", "2304", "--check-bounds")
    rows = [line.rsplit(maxsplit=4) for line in printed.splitlines()[4:11]]
    errors = {name: float(error) for name, *_, error in rows}
    assert 1e-5 < errors.pop("library int16") < 6e-4
    steps = ["scalar", "vector", "multi-core", "cache-tiled", "double-buffered", "library fp32"]
    assert list(errors) == steps and max(errors.values()) < 1e-6
