import numpy as np
import pytest

import firesteel as fs
from tests import pictures
from tests.graphs import random

MODEL = "same (float[n, 3, 4, 6] x) => (float[n, 3, 4, 6] y) { y = Identity(x) }"


def test_build_describe_and_measure(firesteel, saved):
    settings = "x format=BGR fit=letterbox scale=1/127.5 mean=1,1,0.5"
    built = firesteel("build", saved(MODEL), "-o", "engine", "--image", settings).out
    assert "uint8[n, x.height, x.width, 3]" in built and "mean=1,1,0.5" in built
    expected = {"fit": "letterbox", "scale": 1 / 127.5, "mean": (1, 1, 0.5)}
    image = fs.ImageInput("bgr", size=(4, 6), layout="nchw", **expected)
    assert fs.load("engine").inputs[0].image == image
    assert firesteel("inspect", "engine", "--json").json["inputs"][0]["image"]["format"] == "bgr"
    report = firesteel("bench", "engine", "--size", "x=2,30,50,3", "--duration", 0, "--json").json
    assert report["inputs"][0]["shape"] == [2, 30, 50, 3]
    assert "without --image" in firesteel.error("compare", "model.onnx", "engine")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("colour=red", "any of: format, matrix"),
        ("size=4x6", "HEIGHT,WIDTH"),
        ("mean=0.5, 0.5", "with commas between"),
        ("scale=1/0", "1/255"),
        ("'x", "No closing quotation"),
        ("y", "the inputs are ['x']"),
    ],
)
def test_bad_settings(firesteel, saved, settings, message):
    assert message in firesteel.error("build", saved(MODEL), "-o", "engine", "--image", settings)


@pytest.mark.heavy
def test_run_takes_a_picture(firesteel, saved, samples, tmp_path):
    from PIL import Image

    rgb = pictures.noise(4, 6, 3)
    Image.fromarray(rgb).save("photo.PNG")
    calibration = "--precision", "int8", "--calibration", tmp_path
    firesteel("build", saved(MODEL), "-o", "engine", "--image", "format=nv12 scale=1", *calibration)
    for given in (["photo.PNG"], ["-i", "x=photo.PNG"]):
        firesteel("run", "engine", *given, "-o", "y.npy")
        np.testing.assert_array_equal(np.load("y.npy")[0].transpose(1, 2, 0), rgb)
    (tmp_path / "bad.jpg").write_text("text")
    assert "cannot decode 'bad.jpg'" in firesteel.error("run", "engine", "bad.jpg")
    assert "with --image" in firesteel.error("run", samples("fixed.engine"), "photo.PNG")


@pytest.mark.heavy
def test_precision_is_judged_on_pictures(firesteel, saved, tmp_path):
    from PIL import Image

    (tmp_path / "photos").mkdir()
    for n in range(2):
        Image.fromarray(pictures.noise(9, 7, 3, seed=n)).save(f"photos/{n}.png")
    text = "g (float[n, 3, 4, 6] x) => (y) { [mix] y = Conv(x, w) }"
    model = saved(text, w=random(16, 3, 1, 1))
    reduced = "--image", "x", "--precision", "int8", "--calibration", "photos", "--json"
    for given in ([], ["--data", "photos"], ["-i", "photos/0.png"]):
        (layer,) = firesteel("compare", model, "--layers", *given, *reduced).json["layers"]
        assert layer["name"] == "mix" and layer["total_error"] < 0.05
    tuning = "--data", "photos", "--budget", "0.5", "-o", "layers.json"
    assert firesteel("tune", model, *tuning, *reduced).json["error"] < 0.05
