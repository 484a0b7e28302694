"""Files that earlier releases wrote still open, and give what they gave."""

import json
import shutil
import subprocess

import numpy as np
import pytest

import firesteel as fs
from firesteel.format import container, cuda
from tests.export.test_export import needs
from tests.format import release
from tests.onnx_models import assert_close


@pytest.fixture(scope="module", params=sorted(release.ARCHIVES.iterdir()), ids=lambda x: x.name)
def folder(request, tmp_path_factory):
    shutil.unpack_archive(request.param, made := tmp_path_factory.mktemp("release"))
    return made


def test_no_number_of_the_abi_has_changed(folder):
    stored, current = json.loads((folder / "numbers.json").read_text()), release.numbers()
    assert {name: current.get(name) for name in stored} == stored


def test_engines_give_the_same_answers(folder):
    answers = dict(release.answers(folder))
    with np.load(folder / "answers.npz") as stored:
        for name, expected in stored.items():
            if expected.dtype.kind == "U":
                assert answers[name] == str(expected), name
            else:
                assert_close(answers[name], expected)


@needs("c++")
@pytest.mark.heavy
def test_an_engine_still_exports(folder, tmp_path):
    fs.export.to_c(folder / "refittable.engine", tmp_path)
    command = "c++ -std=c++17 example.cpp -L. -lmodel -Wl,-rpath,. -pthread && ./a.out 3"
    printed = subprocess.check_output(command, shell=True, cwd=tmp_path, text=True)
    assert "output y: float32[3, 16]" in printed


def test_a_gpu_program_can_be_read(folder):
    image = container.read(folder / "gpu.engine")
    (program,) = image.manifest.programs
    kernels = cuda.from_parts(image.parts("cuda:sm_90/kernels"))
    assert len(kernels) == len(program.kernels)
    assert all(x.cubin.startswith(b"\x7fELF") for kernel in kernels for x in kernel.variants)
    assert len(cuda.Order.of(*image.parts("cuda:sm_90/order")).turns) == len(program.launches)


@pytest.mark.filterwarnings("ignore:.*another release")
def test_a_calibration_cache_still_serves(folder):
    lines, cache = [], folder / "calibration.json"
    engine = fs.build(
        folder / "layers.onnx", precision="int8", calibration=cache, report=lines.append
    )
    assert "int8" in lines[0]
    with np.load(folder / "answers.npz") as stored:
        error = engine.run(release.wave(3, 3, 6, 6))["y"] - stored["refit from ONNX"]
    assert 0 < abs(error).max() < 0.005
