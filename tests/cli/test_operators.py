import subprocess

import numpy as np
import onnx
import pytest

from tests.custom import bodies
from tests.graphs import assert_same, random

DEFINITION = "from tests.custom import bodies\nmine = bodies.operator({})  # é\n"


@pytest.fixture
def folder(firesteel, tmp_path):
    onnx.save(bodies.MODEL, "model.onnx")
    np.savez("in.npz", x=random(2, 5), y=random(2, 5, seed=1))
    return tmp_path


@pytest.mark.parametrize("kind", ["numpy", "library"])
def test_each_command_takes_operators(kind, firesteel, folder):
    body = "numpy=bodies.with_numpy"
    if kind == "library":
        body = f"library={str(bodies.compile_library(folder))!r}, symbol='power_difference'"
    (folder / "my ops.py").write_text(DEFINITION.format(body), "utf-8-sig", newline="\r\n")
    mine = ("--operators", "my ops.py")
    assert "local.PowerDifference" in firesteel.error("build", "model.onnx", "-o", "e")
    assert "reads it" in firesteel.error("build", "model.onnx", "-o", "my ops.py", *mine)
    firesteel("build", "model.onnx", "-o", "e", *mine)
    assert "'local.PowerDifference'" in firesteel.error("run", "e", "-i", "in.npz")
    firesteel("run", "e", "-i", "in.npz", "-o", "out.npz", *mine)
    assert_same(np.load("out.npz")["z"], bodies.expected(**np.load("in.npz"))["z"])
    assert "PowerDifference" in firesteel("inspect", "e").out
    listed = firesteel("inspect", "model.onnx", "--json", *mine).json["host_operators"]
    assert listed == ["node 'power' (PowerDifference)"] * (kind == "numpy")
    for command in ("bench", "profile"):
        firesteel(command, "e", "-i", "in.npz", "--duration", "0.01", *mine)


@pytest.mark.heavy
def test_an_export_finds_a_c_body_that_has_moved_beside_it(firesteel, folder):
    (folder / "my ops").mkdir()
    library = bodies.compile_library(folder / "my ops")
    body = f"library={str(library)!r}, symbol='power_difference'"
    (folder / "ops.py").write_text(DEFINITION.format(body), "utf-8")
    firesteel("build", "model.onnx", "-o", "e", "--operators", "ops.py")
    assert "--operators FILE" in firesteel.error("export", "e", "-o", "out")
    firesteel("export", "e", "-o", "out", "--operators", "ops.py")
    library.rename(folder / "out" / library.name)
    build = ["c++", "-std=c++17", "out/example.cpp", "out/libmodel.so", "-Wl,-rpath,out"]
    subprocess.run([*build, "-pthread"], check=True)
    assert b"output total" in subprocess.run(["./a.out"], capture_output=True, check=True).stdout


def test_a_kernel_needs_its_file_only_to_build(firesteel, folder):
    source = (
        "import firesteel as fs\nfrom tests.custom import bodies\n\n@fs.lang.kernel\n"
        "def body(*tensors, p, workspace):\n"
        "    bodies.with_kernel(*tensors, p=p, workspace=workspace)\n\n"
        "mine = bodies.operator(kernel=body)\n"
    )
    (folder / "ops.py").write_text(source, "utf-8-sig", newline="\r\n")
    firesteel("build", "model.onnx", "-o", "e", "--operators", "ops.py", "--operators", "./ops.py")
    firesteel("run", "e", "-i", "in.npz", "-o", "out.npz")
    assert_same(np.load("out.npz")["z"], bodies.expected(**np.load("in.npz"))["z"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "there is none at"),
        ("x = 1\n", "no global name"),
        ("\n1 / 0\n", "line 2 failed: ZeroDivisionError"),
        ("def (\n", "SyntaxError"),
        ("raise SystemExit\n", "SystemExit"),
    ],
)
def test_a_bad_file_is_a_clear_error(text, message, firesteel, folder):
    if text:
        (folder / "ops.py").write_text(text)
    assert message in firesteel.error("build", "model.onnx", "-o", "e", "--operators", "ops.py")
