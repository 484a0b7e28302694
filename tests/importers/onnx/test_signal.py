import numpy as np
import pytest

from firesteel import errors
from firesteel.graph.products import MatMul
from firesteel.importers.onnx import read
from tests.onnx_models import assert_close, compare, one_node, random, run


def pairs(z, dtype=np.float32):
    return np.stack([z.real, z.imag], -1).astype(dtype)


@pytest.mark.parametrize(
    ("length", "free"), [(1, []), (400, []), (1200, []), (1031, []), (521, ["x"])]
)
def test_any_length(length, free):
    x = random(2, length, 2)
    expected = pairs(np.fft.fft(x[..., 0].astype(float) + 1j * x[..., 1]))
    tolerance = 4e-6 * length**0.5
    actual = run(*one_node("DFT", {"x": x}, free=free), atol=tolerance)
    assert_close(actual, [expected], atol=tolerance)


@pytest.mark.parametrize("length", [6, 9, 1030])
def test_real_signals_there_and_back(length):
    x = random(2, length, 3, 1, dtype=np.float64)
    options = {"opset": 17, "onesided": 1, "constant": ["n"]}
    (half,) = run(*one_node("DFT", {"x": x}, **options))
    assert_close(half, pairs(np.fft.rfft(x[..., 0], axis=1), np.float64))
    inputs = {"x": half, "n": np.int64(length)}
    assert_close(run(*one_node("DFT", inputs, inverse=1, **options)), [x])


@pytest.mark.parametrize("length", [4, 11])
def test_a_signal_is_cut_or_filled_to_its_length(length):
    compare(*one_node("DFT", {"x": random(2, 7, 1), "n": np.int64(length)}, constant=["n"]))


@pytest.mark.parametrize("length", [2**16, 65537])
def test_a_long_signal_needs_no_long_product(length):
    nodes = read(one_node("DFT", {"x": random(1, length, 1)})[0]).graph.nodes
    assert max(n.inputs[0].shape[-1] for n in nodes if isinstance(n.primitive, MatMul)) <= 512


def test_a_bin_that_cancels_still_has_a_phase():
    x = np.zeros((3, 20, 1), np.float32)
    x[0, :2, 0], x[1, :2, 0] = (1, 1), (1, -1)
    (y,) = run(*one_node("DFT", {"x": x}, opset=17, onesided=1))
    assert_close(y, pairs(np.fft.rfft(x[..., 0])), atol=1e-6)
    assert y[:2].any(-1).all() and not y[2].any()


def test_bad_transforms_are_errors():
    with pytest.raises(errors.ShapeError, match="length 0"):
        run(*one_node("DFT", {"x": random(1, 0, 1)}))
    with pytest.raises(errors.ShapeError, match="axis -1"):
        run(*one_node("DFT", {"x": random(1, 4, 2), "n": None, "axis": np.int64(-1)}))
    with pytest.raises(errors.ShapeError, match="1 or 2"):
        run(*one_node("DFT", {"x": random(1, 4, 3)}))


@pytest.mark.parametrize("free", [[], ["x"]])
def test_stft_with_a_window(free):
    inputs = {"x": random(2, 100, 1), "step": np.int64(7), "window": random(20)}
    model, feeds = one_node("STFT", inputs, constant=["step", "window"], free=free)
    frames = np.lib.stride_tricks.sliding_window_view(inputs["x"][..., 0], 20, 1)[:, ::7]
    assert_close(run(model, feeds), [pairs(np.fft.rfft(frames * inputs["window"]))])
    if free:
        with pytest.raises(errors.ShapeError, match="from 19 samples"):
            run(model, {"x": random(2, 19, 1)})


def test_a_speech_models_mel_matrix():
    sizes = {"bands": np.int64(80), "length": np.int64(400), "rate": np.int64(16000)}
    inputs = sizes | {"low": np.float32(20), "high": np.float32(7600)}
    compare(*one_node("MelWeightMatrix", inputs))
