"""Engines that only preprocess, and pictures in every format."""

import functools

import numpy as np

import firesteel as fs
from firesteel import graph
from firesteel.format.pictures import FORMATS
from firesteel.passes import images
from firesteel.runtime.picture_inputs import native_inputs
from tests import graphs

SIZE = 21, 37


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).integers(0, 256, shape, np.uint8)


def identity(shape=("n", 3, *SIZE), dtype="float32"):
    return graph.Network(graphs.trace(lambda x: x, (dtype, shape)), ["y"])


@functools.cache
def engine(shape=("n", 3, *SIZE), dtype="float32", **settings):
    """Its output is the model's input, in bytes unless the settings say otherwise."""
    return fs.build(identity(shape, dtype), images=fs.ImageInput(**{"scale": 1} | settings))


def picture(format, height, width, **colours):
    """Each plane has padded rows, and ends where a page that cannot be touched begins."""
    planes = []
    for n, step in enumerate(FORMATS[format].steps):
        rows, samples = ((height + 1) // 2, (width + 1) // 2) if n else (height, width)
        pitch = samples * step + 5
        memory = graphs.guarded(noise(rows * pitch - 5, seed=n))
        planes.append(np.ndarray((rows, samples, step), np.uint8, memory, 0, (pitch, step, 1)))
    return fs.Picture(planes if len(planes) > 1 else planes[0], format, **colours)


def assorted():
    """Every format, at sizes below, at and above a vector and a band, whole and in part."""
    sizes = [(1, 1), (2, 7), (9, 8), (16, 17), (33, 64), (75, 35), (150, 101), (40, 203)]
    whole = [picture(format, *size) for format in FORMATS for size in sizes]
    whole += [picture("nv12", 30, 40, matrix="bt709", range="full")]
    return whole + [x.crop((3, 5, x.width - 2, x.height)) for x in whole if x.height > 30]


def by_numpy(network, image, given):
    attached = images.attach(network, image)
    inputs = native_inputs([given], attached.pictures, None)
    return graph.evaluate(attached.graph, inputs)[0]


def assert_within_rounding(actual, expected):
    """A sum that lands on a half may round either way, in either pass."""
    errors = np.abs(np.subtract(actual, expected, dtype=np.float64))
    assert actual.shape == expected.shape
    assert errors.max() <= 2 and errors.mean() < 0.02
