"""An engine as a C library that needs no Python: the same plan, kernels and pool, linked ahead."""

from __future__ import annotations

import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from firesteel import arguments
from firesteel.errors import FileError, LimitError, OptionError, TargetError
from firesteel.export import tables
from firesteel.format import container, memory
from firesteel.format.container import Image
from firesteel.runtime import Engine, custom

_NATIVE = Path(__file__).with_name("native")
_FOR_USERS = ("firesteel.h", "firesteel.hpp", "example.cpp", "CMakeLists.txt")
_FLAGS = ("-O2", "-std=gnu11", "-fPIC", "-I.")
_MARK = "Written by `firesteel export`, which only replaces files that start with this line."
# Code reaches its data through 32-bit offsets, and the weights lie between the two.
_MAX_WEIGHT_BYTES = 2_000_000_000


def to_c(
    engine: Engine | container.Source,
    folder: str | os.PathLike[str],
    *,
    name: str = "model",
    shared: bool = True,
    architecture: str | None = None,
    compiler: str | None = None,
    operators: Any = None,
) -> list[Path]:
    """Write `lib<name>.so`, or `<name>.o`, with headers and an example. Returns the files.

    It holds every program of one architecture, by default this machine's or else the engine's
    first, and picks the best at run time. `compiler` is the command of a C compiler for that.
    `operators` has the `Operator`s whose C functions it calls, and their libraries are linked.
    """
    image = engine.image if isinstance(engine, Engine) else container.read(engine)
    folder = arguments.path("the folder", folder)
    arguments.of_type("the name", name, str, "a C identifier")
    arguments.of_type("the compiler", compiler, str | None, "a command, as one string")
    if not re.fullmatch("[A-Za-z][A-Za-z0-9_]{0,63}", name) or re.match("fs$|firesteel", name):
        raise OptionError(f"the name must be a C identifier of your own, not {name!r}")
    architecture = _architecture(image, architecture)
    command = _compiler(compiler, architecture)
    binary = f"lib{name}.so" if shared else f"{name}.o"
    bodies = (engine.operators if isinstance(engine, Engine) else {}) | custom.by_name(operators)
    described = tables.Tables(name, architecture, bodies)
    source = described.source(image)
    texts = _texts(name, binary, () if shared else described.libraries)
    try:
        for filename in texts:
            _check_replaceable(Path(folder, filename))
        with tempfile.TemporaryDirectory(prefix="firesteel-") as scratch:
            work = Path(scratch)
            inputs = _prepare(work, source, described, command)
            # Pool workers run the library's code for good, so `dlclose` must not unmap it.
            library = ["-shared", f"-Wl,-soname,{binary},-z,nodelete,-z,defs", "-pthread", "-lm"]
            library += ["-ldl"] * described.has_gpu_code
            library += _linking_with(list(map(Path, described.libraries)))
            linking = library if shared else ["-r", "-nostdlib"]
            _call(work, *command, *_FLAGS, *inputs, *linking, "-o", "result")
            Path(folder).mkdir(parents=True, exist_ok=True)
            with (
                container.replacing(Path(folder, binary)) as file,
                (work / "result").open("rb") as made,
            ):
                shutil.copyfileobj(made, file)
    except OSError as error:
        raise FileError(f"cannot export to {folder!r}: {error.strerror}") from error
    for filename, text in texts.items():
        with container.replacing(Path(folder, filename)) as file:
            file.write((_first_line(filename) + text).encode())
    return [Path(folder, filename) for filename in (binary, *texts)]


def _linking_with(libraries: list[Path]) -> list[str]:
    """By name, since a path would be recorded, and they could then be nowhere else. Each is sought
    where it is now, and then beside the export."""
    folders, flags = dict.fromkeys(path.parent for path in libraries), list[str]()
    for path in libraries:
        is_named_alone = sum((folder / path.name).exists() for folder in folders) == 1
        flags += [f"-L{path.parent}", f"-l:{path.name}"] if is_named_alone else [str(path)]
    for folder in [*map(str, folders), "$ORIGIN"] if libraries else ():
        flags += ["-Xlinker", "-rpath", "-Xlinker", folder]
    return flags


def _texts(name: str, binary: str, libraries: Iterable[str]) -> dict[str, str]:
    texts = {file: (_NATIVE / file).read_text() for file in _FOR_USERS}
    texts = {k: x.replace("@NAME@", name).replace("@BINARY@", binary) for k, x in texts.items()}
    linked = "".join('\n    "' + re.sub(r'[\\"$;]', r"\\\g<0>", path) + '"' for path in libraries)
    return texts | {
        "CMakeLists.txt": texts["CMakeLists.txt"].replace("@LIBRARIES@", linked),
        "firesteel_status.h": tables.status_header(),
        f"{name}.h": tables.model_header(name),
    }


def _first_line(filename: str) -> str:
    return f"# {_MARK}\n" if filename == "CMakeLists.txt" else f"/* {_MARK} */\n"


def _check_replaceable(path: Path) -> None:
    """A project's own CMakeLists.txt or model.h must not be lost to an export into its folder."""
    if path.exists() and not path.read_bytes().startswith(_first_line(path.name).encode()):
        raise FileError(f"{str(path)!r} is not from an export. Move it, or choose another folder")


def _architecture(image: Image, wanted: str | None) -> str:
    held = [p.processor.architecture for p in image.manifest.programs]
    if wanted is not None and wanted not in held:
        raise TargetError(f"the engine has no code for {wanted!r}, only for {sorted(set(held))}")
    return wanted or (platform.machine() if platform.machine() in held else held[0])


def _compiler(given: str | None, architecture: str) -> list[str]:
    is_native = architecture == platform.machine()
    usual = (os.environ.get("CC") or "cc") if is_native else f"{architecture}-linux-gnu-gcc"
    try:
        tool, *flags = shlex.split(given or usual)
    except ValueError:
        raise OptionError(f"{given or usual!r} is not a compiler's command") from None
    return [tool, *flags]


def _prepare(work: Path, source: str, described: tables.Tables, command: list[str]) -> list[str]:
    """Fill a folder with all that is to be compiled and linked, and return those files."""
    shutil.copytree(_NATIVE, work, dirs_exist_ok=True, copy_function=shutil.copyfile)
    (work / "firesteel_status.h").write_text(tables.status_header())
    (work / "abi.h").write_text(tables.abi_header())
    (work / "tables.c").write_text(source)
    if described.weight_bytes > _MAX_WEIGHT_BYTES:
        raise LimitError(f"an export holds up to {_MAX_WEIGHT_BYTES:,} bytes of weights")
    with (work / tables.WEIGHTS_FILE).open("wb") as file:
        for part in described.weights:
            file.writelines([part.data, bytes(-len(part) % memory.ALIGNMENT)])
    unused = [] if described.has_gpu_code else list(work.glob("gpu*.c"))
    inputs = sorted(path.name for path in work.glob("*.c") if path not in unused)
    objcopy = _call(work, *command, "-print-prog-name=objcopy").strip()
    for unit in described.units:
        # Every program uses the same names for its functions, so each is linked alone first.
        files = {f"part{n}.o": code.tobytes() for n, code in enumerate(unit.objects)}
        files["unit.c"] = unit.source.encode()
        for filename, data in files.items():
            (work / filename).write_bytes(data)
        inputs.append(f"{unit.symbol}.o")
        _call(work, *command, *_FLAGS, *files, "-r", "-nostdlib", "-o", inputs[-1])
        _call(work, objcopy, f"--keep-global-symbol={unit.symbol}", inputs[-1])
    return inputs


def _call(work: Path, tool: str, *arguments: str) -> str:
    if (found := shutil.which(tool)) is None:
        raise TargetError(f"an export needs {tool!r} to link it. Install it, or name a compiler")
    command = [str(Path(found).absolute()), *arguments]
    done = subprocess.run(command, cwd=work, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise TargetError(f"{tool} could not link the export: {done.stderr.strip()[-2000:]}")
    return done.stdout
