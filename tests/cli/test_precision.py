from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from tests.quantize import networks


@pytest.fixture
def model(saved, tmp_path):
    (tmp_path / "data").mkdir()
    for n, sample in enumerate(networks.rows()):
        np.save(tmp_path / "data" / f"{n}.npy", sample["x"])
    return saved(networks.chain(), {"third": "<third>=&"})


def test_build_calibrates_once_and_says_what_it_did(firesteel, model):
    common = ("build", model, "--precision", "int8", "--calibration-cache", "cache.json")
    common += ("--layer", "<third>=&=fp16")
    result = firesteel(
        *common, "--calibration", "data", "--calibrator", "entropy", "-o", "a.engine"
    )
    assert "2 in int8, 1 in fp16" in result.out and "int8 products" in result.out
    firesteel(*common, "-o", "b.engine")
    assert Path("a.engine").read_bytes() == Path("b.engine").read_bytes()
    assert "this command reads it" in firesteel.error(*common, "-o", "cache.json")


@pytest.mark.heavy
def test_compare_by_layer(firesteel, model):
    common = ("compare", model, "--layers", "--precision", "int16")
    layers = firesteel(*common, "--data", "data", "--json", "--chart", "chart.svg").json["layers"]
    assert [layer["name"] for layer in layers] == ["first", "second", "<third>=&"]
    assert all(0 < layer["own_error"] < 0.1 for layer in layers)
    assert "<third>=& (int16)" in ElementTree.parse("chart.svg").getroot().itertext()
    (worst,) = (line for line in firesteel(*common).out.splitlines() if "#" * 20 in line)
    assert worst.split()[:2] == ["second", "int16"]


@pytest.mark.heavy
def test_build_takes_what_tune_writes(firesteel, model):
    common = (model, "--precision", "int8", "--calibration", "data", "--smoothing", 0)
    result = firesteel("tune", *common, "--data", "data", "--budget", 0.05, "-o", "layers.json")
    assert "Raised to fp32\n  second\nThe error" in result.out
    result = firesteel("build", *common, "--layer-file", "layers.json", "-o", "a.engine")
    assert "2 in int8, 1 in fp32" in result.out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("build -o a --precision int8", "int8 needs calibration"),
        ("build -o a --layer first", "--layer takes LAYER=PRECISION"),
        ("build -o a --layer-file data/0.npy", "is not valid JSON"),
        ("build -o a --calibration data", "only int8 takes calibration"),
        ("compare --chart a.svg", "go with --layers"),
        ("compare --layers --chart a.png", "goes in a .svg file"),
        ("tune --data data --budget 1 -o a.json", "give the --precision"),
        ("tune --data data --budget nan -o a.json --precision fp16", "finite number above 0"),
    ],
)
def test_mistakes(firesteel, model, line, message):
    assert message in firesteel.error(*line.split(), model)
