import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import firesteel as fs
from tests import onnx_models

CHAIN = """chain (float[n, 3] x) => (float[n, 3] y) {
    [first] a = Neg(x)
    [second] b = Abs(a)
    [third] y = Sqrt(b)
}"""


@pytest.fixture
def no_compiler(monkeypatch):
    monkeypatch.setattr(fs, "build", lambda *_, **__: pytest.fail("the long work was started"))


def test_builds_an_engine_and_sums_it_up(firesteel, samples, x):
    result = firesteel("build", samples("scale.onnx"), "-o", "a.engine")
    assert "float32[batch, 3]" in result.out
    assert "Host operators: none" in result.out
    assert result.err == ""  # No progress bar, as this is no terminal.
    np.testing.assert_array_equal(fs.load("a.engine").run([x, 2])["y"], np.maximum(2 * x, 0))


def test_shapes_types_and_constants_reach_the_engine(firesteel, samples):
    options = ["--shape", "x=rows:1..8,?", "--dtype", "x=uint8", "--dtype", "y=float64"]
    options += ["--constant", "factor=0.5", "--quiet"]
    assert firesteel("build", samples("scale.onnx"), "-o", "a.engine", *options).out == ""
    engine = fs.load("a.engine")
    (spec,) = engine.inputs
    assert (spec.dtype, spec.shape, spec.bounds) == (np.uint8, ("rows", 3), ((1, 8), (3, 3)))
    onnx_models.assert_close(engine.run({"x": [[2, 4, 5]]})["y"], np.array([[1, 2, 2.5]]))


def test_names_may_hold_any_separator(firesteel, saved):
    start, end = "/block/a:0,b=1", "/block/c=d,e:1"
    options = ["--cut-input", start, "--cut-output", end, "--shape", f"{start}=1x3"]
    options += ["--dtype", f"{end}=float64"]
    firesteel("build", saved(CHAIN, {"a": start, "b": end}), "-o", "a.engine", *options)
    firesteel("run", "a.engine", "-i", f"{start}=-1,2,-3", "-o", "out.npz")
    onnx_models.assert_close(np.load("out.npz")[end], np.array([[1.0, 2, 3]]))


def test_float_means_what_it_does_in_onnx(firesteel, samples):
    report = firesteel("inspect", samples("lookup.onnx"), "--dtype", "count=FLOAT", "--json").json
    assert report["outputs"][1]["dtype"] == "float32"


def test_a_constant_from_a_file(firesteel, samples, x):
    firesteel("build", samples("scale.onnx"), "-o", "a.engine", "--constant", "x=x.npy")
    np.testing.assert_array_equal(fs.load("a.engine").run([1])["y"], np.maximum(x, 0))


def test_several_targets(firesteel, samples):
    targets = ["--target", "aarch64,x86-64-v2", "--target", "x86-64-v4"]
    result = firesteel("build", samples("fixed.onnx"), "-o", "a.engine", *targets)
    assert "for aarch64, x86-64-v2, x86-64-v4" in result.out


def test_every_option_of_the_compiler_is_passed_on(firesteel, samples, monkeypatch):
    given, engine = {}, fs.load(samples("fixed.engine"))
    monkeypatch.setattr(fs, "build", lambda _, **keywords: given.update(keywords) or engine)
    options = "--precision bf16 --skip-pass a,b --enable-pass c --tf32 --large-tensors"
    options += " --no-host-operators --tune n=1,m=2 --tune="
    firesteel("build", samples("fixed.onnx"), "-o", "a.engine", *options.split())
    assert given["precision"] == "bf16"
    assert given["options"] == {
        "cpu_operators": True,
        "streams": 4,
        "skip_passes": ["a", "b"],
        "enable_passes": ["c"],
        "host_operators": False,
        "tf32": True,
        "large_tensors": True,
        "tune": [{"n": 1, "m": 2}, {}],
    }


def test_refittable(firesteel, samples):
    firesteel("build", samples("lookup.onnx"), "-o", "a.engine", "--refittable")
    assert list(fs.load("a.engine").weights) == ["table"]


def test_host_operators_are_listed_or_refused(firesteel, samples):
    build = ["build", samples("text.onnx"), "-o", "a.engine"]
    assert "'join' (StringConcat)" in firesteel.error(*build, "--no-host-operators")
    assert "'join'" in firesteel.error(*build, "--allow-host-operator", "SequenceAt")
    result = firesteel(*build, "--no-host-operators", "--allow-host-operator", "StringConcat")
    assert "run in Python\n  node 'join' (StringConcat)" in result.out


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--shape", "z=1,3"], "--shape names 'z'"),
        (["--shape", "x=3"], "rank"),
        (["--shape", "1,3"], "NAME=SIZES"),
        (["--shape", "x=1,3", "--shape", "x=2,3"], "twice"),
        (["--dtype", "x=real"], "unknown type 'real'"),
        (["--dtype", "x=i8"], "such as uint8"),
        (["--dtype", "x=(1,"], "such as uint8"),
        (["--constant", "2"], "NAME=VALUE"),
        (["--constant", "factor=1,2"], "has shape [2]"),
        (["--constant", "factor=absent.npy"], "No such file"),
        (["--cut-output", "z"], "--cut-output names 'z'"),
        (["--precision", "fp2"], "fp16"),
        (["--enable-pass", "magic"], "unsafe-math"),
        (["--tune", "batch=few"], "NAME=NUMBER"),
        (["--target", "pdp11"], "x86-64-v3"),
        (["--skip-pass", "magic"], "identities"),
    ],
)
def test_bad_options(firesteel, samples, options, words):
    assert words in firesteel.error("build", samples("scale.onnx"), "-o", "a.engine", *options)


def test_bad_models_leave_the_old_output(firesteel, samples):
    shutil.copy(samples("fixed.engine"), "a.engine")
    whole = samples("lookup.onnx").read_bytes()
    unknown = "g (float x) => (float y) { [one] a = local.Foo(x) [two] y = local.Bar(a) }"
    for content, words in [
        (whole[: len(whole) // 2], ["truncated"]),
        (b"", ["not a whole ONNX model"]),
        (b"<html>Not found</html>", ["not an ONNX model"]),
        (samples("fixed.engine").read_bytes(), ["already an engine"]),
        (onnx_models.parse(unknown).SerializeToString(), ["Foo", "'one'", "Bar", "'two'"]),
    ]:
        Path("bad.onnx").write_bytes(content)
        message = firesteel.error("build", "bad.onnx", "-o", "a.engine")
        assert all(word in message for word in words), message
    assert "No such file" in firesteel.error("build", "absent.onnx", "-o", "a.engine")
    assert "directory" in firesteel.error("build", ".", "-o", "a.engine")
    assert Path("a.engine").read_bytes() == samples("fixed.engine").read_bytes()
    assert {path.name for path in Path().iterdir()} == {"a.engine", "bad.onnx"}


@pytest.mark.usefixtures("no_compiler")
@pytest.mark.parametrize("output", [".", "new/", "absent/a.engine", "file/a.engine", "a" * 300])
def test_an_unwritable_output_is_reported_first(firesteel, samples, output):
    Path("file").touch()
    assert "cannot write" in firesteel.error("build", samples("scale.onnx"), "-o", output)


@pytest.mark.usefixtures("no_compiler")
@pytest.mark.parametrize("output", ["model", "./link", "twin", "weights", "other.onnx"])
def test_no_part_of_a_model_is_overwritten(firesteel, output):
    weights = {"w": onnx_models.random(300)}
    model = onnx_models.parse("g (float[300] x) => (float[300] y) { y = Add(x, w) }", **weights)
    onnx.save(model, "model", "protobuf", save_as_external_data=True, location="weights")
    Path("link").symlink_to("model")
    shutil.copy("model", "other.onnx")
    if output == "twin":
        os.link("model", "twin")
    firesteel.error("build", "model", "-o", output)
