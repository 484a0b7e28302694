"""Time the same engines through Python, C, C++, the command line and the server.

    python -m benchmarks.interfaces [tiny] [resnet18] [--rows WORD ...]

It needs a C++ compiler. The interfaces take turns, and each figure is the median of the rounds.
C and the server must give Python's bits.
"""

import argparse
import compileall
import functools
import http
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from PIL import Image

import firesteel as fs
from benchmarks import models, peers
from benchmarks.serving import served
from firesteel.runtime.picture_inputs import native_inputs

ROUNDS = 3
SECONDS = 0.07
SETTLE_SECONDS = 0.05
_TINY = """<ir_version: 10, opset_import: ["": 21]>
tiny (float[batch, 3, 8, 8] pixel_values) => (float[batch, 10] logits) {
    c = Conv(pixel_values, w)  r = Relu(c)  f = Flatten(r)  logits = MatMul(f, v)
}"""
# A program that starts with one of these has `load` and `run`.
_FIRESTEEL = """
import firesteel as fs
load = lambda: fs.load(model, threads=int(threads))
run = lambda x: load().run(x)["logits"]
"""
_PEER = """
import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = int(threads)
load = lambda: onnxruntime.InferenceSession(model, options)
run = lambda x: load().run(None, {"pixel_values": x})[0]
"""
_ARGUMENTS = "import sys, numpy as np; _, model, threads, x, y = sys.argv"
# In a process of its own, a load finds no equal weights to share.
_ENDINGS = {
    "start": "np.save(y, run(np.load(x)))",
    "load": "import timeit; load(); print(timeit.timeit(load, number=2) / 2)",
}

Measure = Callable[[], float]
"""It gives the seconds that one call takes."""


@dataclass(frozen=True)
class Row:
    label: str
    action: str = "run"
    engine: str = "plain"
    batches: tuple[int, ...] = (1,)  # The calls take these sizes in turn.
    callers: int = 1


ROWS = (
    Row("Process start to exit, with one run", "start"),
    Row("Load", "load"),
    Row("Run"),
    Row("Run, batch 1, 2 and 3 in turn", batches=(1, 2, 3)),
    Row("Run, 4 callers at once", callers=4),
    Row("Submit and wait", "submit"),
    Row("Run on a 640×480 picture", engine="pictures"),
    Row("Run in int8", engine="int8"),
    Row("Refit every weight", "refit", "pictures"),
    Row("Build", "build"),
    Row("Export to C", "export"),
    Row("Inspect", "inspect"),
    Row("Help", "--help"),
)


def mean_seconds(callers: Sequence[Sequence[Callable[[], object]]], seconds: float) -> float:
    """Each caller has a thread, and goes round its calls."""

    def go_round(calls: Sequence[Callable[[], object]]) -> int:
        made = 0
        while not made or time.perf_counter() - start < seconds:
            for call in calls:
                call()
            made += len(calls)
        return made

    with ThreadPoolExecutor(len(callers)) as pool:
        start = time.perf_counter()
        calls = sum(pool.map(go_round, callers))
        return (time.perf_counter() - start) / calls


def repeated(*callers: Sequence[Callable[[], object]]) -> Measure:
    def measure() -> float:
        mean_seconds(callers, SECONDS / 4)
        return mean_seconds(callers, SECONDS)

    return measure


def output_of(*command: object, **options: object) -> str:
    return subprocess.check_output(list(map(str, command)), text=True, **options)


firesteel = partial(output_of, sys.executable, "-m", "firesteel")


def once(call: Callable[..., object], *arguments: object, **options: object) -> Measure:
    def measure() -> float:
        start = time.perf_counter()
        call(*arguments, **options)
        return time.perf_counter() - start

    return measure


class Client:
    """One connection that sends a prepared binary request, so that the time is the server's."""

    def __init__(self, address: str) -> None:
        host, port = address.split(":")
        self.socket = socket.create_connection((host, int(port)))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.answers = self.socket.makefile("rb")

    def call(self, model: str, x: np.ndarray) -> Callable[[], bytes]:
        tensor = {"name": "pixel_values", "datatype": "UINT8" if x.dtype == np.uint8 else "FP32"}
        tensor |= {"shape": x.shape, "parameters": {"binary_data_size": x.nbytes}}
        text = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}})
        head = (
            f"POST /v2/models/{model}/infer HTTP/1.1\r\nHost: localhost\r\n"
            f"Content-Length: {len(text) + x.nbytes}\r\n"
            f"Inference-Header-Content-Length: {len(text)}\r\n\r\n"
        )
        return partial(self._ask, (head + text).encode() + x.tobytes())

    def _ask(self, request: bytes) -> bytes:
        self.socket.sendall(request)
        status, *lines = iter(self.answers.readline, b"\r\n")
        body = self.answers.read(int(dict(x.split(b":", 1) for x in lines)[b"content-length"]))
        if int(status.split()[1]) != http.HTTPStatus.OK:
            raise RuntimeError(body)
        return body


class Subject:
    """One model's engines and exports. Each interface gives a row's measure, if it has one."""

    def __init__(self, name: str, folder: Path, threads: int, engines: set[str]) -> None:
        self.folder, self.threads, random = folder, threads, np.random.default_rng(0)
        folder.mkdir()
        if name == "tiny":
            self.model, self.x = folder / "tiny.onnx", random.random((1, 3, 8, 8), np.float32)
            model = onnx.parser.parse_model(_TINY)
            for key, shape in {"w": (8, 3, 3, 3), "v": (288, 10)}.items():
                weight = random.standard_normal(shape, np.float32)
                model.graph.initializer.append(onnx.numpy_helper.from_array(weight, key))
            onnx.save(model, self.model)
        else:
            self.model, self.x = models.fetch(name), models.inputs(name)["pixel_values"]
        self.picture = random.integers(0, 256, (1, 480, 640, 3), np.uint8)
        keywords = {
            "pictures": {"images": fs.ImageInput(), "refittable": True},
            "int8": {"precision": "int8", "calibration": [self.x, -self.x]},
        }
        self.paths = {key: folder / f"{key}.engine" for key in sorted({"plain", *engines})[::-1]}
        plain, self.driver = self.paths["plain"], folder.parent / "driver"
        self.seconds = {
            "build": once(firesteel, "build", self.model, "-o", plain)(),
            "export": once(firesteel, "export", plain, "-o", folder / "plain")(),
        }
        with ThreadPoolExecutor(1) as aside:
            jobs = [] if self.driver.exists() else [aside.submit(self._compile_driver)]
            for key in filter(keywords.__contains__, self.paths):
                fs.build(self.model, **keywords[key]).save(self.paths[key])
                jobs.append(aside.submit(fs.export.to_c, self.paths[key], folder / key))
            for job in jobs:
                job.result()
        self.engines = {key: fs.load(path, threads=threads) for key, path in self.paths.items()}
        self.address = ""

    def _compile_driver(self) -> None:
        """Every export has the same name, so one program takes any."""
        source, export = Path(__file__).with_suffix(".cpp"), self.folder / "plain"
        flags = "-O2", "-std=c++17", "-pthread", f"-I{export}", f"-L{export}", "-lmodel"
        output_of("c++", source, *flags, "-o", self.driver)

    def inputs(self, row: Row) -> list[np.ndarray]:
        x = self.picture if row.engine == "pictures" else self.x
        return [x.repeat(batch, 0) for batch in row.batches]

    def _saved_input(self, row: Row) -> Path:
        np.save(path := self.folder / "x.npy", self.inputs(row)[0])
        return path

    def _check(self, row: Row, result: bytes) -> None:
        expected = self.engines[row.engine].run(self.inputs(row)[0])["logits"]
        if not result.endswith(expected.tobytes()):
            raise RuntimeError(f"{row.label}: the result differs from Python's")

    def _script(self, start: str, model: Path, row: Row) -> Measure:
        arguments = model, self.threads, self._saved_input(row), self.folder / "y.npy"
        script = _ARGUMENTS + start + _ENDINGS[row.action]
        run = partial(output_of, sys.executable, "-c", script, *arguments)
        return once(run) if row.action == "start" else lambda: float(run())

    def python(self, row: Row) -> Measure | None:
        engine, path, inputs = self.engines[row.engine], self.paths[row.engine], self.inputs(row)
        match row.action:
            case "start" | "load":
                return self._script(_FIRESTEEL, path, row)
            case "run":
                return repeated(*[[partial(engine.run, x) for x in inputs]] * row.callers)
            case "submit":
                stream = fs.Stream()
                return repeated([lambda: engine.submit(inputs[0], stream=stream).result()])
            case "refit":
                return repeated([partial(fs.load(engine).refit, engine.weights)])
        return None

    def native(self, language: str, row: Row) -> Measure | None:
        if row.action not in ("start", "load", "run", "submit", "refit"):
            return None
        files, export, result = [], self.folder / row.engine, self.folder / "y.bin"
        for n, x in enumerate(self.inputs(row)):
            tensors = native_inputs(x, self.engines[row.engine].inputs, None)
            files.append(self.folder / f"x{n}.bin")
            parts = (part for t in tensors for part in (np.array(t.shape, np.int64), t))
            files[-1].write_bytes(b"".join(part.tobytes() for part in parts))
        settings = language, row.action, self.threads, row.callers, SECONDS, result, *files
        run = partial(output_of, self.driver, *settings, env={"LD_LIBRARY_PATH": export})

        def measure() -> float:
            seconds = once(run)() if row.action == "start" else float(run())
            self._check(row, result.read_bytes())
            return seconds

        return measure

    def command_line(self, row: Row) -> Measure | None:
        path, x = self.paths[row.engine], self._saved_input(row)
        threads = "--threads", self.threads
        match row.action:
            case "start":
                return once(firesteel, "run", path, x, *threads, "-o", self.folder / "y.npy")
            case "run" if len(row.batches) == 1:
                options = "--streams", row.callers, "--duration", ROUNDS * SECONDS, "--json"
                report = json.loads(firesteel("bench", path, "--input", x, *threads, *options))
                return lambda: 1 / report["runs_per_second"]
            case "build" | "export":
                return lambda: self.seconds[row.action]
            case "inspect":
                return functools.cache(once(firesteel, "inspect", path))
            case "--help":
                return functools.cache(once(firesteel, "--help"))
        return None

    def server(self, row: Row) -> Measure | None:
        inputs = self.inputs(row)

        def serve_one_request() -> None:
            with served(self.paths[row.engine], "--threads", self.threads) as (process, address):
                Client(address).call(row.engine, inputs[0])()
                process.kill()

        if row.action != "run":
            return once(serve_one_request) if row.action == "start" else None
        clients = [Client(self.address) for _ in range(row.callers)]
        callers = [[client.call(row.engine, x) for x in inputs] for client in clients]
        self._check(row, callers[0][0]())
        return repeated(*callers)

    def peer(self, row: Row) -> Measure | None:
        import onnxruntime  # Only once its telemetry is off.

        if row.action in _ENDINGS:
            return self._script(_PEER, self.model, row)
        if row.action != "run" or row.engine == "int8":
            return None
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self.threads
        session = onnxruntime.InferenceSession(self.model, options)

        def run(x: np.ndarray) -> object:
            if row.engine == "pictures":
                fitted = Image.fromarray(x[0]).resize(
                    self.x.shape[:1:-1], Image.Resampling.BILINEAR
                )
                x = np.asarray(fitted).transpose(2, 0, 1)[None] * np.float32(1 / 255)
            return session.run(None, {"pixel_values": x})

        return repeated(*[[partial(run, x) for x in self.inputs(row)]] * row.callers)


def time_text(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 0.1 else ("ms", 1e-3) if seconds >= 1e-3 else ("µs", 1e-6)
    return f"{seconds / scale:.3g} {unit}"


def table(name: str, subject: Subject, rows: Sequence[Row]) -> Iterator[str]:
    interfaces = {
        "Python": subject.python,
        "C": partial(subject.native, "c"),
        "C++": partial(subject.native, "c++"),
        "Command line": subject.command_line,
        "Server": subject.server,
        peers.ORT: subject.peer,
    }
    yield f"\n| {name} | {' | '.join(interfaces)} |\n|---{'|--:' * len(interfaces)}|"
    with served(*subject.paths.values(), "--threads", subject.threads) as (_, subject.address):
        for row in rows:
            measures = {key: x for key, make in interfaces.items() if (x := make(row))}
            samples: dict[str, list[float]] = {key: [] for key in interfaces}
            for _ in range(ROUNDS):
                for key, measure in measures.items():
                    samples[key].append(measure())
                time.sleep(SETTLE_SECONDS)  # ONNX Runtime's idle threads spin.
            cells = (time_text(statistics.median(x)) if x else "" for x in samples.values())
            yield f"| {row.label} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", default=["tiny", "resnet18"], help="or resnet50")
    parser.add_argument(
        "--rows", nargs="+", default=[""], help="those that have one of these words"
    )
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    rows = [row for row in ROWS if any(x.lower() in row.label.lower() for x in arguments.rows)]
    compileall.compile_dir(Path(fs.__file__).parent, quiet=2)  # As an installation does.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    print(", ".join(f"{key}: {value}" for key, value in peers.describe_machine().items()))
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.names:
            subject = Subject(name, Path(folder, name), arguments.threads, {x.engine for x in rows})
            for line in table(name, subject, rows):
                print(line, flush=True)


if __name__ == "__main__":
    main()
