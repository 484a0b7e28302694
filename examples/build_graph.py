"""Build a network by hand, save it as ONNX, edit what is read back, and call operators at once.

    python examples/build_graph.py [FOLDER]

The model and its drawings go to FOLDER, or to a new temporary one.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import firesteel as fs
from firesteel import ops

generator = np.random.default_rng(0)


def random(*shape):
    return generator.standard_normal(shape, np.float32)


def check(title, actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)
    print(f"{title}: agrees with NumPy")


FILTERS, CENTRES = random(8, 3, 1, 1), random(4, 8) / 4


def classifier():
    """Pictures of any size to the odds of four classes, by the distance to each one's centre."""
    network = fs.Network()
    pictures = network.input("pictures", "float32", ("batch", 3, "height", "width"))
    sharpen = network.input("sharpen", "bool", ())

    maps = ops.convolution(pictures, network.constant(FILTERS, name="filters"))
    maps.producer.name = "stem"
    features = ops.mean(ops.relu(maps), (2, 3))
    gaps = features[:, None] - network.constant(CENTRES, name="centres")
    scores = -ops.reduce_sum(gaps**2, -1)
    scores.producer.name = "scores"

    def doubled_three_times():
        return ops.for_loop(3, lambda trip, x: x * 2, scores)

    network.output("odds", ops.softmax(ops.if_else(sharpen, doubled_three_times, lambda: scores)))
    return network


def numpy_scores(pictures, activation, distance):
    features = activation(np.einsum("nchw,oc->nohw", pictures, FILTERS[..., 0, 0])).mean((2, 3))
    return -distance(features[:, None] - CENTRES).sum(-1)


def numpy_softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def by_hand(folder):
    network = classifier()
    print(network)
    engine = fs.build(network)
    for pictures, sharpen in (random(1, 3, 32, 32), False), (random(5, 3, 20, 48), True):
        odds = engine.run({"pictures": pictures, "sharpen": sharpen})["odds"]
        scores = numpy_scores(pictures, lambda x: np.maximum(x, 0), np.square)
        check(f"pictures of {pictures.shape}", odds, numpy_softmax(scores * (8 if sharpen else 1)))

    try:
        network.tensor("scores") @ network.tensor("filters")
    except fs.ShapeError as error:
        print(f"a mistake is reported at its line: {error}")

    network.draw(folder / "classifier.svg")
    network.save(folder / "classifier.onnx")


@fs.rewrite("Sub", "Pow")
def city_block(difference, power):
    """A pass of our own: absolute differences in place of squared ones."""
    return abs(difference.output) if power.inputs[1].data == 2 else None


def edited(folder):
    network = fs.read(folder / "classifier.onnx", rewrites=[city_block])
    (relu,) = network.layer("stem").output.consumers
    network.replace(relu, ops.tanh(relu.inputs[0]))
    network.insert("pictures", lambda x: x * 2 - 1)
    (branch,) = network.find("If")
    network.rewire(network.find("Softmax")[0], 0, "scores")  # Nothing needs the branch any more.
    assert branch not in network.layers
    network.remove_input("sharpen")
    network.output("scores")
    print(network)

    network.draw(folder / "edited.svg")
    network.save(folder / "edited.onnx")
    pictures = random(2, 3, 16, 16)
    outputs = fs.build(folder / "edited.onnx").run(pictures)
    check("the edited model", outputs["scores"], numpy_scores(pictures * 2 - 1, np.tanh, np.abs))


def at_once():
    weight = random(16, 64)

    @ops.graph
    def head(x):
        return ops.softmax(ops.linear(ops.relu(x), weight))

    for x in random(3, 64), random(100, 64):
        check(f"a graph operator on {x.shape}", head(x), numpy_softmax(np.maximum(x, 0) @ weight.T))
    print(ops.engine_cache())

    # In the explicit form, the results and the working memory are the caller's.
    result = head.infer_shapes(ops.Spec(x.shape, x.dtype))
    out = fs.Buffer(result.shape, result.dtype)
    workspace = fs.Buffer(head.workspace_size(x), "uint8")
    head.execute(x, out=out, workspace=workspace, stream=fs.Stream()).result()
    check("the explicit form", out.numpy(), numpy_softmax(np.maximum(x, 0) @ weight.T))


def main():
    folder = Path(sys.argv[1] if sys.argv[1:] else tempfile.mkdtemp(prefix="build_graph-"))
    folder.mkdir(parents=True, exist_ok=True)
    by_hand(folder)
    edited(folder)
    at_once()
    print(f"the models and their drawings are in {folder}")


if __name__ == "__main__":
    main()
