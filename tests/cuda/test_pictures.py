import numpy as np
import pytest

import firesteel as fs
from tests import pictures


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        (("n", 3, 6, 5), {"fit": "letterbox", "channels": "bgr"}),
        (("n", 4, 6, 1), {"like": "opencv", "filter": "bicubic"}),
    ],
)
def test_pictures_from_the_host_and_from_the_device(gpu, shape, settings):
    network, image = pictures.identity(shape), fs.ImageInput(scale=1, **settings)
    engine = fs.build(network, target="cuda", images=image)
    frame = pictures.picture("i420", 13, 17, matrix="bt709")
    given = [
        frame,
        frame.crop((3, 1, 12, 9)),
        *(pictures.picture(x, 5, 9) for x in ("nv12", "bgra")),
    ]
    pictures.assert_within_rounding(
        engine.run(given)["y"], pictures.by_numpy(network, image, given)
    )
    batch = pictures.noise(2, 9, 11, 3)
    resident = engine.run(fs.Buffer.from_array(batch, gpu))["y"]
    pictures.assert_within_rounding(resident, pictures.by_numpy(network, image, batch))
    np.testing.assert_array_equal(engine.run(batch)["y"], resident)
