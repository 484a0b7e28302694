import numpy as np
import pytest

import firesteel as fs
from firesteel.cli import samples as made_up

ONCE = ("--duration", "0", "--json")


def shapes(report):
    return {each["name"]: each["shape"] for each in report["inputs"]}


def test_the_report(firesteel, samples):
    report = firesteel("bench", samples("lookup.engine"), "--threads", 1, *ONCE).json
    assert shapes(report) == {"ids": [1, 128], "attention_mask": [1, 128]}
    assert (report["runs"], report["threads"], report["streams"]) == (1, 1, 1)
    assert report["runs_per_second"] == pytest.approx(1 / report["seconds"])
    assert list(report["latency_ms"]) == ["min", "p50", "p90", "p95", "p99", "max", "mean"]
    text = firesteel("bench", samples("lookup.engine"), "--duration", 0).out
    assert all(word in text for word in ("made up", "runs/s", "p99"))


@pytest.mark.parametrize(
    "options",
    [
        ["--size", "batch=2", "--size", "length=3"],
        ["--shape", "ids=2x3"],
        ["--input", "ids=[[1,2,3],[4,5,6]]"],
        ["--input", "ids=1,2,3", "--batch", "2"],
        ["--size", "ids=?,3", "--batch", "2"],
    ],
)
def test_free_sizes(firesteel, samples, options):
    report = firesteel("bench", samples("lookup.engine"), *options, *ONCE).json
    assert shapes(report) == {"ids": [2, 3], "attention_mask": [2, 3]}


def test_streams(firesteel, samples):
    assert firesteel("bench", samples("scale.engine"), "--streams", 3, *ONCE).json["runs"] == 3


@pytest.mark.parametrize(("name", "uses_batcher"), [("scale", False), ("fixed", True)])
@pytest.mark.parametrize("streams", [1, 2])
def test_batches(firesteel, samples, name, uses_batcher, streams):
    options = ["--batch", 5, "--streams", streams, *ONCE]
    report = firesteel("bench", samples(f"{name}.engine"), *options).json
    assert (shapes(report)["x"], report["uses_batcher"]) == ([5, 3], uses_batcher)
    assert report["samples_per_second"] == pytest.approx(5 * report["runs_per_second"])


def test_made_up_values_suit_the_model(samples):
    sample = made_up.sample(fs.load(samples("lookup.engine")), [], {})
    assert sample.outputs["count"] == 128  # Nothing is masked out.
    assert np.ptp(sample.inputs["ids"]) > 0


def test_made_up_sizes_keep_the_models_rules(firesteel, saved):
    model = "g (float[n, c, h, w] x) => (float y) { y = Conv(x, w) }"
    path = saved(model, w=np.ones((1, 3, 1, 1), np.float32))
    firesteel("build", path, "-o", "a.engine", "--shape", "x=2..4,?,..16,?")
    assert shapes(firesteel("bench", "a.engine", *ONCE).json) == {"x": [2, 3, 16, 224]}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--size", "width=3"], "['batch']"),
        (["--size", "x=2,4"], "cannot have"),
        (["--size", "batch=n"], "only numbers"),
        (["--size", "batch=2", "--size", "x=3,3"], "both 2 and 3"),
        (["--size", "batch=2", "--input", "x=1,2,3"], "is 1 in an input"),
        (["--size", f"batch={10**17}"], "Error"),
        (["--input", "z=1"], "no input 'z'"),
        (["--duration", "nan"], "finite"),
        (["--threads", "0"], "threads must be"),
        (["--device", "abacus"], "no device"),
    ],
)
def test_bad_options(firesteel, samples, options, words):
    assert words in firesteel.error("bench", samples("scale.engine"), *options)
