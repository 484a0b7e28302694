from concurrent.futures import ThreadPoolExecutor

import pytest

import firesteel as fs
from firesteel import compiler, graph, ops
from tests import graphs
from tests.onnx_models import parse

MODEL = parse("g (float[n, 4] x) => (y) { s = Softmax(x) y = MatMul(s, w) }", w=graphs.random(4, 3))


@pytest.mark.parametrize(
    ("stage", "expected"),
    [
        ("imported", "exp("),
        ("optimized", "= matmul("),
        ("lowered", "packedmatmul("),
        ("plan", "= reduce(input0)"),
    ],
)
def test_each_stage_has_a_text_form(stage, expected):
    assert expected in compiler.stage_text(MODEL, stage)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"target": "x86"}, fs.TargetError, "x86-64-v3"),
        ({"target": []}, fs.OptionError, "at least one"),
        ({"options": {"skip": []}}, fs.OptionError, "skip_passes"),
        ({"options": {"skip_passes": ["fusion"]}}, fs.OptionError, "attention"),
        ({"options": {"skip_passes": "attention"}}, fs.OptionError, "list"),
    ],
)
def test_a_wrong_argument_lists_the_right_ones(keywords, error, message):
    with pytest.raises(error, match=message):
        fs.build(MODEL, **keywords)


def test_two_builds_give_the_same_file(tmp_path):
    for name in "ab":
        fs.build(MODEL).save(tmp_path / name)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


def test_builds_can_run_in_several_threads():
    def build_and_check(n):
        traced = graphs.trace(lambda x: ops.softmax(ops.reshape(x, (-1, 2)) + n, 0), ("a", "b", 2))
        graphs.agree(traced, fs.build(graph.Network(traced, ["y"])), graphs.random(3, 5, 2))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(build_and_check, range(8)))


def test_winograd_can_be_switched_off():
    w = ops.constant(graphs.random(32, 32, 3, 3))
    traced = graphs.trace(lambda x: ops.conv(x, w, [ops.Window(3)] * 2), (1, 32, 30, 30))
    assert "winogradconv" in graphs.kinds(graphs.build(traced))
    assert "packedconv" in graphs.kinds(graphs.build(traced, options={"skip_passes": ["winograd"]}))
