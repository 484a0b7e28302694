"""Each operator of the library, run at once and compared with ONNX Runtime."""

from pathlib import Path

import pytest

from firesteel import ops
from tests.graphs import assert_same, random
from tests.network.test_saving import CASES
from tests.networks import by_hand, in_onnx_runtime


@pytest.mark.heavy
@pytest.mark.parametrize("case", CASES)
def test_a_call_on_arrays_agrees_with_onnx_runtime(case):
    operator, model = ops.graph(CASES[case]), by_hand(CASES[case], ("batch", "tokens", 4)).to_onnx()
    for x in random(2, 5, 4), random(3, 9, 4):
        results = operator(x)
        results = results if isinstance(results, list | tuple) else [results]
        for actual, expected in zip(results, in_onnx_runtime(model, ["x0"], [x]), strict=True):
            assert_same(actual, expected)


def test_the_manual_lists_every_name():
    page = (Path(__file__).parents[2] / "docs" / "library.md").read_text()
    assert [name for name in dir(ops) if f"`{name}" not in page and f"ops.{name}" not in page] == []
