"""Whichever way a model is read, it opens no file outside its own storage."""

import contextlib
import itertools
import os
import sys

import numpy as np
import onnx
import pytest

import firesteel as fs
from firesteel.cli import main
from firesteel.importers import external_data
from tests.onnx_models import parse

WEIGHT = np.arange(600, dtype=np.float32)
X = np.ones(600, np.float32)
CONSTANT = "w = Constant<value = float[1] {0}>()"
PLACES = {
    "initializer": "g (float[600] x) => (float[600] y) { y = Add(x, w) }",
    "constant": f"g (float[600] x) => (float[600] y) {{ {CONSTANT}  y = Add(x, w) }}",
    "branch": f"""g (float[600] x) => (float[600] y) {{
        total = ReduceSum<keepdims = 0>(x)  is_on = Cast<to = 9>(total)
        y = If(is_on) <then_branch = a () => (float[600] p) {{ {CONSTANT}  p = Add(x, w) }},
                       else_branch = b () => (float[600] q) {{ q = Neg(x) }}>
    }}""",
    "function": f"""g (float[600] x) => (float[600] y) {{ y = local.shift(x) }}
        <domain: "local", opset_import: ["": 21]>
        shift (a) => (b) {{ {CONSTANT}  b = Add(a, w) }}""",
}


def model(place="initializer", location=None):
    proto = parse(PLACES[place], **({"w": WEIGHT} if place == "initializer" else {}))
    branches = [a.g for node in proto.graph.node for a in node.attribute]
    nodes = (node for body in (proto.graph, *branches, *proto.functions) for node in body.node)
    held = (node.attribute[0].t for node in nodes if node.op_type == "Constant")
    (tensor,) = (*proto.graph.initializer, *held)
    tensor.CopyFrom(onnx.numpy_helper.from_array(WEIGHT, "w"))
    if location is not None:
        onnx.external_data_helper.set_external_data(tensor, location)
        tensor.ClearField("raw_data")
    return proto


def saved(folder, location, place="initializer"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.onnx").write_bytes(model(place, location).SerializeToString())
    return folder / "model.onnx"


def command(*arguments):
    with pytest.raises(SystemExit) as ending:
        main(list(map(str, arguments)))
    if ending.value.code:
        raise fs.Error(f"status {ending.value.code}")


def refitted(path, place):
    engine = fs.build(model(place), refittable=True)
    engine.refit(path)
    return engine.run(X)["y"]


def saved_again(path, _):
    fs.read(path).save("again.onnx")
    return fs.build("again.onnx").run(X)["y"]


def built_by_command(path, _):
    command("build", path, "-o", "built.engine")
    return fs.load("built.engine").run(X)["y"]


def compared(path, place):
    fs.build(model(place)).save("own.engine")
    command("compare", path, "own.engine")
    return X + WEIGHT


ROUTES = {
    "build": lambda path, _: fs.build(path).run(X)["y"],
    "session": lambda path, _: fs.InferenceSession(path).run(None, {"x": X})[0],
    "refit": refitted,
    "save": saved_again,
    "command": built_by_command,
    "compare": compared,
}
_opened = []


@pytest.fixture(scope="module")
def audit():
    """A hook cannot be removed, so it records only while a test listens."""
    sys.addaudithook(
        lambda event, given: _opened and event == "open" and _opened[0].append(given[0])
    )


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FIRESTEEL_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def refused(audit, tmp_path, capsys):
    """Its block must fail with this message, and never open the file `secret`."""
    (secret := tmp_path / "secret").write_bytes(WEIGHT.tobytes())

    @contextlib.contextmanager
    def expecting(message="outside the model's folder"):
        _opened[:] = [paths := []]
        try:
            with pytest.raises(fs.Error) as caught:
                yield
        finally:
            _opened.clear()
        assert message in f"{caught.value} {capsys.readouterr().err}"
        assert str(secret) not in [os.path.realpath(x) for x in paths if not isinstance(x, int)]

    return expecting


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    "way", ["../secret", "absolute", "link", "linked/secret", "a/../../secret"]
)
def test_every_way_out_by_every_route(way, route, refused, tmp_path):
    path = saved(tmp_path / "own", str(tmp_path / "secret") if way == "absolute" else way)
    path.with_name("link").symlink_to("../secret")
    path.with_name("linked").symlink_to("..")
    with refused():
        ROUTES[route](path, "initializer")


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("place", ["constant", "branch", "function"])
def test_a_tensor_in_any_place(place, route, refused, tmp_path):
    with refused():
        ROUTES[route](saved(tmp_path / "own", "../secret", place), place)


# ONNX Runtime cannot find a tensor that is inside a branch.
@pytest.mark.parametrize(
    ("place", "route"), [x for x in itertools.product(PLACES, ROUTES) if x != ("branch", "compare")]
)
def test_a_hugging_face_cache_loads(place, route, tmp_path):
    blob = saved(tmp_path / "blobs", "model.onnx_data", place).rename(tmp_path / "blobs/a1")
    blob.with_name("b2").write_bytes(WEIGHT.tobytes())
    (snapshot := tmp_path / "snapshots/main/onnx").mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to("../../../blobs/a1")
    (snapshot / "model.onnx_data").symlink_to("../../../blobs/b2")
    np.testing.assert_array_equal(ROUTES[route](snapshot / "model.onnx", place), X + WEIGHT)


def test_a_cached_engine_is_not_given_for_a_link_that_leads_out(refused, tmp_path):
    path = saved(tmp_path / "own", "weights")
    (weights := path.with_name("weights")).write_bytes(WEIGHT.tobytes())
    fs.InferenceSession(path)
    weights.unlink()
    weights.symlink_to("../secret")
    with refused():
        fs.InferenceSession(path)


@pytest.mark.parametrize("read", [fs.build, fs.InferenceSession, fs.backend.prepare])
def test_a_model_with_no_path_cannot_use_the_working_folder(read, refused):
    proto = model(location="secret")
    with refused("read from its path"):
        read(proto.SerializeToString() if read is fs.InferenceSession else proto)


@pytest.mark.parametrize("route", ["build", "session", "command"])
@pytest.mark.parametrize("location", ["loop", "pipe", "", ".", "a\0b", "x" * 5000], ids=range(6))
def test_what_is_no_file(location, route, tmp_path):
    path = saved(tmp_path / "own", location)
    path.with_name("loop").symlink_to("loop")
    os.mkfifo(path.with_name("pipe"))
    (tmp_path / "built.engine").write_text("The command checks that this is no part of the model.")
    with pytest.raises(fs.Error):
        ROUTES[route](path, "initializer")


@pytest.mark.parametrize("place", PLACES)
def test_every_location_is_listed(place):
    assert external_data.locations(model(place, "a/b")) == {"a/b"}
    assert not external_data.locations(model(place))
