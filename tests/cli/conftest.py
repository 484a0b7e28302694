import json
from dataclasses import dataclass

import numpy as np
import onnx
import pytest

import firesteel as fs
from firesteel.cli import main
from tests import onnx_models

TABLE = onnx_models.random(10, 4)
MODELS = {
    "scale": onnx_models.parse(
        """scale (float[batch, 3] x, float factor) => (float[batch, 3] y) {
            [multiply] product = Mul(x, factor)
            [rectify] y = Relu(product)
        }"""
    ),
    "lookup": onnx_models.parse(
        """lookup (int64[batch, length] ids, int64[batch, length] attention_mask)
                => (float[batch, length, 4] vectors, int64 count) {
            [embed] vectors = Gather(table, ids)
            [total] count = ReduceSum<keepdims = 0>(attention_mask)
        }""",
        table=TABLE,
    ),
    "fixed": onnx_models.parse("fixed (float[2, 3] x) => (float[2, 3] y) { y = Neg(x) }"),
    "text": onnx_models.parse(
        "text (string[n] a, string[n] b) => (string[n] c) { [join] c = StringConcat(a, b) }"
    ),
}
onnx.helper.set_model_props(MODELS["scale"], {"author": "a tester"})


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


class CommandLine:
    def __init__(self, capsys):
        self.capsys = capsys

    def __call__(self, *arguments, status=0):
        with pytest.raises(SystemExit) as ending:
            main(list(map(str, arguments)))
        result = Result(ending.value.code, *self.capsys.readouterr())
        assert result.status == status, result.err
        return result

    def error(self, *arguments):
        """The one message of a command that must fail."""
        result = self(*arguments, status=1)
        assert result.out == ""
        assert result.err.startswith("firesteel: ")
        return result.err


@pytest.fixture
def firesteel(capsys, tmp_path, monkeypatch):
    """Runs a command line in this process, in an empty folder, and checks its status."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("firesteel.runtime.limits._BYTES", 1 << 20)
    monkeypatch.setattr("firesteel.runtime.limits._ROUNDS", 1000)
    return CommandLine(capsys)


@pytest.fixture(scope="session")
def samples(tmp_path_factory):
    """Gives the path of "NAME.onnx" or "NAME.engine" for one of `MODELS`."""
    folder = tmp_path_factory.mktemp("samples")

    def path(filename):
        name, ending = filename.split(".")
        if not (folder / filename).exists():
            if ending == "onnx":
                onnx.save(MODELS[name], folder / filename)
            else:
                fs.build(MODELS[name]).save(folder / filename)
        return folder / filename

    return path


@pytest.fixture
def saved(tmp_path):
    """Saves a model, given as a proto or as ONNX text, with its tensors renamed."""

    def save(model, renamed=None, **weights):
        model = onnx_models.parse(model, **weights) if isinstance(model, str) else model
        model = onnx.ModelProto.FromString(model.SerializeToString())
        names = renamed or {}
        for item in (*model.graph.input, *model.graph.output, *model.graph.node):
            item.name = names.get(item.name, item.name)
        for node in model.graph.node:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]
        onnx.save(model, tmp_path / "model.onnx")
        return tmp_path / "model.onnx"

    return save


@pytest.fixture
def x(tmp_path):
    """An input for "scale" and "fixed", which is also in x.npy."""
    array = onnx_models.random(2, 3)
    np.save(tmp_path / "x.npy", array)
    return array
