import numpy as np
import pytest

import firesteel as fs
from firesteel.format.pictures import Column
from firesteel.runtime import native
from firesteel.runtime.picture_inputs import native_inputs
from tests import pictures
from tests.onnx_models import parse
from tests.pictures import noise


def run(given):
    return pictures.engine().run(given)["y"]


def test_padded_rows_regions_and_reversed_channels_are_read_in_place():
    engine, frame, other = pictures.engine(), noise(50, 64, 3), noise(9, 9, 3)
    given = [frame[7:40, 3:50], other[..., ::-1], fs.Picture(frame).crop((3, 7, 50, 40))]
    memory, table, _ = native_inputs(given, engine.inputs, engine.device)
    starts = native.address_of(memory) + table[:, Column.START]
    assert starts.tolist() == [x.ctypes.data for x in (given[0], other, frame)]
    np.testing.assert_array_equal(
        run(given), run([given[0].copy(), given[1].copy(), given[0].copy()])
    )


def test_one_batch_may_span_the_address_space():
    given = [noise(3, 4, 3), pictures.picture("i420", 5, 7)]  # On the heap, and mapped.
    np.testing.assert_array_equal(run(given), np.concatenate(list(map(run, given))))


def test_other_layouts_and_pixel_sizes():
    x = noise(30, 20, 4)
    for view in (x[::-1], x[:, ::2], x.transpose(1, 0, 2), np.broadcast_to(x[:1], x.shape)):
        np.testing.assert_array_equal(run(view), run(view[..., :3].copy()))
    np.testing.assert_array_equal(run(x[..., 0]), run(x[..., :1].repeat(3, 2)))
    assert run([]).shape == (0, 3, *pictures.SIZE)


def test_i420_in_one_padded_block():
    y, u, v = noise(8, 16), noise(4, 8), noise(4, 8, seed=1)
    block = np.concatenate([y, u.reshape(2, 16), v.reshape(2, 16)])
    padded = fs.Picture(block[:, :12], "i420")
    assert all(np.shares_memory(plane, block) for plane in padded.planes)
    np.testing.assert_array_equal(
        run(padded), run(fs.Picture((y[:, :12], u[:, :6], v[:, :6]), "i420"))
    )


def test_sizes_are_measured_on_whatever_a_run_takes():
    model = parse("g (float[n, 3, h, w] x) => (y) { y = Neg(x) }")
    engine = fs.load(fs.build(model, images=fs.ImageInput("nv12")), memory_limit=1 << 20)
    frame = noise(12, 10)
    odd = fs.Picture(frame, "nv12").crop((0, 0, 7, 5))
    for given in (frame, frame[None], odd, [odd, odd]):
        assert engine.infer_shapes(given)["y"] == engine.run(given)["y"].shape
    assert engine.infer_shapes([(3, 12, 10)])["y"] == (3, 3, 8, 10)


def test_no_boxes_and_boxes_with_more_columns():
    assert fs.ImageInput(size=4).picture_boxes([], 8, 8).shape == (0, 4)
    with pytest.raises(fs.ShapeError, match="no score or label"):
        fs.ImageInput(size=4).picture_boxes(np.ones((2, 6)), 8, 8)


def test_a_box_is_rounded_and_clipped():
    x = noise(20, 30, 3)
    part = fs.Picture(x).crop((-5, 2.6, 12.2, 99))
    np.testing.assert_array_equal(part.array(), x[3:, :12])
    np.testing.assert_array_equal(part.crop((4, 4, 99, 6)).array(), x[7:9, 4:12])
    assert part.crop((50, 50, 60, 60)).shape == (1, 1)
    for box in [(0, 0, np.nan, 1), (1, 2, 3), (5, 5, 2, 9)]:
        with pytest.raises(fs.InputError, match="left, top, right"):
            part.crop(box)


def test_a_batcher_puts_pictures_of_any_size_in_one_run():
    given, sizes = [noise(5 + n, 30 - n, 3) for n in range(4)], []
    batcher = fs.Batcher(
        pictures.engine(), max_batch=4, timeout=60, on_batch=lambda n, _: sizes.append(n)
    )
    results = [future.result()["y"] for future in list(map(batcher.submit, given))]
    np.testing.assert_array_equal(np.concatenate(results), run(given))
    assert sizes == [4]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (np.zeros((1, 3, 8, 8), np.float32), "uint8, neither scaled nor encoded, not float32"),
        ("photo.jpg", "not str"),
        (noise(3, 8, 8), "1, 3 or 4 bytes a pixel"),
        (noise(0, 8, 3), "needs a height and a width"),
        (noise(1, 70_000, 3), "the limit is 65535"),
    ],
)
def test_what_is_no_picture(given, message):
    with pytest.raises(fs.Error, match=message):
        run(given)


def test_planes_must_agree():
    with pytest.raises(fs.ShapeError, match="even height"):
        fs.Picture(noise(10, 8), "nv12")
    with pytest.raises(fs.ShapeError, match=r"needs \[5, 5, 1\] and \[3, 3, 2\]"):
        fs.Picture((noise(5, 5), noise(2, 4)), "nv12")
