"""Send a server many requests, with bad ones and dropped connections among them.

    python -m benchmarks.soak [--requests 100000]

It starts its own server on loopback, with a tiny model. No two good requests have the same answer.
The status is 1 if any answer is wrong, or if the server's memory grows.
"""

import argparse
import asyncio
import collections
import json
import random
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx

import firesteel as fs
from benchmarks.serving import served

CLIENTS = 16
SAMPLES = 10
MOST_GROWTH = 2 << 20  # Bytes. Over the default run, that is 26 for each request.
MODEL = """<ir_version: 10, opset_import: ["": 21]>
g (int64[n, 2] x, int64[n] i) => (int64[n, 2] y) <int64[3, 2] table = {0, 0, 7, 8, 9, 10}> {
    row = Gather(table, i)  y = Add(x, row)
}"""
TABLE = np.array([[0, 0], [7, 8], [9, 10]])
# Each kind of request: its share in percent, and the status that it must get.
KINDS = {
    "good, binary": (44, 200),
    "good, JSON": (44, 200),
    "index out of range": (2, 400),  # It fails inside a batch that others share.
    "wrong shape": (2, 400),
    "damaged JSON": (2, 400),
    "unknown model": (2, 404),
    "too large": (1, 413),
    "dropped while sending": (1, None),
    "dropped while waiting": (2, None),
}


@dataclass
class Report:
    counts: collections.Counter[str] = field(
        default_factory=lambda: collections.Counter(dict.fromkeys(KINDS, 0))
    )
    wrong: int = 0
    resident: list[int] = field(default_factory=list)  # After each tenth of the requests.

    @property
    def growth(self) -> int:
        """From the lowest point, once the first fifth has warmed the allocators up, to the end."""
        return min(self.resident[-2:]) - min(self.resident[1:])


def request(kind: str, number: int) -> tuple[bytes, list[int]]:
    """Its bytes, and its answer if it is good."""
    rows = 1 + number % 3
    x, i = number * 100 + np.arange(2 * rows).reshape(rows, 2), np.full(rows, number // 3 % 3)
    expected = (x + TABLE[i]).ravel().tolist()
    arrays = {"x": x[:, :1] if kind == "wrong shape" else x, "i": i}
    if kind == "index out of range":
        i[-1] = 3
    entries, tail = [], b""
    for name, array in arrays.items():
        entries.append({"name": name, "datatype": "INT64", "shape": array.shape})
        if kind == "good, binary":
            entries[-1]["parameters"] = {"binary_data_size": array.nbytes}
            tail += array.tobytes()
        else:
            entries[-1]["data"] = array.ravel().tolist()
    parameters = {"binary_data_output": bool(tail)}
    text = json.dumps({"id": str(number), "inputs": entries, "parameters": parameters}).encode()
    text = text[: number % len(text)] if kind == "damaged JSON" else text
    body = bytes(1 << 20) + text if kind == "too large" else text + tail
    model = f"absent{number}" if kind == "unknown model" else "tiny"
    head = f"POST /v2/models/{model}/infer HTTP/1.1\r\nHost: localhost\r\n"
    head += f"Inference-Header-Content-Length: {len(text)}\r\n" if tail else ""
    data = f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body
    return data[: number % len(data)] if kind == "dropped while sending" else data, expected


async def is_right(reader: asyncio.StreamReader, status: int, number: int, expected: list) -> bool:
    head = await reader.readuntil(b"\r\n\r\n")
    body = await reader.readexactly(int(re.search(rb"\ncontent-length: (\d+)", head)[1]))
    split = re.search(rb"header-content-length: (\d+)", head)
    reply = json.loads(body[: int(split[1])] if split else body)
    if int(head.split()[1]) != status or status != 200:
        return int(head.split()[1]) == status and "error" in reply
    (output,) = reply["outputs"]
    values = np.frombuffer(body[int(split[1]) :], np.int64).tolist() if split else output["data"]
    return (reply["id"], values) == (str(number), expected)


async def client(address: str, work: Iterator[tuple[int, str]], report: Report) -> None:
    reader, writer = await asyncio.open_connection(*address.split(":"))
    for number, kind in work:
        (data, expected), status = request(kind, number), KINDS[kind][1]
        writer.write(data)
        report.counts[kind] += 1
        if status is None:
            writer.close()
            reader, writer = await asyncio.open_connection(*address.split(":"))
        else:
            async with asyncio.timeout(60):
                is_good = await is_right(reader, status, number, expected)
            report.wrong += not is_good
    writer.close()


def run(requests: int) -> Report:
    report, shares = Report(), [share for share, _ in KINDS.values()]
    work = list(enumerate(random.Random(0).choices(list(KINDS), shares, k=requests)))

    async def send(address: str, part: Iterator[tuple[int, str]]) -> None:
        await asyncio.gather(*(client(address, part, report) for _ in range(CLIENTS)))

    with tempfile.TemporaryDirectory() as folder:
        fs.build(onnx.parser.parse_model(MODEL)).save(path := Path(folder, "tiny.engine"))
        with served(path, "--max-body", 1) as (process, address):
            for n in range(SAMPLES):
                asyncio.run(send(address, iter(work[n::SAMPLES])))
                status = Path(f"/proc/{process.pid}/status").read_text()
                report.resident.append(1024 * int(re.search(r"VmRSS:\s*(\d+)", status)[1]))
    return report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--requests", type=int, default=100_000)
    start = time.perf_counter()
    report = run(parser.parse_args().requests)
    for kind, count in report.counts.items():
        print(f"{count:8,} {kind}")
    print(f"{report.wrong:8,} wrong answers, in {time.perf_counter() - start:.0f} s")
    print("Resident MiB after each tenth:", *(f"{x / 2**20:.1f}" for x in report.resident))
    sys.exit(report.wrong > 0 or report.growth >= MOST_GROWTH)


if __name__ == "__main__":
    main()
