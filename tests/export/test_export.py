import ctypes
import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import firesteel as fs
from tests import engines
from tests.engines import WIDTH, counter, lookup, mlp, rows, same
from tests.onnx_models import assert_close, one_node, parse, random

STRICT = "-Wall -Wextra -Werror"
QEMU = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]
NEW = random(WIDTH, WIDTH, seed=7) / 8


def needs(*tools):
    return pytest.mark.skipif(not all(map(shutil.which, tools)), reason=f"it needs {tools}")


def call(folder, *command, status=0):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def check(folder, built, shared, compiler, *command):
    """Run check.c on exports of these engines. Returns its target, and its answers."""
    binaries = [
        fs.export.to_c(engine, folder, name=name, shared=shared, compiler=f"{compiler} {STRICT}")[0]
        for name, engine in zip(("mlp", "lookup", "counter"), built, strict=True)
    ]
    rows(40).tofile(folder / "x.bin"), NEW.tofile(folder / "new.bin")
    source = Path(__file__).with_name("check.c")
    flags = [*compiler.split(), *STRICT.split(), "-std=c99", "-I.", f"-Wl,-rpath,{folder}"]
    call(folder, *flags, source, *binaries, "-pthread", "-lm", "-o", "check")
    target = call(folder, *command)
    return target, np.fromfile(folder / "y.bin", np.float32).reshape(2, 40, WIDTH)


@needs("cc")
@pytest.mark.parametrize(
    ("shared", "compiler"),
    [(True, "cc"), pytest.param(False, "cc -fsanitize=address,undefined", marks=pytest.mark.heavy)],
)
def test_the_c_interface_gives_pythons_very_bits(tmp_path, shared, compiler):
    engine = fs.load(mlp(refittable=True))
    # The sanitizer's allocator does not survive a fork among threads.
    command = ["./check", "fork"] if shared else ["./check"]
    target, answers = check(tmp_path, [engine, lookup(), counter()], shared, compiler, *command)
    assert target == engine.program.target
    same(answers[0], engine.run(rows(40))["y"])
    engine.refit({"w": NEW})
    same(answers[1], engine.run(rows(40))["y"])
    assert "python" not in call(tmp_path, "ldd", "check")


@pytest.mark.heavy
@needs("aarch64-linux-gnu-gcc", "qemu-aarch64")
@pytest.mark.parametrize("shared", [False, True])
def test_the_c_interface_on_aarch64(tmp_path, shared):
    built = [mlp(refittable=True, target="aarch64"), lookup("aarch64"), counter("aarch64")]
    target, answers = check(tmp_path, built, shared, "aarch64-linux-gnu-gcc", *QEMU, "./check")
    assert target == "aarch64"
    assert_close(list(answers), [engines.mlp_answer(rows(40), **x) for x in ({}, {"w": NEW})])


@needs("cc", "c++", "cmake")
@pytest.mark.parametrize(
    ("target", "name"),
    [
        ("host", "finder"),
        pytest.param("host", "features", marks=pytest.mark.heavy),  # As a header of libc's.
        pytest.param(
            "aarch64", "time", marks=[pytest.mark.heavy, needs("aarch64-linux-gnu-g++", QEMU[0])]
        ),
    ],
)
def test_the_cmake_example(tmp_path, target, name):
    fs.export.to_c(lookup(target), tmp_path, name=name, shared=False)
    cross = ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++"]
    options, runner = (cross, QEMU) if target == "aarch64" else ([], [])
    call(tmp_path, "cmake", "-S", ".", "-B", "build", f"-DCMAKE_CXX_FLAGS={STRICT}", *options)
    call(tmp_path, "cmake", "--build", "build")
    assert call(tmp_path, *runner, "build/example", "3").splitlines()[1:] == [
        "input ids: int64[3]",
        "output y: float32[3]",
        "output found: int64[1, 0]",
        "outputs from the stream: 2",
    ]


@pytest.mark.heavy
@needs("c++", "qemu-x86_64")
@pytest.mark.skipif(platform.machine() != "x86_64", reason="it links x86-64 code")
def test_an_older_cpu_gets_older_code_or_an_error(tmp_path):
    fs.export.to_c(lookup(("x86-64-v2", "x86-64-v4", "aarch64")), tmp_path, shared=False)
    call(tmp_path, "c++", "-std=c++17", "example.cpp", "model.o", "-pthread", "-o", "example")
    assert "target x86-64-v2" in call(tmp_path, "qemu-x86_64", "-cpu", "Nehalem", "example")
    refusal = call(tmp_path, "qemu-x86_64", "-cpu", "qemu64", "example", status=1)
    assert "error 9: this CPU cannot run x86-64-v2 code" in refusal


@needs("cc")
def test_any_name_stays_text(tmp_path):
    name = 'é"\\ */ ??/ %s%n\n\x011'
    model, _ = one_node("Neg", {name: random(2)})
    (library, *_) = fs.export.to_c(fs.build(model), tmp_path, name="odd")
    c, engine = ctypes.CDLL(library), ctypes.c_void_p()
    assert c.fs_engine_create(c.odd_model, 1, ctypes.byref(engine)) == 0
    c.fs_input.restype = ctypes.POINTER(ctypes.c_char_p)
    assert c.fs_input(engine, 0)[0].decode() == name
    c.fs_engine_destroy(engine)


def test_what_cannot_be_exported(tmp_path):
    text = fs.build(parse("g (string[2] x) => (y) { y = Identity(x) }"))
    for engine, options, error in [
        (engines.calling(), {}, fs.HostOperatorError),
        (text, {}, fs.UnsupportedError),
        (lookup(), {"name": "a-b"}, fs.OptionError),
        (lookup(), {"name": "firesteel"}, fs.OptionError),
        (lookup(), {"architecture": "vax"}, fs.TargetError),
        (lookup(), {"compiler": "no-such-compiler"}, fs.TargetError),
        (lookup(), {"compiler": "false"}, fs.TargetError),
        (lookup(), {"compiler": "'"}, fs.OptionError),
        (tmp_path / "missing", {}, fs.FileError),
    ]:
        with pytest.raises(error):
            fs.export.to_c(engine, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


@needs("cc")
@pytest.mark.parametrize("filename", ["CMakeLists.txt", "model.h"])
def test_it_replaces_its_own_files_and_nobody_elses(tmp_path, filename):
    (tmp_path / filename).write_text("mine")
    with pytest.raises(fs.FileError, match=f"{filename}' is not from an export"):
        fs.export.to_c(lookup(), tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    (tmp_path / filename).unlink()
    fs.export.to_c(lookup(), tmp_path)
    fs.export.to_c(lookup(), tmp_path, shared=False)
    assert "model.o" in (tmp_path / "CMakeLists.txt").read_text()
