import pickle

import numpy as np
import pytest

import firesteel as fs
from firesteel.format.pictures import Column
from firesteel.passes import images
from firesteel.runtime.picture_inputs import native_inputs
from firesteel.runtime.placement import Placement
from tests import onnx_models, pictures
from tests.pictures import SIZE, noise

POOLED = onnx_models.parse(
    """pooled (float[n, 3, h, w] x, float[n, 1] gain) => (float[n, 4] y, int64[4] shape) {
        shape = Shape(x)
        features = Conv(x, filters)
        means = GlobalAveragePool(features)
        flat = Flatten(means)
        y = Mul(flat, gain)
    }""",
    filters=onnx_models.random(4, 3, 1, 1),
)
ONE = np.ones((1, 1), np.float32)


def test_mean_scale_order_and_layout():
    mean, std, x = (0.4, 0.5, 0.6), (0.2, 0.3, 0.25), noise(2, *SIZE, 3)
    engine = pictures.engine(("n", *SIZE, 3), scale=None, mean=mean, std=std, channels="bgr")
    np.testing.assert_allclose(engine.run(x)["y"], (x[..., ::-1] / 255 - mean) / std, atol=1e-5)


def test_an_input_may_be_named_as_in_tensorflow():
    network = pictures.identity()
    name = network.graph.inputs[0].name
    (spec,) = images.attach(network, {f"{name}:0": fs.ImageInput()}).pictures
    assert spec.name == name


def test_a_model_of_bytes_with_free_sides_gets_each_picture_as_it_is():
    engine = pictures.engine(("h", "w", 3), "uint8", scale=None)
    for x in (noise(5, 70, 3), noise(40, 3, 3)):
        np.testing.assert_array_equal(engine.run(x)["y"], x)
    frame = pictures.picture("i420", 41, 30)
    np.testing.assert_array_equal(
        engine.run(frame.crop((3, 1, 30, 41)))["y"], engine.run(frame)["y"][1:, 3:]
    )
    assert engine.infer_shapes([(1, 6, 9, 3)]) == {"y": (6, 9, 3)}


@pytest.mark.parametrize(
    ("matrix", "span", "yuv"),
    [  # White, black, red, green and blue, from the standards' tables of colour bars.
        (
            "bt601",
            "limited",
            [(235, 128, 128), (16, 128, 128), (81, 90, 240), (145, 54, 34), (41, 240, 110)],
        ),
        (
            "bt709",
            "limited",
            [(235, 128, 128), (16, 128, 128), (63, 102, 240), (173, 42, 26), (32, 240, 118)],
        ),
        (
            "bt2020",
            "limited",
            [(235, 128, 128), (16, 128, 128), (74, 97, 240), (164, 47, 25), (29, 240, 119)],
        ),
        (
            "bt601",
            "full",
            [(255, 128, 128), (0, 128, 128), (76, 85, 255), (150, 44, 21), (29, 255, 107)],
        ),
    ],
)
def test_colour_bars(matrix, span, yuv):
    bars = [np.uint8([[y] * 2, [y] * 2, [u, v]]) for y, u, v in yuv]
    given = [
        fs.Picture(x, format, matrix=matrix, range=span)
        for format in ("nv12", "i420")
        for x in bars
    ]
    rgb = [(255, 255, 255), (0, 0, 0), *255 * np.eye(3)]
    np.testing.assert_allclose(pictures.engine().run(given)["y"][..., 0, 0], rgb * 2, atol=1)


@pytest.mark.parametrize(("align", "left"), [("center", 13), ("corner", 0)])
def test_a_letterbox_and_the_way_back(align, left):
    engine = pictures.engine(fit="letterbox", align=align, fill=(1, 2, 3))
    expected = np.tile(np.float32([1, 2, 3])[:, None, None], SIZE)
    expected[:, :, left : left + 11] = 200
    np.testing.assert_array_equal(
        engine.run(np.full((420, 220, 3), 200, np.uint8))["y"][0], expected
    )
    boxes = engine.inputs[0].image.picture_boxes([[left + 1, 2, 99, 20]], 420, 220)
    np.testing.assert_allclose(boxes, [[20, 40, 220, 400]])


def test_a_size_fixes_a_models_free_sides_and_other_inputs_stay(tmp_path):
    images = {"x": fs.ImageInput("nv12", size=(4, 6), range="full")}
    fs.build(POOLED, images=images).save(tmp_path / "engine")
    engine = fs.load(tmp_path / "engine", memory_limit=1 << 20)
    assert list(map(str, engine.inputs)) == ["uint8[n, x.rows, x.width]", "float32[n, 1]"]
    given = {"x": np.uint8([[255] * 8] * 4 + [[128] * 8] * 2), "gain": 2 * ONE}
    white = fs.build(POOLED).run([np.ones((1, 3, 4, 6), np.float32), 2 * ONE])
    from_network = fs.build(fs.read(POOLED), images=images)
    for outputs in (
        engine.submit(given).result(),
        pickle.loads(pickle.dumps(engine)).run(given),
        from_network.run(given),
    ):
        np.testing.assert_allclose(outputs["y"], white["y"], rtol=1e-5)
        assert outputs["shape"].tolist() == [1, 3, 4, 6]


@pytest.mark.heavy
def test_pictures_calibrate_and_the_engine_refits():
    image, samples = (
        fs.ImageInput(size=8),
        [{"x": noise(9 + n, 20, 3), "gain": ONE} for n in range(4)],
    )
    exact = fs.build(POOLED, images=image, refittable=True)
    rough = fs.build(POOLED, images=image, precision="int8", calibration=samples)
    before = exact.run(samples[0])["y"]
    np.testing.assert_allclose(rough.run(samples[0])["y"], before, atol=0.03)
    exact.refit({"filters": 2 * exact.weights["filters"]})
    np.testing.assert_allclose(exact.run(samples[0])["y"], 2 * before, rtol=1e-5)


@pytest.mark.parametrize(
    ("column", "value"),
    [
        (Column.FORMAT, 99),
        (Column.LEFT, 1),
        (Column.HEIGHT, 0),
        (Column.START, -1),
        (Column.PITCH, 2**62),
    ],
)
def test_native_code_checks_its_table(column, value):
    engine = pictures.engine()
    native = Placement(engine.image, engine.device, engine.program, 1, {})
    memory, table, largest = native_inputs(noise(5, 6, 3), engine.inputs, None)
    native.run([memory, table, largest])
    table[0, column] = value
    with pytest.raises(fs.DataError, match=r"picture 'x0'.*table"):
        native.run([memory, table, largest])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"format": "yuv"}, "one of: rgb, bgr"),
        ({"mean": (123.7, 116.3, 103.5)}, "give scale=1"),
        ({"mean": (0.1, 0.2)}, "one finite number or 3"),
        ({"std": 0}, "cannot be 0"),
        ({"size": (0, 5)}, "whole pixels"),
        ({"shorter": 256}, 'fit="crop"'),
        ({"fit": "crop", "shorter": 100, "size": 224}, "does not fit"),
        ({"fill": 300}, "from 0 to 255"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(fs.OptionError, match=message):
        fs.ImageInput(**settings)


@pytest.mark.parametrize(
    ("shape", "images", "message"),
    [
        ((1, 3, 8, 8), {"other": fs.ImageInput()}, r"inputs are \['x0'\]"),
        ((1, 3, 8, 8), {"x0": "rgb"}, "an ImageInput each"),
        ((1, 3, 8, 8), fs.ImageInput(size=9), r"height and width of \(9, 9\)"),
        ((1, 5, 8, 8), fs.ImageInput(), "1 or 3 channels"),
        ((1, 3, 8, "w"), fs.ImageInput(), "Give a `size`"),
        ((1, 1, 8, 8), fs.ImageInput(mean=(0, 0, 0)), "one channel"),
    ],
)
def test_settings_that_do_not_suit_the_model(shape, images, message):
    with pytest.raises(fs.Error, match=message):
        fs.build(pictures.identity(shape), images=images)


@pytest.mark.heavy
@pytest.mark.parametrize("like", ["pillow", "opencv"])
@pytest.mark.parametrize("name", ["nearest", "bilinear", "bicubic", "lanczos", "area"])
def test_a_resize_agrees_with_its_library(like, name):
    import cv2
    from PIL import Image

    def theirs(x):
        if like == "pillow":
            method = Image.Resampling["BOX" if name == "area" else name.upper()]
            return np.asarray(Image.fromarray(x).resize(SIZE[::-1], method))
        method = name.removeprefix("bi").replace("lanczos", "lanczos4").upper()
        return cv2.resize(x, SIZE[::-1], interpolation=getattr(cv2, f"INTER_{method}"))

    sizes = [(1, 1), (5, 3), SIZE, (42, 74), (10, 333), (60, 90), (301, 517), (1080, 1920)]
    given = [noise(*size, 3) for size in sizes]
    for x, y in zip(given, pictures.engine(filter=name, like=like).run(given)["y"], strict=True):
        np.testing.assert_allclose(y.transpose(1, 2, 0), theirs(x), atol=int(name != "nearest"))


@pytest.mark.heavy
def test_a_centre_crop_in_gray_agrees_with_pillow():
    from PIL import Image

    engine = pictures.engine((1, 1, 24, 24), fit="crop", shorter=32)
    for x, size, left, top in [
        (noise(108, 192, 3), (56, 32), 16, 4),
        (noise(99, 80, 3), (32, 39), 4, 8),
    ]:
        whole = np.asarray(Image.fromarray(x).convert("L").resize(size, Image.Resampling.BILINEAR))
        np.testing.assert_allclose(engine.run(x)["y"][0, 0], whole[top:, left:][:24, :24], atol=1)


@pytest.mark.heavy
@pytest.mark.parametrize("format", ["nv12", "nv21", "i420"])
def test_yuv_agrees_with_opencv(format):
    import cv2

    x = noise(90, 80).clip(16)  # OpenCV takes anything darker for black.
    rgb = cv2.cvtColor(x, getattr(cv2, f"COLOR_YUV2RGB_{format.upper()}"))
    y = pictures.engine(("h", "w", 3), "uint8", scale=None).run(fs.Picture(x, format))["y"]
    np.testing.assert_allclose(y.astype(int), rgb, atol=1)
