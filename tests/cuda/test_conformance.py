"""ONNX's own cases, held to what the CPU is held to."""

from dataclasses import replace
from functools import partial
from unittest import mock

import onnx
import pytest

import firesteel as fs
from tests.conformance import suite
from tests.conformance.test_conformance import check

SHARDS = 48
# The interpreter is slow, so it takes one in so many of each shard's node cases.
SIMULATED = 8
# Tensor cores take softmax weights in float16, before they are normalized. The expected values
# round them after, and are further from the exact ones: the two can be 2 units in the last place
# apart, where ONNX allows 1.
ROUNDS_WEIGHTS = {
    f"test_attention_4d{x}_fp16" for x in ("", "_causal", "_gqa_with_past_and_present")
}


def on_gpu(case):
    build = partial(fs.build, target="cuda")
    with mock.patch("firesteel.build", build), mock.patch("firesteel.compiler.build", build):
        check(replace(case, rtol=2e-3) if case.name in ROUNDS_WEIGHTS else case)


def hold(case):
    try:
        on_gpu(case)
    except AssertionError:
        # Releases of onnx differ on some expected values. Under another release than the one that
        # the CPU is held to, a case that the CPU fails too must give what the CPU gives.
        is_listed = onnx.__version__.startswith(suite.EXCEPTIONS["onnx"])
        if is_listed or suite.outcome(case)[0] == "passed":
            raise
        run = suite.with_engine(case.model)
        on_gpu(replace(case, data_sets=[(x, list(run(list(x)))) for x, _ in case.data_sets]))


@pytest.mark.parametrize("shard", range(SHARDS))
def test_cases(gpu, is_real, shard):
    cases = [case for case in suite.cases() if case.kind != "real"][shard::SHARDS]
    failures = []
    for case in cases[:: 1 if is_real else SIMULATED]:
        try:
            hold(case)
        except (Exception, pytest.fail.Exception) as error:
            failures.append(f"{case.name}: {type(error).__name__}: {str(error)[:600]}")
    assert not failures, "\n".join(failures)
