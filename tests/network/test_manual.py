"""The example that builds and edits a network."""

import subprocess
import sys
from pathlib import Path

import onnx
import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.heavy
def test_the_example_runs_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    command = [sys.executable, ROOT / "examples" / "build_graph.py"]
    printed = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True)
    assert printed.stdout.count("agrees with NumPy") == 6
    assert "at its line: build_graph.py:" in printed.stdout
    (folder,) = tmp_path.glob("build_graph-*")
    for name in "classifier", "edited":
        onnx.checker.check_model(folder / f"{name}.onnx", full_check=True)
        assert (folder / f"{name}.svg").read_text().startswith("<svg")
