"""Each test starts a server of its own on a free loopback port."""

import contextlib
import functools
import gzip
import http.client
import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import firesteel as fs
from firesteel import dtypes, serve
from tests import engines
from tests.engines import PATIENCE, WIDTH, Gate, mlp, rows
from tests.onnx_models import assert_close, parse

pytestmark = pytest.mark.heavy
FOREVER = {"trips": np.array(2**39), "x": np.zeros(1000)}


class Running:
    def __init__(self, models, settings):
        self.server = serve.Server(models, port=0, settings=serve.Settings(**settings))
        self.address = (self.server.host, self.server.port)
        self.thread = threading.Thread(target=self.server.run)
        self.thread.start()

    def client(self):
        from tritonclient.http import InferenceServerClient

        return InferenceServerClient(f"{self.server.host}:{self.server.port}")

    def infer(self, model, arrays, binary=True, **options):
        from tritonclient.http import InferInput

        from firesteel.serve.tensors import DATATYPES

        inputs = [
            InferInput(name, list(x.shape), DATATYPES[x.dtype.name]) for name, x in arrays.items()
        ]
        for tensor, x in zip(inputs, arrays.values(), strict=True):
            tensor.set_data_from_numpy(x, binary)
        with self.client() as client:
            return client.infer(model, inputs, **options)

    def send(self, path, body=None, headers=None):
        """A connection on which a request is under way."""
        connection = http.client.HTTPConnection(*self.address, timeout=PATIENCE)
        connection.request("GET" if body is None else "POST", path, body, headers or {})
        return connection

    def ask(self, *request):
        return answer(self.send(*request))

    def connect(self, data):
        connection = socket.create_connection(self.address, PATIENCE)
        connection.sendall(data)
        return connection

    def metric(self, name, **labels):
        from prometheus_client.parser import text_string_to_metric_families

        families = text_string_to_metric_families(self.ask("/metrics")[1])
        samples = (sample for family in families for sample in family.samples)
        return sum(x.value for x in samples if x.name == name and x.labels == labels)

    def await_pending(self, count):
        deadline = time.monotonic() + PATIENCE
        while self.metric("firesteel_pending_requests", model="m") != count:
            assert time.monotonic() < deadline
            time.sleep(0.01)


@pytest.fixture
def start(caplog):
    started = []

    def start(models, **settings):
        started.append(Running(models if isinstance(models, dict) else {"m": models}, settings))
        return started[-1]

    yield start
    for running in started:
        running.server.stop()
        running.thread.join()
    assert not [x.getMessage() for x in caplog.get_records("call") if x.exc_info]


def answer(connection):
    with contextlib.closing(connection):
        response = connection.getresponse()
        text = response.read().decode()
    is_json = response.getheader("content-type") == "application/json"
    return response.status, json.loads(text) if is_json else text


def body(**arrays):
    from firesteel.serve.tensors import DATATYPES

    entries = [
        {"name": name, "datatype": DATATYPES[x.dtype.name], "shape": x.shape, "data": x.tolist()}
        for name, x in arrays.items()
    ]
    return json.dumps({"inputs": entries}).encode()


def until_closed(connection):
    with connection, connection.makefile("rb") as file, contextlib.suppress(ConnectionResetError):
        return file.read()


INFER = "/v2/models/m/infer"


def test_health_and_metadata(start):
    name = 'ré sumé "1"'
    running = start({name: mlp(), "other": engines.lookup()})
    assert running.server.host == "127.0.0.1"
    with running.client() as client:
        assert client.is_server_live() and client.is_server_ready()
        assert client.is_model_ready(name) and client.is_model_ready(name, "1")
        assert not client.is_model_ready("absent") and not client.is_model_ready(name, "2")
        assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
        metadata = client.get_model_metadata(name)
        assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, WIDTH]}]
        assert client.get_model_config("other")["input"][0]["data_type"] == "TYPE_INT64"
        assert [x["name"] for x in client.get_model_repository_index()] == [name, "other"]
        with pytest.raises(Exception, match="404"):
            client.load_model("another")
    result = running.infer(name, {"x": rows(3)}, model_version="1", request_id="a")
    assert result.get_response()["id"] == "a"
    assert running.metric("firesteel_requests_total", model=name, status="200") == 1


@functools.cache
def every_type():
    from firesteel.serve.tensors import DATATYPES

    arrays, declared, nodes = {}, [], []
    for dtype, name in zip(map(dtypes.of, DATATYPES), DATATYPES.values(), strict=True):
        if dtype.hasobject:
            values = ["", "naïve", "a\0b", '"', "null", "😀"]
        elif dtypes.is_float(dtype):
            values = [0.1, -0.0, np.nan, np.inf, -np.inf, 1e-7]
        else:
            values = [*dtypes.extremes(dtype), 0, 1, 1, 0]
        arrays[name] = np.array(values, dtype).reshape(2, 3)
        kind = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(dtype)).lower()
        declared.append(f"{kind}[n, 3] {name}")
        nodes.append(f"out_{name} = Transpose({name})")
    outputs = ", ".join(f"out_{name}" for name in arrays)
    text = f"g ({', '.join(declared)}) => ({outputs}) {{ {'  '.join(nodes)} }}"
    return fs.build(parse(text)), arrays


@pytest.mark.parametrize("binary", [True, False])
def test_every_type(start, binary):
    from tritonclient import http as triton
    from tritonclient.utils import triton_to_np_dtype

    engine, arrays = every_type()
    inputs, outputs = [], []
    for name, x in arrays.items():
        is_binary = binary or name == "BF16"  # The client has no JSON for it.
        inputs.append(triton.InferInput(name, list(x.shape), name))
        inputs[-1].set_data_from_numpy(x.astype(triton_to_np_dtype(name)), is_binary)
        outputs.append(triton.InferRequestedOutput(f"out_{name}", is_binary))
    with start(engine).client() as client:
        result = client.infer("m", inputs, outputs=outputs)
    for name, x in arrays.items():
        back = result.as_numpy(f"out_{name}")
        if name == "BYTES" and binary:
            back = np.vectorize(bytes.decode, [object])(back)
        assert repr(back.tolist()) == repr(x.T.tolist()), name


def test_compression_chosen_outputs_and_large_and_empty_tensors(start):
    from tritonclient.http import InferRequestedOutput

    running = start({"m": mlp(), "lookup": engines.lookup()})
    for count, how in ((0, None), (2000, "gzip"), (3, "deflate")):
        result = running.infer("m", {"x": rows(count)}, request_compression_algorithm=how)
        assert_close(result.as_numpy("y").astype(np.float32), engines.mlp_answer(rows(count)))
    ids, only = {"ids": np.array([0, 4])}, [InferRequestedOutput("found")]
    result = running.infer("lookup", ids, outputs=only)
    assert (result.as_numpy("found").tolist(), result.as_numpy("y")) == ([[1]], None)


def test_a_model_with_no_batch_axis(start):
    engine = fs.build(parse("g (float x, string s) => (y, t) { y = Neg(x)  t = Identity(s) }"))
    status, reply = start(engine).ask(INFER, body(x=np.float32(2), s=np.array("a", object)))
    assert (status, [x["data"] for x in reply["outputs"]]) == (200, [[-2], ["a"]])


def test_clients_share_a_batch_and_a_bad_one_fails_alone(start):
    engine = fs.build(parse("g (int64[n] i) => (y) { y = Gather(t, i) }", t=np.arange(8) * 3))
    running = start(engine, max_batch=8, batch_delay=PATIENCE)
    with ThreadPoolExecutor(8) as pool:
        answers = pool.map(
            lambda n: running.infer("m", {"i": np.array([n])}).as_numpy("y"), range(8)
        )
        assert [x.item() for x in answers] == list(range(0, 24, 3))
    assert running.metric("firesteel_batch_requests_count", model="m") == 1
    assert running.metric("firesteel_batch_requests_sum", model="m") == 8
    sent = [running.send(INFER, body(i=np.array([n]))) for n in range(1, 9)]
    *good, (status, refusal) = map(answer, sent)
    assert [reply["outputs"][0]["data"] for _, reply in good] == [[3 * n] for n in range(1, 8)]
    assert status == 400 and "DataError" in refusal["error"]


def test_bad_requests_get_4xx_and_a_reason(start):
    running, good = start(mlp(), max_body=100_000), body(x=rows(1))
    zipped = {"Content-Encoding": "gzip"}
    for request, expected, words in [
        (("/v2/models/absent/infer", good), 404, "no model 'absent'"),
        (("/v2/models/m/versions/2/infer", good), 404, "only version 1"),
        (("/v3",), 404, "Not Found"),
        ((INFER,), 405, "Not Allowed"),
        ((INFER, b"{"), 400, "not valid JSON"),
        ((INFER, body(x=np.float32([[1]]))), 400, f"needs {WIDTH}"),
        ((INFER, good, {"Inference-Header-Content-Length": "-1"}), 400, "number of bytes"),
        ((INFER, bytes(5_000_000)), 413, "limit of 100000"),
        ((INFER, iter([bytes(60_000)] * 2)), 413, "limit of 100000"),
        ((INFER, gzip.compress(bytes(50_000_000)), zipped), 413, "limit of 100000"),
        ((INFER, good, zipped), 400, "not valid gzip"),
        ((INFER, gzip.compress(good)[:-9], zipped), 400, "cut short"),
        ((INFER, good, {"Content-Encoding": "br"}), 415, "gzip or deflate"),
    ]:
        status, reply = running.ask(*request)
        assert (status, words in reply["error"]) == (expected, True), reply
    assert until_closed(running.connect(b"\0 not HTTP\r\n\r\n")).startswith(b"HTTP/1.1 400")
    endless = running.connect(b"GET /v2 HTTP/1.1\r\nA: " + b"a" * 70_000)
    assert b"headers are over the limit" in until_closed(endless)
    assert running.ask(INFER, good)[0] == 200
    assert running.metric("firesteel_requests_total", model="m", status="413") == 3


def test_a_run_that_needs_too_much_memory_and_an_operator_that_fails(start):
    failing = fs.load(engines.calling(), operators={"hook": lambda x: 1 / 0})
    running = start({"m": fs.load(mlp(), memory_limit=4000), "failing": failing})
    assert [running.ask(INFER, body(x=rows(n)))[0] for n in (20, 1)] == [413, 200]
    status, reply = running.ask("/v2/models/failing/infer", body(x=np.float32([1])))
    assert status == 500 and "ZeroDivisionError" in reply["error"]


def test_an_answer_has_a_limit_however_the_request_is_split(start):
    running = start(mlp(), max_batch=2, max_answer=rows(5).nbytes)
    assert [running.ask(INFER, body(x=rows(n)))[0] for n in (5, 6)] == [200, 413]


def test_pictures_of_different_sizes_share_a_batch(start):
    model = parse("g (float[n, 3, 4, 4] x) => (y) { y = ReduceMax(x, axes) }", axes=[2, 3])
    engine = fs.build(model, images={"x": fs.ImageInput()})
    pictures = [np.full((1, side, 9, 3), side, np.uint8) for side in (5, 20)]
    running = start(engine, max_batch=2, batch_delay=PATIENCE)
    sent = [running.send(INFER, body(x=x)) for x in pictures]
    for x, (_, reply) in zip(pictures, map(answer, sent), strict=True):
        assert_close(np.float32(reply["outputs"][0]["data"]), engine.run(x)["y"].ravel())


def test_a_client_that_does_not_read_is_dropped(start):
    running, x = start(mlp(), client_timeout=0.3), rows(30_000).tobytes()
    head = f"POST {INFER} HTTP/1.1\r\nHost: localhost\r\nInference-Header-Content-Length: 0\r\n"
    with running.connect(f"{head}Content-Length: {len(x)}\r\n\r\n".encode() + x) as stalled:
        assert stalled.recv(12) == b"HTTP/1.1 200"
        deadline = time.monotonic() + PATIENCE
        while running.server._server.server_state.connections:
            assert time.monotonic() < deadline
            time.sleep(0.05)


def test_a_full_queue_gets_429_and_a_client_that_leaves_frees_its_place(start):
    gate, one = Gate(), body(x=np.float32([1]))
    running = start({"m": gate.engine, "other": mlp()}, max_queue=2)
    first = running.send(INFER, one)
    gate.await_arrival()
    leaving = running.send(INFER, body(x=np.float32([5])))
    running.await_pending(2)
    with contextlib.closing(running.send(INFER, one)) as refused:
        response = refused.getresponse()
        assert (response.status, response.getheader("Retry-After")) == (429, "1")
    assert running.ask("/v2/models/other/infer", body(x=rows(1)))[0] == 200
    leaving.close()
    running.await_pending(1)
    gate.opened.set()
    assert [answer(first)[0], running.ask(INFER, one)[0]] == [200, 200]
    assert gate.seen == [[1], [1]]


def test_too_many_bytes_in_hand_get_503(start, monkeypatch):
    monkeypatch.setattr("firesteel.serve.settings._PENDING_BYTES", 0)
    gate, large = Gate(), body(x=np.float32([1])).ljust(1000)
    running = start(gate.engine, max_body=1000)
    held = [running.send(INFER, large) for _ in range(2)]
    running.await_pending(2)
    assert running.ask(INFER, large)[0] == 503
    gate.opened.set()
    assert [answer(x)[0] for x in held] + [running.ask(INFER, large)[0]] == [200] * 3


def test_an_endless_run_stops_when_its_client_leaves_or_its_time_is_up(start):
    running = start(engines.counter())
    with contextlib.closing(running.send(INFER, body(**FOREVER))):
        running.await_pending(1)
    assert running.infer("m", {"trips": np.array(2), "x": np.zeros(1)}).as_numpy("y") == 2
    status, reply = start(engines.counter(), timeout=0.1).ask(INFER, body(**FOREVER))
    assert (status, reply["error"]) == (503, "there was no answer within 0.1 s")


def test_a_silent_client_is_dropped(start):
    running = start(mlp(), client_timeout=0.3)
    head = f"POST {INFER} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 10\r\n".encode()
    silent = [running.connect(data) for data in (b"", head, head + b"\r\n{")]
    assert [until_closed(x)[:12] for x in silent] == [b"", b"", b"HTTP/1.1 408"]


def test_a_stop_answers_the_requests_in_hand(start):
    gate = Gate()
    running = start(gate.engine)
    sent = [running.send(INFER, body(x=np.float32([n]))) for n in range(3)]
    idle = running.connect(b"")
    running.await_pending(3)
    running.server.stop()
    assert until_closed(idle) == b""
    gate.opened.set()
    assert [answer(x)[1]["outputs"][0]["data"] for x in sent] == [[0], [2], [4]]


def test_a_stop_does_not_wait_for_ever(start):
    running = start(engines.counter(), stop_timeout=0.1)
    endless = running.send(INFER, body(**FOREVER))
    running.await_pending(1)
    running.server.stop()
    assert answer(endless) == (503, {"error": "the server is stopping"})


def test_what_cannot_be_served(start):
    with pytest.raises(fs.OptionError, match="already in use"):
        serve.Server({"m": mlp()}, port=start(mlp()).server.port)
    with pytest.raises(fs.OptionError, match="part of a URL"):
        serve.application({"a/b": mlp()})
    narrow = fs.build(parse("g (float[n] x) => (y) { y = Cast<to = 17>(x) }"))
    with pytest.raises(fs.UnsupportedError, match="'y' is float8_e4m3fn"):
        serve.application({"m": narrow})


def test_a_short_soak():
    from benchmarks import soak

    report = soak.run(4000)
    assert report.wrong == 0 and min(report.counts.values()) > 0
    assert report.growth < soak.MOST_GROWTH
