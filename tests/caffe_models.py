"""Small Caffe models for tests and benchmarks, and OpenCV's answers for them."""

import numpy as np

from firesteel.importers.caffe.weights import net_class


def caffemodel(blobs, syntax=2):
    """The bytes for `{layer: [array, ...]}`. Syntaxes 0 and 1 give every blob four axes."""
    net = net_class()()
    for name, arrays in blobs.items():
        layer = net.layers.add() if syntax == 2 else net.old_layers.add()
        layer = layer.inner.add() if syntax == 0 else layer
        layer.name.append(name.encode())
        for array in map(np.asarray, arrays):
            blob = layer.blobs.add(floats=[array.astype("<f4").tobytes()])
            if syntax == 2:
                blob.shape.add(sizes=array.shape)
                continue
            fields = blob.num, blob.channels, blob.height, blob.width
            for field, size in zip(fields, (1, 1, 1, *array.shape)[-4:], strict=True):
                field.append(size)
    return net.SerializeToString()


def layer(kind, name, bottoms, section="", tops=None):
    ends = [f'bottom: "{x}"' for x in bottoms.split()]
    ends += [f'top: "{x}"' for x in (tops or name).split()]
    return f'layer {{ name: "{name}" type: "{kind}" {" ".join(ends)} {section} }}\n'


def declared(inputs):
    """The text that declares inputs in the shapes of these arrays."""
    shapes = (" ".join(f"dim: {n}" for n in x.shape) for x in inputs.values())
    pairs = zip(inputs, shapes, strict=True)
    return "".join(f'input: "{name}" input_shape {{ {shape} }}\n' for name, shape in pairs)


def opencv(prototxt, weights):
    import cv2

    net = cv2.dnn.readNetFromCaffe(*(np.frombuffer(x, np.uint8) for x in (prototxt, weights)))
    net.enableWinograd(False)
    return net


def opencv_outputs(prototxt, weights, inputs, name=""):
    """The tops of the layer with this name, or else of the last."""
    net = opencv(prototxt, weights)
    for key, x in inputs.items():
        net.setInput(x, key)
    return list(net.forwardAndRetrieve([name or net.getLayerNames()[-1]])[0])
