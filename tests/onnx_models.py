"""Small ONNX models for tests, and the ways to run them."""

import os

import numpy as np
import onnx
from onnx import helper, numpy_helper

import firesteel as fs
from firesteel import graph
from firesteel.importers.onnx import read

IR_VERSION = 10
DOMAINS = {"com.microsoft": 1, "ai.onnx.ml": 3}


def parse(text, opset=21, **weights):
    """A model from the ONNX text of its graph and functions. Keywords become initializers."""
    if not text.lstrip().startswith("<"):
        versions = {"": opset, "local": 1, **DOMAINS}
        imports = ", ".join(f'"{domain}": {version}' for domain, version in versions.items())
        text = f"<ir_version: {IR_VERSION}, opset_import: [{imports}]>\n{text}"
    model = onnx.parser.parse_model(text)
    model.graph.initializer.extend(_initializers(weights))
    return model


def _initializers(arrays):
    return [numpy_helper.from_array(np.asarray(data), name) for name, data in arrays.items()]


def one_node(
    operator, inputs, *, constant=(), free=(), outputs=1, opset=21, domain="", **attributes
):
    """A model of one node, and the arrays to run it on.

    `inputs` maps names to arrays, with None for an input that is left out. Those named in
    `constant` become initializers, and those named in `free` have every size left open.
    """
    arrays = {name: np.asarray(x) for name, x in inputs.items() if x is not None}
    feeds = {name: x for name, x in arrays.items() if name not in constant}
    declared = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(x.dtype),
            [None] * x.ndim if name in free else x.shape,
        )
        for name, x in feeds.items()
    ]
    results = [f"output{n}" for n in range(outputs)]
    names = [name if name in arrays else "" for name in inputs]
    body = helper.make_graph(
        [helper.make_node(operator, names, results, domain=domain, **attributes)],
        operator,
        declared,
        [onnx.ValueInfoProto(name=name) for name in results],
        _initializers({name: arrays[name] for name in constant if name in arrays}),
    )
    versions = {"": opset, **({domain: DOMAINS.get(domain, 1)} if domain else {})}
    imports = [helper.make_opsetid(*pair) for pair in versions.items()]
    return helper.make_model(body, ir_version=IR_VERSION, opset_imports=imports), feeds


def evaluate(model, inputs, /, **options):
    """The outputs, as a list, by the NumPy meaning of the imported graph."""
    network = read(model, **options)
    graph.check(network.graph)
    arrays = [_boxed(inputs[x.name], x) for x in network.graph.inputs]
    return list(map(_unboxed, graph.evaluate(network.graph, arrays)))


def _boxed(item, declared):
    """In a graph, a sequence or an optional is a scalar object."""
    is_string = isinstance(item, str) or getattr(item, "dtype", None) == np.dtype(object)
    if declared.type != (np.dtype(object), ()) or is_string:
        return item
    box = np.empty((), object)
    box[()] = np.asarray(item) if isinstance(item, np.generic) else item
    return box


def _unboxed(x):
    is_box = x.dtype == object and x.shape == () and not isinstance(x.item(), str)
    return x.item() if is_box else x


def run(model, inputs, /, *, rtol=None, atol=None, **options):
    """The outputs, as a list. The engine's must agree with those of the NumPy evaluation."""
    expected = evaluate(model, inputs, **options)
    engine = fs.build(model, **options)
    outputs = list(engine.run({spec.name: inputs[spec.name] for spec in engine.inputs}).values())
    assert_close(outputs, expected, rtol=rtol, atol=atol)
    return outputs


def onnxruntime_outputs(model, inputs):
    """ONNX Runtime's outputs, with its optimizer off: that has bugs of its own."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(None, {name: _feed(x) for name, x in inputs.items()})


def _feed(x):
    return np.asarray(x) if isinstance(x, np.generic) else x


def compare(model, inputs, /, *, rtol=None, atol=None, **options):
    """`run`, for a model whose outputs must also be ONNX Runtime's."""
    outputs = run(model, inputs, rtol=rtol, atol=atol, **options)
    assert_close(outputs, onnxruntime_outputs(model, inputs), rtol=rtol, atol=atol)
    return outputs


def assert_close(actual, expected, *, rtol=None, atol=None):
    """Equal types and shapes, and equal values: for floats, within a tolerance for their type."""
    if expected is None or isinstance(expected, dict):
        assert actual == expected
        return
    if isinstance(expected, list | tuple):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair, rtol=rtol, atol=atol)
        return
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if "float" not in expected.dtype.name:
        np.testing.assert_array_equal(actual, expected)
        return
    usual = {"float64": 1e-9, "float32": 1e-4, "float16": 4e-3}.get(expected.dtype.name, 2e-2)
    np.testing.assert_allclose(
        actual.astype(np.float64),
        expected.astype(np.float64),
        usual if rtol is None else rtol,
        usual / 10 if atol is None else atol,
    )


def random(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)
