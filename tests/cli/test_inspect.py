import platform

import onnx
import pytest

import firesteel as fs
from firesteel import compiler
from tests import onnx_models


@pytest.mark.parametrize("name", ["scale", "text"])
def test_a_model_and_its_engine_say_the_same(firesteel, samples, name):
    model = firesteel("inspect", samples(f"{name}.onnx"), "--json").json
    engine = firesteel("inspect", samples(f"{name}.engine"), "--json").json
    assert model.items() <= engine.items()
    assert model["host_operators"] == (["node 'join' (StringConcat)"] if name == "text" else [])


@pytest.mark.parametrize("filename", ["scale.engine", "scale.onnx"])
def test_kernels_and_memory(firesteel, samples, filename):
    text = firesteel("inspect", samples(filename), "--kernels", "--size", "batch=5").out
    for words in ("float32[batch, 3]", "multiply, rectify", "on x [5, 3]", "author  a tester"):
        assert words in text


def test_bounds(firesteel, samples):
    text = firesteel("inspect", samples("scale.onnx"), "--shape", "x=2..8,3").out
    assert text.count("2 <= batch <= 8") == 2


def test_an_engine_for_another_cpu(firesteel, samples):
    other = "aarch64" if platform.machine() == "x86_64" else "x86-64-v3"
    fs.build(samples("fixed.onnx"), target=other).save("a.engine")
    text = firesteel("inspect", "a.engine").out
    assert f"Target {other} (cannot run here" in text
    assert "float32[2, 3]" in text


@pytest.mark.parametrize("stage", compiler.STAGES)
def test_stages(firesteel, samples, stage):
    text = firesteel("inspect", samples("scale.onnx"), "--stage", stage).out
    assert text == compiler.stage_text(samples("scale.onnx"), stage) + "\n"


def test_a_skipped_pass_shows_in_the_graph(firesteel, saved):
    path = saved("g (float[3] x) => (float[3] y) { a = Neg(x) y = Neg(a) }")
    stage = ["inspect", path, "--stage", "optimized"]
    assert "neg" not in firesteel(*stage).out
    assert "neg" in firesteel(*stage, "--skip-pass", "identities").out


def test_bad_options(firesteel, samples):
    assert "imported" in firesteel.error("inspect", samples("scale.onnx"), "--stage", "last")
    assert "need the model" in firesteel.error(
        "inspect", samples("scale.engine"), "--stage", "plan"
    )
    assert "'join'" in firesteel.error("inspect", samples("text.onnx"), "--no-host-operators")
    assert "No such file" in firesteel.error("inspect", "absent")


def test_names_are_never_markup_or_escapes(firesteel, saved):
    name = "[bold]a[/x]\x1b[2J\n\x9b\u202e:smile:"
    shown = r"[bold]a[/x]\x1b[2J\n\x9b\u202e:smile:"
    model = onnx_models.parse("g (float[n] x) => (float[n] y) { [node] y = Neg(x) }")
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = name
    onnx.helper.set_model_props(model, {name: name})
    path = saved(model, {"x": f"{name}x", "y": name, "node": name})
    texts = [
        firesteel("build", path, "-o", "a.engine").out,
        firesteel("inspect", path).out,
        firesteel("inspect", "a.engine", "--kernels").out,
        firesteel("run", "a.engine", "-i", "1").out,
        firesteel("bench", "a.engine", "--duration", 0).out,
        firesteel("profile", "a.engine", "--duration", 0).out,
        firesteel("compare", path, "a.engine").out,
        firesteel.error("run", "a.engine"),
        *(firesteel("inspect", path, "--stage", stage).out for stage in compiler.STAGES),
    ]
    for text in texts:
        assert shown in text
        assert text.replace("\n", "").isprintable()
