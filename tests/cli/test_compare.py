import sys

import numpy as np
import onnx
import pytest

from firesteel.cli.differences import differences
from tests import onnx_models

NEAR = """g (float[batch, 3] x, float factor) => (float[batch, 3] y) <float more = {1.01}> {
    product = Mul(x, factor)
    y = Mul(product, more)
}"""


@pytest.mark.parametrize("name", ["lookup", "text"])
def test_an_engine_agrees_with_its_model(firesteel, samples, name):
    report = firesteel("compare", samples(f"{name}.onnx"), samples(f"{name}.engine"), "--json").json
    assert report["passes"]
    assert {row["relative"] for row in report["outputs"]} == {0}


def test_the_status_follows_the_tolerance(firesteel, samples, saved):
    compare = ["compare", saved(NEAR), samples("scale.engine"), "-i", "1,2,100", "-i", "1"]
    result = firesteel(*compare, status=3)
    assert result.out.split()[-3:] == ["9.90e-03", "1.00e-04", "FAILED"]
    assert "1 of 1 outputs differ" in result.err
    firesteel(*compare, "--tolerance", 0.01)
    firesteel(*compare, "--absolute-tolerance", 1.1)


def test_a_narrow_output_has_a_tolerance_of_its_own(firesteel, samples):
    compare = ["compare", samples("fixed.onnx"), "--dtype", "y=float16"]
    firesteel(*compare)
    firesteel(*compare, "--tolerance", 1e-5, status=3)


def test_a_cut_model_with_external_weights_and_other_types(firesteel, tmp_path):
    text = """g (float[300] x, float[1] k) => (float[300] y) {
        a = Neg(x)
        b = Add(a, w)
        c = Mul(b, k)
        y = Abs(c)
    }"""
    (tmp_path / "models").mkdir()
    model = onnx_models.parse(text, w=onnx_models.random(300))
    onnx.save(model, "models/m.onnx", save_as_external_data=True)
    options = ["--cut-input", "a", "--cut-output", "c", "--constant", "k=3", "--dtype", "a=float16"]
    report = firesteel("compare", "models/m.onnx", *options, "--json").json
    assert [each["name"] for each in report["inputs"] + report["outputs"]] == ["a", "c"]


def test_an_engine_needs_its_constants_again(firesteel, samples):
    model, pin = samples("scale.onnx"), ["--constant", "factor=2"]
    firesteel("build", model, "-o", "a.engine", *pin)
    assert "--constant" in firesteel.error("compare", model, "a.engine")
    firesteel("compare", model, "a.engine", *pin)


def test_mismatched_files(firesteel, samples):
    model, engine = samples("scale.onnx"), samples("lookup.engine")
    assert "not this model's" in firesteel.error("compare", model, engine)
    assert "model first" in firesteel.error("compare", engine, model)
    assert "already built" in firesteel.error("compare", model, engine, "--shape", "x=1,3")


def test_without_onnx_runtime(firesteel, samples, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "pip install onnxruntime" in firesteel.error("compare", samples("scale.onnx"))


@pytest.mark.parametrize(
    ("actual", "expected", "relative"),
    [
        ([1, np.nan, np.inf], [2, np.nan, np.inf], 0.5),
        ([np.nan], [1.0], np.inf),
        ([np.inf], [-np.inf], np.inf),
        ([1.0], [[1.0]], np.inf),
        ([2**60], [2**60 + 1], np.inf),
        (np.int8([0]), [256], np.inf),
        ([], [], 0),
    ],
)
def test_differences(actual, expected, relative):
    (difference,) = differences("y", np.array(actual), np.array(expected))
    assert difference.relative == relative
