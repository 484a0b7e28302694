"""All of ONNX's node, simple and real cases, through `fs.backend`."""

from dataclasses import replace

import pytest

import firesteel as fs
from tests import onnx_models
from tests.conformance import suite

pytestmark = pytest.mark.heavy

# Making the cases takes seconds, which one test for each would add to every run of pytest.
SHARDS = 32


def check(case):
    group = suite.exception(case.name) or {"check": "tolerance"}
    if group["check"] == "refused":
        with pytest.raises(fs.UnsupportedError):
            suite.check(case)
    elif group["check"] == "onnxruntime":
        for inputs, _ in case.data_sets:
            names = [info.name for info in case.model.graph.input]
            onnx_models.compare(case.model, dict(zip(names, inputs, strict=True)))
    else:
        tolerances = {key: group[key] for key in ("rtol", "atol") if key in group}
        suite.check(replace(case, **tolerances), values=group["check"] != "random")


@pytest.mark.parametrize("shard", range(SHARDS))
def test_cases(shard):
    failures = []
    for case in suite.cases()[shard::SHARDS]:
        try:
            check(case)
        except (Exception, pytest.fail.Exception) as error:
            error.add_note(f"in {case.name}")
            failures.append(error)
    if failures:
        raise BaseExceptionGroup("cases that break their expectation", failures)


def test_at_least_95_percent_of_node_cases_have_to_pass():
    names = [case.name for case in suite.cases() if case.kind == "node"]
    assert sum(suite.exception(name) is None for name in names) >= 0.95 * len(names)


@suite.only_for_listed_onnx
def test_each_exception_is_needed():
    listed = {name for group in suite.EXCEPTIONS["group"] for name in group["cases"]}
    cases = [case for case in suite.cases() if case.name in listed]
    # A short random draw with no seed is the expected one now and then.
    failing = (x for x in cases if any(suite.outcome(x)[0] != "passed" for _ in range(10)))
    assert {case.name for case in failing} == listed
