"""LLVM IR to object code, in worker processes when there is enough of it.

LLVM holds a lock that keeps threads from working in parallel, and a fork can inherit it. So each
worker is a new interpreter that runs this file alone, and imports nothing else of ours.
"""

import contextlib
import functools
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

# A worker takes as long to start as about this much IR takes to compile.
_BYTES_PER_WORKER = 150_000

Machine = tuple[str, str, str]
"""LLVM's triple, processor and features."""


@functools.cache
def _target_machine(machine: Machine) -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    triple, cpu, features = machine
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(cpu, features, opt=2, reloc="pic", codemodel="small")


def optimize(source: str, machine: Machine) -> Any:
    import llvmlite.binding as llvm

    target = _target_machine(machine)
    header = f'target triple = "{machine[0]}"\ntarget datalayout = "{target.target_data}"\n'
    module = llvm.parse_assembly(header + source, llvm.create_context())
    module.verify()
    # Kernels arrive vectorized and unrolled. Level 1 hoists and simplifies, and leaves that alone.
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
    passes = llvm.create_pass_builder(target, tuning)
    passes.getModulePassManager().run(module, passes)
    return module


def assemble(source: str, machine: Machine) -> bytes:
    return _target_machine(machine).emit_object(optimize(source, machine))


def assemble_all(
    sources: Sequence[str], machine: Machine, done: Callable[[int], None] = lambda _: None
) -> list[bytes]:
    """The object code of each source. `done` hears how many are finished."""
    cores = len(os.sched_getaffinity(0))
    workers = min(cores, len(sources), sum(map(len, sources)) // _BYTES_PER_WORKER) - 1
    waiting = sorted(range(len(sources)), key=lambda n: len(sources[n]))
    objects, lock = [b""] * len(sources), threading.Lock()

    def take() -> Iterator[int]:
        while True:
            with lock:
                if not waiting:
                    return
                n = waiting.pop()
            yield n
            done(sum(map(bool, objects)))

    def supervise() -> None:
        command = [sys.executable, "-P", __file__]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
            assert worker.stdin and worker.stdout
            for n in take():
                pickle.dump((sources[n], machine), worker.stdin)
                worker.stdin.flush()
                objects[n] = pickle.load(worker.stdout)

    with ThreadPoolExecutor(max(workers, 1)) as threads:
        supervisors = [threads.submit(supervise) for _ in range(workers)]
        try:
            for n in take():
                objects[n] = assemble(sources[n], machine)
        finally:
            waiting.clear()
        for supervisor in supervisors:
            supervisor.result()
    return objects


def _serve() -> None:
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            pickle.dump(assemble(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
