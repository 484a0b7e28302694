import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import firesteel as fs
from firesteel.integrations.ray import Columns, map_engine
from tests import engines
from tests.integrations import ray_job
from tests.onnx_models import parse


@functools.cache
def gather():
    """It takes exactly 4 rows of any length."""
    text = """g (int64[4, m] ids) => (y, top) {
        y = Gather(table, ids)  most = ReduceMax<keepdims = 0>(y, last)  top = Cast<to = 16>(most)
    }"""
    return fs.build(parse(text, table=np.arange(10, dtype=np.float32) * 2, last=[1]))


def ragged(*rows):
    return np.fromiter(map(np.array, rows), object)


def test_columns_of_any_number_of_rows():
    batch = {"key": np.arange(7), "tokens": np.arange(14).reshape(7, 2) % 10}
    result = Columns(gather(), {"ids": "tokens"})(batch)
    assert list(result) == ["key", "y", "top"]
    assert result["y"].tolist() == (batch["tokens"] * 2).tolist()
    assert result["top"].dtype == np.float32
    chosen = Columns(gather(), {"ids": "tokens"}, {"top": "score"}, keep=["tokens"])(batch)
    assert list(chosen) == ["tokens", "score"]


def test_rows_of_different_shapes_keep_their_order():
    result = Columns(gather())({"ids": ragged([1], [2, 3], [4], [5, 6])})
    assert [x.tolist() for x in result["y"]] == [[2], [4, 6], [8], [10, 12]]
    assert (result["top"].dtype, result["top"].tolist()) == (np.float32, [2, 6, 8, 12])
    assert Columns(gather())({"ids": ragged([1, 2], [3, 4])})["y"].shape == (2, 2)


def test_mistakes_are_named(monkeypatch):
    ids = np.ones((2, 2), np.int64)
    with pytest.raises(fs.OptionError, match="`outputs` names 'z'"):
        Columns(gather(), outputs={"z": "z"})
    with pytest.raises(fs.InputError, match="no column 'ids'"):
        Columns(gather())({"tokens": ids})
    with pytest.raises(fs.OptionError, match="a column 'y' already"):
        Columns(gather())({"ids": ids, "y": ids})
    with pytest.raises(fs.ShapeError, match=r"'found' .* not a column of 2 rows"):
        Columns(engines.lookup())({"ids": ids[0]})
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(fs.MissingExtraError, match=r"\[ray\]"):
        map_engine(None, gather())


# A process namespace as well, so that no process of Ray's outlives the test.
CONFINED = "unshare --map-root-user --net --pid --fork --kill-child --mount-proc".split()  # noqa: SIM905


@pytest.mark.heavy
def test_on_ray_a_killed_worker_loses_and_doubles_no_row():
    command = [*CONFINED, sys.executable, ray_job.__file__]
    probe = subprocess.run(["env", *command], capture_output=True, text=True)
    if probe.returncode:
        pytest.skip(f"Ray needs a network namespace with nothing but loopback: {probe.stderr}")
    # Not pytest's folder, whose path is too long for Ray's sockets.
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        engines.calling().save(folder / "calling.engine")
        gather().save(folder / "gather.engine")
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": name,
            "RAY_TMPDIR": name,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        subprocess.run([*command, name], cwd=name, env=environment, check=True, timeout=600)
        report = json.loads((folder / "report.json").read_text())
        runs = [line.split() for line in (folder / "runs").read_text().splitlines()]
        killed = (folder / "killed").read_text()

    assert sorted((x["id"], x["y"]) for x in report["survived"]) == [
        (n, 2 * n) for n in range(ray_job.ROWS)
    ]
    fatal = [pid for pid, first in runs if 0 <= ray_job.FATAL_ROW - int(first) < 20]
    assert fatal[0] == killed != fatal[-1]

    told = sorted(report["told"], key=lambda x: x["id"])
    assert [x["y"] for x in told] == [[n % 10 * 2] * (1 + n % 3) for n in range(24)]
    assert {x["threads"] for x in told} == {3} and len({x["load"] for x in told}) == 1
