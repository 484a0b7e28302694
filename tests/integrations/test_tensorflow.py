import pytest

import firesteel as fs
from tests.onnx_models import assert_close, parse, random
from tests.tensorflow_models import POWER_DIFFERENCE

pytestmark = pytest.mark.heavy
X, Y = random(6, 3), random(6, 3, seed=1)


@pytest.fixture(scope="module")
def tf():
    import tensorflow

    return tensorflow


def test_an_engine(tf):
    from firesteel.integrations.tensorflow import function

    model = parse("g (float[n, 3] x, float[n, 3] y) => (z) { z = Sub(x, y) }")
    subtract = function(fs.build(model))
    assert_close(subtract(y=tf.constant(Y), x=X)["z"].numpy(), X - Y)
    with pytest.raises(fs.ShapeError):
        subtract(X, Y[:2])

    @tf.function
    def traced(x, y):
        z = subtract({"x": x, "y": y})["z"]
        assert z.shape == X.shape
        return z * 2

    assert_close(traced(X, Y).numpy(), (X - Y) * 2)
    batches = tf.data.Dataset.from_tensor_slices((X, Y)).batch(4).map(subtract, 2)
    assert batches.element_spec == {"z": tf.TensorSpec((None, 3))}
    assert_close(tf.concat([batch["z"] for batch in batches], 0).numpy(), X - Y)


def test_operators(tf):
    from firesteel.integrations.tensorflow import function

    power, softmax = function(POWER_DIFFERENCE), function(fs.ops.softmax)
    assert_close(power(tf.constant(X), Y, p=3).numpy(), (X - Y) ** 3)
    specs = [tf.TensorSpec((None, 3))] * 2
    traced = tf.function(lambda x, y: softmax(power(x, y), axes=1), input_signature=specs)
    assert traced.get_concrete_function().output_shapes.as_list() == [None, 3]
    assert_close(traced(X, Y).numpy(), tf.nn.softmax((X - Y) ** 2).numpy())
    layer = tf.keras.layers.Lambda(lambda x: power(x, x / 2), output_shape=(3,))
    model = tf.keras.Sequential([tf.keras.Input((3,)), layer])
    assert_close(model.predict(X, verbose=0), X * X / 4)
