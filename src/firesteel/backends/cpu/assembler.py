"""LLVM IR to object code, in several processes when there is enough of it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from firesteel.backends import workers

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
    longest_first = sorted(set(sources), key=len, reverse=True)
    processes = sum(map(len, sources)) // _BYTES_PER_WORKER
    objects = workers.run_all(
        functools.partial(assemble, machine=machine), longest_first, processes, done
    )
    by_source = dict(zip(longest_first, objects, strict=True))
    return [by_source[source] for source in sources]
