"""Triton source to machine code, ahead of time. It needs no GPU, no PyTorch and no C compiler."""

from __future__ import annotations

import hashlib
import linecache
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from firesteel import extras
from firesteel.backends import workers
from firesteel.errors import CompilerError, KernelError

# A worker takes as long to start as about this many kernels take to compile.
_JOBS_PER_WORKER = 3


@dataclass(frozen=True)
class Job:
    name: str
    text: str
    signature: Mapping[str, str]
    unaligned: frozenset[str]  # The pointers that may not be multiples of 16.
    warps: int
    stages: int
    capability: int

    @property
    def key(self) -> str:
        return repr(self)


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    ptx: bytes
    threads: int
    shared_bytes: int
    maps: Sequence[Mapping[str, Any]]  # Triton's swizzle and block size for each tensor map.


def define(name: str, text: str) -> Any:
    """The Triton function in some source. Triton reads a function's text back from its file."""
    file = f"<firesteel {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    scope = {"__name__": "firesteel_kernel"}
    exec(compile(text, file, "exec"), scope)
    return scope[name]


def compile_one(job: Job) -> Binary | str:
    """The code, or why there is none."""
    import triton
    from triton.backends.compiler import GPUTarget

    aligned = {
        (n,): [["tt.divisibility", 16]]
        for n, (name, type) in enumerate(job.signature.items())
        if type.startswith("*") and name not in job.unaligned
    }
    options = {
        "num_warps": job.warps,
        "num_stages": job.stages,
        "enable_fp_fusion": False,
        "enable_reflect_ftz": False,
        "sanitize_overflow": False,
    }
    try:
        source = triton.compiler.ASTSource(
            define(job.name, job.text), dict(job.signature), {}, aligned
        )
        with triton.knobs.compilation.scope():
            triton.knobs.compilation.disable_line_info = True  # It would hold this machine's paths.
            result = triton.compile(source, GPUTarget("cuda", job.capability, 32), options)
    except Exception as error:
        causes = []
        while error is not None:
            causes.append(str(error))
            error = error.__cause__  # type: ignore[assignment]
        return "\n".join(causes)
    about = result.metadata
    if about.global_scratch_size or about.profile_scratch_size:
        return "it needs scratch memory, as `tl.make_tensor_descriptor` does, and a launch has none"
    code = result.asm["cubin"], result.asm["ptx"].encode() + b"\0"
    return Binary(*code, 32 * about.num_warps, about.shared, about.tensordesc_meta)


def compile_all(jobs: Sequence[Job], done: Callable[[int], None]) -> list[Binary]:
    if find_spec("triton") is None:  # To import it takes a second, which only the workers need.
        extras.require("triton", "cuda", "building for a GPU")
    distinct = {job.key: job for job in jobs}
    processes = len(distinct) // _JOBS_PER_WORKER
    binaries = {}
    results = workers.run_all(compile_one, list(distinct.values()), processes, done)
    for job, result in zip(distinct.values(), results, strict=True):
        if isinstance(result, str):
            if job.name == "tritonbody":  # The user wrote it.
                raise KernelError(f"Triton refused an operator's kernel: {result}")
            raise CompilerError(f"Triton refused a {job.name} kernel: {result}\n\n{job.text}")
        binaries[job.key] = result
    return [binaries[job.key] for job in jobs]
