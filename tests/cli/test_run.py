import os
import platform
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

import firesteel as fs


@pytest.mark.parametrize(
    "inputs",
    [
        ["x=x.npy", "factor=2"],
        ["x.npy", "2"],
        ["factor=2", "x.npy"],
        ["both.npz"],
        ["x=both.npz", "factor=both.npz"],
        ["x=other.npz:first", "other.npz:second"],
        ["x.pb", "factor=2.0"],
        ["x=a=b.npy", "factor=2e0"],
    ],
)
def test_ways_to_give_inputs(firesteel, samples, x, inputs):
    np.savez("both.npz", x=x, factor=2)
    np.savez_compressed("other.npz", first=x, second=2)
    np.save("a=b.npy", np.asfortranarray(x.astype(">f8")))
    onnx.save_tensor(onnx.numpy_helper.from_array(x, "x"), "x.pb")
    options = [f"--input={text}" for text in inputs]
    assert firesteel("run", samples("scale.engine"), *options, "--output", "y.npz").out == ""
    assert list(np.load("y.npz")) == ["y"]
    np.testing.assert_array_equal(np.load("y.npz")["y"], np.maximum(2 * x, 0))


def test_one_output_as_npy(firesteel, samples, x):
    firesteel("run", samples("fixed.engine"), "-i", "x.npy", "-o", "y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), -x)
    inputs = ["-i", "1", "-i", "1"]
    assert "Use .npz" in firesteel.error("run", samples("lookup.engine"), *inputs, "-o", "y.npy")


@pytest.mark.usefixtures("x")
def test_other_outputs(firesteel, samples):
    run = ["run", samples("fixed.engine"), "-i", "x.npy", "-o"]
    firesteel(*run, os.devnull)
    assert ".npz or a .npy" in firesteel.error(*run, "y.json")


def test_summaries(firesteel, samples):
    def summary(values):
        return firesteel("run", samples("scale.engine"), "-i", values, "-i", "1").out

    assert summary("1,-2,0.5") == "y  float32[1, 3]  1, 0, 0.5\n"
    assert summary("[[1,2,3],[4,nan,7],[inf,5,6]]") == (
        "y  float32[3, 3]  min 1, mean 4, max 7 at [1, 2], 1 NaN, 1 infinite\n"
    )


def test_strings(firesteel, samples):
    run = ["run", samples("text.engine"), "-i", 'a=["x=", "é"]', "-i", "b='1','2'"]
    assert firesteel(*run).out == "c  string[2]  'x=1', 'é2'\n"
    firesteel(*run, "-o", "c.npz")
    assert np.load("c.npz")["c"].tolist() == ["x=1", "é2"]


def test_sequences_go_in_and_out_of_an_archive(firesteel, saved, x):
    model = """g (seq(float[N, 3]) s, float[N, 3] x) => (seq(float[N, 3]) t) {
        t = SequenceInsert(s, x)
    }"""
    firesteel("build", saved(model), "-o", "a.engine")
    np.savez("s.npz", **{"s/0": 2 * x, "s/1": 3 * x})
    firesteel("run", "a.engine", "-i", "s.npz", "-i", "x.npy", "-o", "t.npz")
    result = np.load("t.npz")
    assert list(result) == ["t/0", "t/1", "t/2"]
    np.testing.assert_array_equal(list(result.values()), [2 * x, 3 * x, x])


def test_bfloat16_goes_in_as_saved_and_out_widened(firesteel, samples, x):
    types = ["--dtype", "x=bfloat16", "--dtype", "y=bfloat16"]
    firesteel("build", samples("fixed.onnx"), "-o", "a.engine", *types)
    np.save("half.npy", half := x.astype(ml_dtypes.bfloat16))
    firesteel("run", "a.engine", "-i", "half.npy", "-o", "y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), -half.astype(np.float32), strict=True)


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        (["idz=1", "attention_mask=1"], "there is no input 'idz'"),
        (["ids=1"], "'attention_mask' is missing"),
        (["ids=1.5", "1"], "needs int64"),
        (["ids=[[[1]]]", "1"], "rank 3"),
        (["ids=1,2", "1,1,1"], "ShapeError"),
        (["ids=10", "1"], "'embed'"),
        (["ids=1", "ids=2"], "twice"),
        (["1", "1", "1"], "more values than inputs"),
        (["ids=absent.npy", "1"], "'absent.npy': No such file"),
        (["ids=[[1],[2,3]]", "1"], "rows of equal length"),
        (["ids=", "1"], "neither a file nor a value"),
    ],
)
def test_bad_inputs_leave_the_old_output(firesteel, samples, inputs, words):
    Path("y.npz").write_text("old")
    options = [f"--input={text}" for text in inputs]
    assert words in firesteel.error("run", samples("lookup.engine"), *options, "-o", "y.npz")
    assert Path("y.npz").read_text() == "old"


def test_bad_engines(firesteel, samples):
    whole = samples("fixed.engine").read_bytes()
    Path("cut").write_bytes(whole[:-100])
    Path("flipped").write_bytes(whole[:5000] + bytes([whole[5000] ^ 1]) + whole[5001:])
    other = "aarch64" if platform.machine() == "x86_64" else "x86-64-v3"
    fs.build(samples("fixed.onnx"), target=other).save("foreign")
    for command in ("run", "bench", "profile"):
        assert "damaged" in firesteel.error(command, "cut")
        assert "damaged" in firesteel.error(command, "flipped")
        assert f"built for {other}" in firesteel.error(command, "foreign")
        assert "No such file" in firesteel.error(command, "absent")
        assert "firesteel build" in firesteel.error(command, samples("fixed.onnx"))


@pytest.mark.usefixtures("x")
def test_what_it_reads_is_never_overwritten(firesteel, samples):
    for output in ("x.npy", samples("fixed.engine")):
        message = firesteel.error("run", samples("fixed.engine"), "-i", "x.npy", "-o", output)
        assert "this command reads it" in message
