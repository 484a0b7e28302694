"""The package as a user gets it: in a new environment, with no extras and no C compiler.

FIRESTEEL_TEST_PYTHON names another interpreter, and FIRESTEEL_TEST_SOURCE something for pip to
install in the place of a wheel of this checkout, such as a git URL.
"""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.onnx_models import parse, random

pytestmark = pytest.mark.heavy

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "src" / "firesteel"
WEIGHT = random(8, 4)


def pip(python, *arguments):
    environment = {name: x for name, x in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run([python, "-m", "pip", "-q", *arguments], check=True, env=environment)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    if not (source := os.environ.get("FIRESTEEL_TEST_SOURCE")):
        # From a copy, as setuptools would add what earlier builds left in the checkout.
        leftovers = shutil.ignore_patterns("__pycache__", "*.egg-info")
        shutil.copytree(ROOT / "src", folder / "copy" / "src", ignore=leftovers)
        for name in ("pyproject.toml", "README.md"):
            shutil.copy(ROOT / name, folder / "copy")
        pip(sys.executable, "wheel", "--no-deps", "--wheel-dir", folder, folder / "copy")
        (source,) = folder.glob("*.whl")
    python = os.environ.get("FIRESTEEL_TEST_PYTHON", sys.executable)
    subprocess.run([python, "-m", "venv", folder / "env"], check=True)
    options = ["--no-compile", "--only-binary", ":all:"]
    pip(folder / "env" / "bin" / "python", "install", *options, source)
    text = "m (float[n, 8] x) => (float[n, 4] y) { p = MatMul(x, w) y = Relu(p) }"
    onnx.save(parse(text, w=WEIGHT), folder / "model.onnx")
    return folder


def test_a_new_environment_has_all_that_it_needs(installed):
    """One test, so that parallel workers do not each install the package."""

    def run(*command, fails=False):
        tools = installed / "env" / "bin"
        environment = {"PATH": str(tools), "HOME": str(installed), "COLUMNS": "400"}
        done = subprocess.run(
            command, cwd=installed, env=environment, capture_output=True, text=True
        )
        assert (done.returncode != 0) == fails, done.stderr
        assert "Warning" not in done.stderr
        return done.stdout + done.stderr

    (shipped,) = installed.glob("env/lib/python*[0-9]/site-packages/firesteel")
    assert "py.typed" in files(shipped)
    assert files(shipped) == files(PACKAGE)

    run("firesteel", "build", "model.onnx", "-o", "model.engine")
    assert "Throughput" in run("firesteel", "bench", "model.engine", "--duration", "0.2")
    np.save(installed / "x.npy", x := random(3, 8))
    run("firesteel", "run", "model.engine", "--input", "x=x.npy", "--output", "y.npz")
    with np.load(installed / "y.npz") as outputs:
        np.testing.assert_allclose(outputs["y"], np.maximum(x @ WEIGHT, 0), atol=1e-5)

    (installed / "saved").mkdir()
    (installed / "saved" / "saved_model.pb").write_bytes(b"\x08\x01")
    with zipfile.ZipFile(installed / "model.pt2", "w") as archive:
        archive.writestr("model/archive_format", "pt2")
    (installed / "pictures").mkdir()
    (installed / "pictures" / "a.jpg").write_bytes(b"\xff\xd8\xff\xe0")
    for extra, command in {
        "cuda": ["build", "model.onnx", "-o", "gpu.engine", "--target", "cuda:sm_90"],
        "serve": ["serve", "model.engine"],
        "tensorflow": ["build", "saved", "-o", "other.engine"],
        "torch": ["build", "model.pt2", "-o", "other.engine"],
    }.items():
        message = run("firesteel", *command, fails=True)
        assert f'pip install ".[{extra}]"' in message and "Traceback" not in message
    for extra, code in {
        "media": "list(fs.pipeline.files('pictures').decode())",
        "ray": "from firesteel.integrations import ray; ray.map_engine(None, 'model.engine')",
    }.items():
        message = run("python", "-c", f"import firesteel as fs; {code}", fails=True)
        assert "MissingExtraError" in message and f'".[{extra}]"' in message.splitlines()[-1]
    message = run("firesteel", "export", "model.engine", "-o", "library", fails=True)
    assert "an export needs 'cc'" in message


def files(package):
    found = (path for path in package.rglob("*") if "__pycache__" not in path.parts)
    return {str(path.relative_to(package)) for path in found if path.is_file()}
