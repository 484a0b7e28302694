import subprocess

import numpy as np
import pytest

import firesteel as fs
from tests.custom import bodies

PROGRAM = """
#include <cstdio>
#include "firesteel.hpp"
#include "model.h"
int main() {
    const std::vector<float> x{1, 2, 3, 4, 5}, y(5, 1);
    const firesteel::Engine engine(model_model);
    std::printf("%g", *engine.run({{x, {1, 5}}, {y, {1, 5}}})[1].data<float>());
}
"""


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["kernel", "library"])
def test_native_bodies_run_from_cpp(kind, with_body, tmp_path):
    operator = with_body(kind)
    fs.build(bodies.MODEL, operators=[operator]).save(tmp_path / "engine")
    if kind == "library":
        with pytest.raises(fs.HostOperatorError, match=r"needs the operator 'local\.Power"):
            fs.export.to_c(tmp_path / "engine", tmp_path)
    fs.export.to_c(tmp_path / "engine", tmp_path, operators=[operator] * (kind == "library"))
    (tmp_path / "main.cpp").write_text(PROGRAM)
    command = ["c++", "-std=c++17", "main.cpp", "libmodel.so", "-Wl,-rpath,."]
    subprocess.run(command, cwd=tmp_path, check=True)
    total = subprocess.run(["./a.out"], cwd=tmp_path, capture_output=True, check=True).stdout
    assert float(total) == bodies.expected(np.arange(1, 6), 1)["total"]


def test_a_numpy_body_cannot_be_exported(with_body, tmp_path):
    with pytest.raises(fs.HostOperatorError, match=r"no Python.*node 'power'"):
        fs.export.to_c(fs.build(bodies.MODEL, operators=[with_body("numpy")]), tmp_path)
