import numpy as np
import pytest

import firesteel as fs
from firesteel.importers.onnx import extents, read
from tests.onnx_models import assert_close, compare, evaluate, parse, random

X = random(2, 3)
HEADER = '<domain: "local", opset_import: ["": 21, "local": 1]>'


def test_all_unsupported_operators_are_listed_at_once():
    model = parse("""g (float[n] x, bool c) => (y) {
        [first] a = local.Magic (x)
        [second] b = local.Magic (a)
        unused = local.Dead (a)
        y = If (c) <
            then_branch = t () => (p) { p = Sorcery (b) },
            else_branch = e () => (q) { q = Relu (b) }
        >
    }""")
    with pytest.raises(fs.UnsupportedError) as caught:
        read(model)
    assert str(caught.value).splitlines()[1:] == [
        "  Sorcery (opset 21) in node 'p'",
        "  local.Magic (opset 1) in nodes 'first', 'second'",
        "An `fs.Operator` of that domain and name, in `operators`, can supply one",
    ]


@pytest.mark.parametrize(
    ("nodes", "error", "message"),
    [
        ("[act] y = Relu <flavour = 1> (x)", fs.UnsupportedError, "'act'.*'flavour'"),
        ("y = Add (x)", fs.ModelError, "input 'B' is missing"),
        ("y = Relu (x, x)", fs.ModelError, "too many"),
        ("y = Cast (x)", fs.ModelError, "'to'"),
        ("y = Cast <to = 99> (x)", fs.ModelError, "99 is not an element type"),
        ('y = Softmax <axis = "last"> (x)', fs.ModelError, "Softmax"),
        ("y = Cast <to = 14> (x)", fs.UnsupportedError, "complex64"),
        ("y = Gather (x, x)", fs.ModelError, "'indices' cannot be float32"),
        ("i = Shape (x) y = Add (x, i)", fs.ModelError, "one type"),
        ("y = Relu (ghost)", fs.ModelError, "nothing defines 'ghost'"),
        ("a = Relu (y) y = Relu (a)", fs.ModelError, "cycle"),
        ("y = Relu (x) y = Neg (x)", fs.ModelError, "'y'"),
        ("a, y = Relu (x)", fs.UnsupportedError, "no output 1"),
    ],
)
def test_invalid_nodes(nodes, error, message):
    with pytest.raises(error, match=message):
        read(parse(f"g (float[2, 3] x) => (y) {{ {nodes} }}"))


def test_opset_from_the_future():
    with pytest.raises(fs.UnsupportedError, match="opset 999"):
        read(parse("g (float[2] x) => (y) { y = Relu (x) }", opset=999))


def test_nodes_out_of_order_and_a_wrong_declared_shape():
    model = parse("g (float[2, 3] x) => (float[7] y) { y = Neg (a) a = Relu (x) }")
    assert_close(evaluate(model, {"x": X}), [-np.maximum(X, 0)])


def test_local_functions_with_attributes_defaults_and_absent_inputs():
    model = parse(f"""g (float[n, 3] x) => (float[n, 3] y) {{
        a = local.Outer <slope = 0.5> (x)
        y = local.Outer (a)
    }}
    {HEADER} Outer <slope: float = 0.25> (p) => (q) {{ q = local.Inner <a: float = @slope> (p) }}
    {HEADER} Inner <a> (p, low) => (q) {{ r = LeakyRelu <alpha: float = @a> (p) q = Clip (r, low) }}
    """)
    assert_close(evaluate(model, {"x": X}), [np.where(X < 0, X / 8, X)])


def test_recursive_function_meets_the_nesting_limit():
    model = parse(f"""g (float[2] x) => (y) {{ y = local.Again (x) }}
    {HEADER} Again (p) => (q) {{ q = local.Again (p) }}""")
    with pytest.raises(fs.LimitError, match=f"more than {extents.MAX_NESTING} deep"):
        read(model)


def test_functions_that_multiply_meet_the_node_limit(monkeypatch):
    monkeypatch.setattr(extents, "MAX_NODES", 500)
    levels = (
        f"{HEADER} F{n} (p) => (q) {{ r = local.F{n + 1} (p) q = local.F{n + 1} (r) }}"
        for n in range(20)
    )
    text = f"g (float[2] x) => (y) {{ y = local.F0 (x) }} {' '.join(levels)}"
    with pytest.raises(fs.LimitError, match="500 nodes"):
        read(parse(f"{text} {HEADER} F20 (p) => (q) {{ q = Neg (p) }}"))


def test_operator_that_onnx_defines_by_a_function():
    text = "g (float[a, b] x) => (y) { [crop] y = CenterCropPad (x, shape) }"
    model = parse(text, shape=np.int64([4, 1]))
    compare(model, {"x": X})
    assert {node.source.name for node in read(model).graph.nodes} == {"crop"}


def test_long_chain_needs_no_deep_recursion():
    nodes = " ".join(f"t{n + 1} = Neg (t{n})" for n in range(2000))
    assert_close(evaluate(parse(f"g (float[2, 3] t0) => (t2000) {{ {nodes} }}"), {"t0": X}), [X])
