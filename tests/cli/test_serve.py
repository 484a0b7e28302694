import json
import shutil
import signal
import sys
import urllib.request
from pathlib import Path

import pytest

from benchmarks.serving import served


def test_a_missing_extra_says_what_to_install(firesteel, samples, monkeypatch):
    monkeypatch.setitem(sys.modules, "httptools", None)
    assert 'pip install ".[serve]"' in firesteel.error("serve", samples("scale.engine"))


@pytest.mark.heavy
def test_what_stops_a_server_from_starting(firesteel, samples):
    engine = samples("scale.engine")
    assert "both be the model 'scale'" in firesteel.error("serve", engine, "b/scale.engine")
    assert "firesteel build" in firesteel.error("serve", samples("scale.onnx"))
    assert "timeout must be" in firesteel.error("serve", engine, "--timeout", "nan")
    assert "from 0 to 65535" in firesteel.error("serve", engine, "--port", "70000")


def infer(address, model, data):
    tensor = {"name": "x", "datatype": "FP32", "shape": [2, 3], "data": data}
    body = json.dumps({"inputs": [tensor]}).encode()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{address}/v2/models/{model}/infer", body) as response:
        return json.load(response)["outputs"][0]["data"]


@pytest.mark.heavy
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_it_owns_its_engines_and_stops_cleanly(samples, tmp_path, stop):
    path = shutil.copy(samples("fixed.engine"), tmp_path / "my.model.engine")
    with served(path, samples("scale.engine")) as (process, address):
        assert address.startswith("127.0.0.1:")
        assert "my.model" not in Path(f"/proc/{process.pid}/maps").read_text()
        path.write_bytes(b"")
        assert infer(address, "my.model", [1, 2, 3, 4, 5, 6]) == [-1, -2, -3, -4, -5, -6]
        process.send_signal(stop)
        assert process.wait() == 0


OPERATORS = """import firesteel as fs
cube = fs.Operator("Cube", domain="local", rule=lambda x: x, numpy=lambda x: x**3)
"""


@pytest.mark.heavy
def test_it_takes_custom_operators(firesteel, saved):
    model = saved("g (float[n, 3] x) => (float[n, 3] y) { y = local.Cube(x) }")
    Path("ops.py").write_text(OPERATORS)
    firesteel("build", model, "-o", "cube.engine", "--operators", "ops.py")
    assert "local.Cube" in firesteel.error("serve", "cube.engine", "--port", "0")
    with served("cube.engine", "--operators", "ops.py") as (_, address):
        assert infer(address, "cube", [0, 1, 2, 3, 4, 5]) == [0, 1, 8, 27, 64, 125]
