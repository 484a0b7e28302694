"""Small models, each a kind of fault that compilers have shipped.

A file in `models/` is ONNX text. Each `# Run` after it lists the inputs, then the right outputs.
"""

from pathlib import Path

import onnx
import pytest
from onnx import numpy_helper

import firesteel as fs
from tests.onnx_models import assert_close, evaluate

FILES = sorted(Path(__file__).with_name("models").glob("*.onnxtxt"))
each_case = pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)


def load(path):
    text, *runs = path.read_text().split("\n# Run\n")
    model = onnx.parser.parse_model(text)
    names = [info.name for info in model.graph.input]
    data_sets = []
    for run in runs:
        tensors = onnx.parser.parse_graph(f"run () => () <{run}> {{}}").initializer
        arrays = list(map(numpy_helper.to_array, tensors))
        data_sets.append((dict(zip(names, arrays, strict=False)), arrays[len(names) :]))
    assert data_sets
    return model, data_sets


@each_case
def test_imported_graph(path):
    model, data_sets = load(path)
    for inputs, expected in data_sets:
        assert_close(evaluate(model, inputs), expected, rtol=1e-3, atol=1e-5)


@each_case
def test_one_engine_for_all_runs(path):
    model, data_sets = load(path)
    engine = fs.build(model)
    for inputs, expected in data_sets:
        assert_close(list(engine.run(inputs).values()), expected, rtol=1e-3, atol=1e-5)


@each_case
def test_known_sizes(path):
    """Passes and kernels take other paths once they know every size."""
    model, data_sets = load(path)
    inputs, expected = data_sets[-1]
    engine = fs.build(model, shapes={name: x.shape for name, x in inputs.items()})
    assert_close(list(engine.run(inputs).values()), expected, rtol=1e-3, atol=1e-5)


@each_case
def test_constant_inputs(path):
    """Folding must give what the kernels give."""
    model, data_sets = load(path)
    for inputs, expected in data_sets:
        assert_close(evaluate(model, {}, constants=inputs), expected, rtol=1e-3, atol=1e-5)
