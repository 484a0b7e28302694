"""TensorFlow models for tests and benchmarks."""

import numpy as np

import firesteel as fs

POWER_DIFFERENCE = fs.Operator(
    "PowerDifference",
    domain="example",
    attributes={"p": 2},
    rule=lambda x, y: (x.dtype, x.shape),
    numpy=lambda x, y, *, p: (x - y) ** p,
)


def keras_application(name, side, **options):
    """A Keras application that gives logits, and two pictures for it.

    With its initial statistics, its activations would fade to nothing and any answer would match.
    So each normalization gets random factors, and the statistics of some random pictures.
    """
    import keras

    keras.utils.set_random_seed(0)
    chance, shape = np.random.default_rng(0), (side, side, 3)
    model = getattr(keras.applications, name)(
        weights=None, input_shape=shape, classifier_activation=None, **options
    )
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
            layer.gamma.assign(chance.uniform(0.3, 0.7, layer.gamma.shape))
            layer.beta.assign(chance.uniform(0, 1, layer.beta.shape))
    pictures = chance.standard_normal((4, *shape)) * chance.uniform(0.5, 2, (4, 1, 1, 3))
    model(pictures, training=True)
    return model, pictures[:2].astype(np.float32)
