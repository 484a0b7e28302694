"""Compare the server's throughput with that of a `Batcher` in one process.

    python -m benchmarks.serving [MODEL] [--case 1x128] [--clients 16] [--threads 2]

The clients are NVIDIA's `tritonclient`, and they share the cores with the server.
"""

import argparse
import asyncio
import contextlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import firesteel as fs
from benchmarks import models, peers
from benchmarks.runtime import in_turns

SECONDS = 1.5


@contextlib.contextmanager
def served(*arguments: object) -> Iterator[tuple[subprocess.Popen[str], str]]:
    """`firesteel serve` on a free loopback port: its process, and its host and port."""
    command = [sys.executable, "-m", "firesteel", "serve", "--port", "0", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            _, started, address = process.stdout.readline().strip().rpartition("http://")
            if not started:
                raise RuntimeError("the server did not start")
            yield process, address
        finally:
            process.terminate()


def throughput(callers: list[Callable[[], object]]) -> float:
    """Requests a second, with a thread for each caller that asks again once it is answered."""
    start = time.perf_counter()
    with ThreadPoolExecutor(len(callers)) as pool:
        done = list(pool.map(lambda call: peers.time_calls(call, SECONDS, 1), callers))
    return sum(map(len, done)) / (time.perf_counter() - start)


def over_http(address: str, inputs: models.Inputs, expected: dict, clients: int, binary: bool):
    from tritonclient import http as triton
    from tritonclient.http import aio
    from tritonclient.utils import np_to_triton_dtype

    tensors = [
        triton.InferInput(name, list(x.shape), np_to_triton_dtype(x.dtype))
        for name, x in inputs.items()
    ]
    for tensor, x in zip(tensors, inputs.values(), strict=True):
        tensor.set_data_from_numpy(x, binary)
    outputs = [triton.InferRequestedOutput(name, binary) for name in expected]

    async def ask_until(deadline: float) -> tuple[int, dict]:
        async with aio.InferenceServerClient(address) as client:
            count = 0
            while not count or time.perf_counter() < deadline:
                result = await client.infer("model", tensors, outputs=outputs)
                arrays, count = {name: result.as_numpy(name) for name in expected}, count + 1
        return count, arrays

    async def measure() -> float:
        start = time.perf_counter()
        done = await asyncio.gather(*(ask_until(start + SECONDS) for _ in range(clients)))
        seconds = time.perf_counter() - start
        for _, arrays in done:
            for name, x in expected.items():
                np.testing.assert_allclose(arrays[name], x, 1e-4, 1e-4)
        return sum(count for count, _ in done) / seconds

    return asyncio.run(measure())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("name", nargs="?", default="minilm", choices=models.MODELS)
    parser.add_argument("--case", help="of the model's inputs; by default its first")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--engine", type=Path, help="the model, already built")
    arguments = parser.parse_args()
    clients, threads = arguments.clients, arguments.threads
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.engine")
        if arguments.engine:
            path.symlink_to(arguments.engine.absolute())
        else:
            peers.build_firesteel(arguments.name, models.fetch(arguments.name), path)
        engine, given = (
            fs.load(path, threads=threads),
            models.inputs(arguments.name, arguments.case),
        )
        inputs = {spec.name: given[spec.name] for spec in engine.inputs}
        batcher, expected = fs.Batcher(engine, max_batch=clients), engine.run(inputs)
        with served(path, "--threads", threads) as (_, address):
            inside, binary, text = in_turns(
                lambda: throughput([lambda: batcher.run(inputs)] * clients),
                lambda: over_http(address, inputs, expected, clients, True),
                lambda: over_http(address, inputs, expected, clients, False),
            )
    print(", ".join(f"{key}: {value}" for key, value in peers.describe_machine().items()))
    print(f"\n| {arguments.name}, {clients} clients | Requests/s | Share |\n|---|---|---|")
    for what, rate in (("`Batcher`", inside), ("Binary tensors", binary), ("JSON", text)):
        print(f"| {what} | {rate:.1f} | {rate / inside:.0%} |")


if __name__ == "__main__":
    main()
