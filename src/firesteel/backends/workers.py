"""Compile in several processes.

LLVM holds a lock that keeps threads from working in parallel, and a fork can inherit it. So each
worker is a new interpreter, which imports the function's module and never the user's `__main__`.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from firesteel.errors import CompilerError

_Job = TypeVar("_Job")
_Result = TypeVar("_Result")


def run_all(
    function: Callable[[_Job], _Result],
    jobs: Sequence[_Job],
    processes: int,
    done: Callable[[int], None] = lambda _: None,
) -> list[_Result]:
    """The result of each job, from at most so many processes, of which this is one. `done` hears
    how many jobs are finished."""
    workers = min(len(os.sched_getaffinity(0)), processes, len(jobs)) - 1
    waiting, lock = list(reversed(range(len(jobs)))), threading.Lock()
    results: dict[int, _Result] = {}

    def take() -> Iterator[int]:
        while True:
            with lock:
                if not waiting:
                    return
                n = waiting.pop()
            yield n
            done(len(results))

    def supervise() -> None:
        command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        with subprocess.Popen(
            command, stdin=pipe, stdout=pipe, env=environment, process_group=0
        ) as worker:
            assert worker.stdin and worker.stdout
            for n in take():
                try:
                    pickle.dump((function, jobs[n]), worker.stdin)
                    worker.stdin.flush()
                    results[n] = pickle.load(worker.stdout)
                except (EOFError, BrokenPipeError) as error:
                    waiting.clear()
                    raise CompilerError("a compiler process ended before its work") from error

    with ThreadPoolExecutor(max(workers, 1)) as threads:
        supervisors = [threads.submit(supervise) for _ in range(workers)]
        try:
            for n in take():
                results[n] = function(jobs[n])
        finally:
            waiting.clear()
        for supervisor in supervisors:
            supervisor.result()
    return [results[n] for n in range(len(jobs))]


def _serve() -> None:
    # Whatever a compiler prints must not mix with the results.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    requests: Any = sys.stdin.buffer
    while requests.peek(1):
        function, job = pickle.load(requests)
        pickle.dump(function(job), answers)
        answers.flush()


if __name__ == "__main__":
    _serve()
