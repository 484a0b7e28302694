"""A model's names are text wherever they go, and never reach the code that is generated."""

import ctypes
import json
import shutil
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

import firesteel as fs
from firesteel.backends.cpu import assembler
from firesteel.cli import main
from tests.onnx_models import assert_close, parse, random

MARK = "qzq"
# It would end a string, a comment or a line in LLVM, Python, C, JSON, XML, DOT or a format.
ODD = f"{MARK}\"'''\\ */ ??/ %s {{0}} </text>&\r\n\t\x1b\u2028\u202eé名😀#;{MARK}\\"
INPUTS = [random(2, 8, 5, 5), np.int64([1, 0])]


def model(name=lambda word: f"{word}{ODD}"):
    """Every tensor, node and size is renamed. It has a guard, a checked index and a branch."""
    proto = parse(
        """g (float[n, 8, h, 5] x, int64[k] ids) => (y, picked) {
            c = Conv<pads = [1, 1, 1, 1]>(x, w)  r = Relu(c)  s = Softmax(r)  m = MatMul(s, v)
            picked = Gather(m, ids)  total = ReduceSum<keepdims = 0>(x)  on = Cast<to = 9>(total)
            y = If(on) <then_branch = a () => (p) { p = Neg(m) },
                        else_branch = b () => (q) { q = Abs(m) }>
        }""",
        w=random(8, 8, 3, 3),
        v=random(5, 4),
    )
    for body in (proto.graph, *(a.g for a in proto.graph.node[-1].attribute)):
        for item in (*body.input, *body.output, *body.initializer):
            item.name = name(item.name)
        for size in (size for x in body.input for size in x.type.tensor_type.shape.dim):
            if size.dim_param:
                size.dim_param = name(size.dim_param)
        for node in body.node:
            node.name = name(node.op_type)
            node.input[:], node.output[:] = map(name, node.input), map(name, node.output)
    onnx.helper.set_model_props(proto, {name("key"): name("value")})
    return proto


def answers(engine):
    return list(engine.run(INPUTS).values())


@pytest.fixture(scope="module")
def engine():
    return fs.build(model(), refittable=True)


def test_llvm_sees_no_name(monkeypatch):
    sources, assemble = [], assembler.assemble_all
    monkeypatch.setattr(
        assembler, "assemble_all", lambda x, *rest: sources.extend(x) or assemble(x, *rest)
    )
    odd = fs.build(model())
    assert sources and not any(MARK in source for source in sources)
    assert_close(answers(odd), answers(fs.build(model(str))))


@pytest.mark.heavy
def test_triton_sees_no_name(monkeypatch):
    from firesteel.backends.cuda import toolchain

    jobs, compile_all = [], toolchain.compile_all
    monkeypatch.setattr(
        toolchain, "compile_all", lambda x, *rest: jobs.extend(x) or compile_all(x, *rest)
    )
    built = fs.build(model(), target="cuda:sm_90")
    assert jobs and not any(MARK in job.key for job in jobs)
    assert built.inputs[0].name == f"x{ODD}"


def test_the_engine_file_and_errors(engine):
    loaded = fs.load(engine.image.data)
    assert list(loaded.run(INPUTS)) == [f"y{ODD}", f"picked{ODD}"]
    assert loaded.inputs[0].shape[0] == f"n{ODD}" and f"w{ODD}" in loaded.weights
    assert loaded.metadata == {f"key{ODD}": f"value{ODD}"}
    loaded.refit(model())
    with pytest.raises(fs.DataError) as caught:
        loaded.run([INPUTS[0], np.int64([7])])
    assert repr(f"Gather{ODD}") in str(caught.value) and str(caught.value).isprintable()


def test_a_trace(engine, tmp_path):
    with fs.Profiler() as profiler:
        engine.run(INPUTS)
    profiler.save_timeline(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_bytes())["traceEvents"]
    assert any(f"Conv{ODD}" in event["args"].get("layers", "") for event in events)


def test_drawings_and_a_saved_model():
    odd, plain = fs.read(model()), fs.read(model(str))
    tags = [[x.tag for x in ElementTree.fromstring(n.to_svg()).iter()] for n in (odd, plain)]
    assert tags[0] == tags[1]
    for text in (fs.Network.to_dot, str):
        assert len(text(odd).splitlines()) == len(text(plain).splitlines())
    assert fs.read(odd.to_onnx()).output_names == odd.output_names


@pytest.mark.heavy
def test_a_calibration_cache_and_a_layer_file(tmp_path):
    cache, rules = tmp_path / "cache.json", tmp_path / "layers.json"
    calibration = fs.Calibrator([INPUTS], cache=cache)
    fs.tune(model(), [INPUTS], budget=1e-5, precision="int8", calibration=calibration).save(rules)
    assert f"MatMul{ODD}" in json.loads(rules.read_bytes())
    fs.build(model(), precision="int8", calibration=cache, layers=rules)
    assert [f"Conv{ODD}"] in [x["layers"] for x in json.loads(cache.read_bytes())["activations"]]


@pytest.mark.parametrize(
    "line",
    [
        "inspect engine --kernels",
        "inspect model.onnx --stage plan",
        "run engine in.npz",
        "profile engine --duration 0 --no-limits",
        "compare model.onnx engine -i in.npz",
        pytest.param(
            "compare model.onnx --layers -i in.npz --chart a.svg", marks=pytest.mark.heavy
        ),
    ],
)
def test_a_terminal_gets_no_control_character(line, engine, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    engine.save("engine")
    onnx.save(model(), "model.onnx")
    np.savez("in.npz", **{spec.name: x for spec, x in zip(engine.inputs, INPUTS, strict=True)})
    with pytest.raises(SystemExit) as ending:
        main(line.split())
    out, err = capsys.readouterr()
    assert (ending.value.code, err) == (0, "")
    assert MARK in out and all(map(str.isprintable, out.split("\n")))
    assert not any(row.startswith(r"\t\x1b") for row in out.split("\n"))  # What follows a newline.
    for chart in tmp_path.glob("*.svg"):
        assert any(MARK in (x.text or "") for x in ElementTree.parse(chart).iter())


@pytest.mark.heavy
@pytest.mark.skipif(not shutil.which("cc"), reason="it needs a C compiler")
def test_an_export(engine, tmp_path):
    library, *texts = fs.export.to_c(engine, tmp_path, name="odd")
    assert not any(MARK in path.read_text() for path in texts)
    c, handle = ctypes.CDLL(library), ctypes.c_void_p()
    assert c.fs_engine_create(c.odd_model, 1, ctypes.byref(handle)) == 0
    c.fs_output.restype = ctypes.POINTER(ctypes.c_char_p)
    assert c.fs_output(handle, 1)[0].decode() == f"picked{ODD}"
    c.fs_engine_destroy(handle)


@pytest.mark.heavy
def test_metrics():
    from prometheus_client.parser import text_string_to_metric_families

    from firesteel.serve.metrics import Metrics

    metrics, name = Metrics(), 'a"} 1\nb{c="\\ é名'
    metrics.watch(name, lambda: 0)
    metrics.add_request(name, 200, 0.1)
    metrics.add_batch(name, 1, 0.1)
    families = list(text_string_to_metric_families(metrics.text().decode()))
    own = [x for family in families for x in family.samples if x.name.startswith("firesteel")]
    assert own and {x.labels["model"] for x in own} == {name}


def test_names_that_are_not_utf8_are_escaped(tmp_path, monkeypatch):
    monkeypatch.setenv("FIRESTEEL_CACHE", str(tmp_path))
    data = model(lambda word: word + MARK).SerializeToString().replace(MARK.encode(), b"\xe9t\xe9")
    session = fs.InferenceSession(data)
    feed = {x.name: array for x, array in zip(session.get_inputs(), INPUTS, strict=True)}
    assert list(feed) == [r"x\xe9t\xe9", r"ids\xe9t\xe9"]
    assert session.run([r"picked\xe9t\xe9"], feed)[0].shape == (2, 8, 5, 4)
    assert fs.read(onnx.ModelProto.FromString(data)).metadata == {
        r"key\xe9t\xe9": r"value\xe9t\xe9"
    }
