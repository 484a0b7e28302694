"""Networks checked three ways: as they are, read back from ONNX, and in ONNX Runtime."""

import onnx
import onnxruntime

import firesteel as fs
from firesteel import graph
from tests.graphs import assert_same


def by_hand(function, *types):
    """A type is a float32 shape or `(dtype, shape)`."""
    network = fs.Network()
    typed = (x if x and isinstance(x[-1], tuple) else ("float32", x) for x in types)
    results = function(*(network.input(f"x{n}", *each) for n, each in enumerate(typed)))
    for n, result in enumerate(results if isinstance(results, list | tuple) else [results]):
        network.output(f"y{n}", result)
    return network


def evaluate(network, *inputs):
    graph.check(network.graph)
    return graph.evaluate(network.graph, inputs)


def in_onnx_runtime(model, names, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options)
    return session.run(None, dict(zip(names, inputs, strict=True)))


def check_saved(network, *cases, **reading):
    """Each case is a list of inputs. Returns the model."""
    model = network.to_onnx()
    onnx.checker.check_model(model, full_check=True)
    again = fs.read(model, **reading)
    assert (again.input_names, again.output_names) == (network.input_names, network.output_names)
    for inputs in cases:
        expected = evaluate(network, *inputs)
        for actual in evaluate(again, *inputs), in_onnx_runtime(model, again.input_names, inputs):
            for got, wanted in zip(actual, expected, strict=True):
                assert_same(got, wanted)
    return model


def operators(network):
    return [layer.operator for layer in network.layers]
