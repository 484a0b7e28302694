import json
from pathlib import Path

import pytest


def test_time_is_shared_out_among_kernels_and_layers(firesteel, samples):
    report = firesteel("profile", samples("lookup.engine"), "--duration", 0, "--json").json
    assert {row["name"] for row in report["layers"]} == {"embed", "total"}
    for rows in (report["kernels"], report["layers"]):
        assert sum(row["share"] for row in rows) == pytest.approx(1)
        assert sum(row["ms_per_run"] for row in rows) == pytest.approx(report["kernel_ms"])


def test_the_share_of_the_limit(firesteel, samples):
    profile = ["profile", samples("fixed.engine"), "--duration", 0, "--json"]
    report = firesteel(*profile).json
    (row,) = report["kernels"]
    assert (row["limit"], row["bytes_per_run"]) == ("memory", 2 * 6 * 4)
    speed = row["bytes_per_run"] / (row["ms_per_run"] / 1e3)
    assert row["share_of_limit"] == pytest.approx(speed / report["limits"]["bytes_per_second"])
    assert firesteel(*profile, "--no-limits").json["kernels"][0]["limit"] is None


def test_the_tables(firesteel, samples):
    profile = ["profile", samples("lookup.engine"), "--duration", 0, "--size", "length=7"]
    assert "float32[1, 7, 4]" in firesteel(*profile).out
    assert "and 1 more" in firesteel(*profile, "--top", 1).out


def test_the_timeline(firesteel, samples):
    firesteel("profile", samples("lookup.engine"), "--duration", 0, "--timeline", "t.json")
    events = json.loads(Path("t.json").read_text())["traceEvents"]
    assert {"kernel", "call"} <= {event.get("cat") for event in events}
