"""`firesteel serve`."""

import ctypes
import logging
import os
import resource
import signal
from pathlib import Path
from typing import Annotated, Any

import typer

import firesteel as fs
from firesteel.cli import operators as operator_files
from firesteel.cli import options
from firesteel.printing import printable
from firesteel.serve.settings import Settings

_MIB = 1 << 20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def _seconds(meaning: str) -> Any:
    return typer.Option(metavar="SECONDS", help=meaning)


def _count(meaning: str, unit: str = "N") -> Any:
    return typer.Option(metavar=unit, min=1, help=meaning)


def command(
    paths: Annotated[
        list[Path],
        typer.Argument(metavar="ENGINE...", help="Engine files. Each one's stem names its model."),
    ],
    port: Annotated[int, typer.Option(metavar="N", help="With 0, any free one.")] = 8000,
    host: Annotated[
        str,
        typer.Option(metavar="ADDRESS", help="`0.0.0.0` lets in anyone who can reach the machine."),
    ] = "127.0.0.1",
    device: options.Device = None,
    threads: options.Threads = None,
    operators: options.Operators = None,
    instances: Annotated[int, _count("Runs of one model at once.")] = Settings.instances,
    max_batch: Annotated[int | None, _count("Rows in one run. By default, 32.")] = None,
    batch_delay: Annotated[
        float | None,
        _seconds(
            "How long a free engine waits for a batch to fill. "
            "By default up to 0.001, and not at all for a client that is alone."
        ),
    ] = Settings.batch_delay,
    max_queue: Annotated[
        int, _count("Unanswered requests for one model. More get 429.")
    ] = Settings.max_queue,
    max_body: Annotated[
        int, _count("The largest request. A larger one gets 413.", "MIB")
    ] = Settings.max_body // _MIB,
    max_answer: Annotated[
        int, _count("The largest outputs of one request.", "MIB")
    ] = Settings.max_answer // _MIB,
    max_memory: Annotated[
        int | None, _count("For one model's runs. By default, half of the machine's.", "MIB")
    ] = None,
    timeout: Annotated[
        float, _seconds("For a request's wait and its run. Then it gets 503.")
    ] = Settings.timeout,
    client_timeout: Annotated[
        float, _seconds("For a client to send headers, to send a body, or to read on.")
    ] = Settings.client_timeout,
    stop_timeout: Annotated[
        float, _seconds("For the requests in hand at SIGTERM or Ctrl-C.")
    ] = Settings.stop_timeout,
) -> None:
    """Serve engines over HTTP, with the Open Inference Protocol (KServe v2)."""
    from firesteel.serve import Server

    settings = Settings(
        max_batch=max_batch,
        batch_delay=batch_delay,
        instances=instances,
        max_body=max_body * _MIB,
        max_answer=max_answer * _MIB,
        max_queue=max_queue,
        timeout=timeout,
        client_timeout=client_timeout,
        stop_timeout=stop_timeout,
    )
    half = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    limit = max_memory * _MIB if max_memory else half
    placing: dict[str, Any] = {
        "device": device,
        "threads": threads,
        "operators": operator_files.load(operators),
    }
    # A copy, because a deployment may write the next engine over a file that is being served.
    engines = {
        name: fs.load(path, memory_limit=limit, copy=True, **placing)
        for name, path in _named(paths).items()
    }
    server = Server(engines, host, port, settings)
    # Each connection is an open file, and the usual soft limit is no more than one full queue.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    _keep_freed_memory()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: server.stop())
    logging.basicConfig(format="firesteel: %(asctime)s %(message)s")
    print(printable(f"Serving {', '.join(engines)} at {server.url}"), flush=True)
    server.run()


def _keep_freed_memory() -> None:
    """Otherwise malloc gives each large body's pages back, and the faults that bring them in again
    take as long as to receive it. These are the largest values that glibc reaches by itself."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_THRESHOLD, 32 * _MIB)
    mallopt(_M_TRIM_THRESHOLD, 64 * _MIB)


def _named(paths: list[Path]) -> dict[str, Path]:
    named: dict[str, Path] = {}
    for path in paths:
        if (other := named.setdefault(path.stem, path)) is not path:
            raise fs.OptionError(
                f"{str(other)!r} and {str(path)!r} would both be the model {path.stem!r}. "
                "Rename one"
            )
    return named
