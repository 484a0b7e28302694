"""An engine's manifest as C. A model's own text only ever appears in it as escaped strings."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash

import firesteel
from firesteel import errors
from firesteel.format import abi, cuda, memory, processor
from firesteel.format.container import Image
from firesteel.format.manifest import Message, Program, TensorSpec
from firesteel.runtime import custom, refit

MAX_RANK = 16
WEIGHTS_FILE = "weights.bin"
_TYPES = r"bool|u?int(8|16|32|64)|b?float16|float(32|64)|complex(64|128)"
# Compilers differ on the names of these, and no CPU has a level's other features without them.
_IMPLIED_FEATURES = ("cx16", "f16c", "lzcnt", "movbe", "neon")
_GPU_WORDS = cuda.Queue, cuda.Request, cuda.Entry
_GPU_CONSTANTS = (
    *("SCRATCH", "COUNTERS", "QUEUE_WORDS", "MAX_STREAMS", "SIGHTINGS_TO_REPLACE"),
    *("MOST_GRAPHS", "OLDEST_DRIVER", "VECTOR_BYTES", "ALIGNMENT"),
)


def string(text: str) -> str:
    """Only plain characters stay as they are, so there is no quote, comment or trigraph."""
    data = text.encode(errors="backslashreplace")
    return '"' + re.sub(rb"[^\w .,:()-]", lambda m: b"\\%03o" % m[0][0], data).decode() + '"'


def _array(declaration: str, items: Iterable[object], end: str = "0") -> str:
    """C has no empty arrays, so each has one more item."""
    return f"({declaration}[]){{{', '.join([*map(str, items), end])}}}"


def status_header() -> str:
    lines = ["    FS_OK = 0,"]
    for code, kind in errors.BY_CODE.items():
        name = re.sub("(?<=[a-z])(?=[A-Z])", "_", kind.__name__).upper()
        lines.append(f"    FS_{name} = {code}, /* {kind.__doc__} */")
    body = "\n".join(["typedef enum fs_status {", *lines, "} fs_status;"])
    return f"#ifndef FIRESTEEL_STATUS_H\n#define FIRESTEEL_STATUS_H\n\n{body}\n\n#endif\n"


def model_header(name: str) -> str:
    return (
        '#pragma once\n#include "firesteel.h"\n\n#ifdef __cplusplus\nextern "C" {\n#endif\n'
        f"extern const fs_model {name}_model;\n#ifdef __cplusplus\n}}\n#endif\n"
    )


def abi_header() -> str:
    constants = {
        "RELEASE": string(firesteel.__version__),
        "MAX_THREADS": abi.MAX_THREADS,
        "POOL_BYTES": abi.POOL_BYTES,
        "TABLE_SIZE": len(abi.TABLE),
        **{f"TABLE_{name.upper()}": n for n, name in enumerate(abi.TABLE)},
        **{f"RUN_{word.name}": word.value for word in abi.Run},
        **{f"{kind.__name__.upper()}_{x.name}": x.value for kind in _GPU_WORDS for x in kind},
        **{name: f"({getattr(cuda, name)})" for name in _GPU_CONSTANTS},
    }
    return "".join(f"#define {name} {value}\n" for name, value in constants.items())


@dataclass(frozen=True)
class Unit:
    """One program's objects, and C that lists their functions under the one name to keep."""

    symbol: str
    objects: Sequence[np.ndarray]
    source: str


@dataclass
class Tables:
    """Collects the code and the weights that the models it describes refer to."""

    name: str
    architecture: str
    operators: Mapping[str, Any]
    libraries: dict[str, None] = field(default_factory=dict)  # Those of the operators' C bodies.
    has_gpu_code: bool = False
    units: list[Unit] = field(default_factory=list)
    weights: list[np.ndarray] = field(default_factory=list)
    weight_bytes: int = 0
    _offsets: dict[str, int] = field(default_factory=dict)
    _definitions: list[str] = field(default_factory=list)

    def source(self, image: Image) -> str:
        model = self._model(image)
        data = rf".section .rodata\n.balign 64\nweights:\n.incbin \"{WEIGHTS_FILE}\"\n.previous"
        lines = [
            '#include <sys/auxv.h>\n#include "internal.h"',
            f'__asm__("{data}");',
            'extern const char weights[] __attribute__((visibility("hidden")));',
            *self._definitions,
            f"const fs_model {self.name}_model = {model};",
        ]
        return "\n".join(lines) + "\n"

    def _model(self, image: Image) -> str:
        manifest = image.manifest
        programs = [
            self._program(image, program)
            for program in sorted(
                manifest.programs, key=lambda p: (p.device == "cpu", -len(p.processor.features))
            )
            if program.processor.architecture == self.architecture
        ]
        counts = f"{len(manifest.inputs)}, {len(manifest.outputs)}, {len(programs)}"
        specs = _array("const fs_spec", map(_spec, manifest.inputs + manifest.outputs), "{0}")
        return f"{{RELEASE, {counts},\n{specs},\n{_array('const program', programs, '{0}')}}}"

    def _program(self, image: Image, program: Program) -> str:
        if program.host_calls:
            layers = ", ".join(dict.fromkeys(call.layer for call in program.host_calls))
            raise errors.HostOperatorError(f"an export has no Python, which these need: {layers}")
        own = f"{program.target}/"
        runtime, weights = image.sections.get(own + "runtime", ()), image.parts(own + "weights")
        symbol = f"{self.name}_code{len(self.units)}"
        self.units.append(
            Unit(
                symbol,
                [*runtime, *image.parts(own + "code")],
                _code(symbol, program, bool(runtime)),
            )
        )
        needs = [name for name in program.processor.features if name not in _IMPLIED_FEATURES]
        tests = " && ".join(f"__builtin_cpu_supports({string(name)})" for name in needs)
        # A constructor may make an engine before the compiler's own has looked at the CPU.
        verdict = f"__builtin_cpu_init(), {tests}" if tests else "1"
        if needs and program.processor.architecture == "aarch64":  # It has no such builtin.
            bits = sum(processor.AARCH64_CAPABILITIES[name] for name in needs)
            verdict = f"(getauxval(AT_HWCAP) & {bits}) == {bits}"
        self._definitions += [
            f"extern const program_code {symbol};",
            f"static int {symbol}_runs(void) {{ return {verdict}; }}",
        ]
        recipe = refit.recipe_of(image, program)
        if recipe:
            self._definitions.append(
                f"static const fs_model {symbol}_recipe = {self._model(recipe)};"
            )
        updated, outputs = dict(program.updates), range(len(image.manifest.outputs))
        fields = [
            string(program.target),
            f"{symbol}_runs, &{symbol}",
            string(xxhash.xxh3_128_hexdigest(runtime[0].data)) if runtime else "0",
            f"{program.blocks}, {int(program.uses_seed)}, {len(weights)}",
            self._addresses(weights),
            _array("const failure", map(_failure, program.failures), "{0}"),
            f"&{symbol}_recipe" if recipe else "0",
            self._addresses(image.sections.get(own + "originals", ())),
            _array("const int", (int(x.name) for x in (recipe.manifest.outputs if recipe else ()))),
            _array("const int", (updated.get(n, -1) for n in outputs)),
            self._operators(symbol, program),
            "0" if program.device == "cpu" else self._gpu(image, program),
        ]
        return "{" + ",\n".join(fields) + "}"

    def _operators(self, symbol: str, program: Program) -> str:
        names = []
        for n, body in enumerate(custom.linked(program.functions, self.operators)):
            names.append(f"{symbol}_operator{n}")
            self._definitions.append(f"extern function {names[-1]} __asm__({string(body.symbol)});")
            self.libraries[str(body.library)] = None
        return _array("function *const", names)

    def _gpu(self, image: Image, program: Program) -> str:
        self.has_gpu_code, own = True, f"{program.target}/"
        described = cuda.from_parts(image.parts(own + "kernels"))
        order = cuda.Order.of(*image.parts(own + "order"))
        variants: list[str] = []
        kernels = []
        for kernel in described:
            about = kernel.on_cpu or cuda.OnCpu((), 0, False)
            counts = (
                kernel.buffers,
                len(variants),
                about.written,
                int(about.fills),
                len(about.slots),
            )
            kernels.append(_struct(*counts, _array("const int", about.slots)))
            variants += map(self._variant, kernel.variants)
        turns = (
            _struct(
                stream, -1 if follows is None else len(follows), _array("const int", follows or ())
            )
            for stream, follows in order.turns
        )
        return "&(const gpu_program)" + _struct(
            "&fs_internal_gpu_runtime",
            *(cuda.capability(program.target), int(order.is_direct), len(variants)),
            _array("const variant", variants, "{0}"),
            _array("const gpu_kernel", kernels, "{0}"),
            _array("const word", cuda.handles(described)),
            _array("const turn", turns, "{0}"),
            _array("const size_t", map(len, image.parts(own + "weights"))),
        )

    def _variant(self, x: cuda.Variant) -> str:
        maps = (
            _struct(_struct(*each.arguments), _struct(*each.box), each.swizzle, each.element_bytes)
            for each in x.maps
        )
        return _struct(
            string(x.name),
            *(self._address(np.frombuffer(code, np.uint8)) for code in (x.cubin, x.ptx)),
            *(x.threads, x.shared_bytes, int(x.starts_early), len(x.maps), len(x.parameters)),
            _array("const tensor_map", maps, "{{0}, {0}, 0, 0}"),
            _array("const int", x.parameters),
        )

    def _addresses(self, parts: Sequence[np.ndarray]) -> str:
        return _array("const void *const", map(self._address, parts))

    def _address(self, part: np.ndarray) -> str:
        if (digest := xxhash.xxh3_128_hexdigest(part.data)) not in self._offsets:
            self._offsets[digest] = self.weight_bytes
            self.weights.append(part)
            self.weight_bytes += memory.round_up(len(part), memory.ALIGNMENT)
        return f"weights + {self._offsets[digest]}"


def _struct(*fields: object) -> str:
    return f"{{{', '.join(map(str, fields))}}}"


def _code(symbol: str, program: Program, has_pool: bool) -> str:
    def table(prefix: str, is_there: bool) -> list[str]:
        return [prefix + name if is_there and name != "call_host" else "0" for name in abi.TABLE]

    is_gpu = program.device != "cpu"
    entries = [abi.PREFIX + name for name in ("run", "infer")]
    entries.append(abi.PREFIX + "start_workers" if has_pool else "0")
    pool, gpu = table(abi.PREFIX, has_pool), table(cuda.TABLE_PREFIX, is_gpu)
    on_cpu = {x.kernel for x in program.launches if x.is_on_cpu or not is_gpu}
    kernels = [name if n in on_cpu else "0" for n, name in enumerate(program.kernels)]
    functions = [name for name in (*entries, *pool, *gpu, *kernels) if name != "0"]
    fields = _struct(*entries, _struct(*pool), _struct(*gpu), _array("function *const", kernels))
    return (
        f'#include "internal.h"\nfunction {", ".join(functions)};\n'
        f"const program_code {symbol} = {fields};\n"
    )


def _spec(spec: TensorSpec) -> str:
    if spec.dtype.hasobject:
        raise errors.UnsupportedError(
            f"C has no type for {spec.name!r}, which holds Python objects"
        )
    if len(spec.shape) > MAX_RANK:
        raise errors.LimitError(f"{spec.name!r} has more than the {MAX_RANK} axes of a C tensor")
    dtype = spec.dtype.name.upper() if re.fullmatch(_TYPES, spec.dtype.name) else "OTHER"
    shape = ", ".join(str(n) if isinstance(n, int) else "-1" for n in spec.shape) or "0"
    names = f"{string(spec.name)}, FS_{dtype}, {string(spec.dtype.name)}"
    return f"{{{names}, {spec.dtype.itemsize}, {len(spec.shape)}, {{{shape}}}}}"


def _failure(message: Message) -> str:
    parts = (
        f"{{{string(x)}, -1}}" if isinstance(x, str) else f'{{"", {x}}}' for x in message.parts
    )
    return f"{{{message.code}, {_array('const message_part', parts, '{0}')}}}"
