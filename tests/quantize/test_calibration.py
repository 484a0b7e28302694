import json

import numpy as np
import pytest

import firesteel as fs
from firesteel import graph
from firesteel.quantize.methods import METHODS, Observed
from tests import onnx_models
from tests.graphs import random
from tests.quantize import networks
from tests.quantize.networks import chain, rows


def errors(calibration, model=None, sample=None):
    model, sample = model or chain(), sample or rows(1, seed=9)[0]
    narrow = networks.quantized(model, "int8", calibration=calibration)
    (actual,), (expected,) = (
        graph.evaluate(narrow, [sample["x"]]),
        onnx_models.evaluate(model, sample),
    )
    return (actual - expected) / expected.std()


def rms(x):
    return np.sqrt(np.mean(x**2))


@pytest.mark.parametrize("name", METHODS)
def test_methods_keep_the_bulk_and_all_but_min_max_cut_an_outlier(name):
    samples = np.random.default_rng(0).standard_normal((20, 100_000))
    samples[3, 0] = 30
    seen = Observed("layer", samples.min(1), samples.max(1), *np.histogram(samples, 2048))
    low, high = METHODS[name](seen)
    assert samples.min() <= low < -2.5
    assert high == 30 if name == "min-max" else 2.5 < high < 15


def test_smoothing_saves_a_layer_with_outliers():
    plain, smooth = (rms(errors(fs.Calibrator(rows(), smoothing=s))) for s in (0, 0.5))
    assert smooth < plain / 4


def test_bias_correction_removes_the_mean_error():
    model = onnx_models.parse("m (float[n, 256] x) => (y) { y = MatMul(x, w) }", w=random(256, 16))
    sample = {"x": random(512, 256) + 5}
    off, on = (
        errors(fs.Calibrator([sample], bias_correction=b), model, sample).mean(0) for b in (0, 1)
    )
    assert rms(on) < rms(off) / 5


def test_a_method_of_ones_own_sees_each_activation():
    seen = {}

    def halved(observed):
        seen[observed.layer] = len(observed.highs), observed.counts.sum()
        return observed.lows.min() / 8, observed.highs.max() / 8

    assert rms(errors(fs.Calibrator(iter(rows()), method=halved))) > 0.3
    assert list(seen) == ["first", "second", "third"] and seen["first"] == (4, 4 * 64 * 32)
    with pytest.raises(fs.OptionError, match=r"for 'first' it gave \(0, nan\)"):
        errors(fs.Calibrator(rows(), method=lambda _: (0, np.nan)))


@pytest.fixture(scope="module")
def cached(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")
    for n, sample in enumerate(rows()):
        np.savez(folder / f"{n}.npz", **sample)
    (folder / "notes.txt").write_text("not a sample")
    return folder / "cache.json", errors(fs.Calibrator(folder, cache=folder / "cache.json"))


def test_a_cache_gives_the_same_graph_without_reading_data(cached):
    path, first = cached
    unread = map(pytest.fail, ["the data was read"])
    assert (errors(path) == first).all() and (
        errors(fs.Calibrator(unread, cache=path)) == first
    ).all()


def test_a_sample_may_have_no_name(cached, tmp_path):
    for n, sample in enumerate(rows()):
        (np.savez if n % 2 else np.save)(tmp_path / str(n), sample["x"])
    assert (errors(tmp_path) == cached[1]).all()


def test_other_settings_calibrate_again(cached, tmp_path):
    (path := tmp_path / "cache.json").write_bytes(cached[0].read_bytes())
    errors(fs.Calibrator(rows(), method="min-max", cache=path))
    assert json.loads(path.read_text())["settings"]["method"] == "min-max"


@pytest.mark.parametrize("dropped", ["", "weights"])
def test_a_cache_serves_a_release_that_imports_the_model_otherwise(cached, tmp_path, dropped):
    content = json.loads(cached[0].read_text())
    changed = {key: x for key, x in content.items() if key != dropped} | {"model": "other"}
    (path := tmp_path / "cache.json").write_text(json.dumps(changed))
    with pytest.raises(fs.OptionError, match="calibrated for another model"):
        errors(path)
    path.write_text(json.dumps(changed | {"release": "other"}))
    with pytest.warns(UserWarning, match="another release"):
        assert (errors(path) == cached[1]).all()
    errors(fs.Calibrator(rows(), cache=path))
    assert json.loads(path.read_text()) == content


def test_a_cache_is_refused_for_other_weights(cached):
    other = chain()
    other.graph.initializer[2].raw_data = random(32, 32, seed=7).tobytes()
    for calibration in (cached[0], fs.Calibrator(rows(), cache=cached[0])):
        with pytest.raises(fs.OptionError, match="calibrated for another model"):
            errors(calibration, other)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"low": "-1"}, "activation 1: 'low' and 'high' must be numbers"),
        ({"high": float("nan")}, "must be finite"),
        ({"low": 1}, "must hold 0"),
        ({"smoothing": [1, 2]}, "needs 1 or 32 numbers"),
        ({"smoothing": [0]}, "'smoothing' must be within"),
        ({"layers": ["other"]}, "no range for 'first'"),
        ({"layers": ["first", "second"]}, "an earlier activation has the same layer"),
    ],
)
def test_a_damaged_cache(cached, tmp_path, change, message):
    content = json.loads(cached[0].read_text())
    content["activations"][0] |= change
    (path := tmp_path / "cache.json").write_text(json.dumps(content))
    with pytest.raises(fs.OptionError, match=message):
        errors(path)


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        (None, fs.OptionError, "int8 needs calibration"),
        (3, fs.OptionError, "an iterable of inputs or a folder, not int"),
        ([], fs.InputError, "is empty"),
        ("/no/such/folder", fs.FileError, "cannot read '/no/such/folder'"),
        ("/no/such.json", fs.FileError, "cannot read '/no/such.json'"),
        ([{"z": random(2, 32)}], fs.InputError, "sample 0: there is no input 'z'"),
        ([*rows(1), {"x": random(32)}], fs.ShapeError, "sample 1: input 'x' has rank 1"),
        ([{"x": random(2, 31)}], fs.ShapeError, "sample 0: .*31"),
        ([{"x": random(2, 32) * np.inf}], fs.DataError, "sample 0: input 'x' holds NaN or inf"),
        ([{"x": random(2, 32) * 1e37}], fs.DataError, "sample 0: NaN or infinity reaches .*second"),
        ([{"x": random(0, 32)}], fs.DataError, "every sample leaves the input of .*first.* empty"),
        ([{"x": np.zeros((2, 32))}], fs.DataError, "every sample is all zeros"),
    ],
)
def test_bad_data(data, error, message):
    with pytest.raises(error, match=message):
        fs.build(chain(), precision="int8", calibration=data)


def test_bad_settings(tmp_path):
    with pytest.raises(fs.InputError, match=r"holds no \.npz"):
        fs.build(chain(), precision="int8", calibration=tmp_path)
    with pytest.raises(fs.OptionError, match="only int8 takes calibration"):
        fs.build(chain(), calibration=rows())
    with pytest.raises(fs.OptionError, match=r"no calibration method 'kl'.*entropy"):
        fs.Calibrator(method="kl")
    with pytest.raises(fs.OptionError, match="smoothing must be from 0 to 1"):
        fs.Calibrator(smoothing=2)


@pytest.mark.heavy
def test_other_targets_share_one_calibration():
    stages, lines = [], []
    engine = fs.build(
        chain(),
        target=["aarch64", "x86-64-v2"],
        precision="int8",
        calibration=iter(rows()),
        progress=lambda *step: stages.append(step),
        report=lines.append,
    )
    assert stages.count(("calibrating, 2 of 2", 3, 4)) == 1
    assert "float32 products on aarch64: 3 in int8" in lines
    assert networks.error(engine, chain(), rows(1)[0]) < 0.1
