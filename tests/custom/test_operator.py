import pickle
import subprocess
import sys

import numpy as np
import pytest
from onnx import numpy_helper

import firesteel as fs
from firesteel import graph, lang, ops
from tests import graphs, onnx_models
from tests.custom import bodies
from tests.custom.bodies import MODEL, check
from tests.graphs import random

KINDS = ["ops", "kernel", "library", "numpy"]
X, Y = random(3, 5), random(3, 5, seed=1)


@pytest.mark.parametrize("kind", KINDS)
def test_each_body_binds_to_a_node_and_survives_saving(kind, with_body, tmp_path):
    operator = with_body(kind)
    engine = fs.build(MODEL, operators=[operator])
    for rows in (0, 1, 700):
        check(engine, rows)
    check(fs.load(engine, threads=1))
    check(pickle.loads(pickle.dumps(engine)))
    engine.save(tmp_path / "engine")
    check(fs.load(tmp_path / "engine", operators=[operator]))
    if kind != "ops":
        assert engine.workspace_size([(1000, 5), (1000, 5)]) >= 3 * 4 * 5000
    if kind in ("ops", "kernel"):
        check(fs.load(tmp_path / "engine"))
        return
    for wrong in ([], [with_body("kernel")]):
        with pytest.raises(fs.HostOperatorError, match=r"needs the operator 'local\.PowerDiff"):
            fs.load(tmp_path / "engine", operators=wrong)


@pytest.mark.parametrize("kind", KINDS)
def test_each_body_runs_at_once(kind, with_body):
    powers, total = with_body(kind)(X, Y, p=3)
    graphs.assert_same(powers, (X - Y) ** 3)
    graphs.assert_same(total, np.asarray(((X - Y) ** 3).sum()))


def test_an_engine_file_names_no_library_and_imports_nothing(with_body, tmp_path):
    fs.build(MODEL, operators=[with_body("library")]).save(tmp_path / "library")
    assert b"libbodies" not in (tmp_path / "library").read_bytes()
    fs.build(MODEL, operators=[with_body("kernel")]).save(tmp_path / "kernel")
    code = (
        "import sys, firesteel as fs; fs.load('kernel').run([[[1] * 5], [[0] * 5]]);"
        "assert not {'firesteel.lang', 'firesteel.graph', 'tests'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    ("kinds", "launch"),
    [
        (KINDS, "kernelbody"),
        (["ops", "library", "numpy"], "librarybody"),
        (["numpy", "ops"], "map"),
    ],
)
def test_the_best_body_is_chosen(kinds, launch, with_body):
    engine = fs.build(MODEL, operators=with_body(*kinds), options={"host_operators": False})
    assert launch in graphs.kinds(engine)
    check(engine)


@pytest.mark.parametrize("kind", KINDS)
def test_a_network_with_each_body_is_saved_as_onnx(kind, with_body, tmp_path):
    operator, network = with_body(kind), fs.Network()
    x, y = (network.input(name, "float32", ("n", 5)) for name in "xy")
    powers, total = operator(x + x, y, p=3)
    network.output("z", -powers)
    network.output("total", total)
    network.save(tmp_path / "model.onnx")
    check(fs.build(tmp_path / "model.onnx", operators=[] if kind == "ops" else [operator]))


def test_the_explicit_form_takes_the_callers_workspace(with_body):
    operator, out = with_body("library"), (np.empty_like(X), np.empty((), np.float32))
    assert [x.shape for x in operator.infer_shapes(X, Y)] == [(3, 5), ()]
    workspace = np.zeros(operator.workspace_size(X, Y), np.uint8)
    operator.execute(X, Y, p=3, out=out, workspace=workspace, stream=fs.Stream()).result()
    graphs.assert_same(out[0], (X - Y) ** 3)
    assert (X - Y).tobytes() in workspace.tobytes()


def test_a_numpy_body_counts_as_a_host_operator(with_body):
    with pytest.raises(fs.HostOperatorError, match="refuses: node 'power'"):
        fs.build(MODEL, operators=[with_body("numpy")], options={"host_operators": False})


def test_an_operator_replaces_a_standard_one_and_nests(with_body):
    inner = with_body("numpy")
    negation = fs.Operator("Neg", ops=lambda x: inner(x, x * 2, p=1)[0] + 1)
    engine = fs.build(MODEL, operators=[negation, inner])
    graphs.assert_same(engine.run([X, Y])["z"], bodies.expected(X, Y)["z"] + 1)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_operators_work_under_reduced_precision(precision, with_body):
    operator, weights = with_body("numpy"), random(5, 5)
    traced = graphs.trace(lambda x: operator(x, x * 2, p=1)[0] @ ops.constant(weights), ("n", 5))
    calibration = [{"x0": X}] if precision == "int8" else None
    engine = graphs.build(traced, precision=precision, calibration=calibration)
    graphs.assert_same(engine.run(X)["y0"], -X @ weights, 0.05)


def test_layouts_views_loops_and_unused_results(with_body):
    operator, weights = with_body("kernel", "numpy"), ops.constant(random(5, 5))

    def network(x):
        turned = ops.transpose(x @ weights, (1, 0))
        powers, _ = operator(turned, ops.reshape(x, (5, 3)))
        _, total = operator(x[:2], x[1:], p=1)
        same, _ = operator(x, x)
        (chosen,) = ops.branch(
            ops.to_size(total > 0), lambda: [operator(x, x * 2)[0]], lambda: [operator(x, -x)[0]]
        )
        return powers, powers, ops.transpose(powers, (1, 0)) @ weights, total, same, chosen

    traced = graphs.trace(network, (3, 5))
    engine = graphs.build(traced)
    for x in (X, -X):
        graphs.agree(traced, engine, x)


def test_a_view_that_is_already_dense_is_not_copied(with_body):
    operator = with_body("kernel", "numpy")
    flat = lambda x, y: operator(ops.reshape(x, (1, 15)), ops.reshape(y, (1, 15)))  # noqa: E731
    assert graphs.kinds(graphs.check(flat, X, Y)) == ["kernelbody"]


def test_a_c_function_gets_every_kind_of_attribute(library):
    attributes = {"flag": True, "alpha": float, "sizes": [1, 2, 3], "mode": "eight ch"}
    describe = fs.Operator(
        "describe", attributes=attributes, rule=lambda x: ("float64", (4, 3)), library=library
    )
    rows = describe(X, alpha=0.5, sizes=[4, 2**40])
    assert rows.tolist() == [[4, 1, -1], [5, 1, 0.5], [5, 2, -(2**40)], [4, 8, ord("h")]]


def test_attributes_from_onnx_reach_a_numpy_body():
    seen = {}
    operator = fs.Operator(
        "Note",
        domain="local",
        attributes={"on": bool, "rate": 1.0, "names": list, "table": None, "mode": "it's\n"},
        rule=lambda x, absent, y: x,
        numpy=lambda x, absent, y, **attributes: seen.update(attributes, absent=absent.size) or x,
    )
    given = {"on": 1, "rate": 2, "names": ["é", "b"], "table": numpy_helper.from_array(np.eye(2))}
    model, feeds = onnx_models.one_node("Note", {"x": X, "": None, "y": Y}, domain="local", **given)
    fs.build(model, operators=[operator]).run(feeds)
    table = ((1, 0), (0, 1))
    assert seen == {**given, "names": ("é", "b"), "table": table, "mode": "it's\n", "absent": 0}
    assert (type(seen["on"]), type(seen["rate"])) == (bool, float)


def test_a_size_can_come_from_data():
    count = fs.Operator("Count", rule=lambda x: ("int64", ()), numpy=lambda x: (x > 0).sum())
    pick = fs.Operator(
        "Pick", rule=lambda x: (x.dtype, (ops.to_size(count(x)),)), numpy=lambda x: x[x > 0]
    )
    assert pick(X).tolist() == X[X > 0].tolist()


def test_a_failing_body_leaves_the_engine_usable(with_body):
    answers = iter([lambda x: 1 / 0, lambda x: x, lambda x: (x[1:], 0), lambda x: (x * 1j, 0)])

    def fickle(x, y, **keywords):
        return next(answers, lambda x: bodies.with_numpy(x, y, **keywords))(x)

    engine = fs.build(MODEL, operators=[bodies.operator(numpy=fickle)])
    for kind, message in [
        (fs.HostOperatorError, "node 'power'.*ZeroDivisionError"),
        (fs.HostOperatorError, "gave 1 results, but its rule says 2"),
        (fs.ShapeError, r"gave float32\[2, 5\] as result 0, but its rule says float32\[3, 5\]"),
        (fs.HostOperatorError, "gave complex64"),
    ]:
        with pytest.raises(kind, match=message):
            engine.run([X, Y])
    check(engine)


def test_a_numpy_body_may_keep_and_change_its_inputs():
    kept = []

    def greedy(x):
        kept.append(x[0] if len(kept) % 2 else None)
        x += 1
        return x

    operator = fs.Operator("Greedy", rule=lambda x: x, numpy=greedy)
    inputs = [np.full((2, 3), n) for n in range(5)]
    assert [operator(x)[0, 0] for x in inputs] == [1, 2, 3, 4, 5]
    assert [x[0, 0] for x in inputs] == [0, 1, 2, 3, 4]
    assert [row[0] for row in kept[1::2]] == [2, 4]


def test_a_c_function_reports_its_status(with_body):
    operator = with_body("library")
    with pytest.raises(fs.HostOperatorError, match="its C function returned -7"):
        operator(X, Y, p=-1)
    graphs.assert_same(operator(X, Y)[0], (X - Y) ** 2)


def test_a_missing_symbol_or_library_is_named(with_body, tmp_path):
    engine = fs.build(MODEL, operators=[with_body("library", symbol="absent")])
    with pytest.raises(fs.HostOperatorError, match=r"libbodies\.so' has no symbol 'absent'"):
        engine.run([X, Y])
    with pytest.raises(fs.FileError, match=r"nowhere\.so"):
        fs.load(engine, operators=[with_body("library", library=tmp_path / "nowhere.so")])
    check(fs.load(engine, operators=[with_body("library")]))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"rule": lambda x, y: x.shape[7]}, r"rule failed in .*test_operator\.py, line \d+: Index"),
        ({"rule": lambda x: x}, "rule failed: TypeError"),
        ({"rule": lambda x, y: None}, r"must give \(dtype, shape\)"),
        ({"rule": lambda x, y: x.shape}, r"must give \(dtype, shape\)"),
        ({"rule": lambda x, y: ("flaot", ())}, "'flaot', which is not a tensor's type"),
        ({"rule": lambda x, y: (x.dtype, (2.5,))}, "gives the size 2.5"),
        ({"rule": lambda x, y: (x.dtype, (-1,))}, "negative size -1"),
        ({"workspace": lambda x, y: "big"}, "workspace rule gives the size 'big'"),
        ({"ops": lambda x, y: x}, r"`ops` body gives \[float32\[n, 5\]\], but its rule says"),
    ],
)
def test_a_bad_rule_is_reported_with_its_node(keywords, message, with_body):
    with pytest.raises(fs.ShapeError, match=f"node 'power' .*{message}"):
        fs.read(MODEL, operators=[with_body("numpy", **keywords)])


def test_a_rule_becomes_a_guard(with_body):
    shorter = with_body("numpy", rule=lambda x, y: [(x.dtype, (x.shape[0] - 2, 5)), x])
    with pytest.raises(fs.ShapeError, match="negative size -1"):
        fs.build(MODEL, operators=[shorter]).run([X[:1], Y[:1]])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, "needs a body"),
        ({"numpy": np.abs, "rule": None}, "needs a `rule`"),
        ({"numpy": "abs"}, "`numpy` must be a function"),
        ({"kernel": print}, "decorator"),
        ({"numpy": np.abs, "symbol": "f"}, "needs the `library`"),
        ({"library": "x.so", "symbol": "f(); g"}, "name of a C function"),
        ({"triton": print}, "go together"),
        ({"numpy": np.abs, "attributes": {"p": object()}}, "must be a number"),
        ({"numpy": np.abs, "attributes": {"workspace": 1}}, "cannot be named"),
    ],
)
def test_a_bad_definition_is_refused(keywords, message):
    with pytest.raises(fs.OptionError, match=message):
        bodies.operator(**keywords)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [({}, "no attribute 'p'"), ({"p": str}, "must be a text, not 3"), ({"p": 2, "q": int}, "'q'")],
)
def test_bad_attributes_are_refused(attributes, message, with_body):
    with pytest.raises(fs.OptionError, match=f"node 'power'.*{message}"):
        fs.read(MODEL, operators=[with_body("numpy", attributes=attributes)])


def test_bad_lists_of_operators_are_refused(with_body):
    with pytest.raises(fs.UnsupportedError, match=r"(?s)local\.PowerDifference.*fs\.Operator"):
        fs.read(MODEL)
    with pytest.raises(fs.OptionError, match="both named"):
        fs.read(MODEL, operators=[with_body("numpy"), with_body("kernel")])
    with pytest.raises(fs.OptionError, match=r"'operators\.py' is not one"):
        fs.read(MODEL, operators="operators.py")


def test_the_text_of_a_graph_names_the_operator(with_body):
    text = graph.text(fs.read(MODEL, operators=[with_body("kernel")]).graph)
    assert "local.PowerDifference" in text


def test_a_mistake_in_a_kernel_names_its_line():
    @lang.kernel
    def careless(x, y):
        y[0] = x[0] * missing  # noqa: F821

    line = careless.__wrapped__.__code__.co_firstlineno + 2
    with pytest.raises(fs.KernelError, match=f"line {line}: NameError"):
        fs.Operator("Careless", rule=lambda x: x, kernel=careless)(X)
