import io
import json
import zipfile

import numpy as np
import pytest

import firesteel as fs

pytestmark = pytest.mark.heavy


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    with torch.no_grad():
        yield torch


def module_of(torch, function):
    return type("Model", (torch.nn.Module,), {"forward": staticmethod(function)})()


def same(engine, inputs, *expected):
    for actual, wanted in zip(engine.run(inputs).values(), expected, strict=True):
        np.testing.assert_allclose(actual, wanted.numpy(), rtol=1e-4, atol=1e-5)


def test_a_module_is_read_for_inference_and_left_as_it_was(torch):
    nn = torch.nn
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.ReLU(True))
    shapes = {"input": (fs.Range(1, 4), 3, "height", None)}
    network = fs.read(model, example_inputs=torch.randn(1, 3, 8, 8), shapes=shapes)
    assert all(part.training for part in model.modules())
    expected = [(x, model.eval()(x)) for x in (torch.randn(1, 3, 5, 8), torch.randn(4, 3, 11, 8))]
    model[0].weight.neg_()
    engine = fs.build(network, refittable=True)
    assert [x.name for x in engine.outputs] == ["output"]
    assert engine.inputs[0].shape[1:] == (3, "height", 8)
    for x, y in expected:
        same(engine, x, y)
    engine.refit({name: model.state_dict()[name] for name in engine.weights})
    same(engine, x, model(x))
    with pytest.raises(fs.ShapeError):
        engine.run(torch.randn(5, 3, 8, 8))


def test_a_recurrent_layer_takes_any_length(torch):
    model, x = torch.nn.LSTM(4, 6, batch_first=True, bidirectional=True), torch.randn(3, 7, 4)
    engine = fs.build(model, example_inputs=x[:1, :4], shapes={"input": ("batch", "steps", 4)})
    y, (h, c) = model(x)
    same(engine, x, y, h, c)


def test_names_of_nested_inputs_and_outputs(torch):
    def function(x, states, scale, mask=None):
        return {"total": x + states[1] * scale, "parts": [x, states[0] - x], "none": mask}

    x, y = torch.randn(2, 3)
    example = {"x": x, "states": [x, x.numpy()], "scale": 2}
    engine = fs.build(module_of(torch, function), example_inputs=example)
    assert [spec.name for spec in engine.outputs] == ["total", "parts_0", "parts_1"]
    same(engine, {"x": x, "states_0": y, "states_1": -x}, -x, x, y - x)


def test_a_branch_on_a_size_becomes_a_guard(torch):
    model = module_of(torch, lambda x: x + 1 if x.shape[0] % 2 == 0 and x.shape[1] > 4 else x - 1)
    free = [[torch.export.Dim.DYNAMIC] * 2]
    engine = fs.build(saved(torch, model, torch.ones(4, 6), dynamic_shapes=free))
    same(engine, torch.ones(6, 5), torch.full((6, 5), 2))
    for shape in [(3, 6), (4, 4)]:
        with pytest.raises(fs.ShapeError, match="traced for"):
            engine.run(torch.ones(shape))


def test_state_is_an_input_and_an_output(torch):
    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(2))

        def forward(self, x):
            self.total += x
            return torch.cond(x.sum() > 0, torch.sin, torch.cos, (self.total.clone(),))

    engine, x = fs.build(saved(torch, Counter(), torch.ones(2))), torch.tensor([1.0, 2.0])
    assert [spec.name for spec in engine.outputs] == ["output", "new_total"]
    same(engine, {"x": x, "total": x}, (2 * x).sin(), 2 * x)
    same(engine, {"x": -x, "total": 2 * x}, x.cos(), x)


def saved(torch, model, *example, **keywords):
    file = io.BytesIO()
    torch.export.save(torch.export.export(model, example, **keywords), file)
    return file.getvalue()


def test_programs_and_files_keep_their_free_sizes(torch, tmp_path):
    import transformers

    config = transformers.BertConfig(hidden_size=24, num_hidden_layers=1, intermediate_size=32)
    model = transformers.BertModel(config).eval()
    sizes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim("length", max=40)}
    ids, path = torch.randint(100, (1, 13)), tmp_path / "model.pt2"
    path.write_bytes(saved(torch, model, torch.ones(2, 8).long(), dynamic_shapes=[sizes]))
    engine = fs.build(path)
    assert [spec.name for spec in engine.outputs] == ["last_hidden_state", "pooler_output"]
    same(engine, {"input_ids": ids}, *model(ids).values())
    with pytest.raises(fs.ShapeError, match="traced for 0 to 40"):
        engine.run(torch.ones(1, 41).long())
    network = fs.read(torch.export.load(path), shapes={"input_ids": (1, 13)})
    assert network.graph.outputs[0].shape == (1, 13, 24)
    network = fs.read(model, example_inputs=torch.ones(2, 8).long(), dynamic_shapes=[sizes])
    assert str(network.graph.outputs[0].shape[1]) == "length"


def edited(data, suffix, change):
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(result, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if name.endswith(suffix) else old.read(name))
    assert result.getvalue() != data
    return result.getvalue()


def test_a_file_is_never_run(torch, tmp_path, monkeypatch):
    model, free = torch.nn.Linear(3, 2), [{0: torch.export.Dim.DYNAMIC}]
    data = saved(torch, model, torch.ones(4, 3), dynamic_shapes=free)
    monkeypatch.delattr(torch, "load")
    assert fs.read(edited(data, "sample_inputs/model.pt", lambda _: b"no pickle")).output_names

    def replacing(old, new):
        return lambda text: text.replace(old, new)

    def with_rule(text):
        return json.dumps(json.loads(text) | {"guards_code": ["print(1)"]})

    for suffix, change, message in [
        ("weights_config.json", replacing(b'pickle": false', b'pickle": true'), "in a pickle"),
        ("model.json", replacing(b"Symbol(", b"print("), "in place of a size"),
        ("model.json", replacing(b'"input"', b'"a=print(1)"'), "into Python source"),
        (
            "model.json",
            replacing(b"ops.aten.linear.default", b"seed"),
            "not support:\n  torch.seed",
        ),
        ("model.json", replacing(b"aten.linear", b"aten.from_file"), "aten::from_file"),
        ("model.json", with_rule, "cannot check: print"),
        ("model.json", lambda text: text[:100], "is damaged"),
    ]:
        with pytest.raises(fs.Error, match=message):
            fs.read(edited(data, suffix, change))


def test_mistakes_name_the_way_out(torch):
    linear, x = torch.nn.Linear(3, 2), torch.ones(2, 3)
    branching = module_of(torch, lambda x: x if x.sum() > 0 else -x)
    unknown = module_of(torch, lambda x: torch.linalg.qr(x)[1] + torch.special.airy_ai(x))
    for model, keywords, message in [
        (linear, {}, "needs `example_inputs`"),
        (x, {}, "not Tensor"),
        (linear, {"example_inputs": {"x": x}}, r"do not fit Linear.forward\(input\)"),
        (linear, {"example_inputs": x, "shapes": {"x": (2, 3)}}, "It has 'input'"),
        (linear, {"example_inputs": x, "shapes": {"input": (2,)}}, "example has rank 2"),
        (linear, {"example_inputs": x.T}, "cannot trace Linear"),
        (branching, {"example_inputs": x}, "still runs under torch.compile"),
        (unknown, {"example_inputs": x}, "(?s)linalg_qr.*airy_ai"),
        (torch.nn.Linear(3, 2, device="meta"), {"example_inputs": x.to("meta")}, "has no values"),
    ]:
        with pytest.raises(fs.Error, match=message):
            fs.read(model, **keywords)
