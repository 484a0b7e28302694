import pytest

import firesteel as fs
from tests import graphs, pictures


def check(image, shape, tiles=None):
    network, given = pictures.identity(shape), pictures.assorted()
    engine = graphs.build(network.graph, tiles, images=image)
    assert graphs.kinds(engine).count("resample") == 1
    expected = pictures.by_numpy(network, image, given)
    pictures.assert_within_rounding(engine.run(given)["y0"], expected)


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        (("n", 3, 35, 19), {"filter": "bicubic", "channels": "bgr"}),
        (("n", 6, 8, 1), {"like": "opencv", "fit": "letterbox"}),
    ],
)
def test_the_kernel_agrees_with_numpy(shape, settings):
    check(fs.ImageInput(scale=1, **settings), shape)


@pytest.mark.parametrize("dtype", ["uint8", "float16"])
def test_channels_last_are_stored_as_whole_pixels(dtype):
    given, settings = pictures.assorted(), {"fit": "letterbox", "fill": (1, 2, 3)}
    planar = pictures.engine(**settings).run(given)["y"]
    pixels = pictures.engine(("n", *pictures.SIZE, 3), dtype, **settings).run(given)["y"]
    assert (pixels == planar.transpose(0, 2, 3, 1)).all()


@pytest.mark.heavy
@pytest.mark.parametrize("tiles", graphs.TILE_TABLES)
def test_each_vector_width(tiles):
    check(fs.ImageInput(scale=1, fit="crop", shorter=40), ("n", 3, 35, 33), tiles)
