import threading

import numpy as np
import onnx
import pytest

import firesteel as fs
from firesteel import dtypes, graph
from tests import engines
from tests.engines import WEIGHTS, WIDTH, mlp, rows, same
from tests.onnx_models import assert_close, parse, random

NEW = {name: random(*x.shape, seed=9) / 8 for name, x in WEIGHTS.items()}


@pytest.fixture
def engine():
    return fs.load(mlp(refittable=True).image.data)


def test_it_lists_its_weights_and_those_that_an_update_misses(engine):
    assert engine.weights.keys() == WEIGHTS.keys() and mlp().weights == {}
    for name, value in engine.weights.items():
        same(value, WEIGHTS[name])
        assert not value.flags.writeable
    assert sorted(engine.missing_weights({"b": 0})) == ["v", "w"]


def test_partial_updates_add_up_and_are_saved(engine, tmp_path):
    given = NEW["w"].copy()
    engine.refit({"w": given})
    given[:] = 0
    assert_close(engine.run(rows(3))["y"], engines.mlp_answer(rows(3), w=NEW["w"]))
    engine.refit({"b": NEW["b"].tolist(), "v": fs.Buffer.from_array(NEW["v"])})
    engine.save(tmp_path / "a")
    loaded = fs.load(tmp_path / "a")
    same(loaded.weights["w"], NEW["w"])
    same(loaded.run(rows(3))["y"], fs.build(engines.mlp_model(**NEW)).run(rows(3))["y"])
    assert_close(mlp(refittable=True).run(rows(3))["y"], engines.mlp_answer(rows(3)))


def test_from_another_onnx_model(engine, tmp_path):
    onnx.save(engines.mlp_model(**NEW), tmp_path / "new.onnx", save_as_external_data=True)
    engine.refit(tmp_path / "new.onnx")
    assert_close(engine.run(rows(3))["y"], engines.mlp_answer(rows(3), **NEW))
    engine.refit(engines.mlp_model().SerializeToString())
    assert_close(engine.run(rows(3))["y"], engines.mlp_answer(rows(3)))


def test_a_model_that_differs_in_more_than_weights_is_refused():
    def model(operator="Add", scale=2.0, alpha=0.5, constant="1, 2"):
        text = f"""g (float[2] x) => (y) {{
            c = Constant<value = float[2] {{{constant}}}>()
            a = {operator}(x, c)  b = Mul(a, scale)  y = LeakyRelu<alpha = {alpha}>(b)
        }}"""
        return parse(text, scale=np.float32(scale))

    engine = fs.build(fs.read(model()), refittable=True)
    for other in (model(operator="Sub"), model(scale=3), model(alpha=0.25), engines.mlp_model()):
        with pytest.raises(fs.ModelError, match="more than its weights"):
            engine.refit(other)
    engine.refit(model(constant="5, -6"))
    assert engine.run([[0, 0]])["y"].tolist() == [10, -6]


@pytest.mark.parametrize(
    ("update", "error", "message"),
    [
        ({"w": NEW["w"], "u": 1}, fs.InputError, "no weight named 'u'"),
        ({"w": NEW["w"], "b": np.ones(3)}, fs.ShapeError, rf"'b' has shape \[3\].*\[{WIDTH}\]"),
        ({"b": ["a"] * WIDTH}, fs.InputError, "weight 'b' has type"),
        (b"nonsense", fs.ModelError, "not an ONNX model"),
        ("missing.onnx", fs.FileError, "cannot read"),
        (None, fs.OptionError, "a model is"),
    ],
)
def test_a_refused_refit_changes_nothing(engine, update, error, message):
    before = engine.run(rows(3))["y"]
    with pytest.raises(error, match=message):
        engine.refit(update)
    same(engine.run(rows(3))["y"], before)
    same(engine.weights["w"], WEIGHTS["w"])


def test_a_plain_engine_says_how_to_get_a_refittable_one():
    with pytest.raises(fs.OptionError, match="refittable=True"):
        mlp().refit(NEW)


def test_runs_in_flight_see_all_old_or_all_new_weights(engine):
    x, stop, seen, allowed = rows(200), threading.Event(), set(), set()

    def work():
        while not stop.is_set():
            seen.add(engine.run(x)["y"].tobytes())

    threads = [threading.Thread(target=work) for _ in range(2)]
    for thread in threads:
        thread.start()
    for weights in [NEW, WEIGHTS] * 10:
        engine.refit(weights)
        allowed.add(engine.run(x)["y"].tobytes())
    stop.set()
    for thread in threads:
        thread.join()
    assert len(allowed) == 2 and seen and seen <= allowed


def test_no_target_keeps_the_old_weights():
    model = parse("g (float[n, 2] x) => (y) { y = MatMul(x, w) }", w=np.eye(2, dtype=np.float32))
    engine = fs.build(model, target=["x86-64-v2", "aarch64"], refittable=True)
    engine.refit({"w": [[0, 1], [1, 0]]})
    assert engine.image.manifest.programs == (engine.program,)
    assert fs.load(engine.image.data).run([[[1, 2]]])["y"].tolist() == [[2, 1]]


def test_two_weights_with_one_name_are_never_taken_for_one():
    def network(second):
        x = graph.Value(dtypes.FLOAT32, (2,), name="x")
        with graph.building(graph.Graph([x])) as body:
            w, v = (fs.ops.constant(np.float32(data), name="w") for data in ([1, 2], second))
            body.outputs = [x * w + v]
        return graph.Network(body, ["y"])

    with pytest.raises(fs.ModelError, match="two different weights are named 'w'"):
        fs.build(network([3, 4]), refittable=True).refit({})
    engine = fs.build(network([1, 2]), refittable=True)
    engine.refit({"w": [3, 4]})
    assert engine.run([[1, 1]])["y"].tolist() == [6, 8]


def test_sibling_bodies_may_each_have_a_weight_of_one_name():
    text = """g (float[2] x, bool c) => (y) { y = If(c) <
        then_branch = t () => (p) <float[2] w = {1, 2}> { p = Add(x, w) },
        else_branch = e () => (q) <float[2] w = {%s}> { q = Add(x, w) }>
    }"""
    engine = fs.build(model := parse(text % "3, 4"), refittable=True)
    assert model == parse(text % "3, 4") and sorted(engine.weights) == ["w", "w#2"]
    engine.refit(parse(text % "5, 6"))
    assert [engine.run([[0, 0], c])["y"].tolist() for c in (True, False)] == [[1, 2], [5, 6]]


def test_functions_and_pinned_inputs_are_compiled_in():
    def model(w=(1, 2), alpha=0.5):
        text = f"""g (float[2] x, float[2] k) => (y) {{
            a = local.f(x)  b = Mul(a, w)  y = Add(b, k)
        }}
        <domain: "local", opset_import: ["": 21]> f <alpha: float = {alpha}> (i) => (o) {{
            w = Constant<value = float[2] {{7, 8}}>()
            s = Add(i, w)  o = LeakyRelu<alpha: float = @alpha>(s)
        }}"""
        return parse(text, w=np.float32(w), k=np.zeros(2, np.float32))

    engine = fs.build(model(), constants={"k": [100, 200]}, refittable=True)
    engine.refit(model(w=(2, 3)))
    assert engine.run([[0, 0]])["y"].tolist() == [114, 224]
    with pytest.raises(fs.ModelError, match="more than its weights"):
        engine.refit(model(alpha=0.25))
