"""ONNX's own cases, held to what the CPU is held to."""

import functools
from dataclasses import replace

import pytest

import firesteel as fs
from tests.conformance import suite
from tests.conformance.test_conformance import check

SHARDS = 48
# The interpreter is slow, so it takes one in so many of each shard's node cases.
SIMULATED = 8
# Tensor cores take softmax weights in float16, before they are normalized. The expected values
# round them after, so a result can be two units in the last place away, where ONNX allows one.
ROUNDS_WEIGHTS = {
    f"test_attention_4d{x}_fp16" for x in ("", "_causal", "_gqa_with_past_and_present")
}


@pytest.mark.parametrize("shard", range(SHARDS))
def test_cases(gpu, is_real, shard, monkeypatch):
    monkeypatch.setattr(fs, "build", functools.partial(fs.build, target="cuda"))
    monkeypatch.setattr("firesteel.compiler.build", fs.build)
    cases = [case for case in suite.cases() if case.kind != "real"][shard::SHARDS]
    failures = []
    for case in cases[:: 1 if is_real else SIMULATED]:
        try:
            check(replace(case, rtol=2e-3) if case.name in ROUNDS_WEIGHTS else case)
        except (Exception, pytest.fail.Exception) as error:
            failures.append(f"{case.name}: {type(error).__name__}: {str(error)[:600]}")
    assert not failures, "\n".join(failures)
