"""Compare the server's throughput with that of a `Batcher` in one process.

    python -m benchmarks.serving [MODEL] [--case 1x128] [--clients 16] [--threads 2]

The clients share the cores with the server.
"""

import argparse
import asyncio
import contextlib
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import orjson

import firesteel as fs
from benchmarks import models, peers
from benchmarks.runtime import in_turns
from firesteel.serve.tensors import DATATYPES

SECONDS = 1.5
Ask = Callable[[], Awaitable[list[np.ndarray]]]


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


@contextlib.asynccontextmanager
async def triton_client(
    address: str, inputs: models.Inputs, names: list[str], binary: bool
) -> AsyncIterator[Ask]:
    from tritonclient.http import aio

    tensors = [
        aio.InferInput(name, list(x.shape), DATATYPES[x.dtype.name]).set_data_from_numpy(x, binary)
        for name, x in inputs.items()
    ]
    outputs = [aio.InferRequestedOutput(name, binary) for name in names]

    async def ask() -> list[np.ndarray]:
        result = await client.infer("model", tensors, outputs=outputs)
        return list(map(result.as_numpy, names))

    async with aio.InferenceServerClient(address) as client:
        yield ask


@contextlib.asynccontextmanager
async def orjson_client(address: str, inputs: models.Inputs) -> AsyncIterator[Ask]:
    import aiohttp

    tensors = [
        {"name": name, "shape": x.shape, "datatype": DATATYPES[x.dtype.name], "data": x.ravel()}
        for name, x in inputs.items()
    ]

    async def ask() -> list[np.ndarray]:
        body = orjson.dumps({"inputs": tensors}, option=orjson.OPT_SERIALIZE_NUMPY)
        async with session.post(f"http://{address}/v2/models/model/infer", data=body) as response:
            outputs = orjson.loads(await response.read())["outputs"]
        return [np.array(x["data"], np.float32).reshape(x["shape"]) for x in outputs]

    async with aiohttp.ClientSession() as session:
        yield ask


def over_http(connect: Callable[[], Any], clients: int, expected: Iterable[np.ndarray]) -> float:
    """The same for clients with a connection each. Each one's last answer is checked."""

    async def ask_until(deadline: float) -> tuple[int, list[np.ndarray]]:
        async with connect() as ask:
            count, arrays = 1, await ask()
            while time.perf_counter() < deadline:
                count, arrays = count + 1, await ask()
        return count, arrays

    async def measure() -> float:
        start = time.perf_counter()
        done = await asyncio.gather(*(ask_until(start + SECONDS) for _ in range(clients)))
        seconds = time.perf_counter() - start
        for _, arrays in done:
            for actual, wanted in zip(arrays, expected, strict=True):
                np.testing.assert_allclose(actual, wanted, 1e-4, 1e-4)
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
            triton = partial(triton_client, address, inputs, list(expected))
            kinds = {
                "tritonclient, binary tensors": partial(triton, True),
                "tritonclient, JSON": partial(triton, False),
                "aiohttp and orjson, JSON": partial(orjson_client, address, inputs),
            }
            rates = in_turns(
                lambda: throughput([lambda: batcher.run(inputs)] * clients),
                *(partial(over_http, x, clients, expected.values()) for x in kinds.values()),
            )
    print(", ".join(f"{key}: {value}" for key, value in peers.describe_machine().items()))
    print(f"\n| {arguments.name}, {clients} clients | Requests/s | Share |\n|---|---|---|")
    for what, rate in zip(["`Batcher`", *kinds], rates, strict=True):
        print(f"| {what} | {rate:.1f} | {rate / rates[0]:.0%} |")


if __name__ == "__main__":
    main()
