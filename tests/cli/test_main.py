import contextlib
import os
import pty
import subprocess
import sys

import pytest

import firesteel as fs
from firesteel.cli import COMMANDS

FIRESTEEL = [sys.executable, "-m", "firesteel"]


def test_help_and_version(firesteel):
    assert firesteel("--version").out == f"firesteel {fs.__version__}\n"
    for name in COMMANDS:
        assert name in firesteel("--help").out
        assert "Usage" in firesteel(name, "-h").out
    assert "No such command" in firesteel("biuld", status=2).err


def test_commands_on_an_engine_never_import_the_compiler(samples):
    script = """
import contextlib, sys
from firesteel.cli import main
timed = ["bench --duration 0", "profile --no-limits --duration 0"]
for command in ["run -i 1,2,3 -i 2", "inspect", *timed]:
    try:
        main([*command.split(), sys.argv[1]])
    except SystemExit as ending:
        assert ending.code == 0
print(*sys.modules, file=sys.stderr)
"""
    command = [sys.executable, "-c", script, samples("scale.engine")]
    modules = set(
        subprocess.run(command, capture_output=True, check=True, text=True).stderr.split()
    )
    assert "firesteel.runtime" in modules
    assert not modules & {"firesteel.compiler", "firesteel.graph", "onnx", "onnx_ir"}


def test_a_closed_pipe(samples):
    reader, writer = os.pipe()
    os.close(reader)
    command = [*FIRESTEEL, "inspect", samples("scale.engine")]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert result.returncode == 141
    assert result.stderr == "firesteel: the pipe was closed before all was written\n"


@pytest.mark.parametrize(
    ("raised", "status", "message"),
    [(KeyboardInterrupt, 130, "interrupted"), (MemoryError, 1, "OutOfMemoryError")],
)
def test_a_build_that_is_stopped(
    firesteel, samples, monkeypatch, tmp_path, raised, status, message
):
    def build(*_, **__):
        raise raised

    monkeypatch.setattr(fs, "build", build)
    result = firesteel("build", samples("scale.onnx"), "-o", "a.engine", status=status)
    assert result.err.startswith(f"firesteel: {message}")
    assert not list(tmp_path.iterdir())


def test_a_terminal_gets_a_progress_bar(samples, tmp_path):
    screen, terminal = pty.openpty()
    command = [*FIRESTEEL, "build", samples("fixed.onnx"), "-o", tmp_path / "a.engine"]
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, env=environment) as run:
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError):  # That is how a terminal says that it has ended.
            while chunk := os.read(screen, 4096):
                shown += chunk
        assert run.stdout.read().startswith(b"Built")
    os.close(screen)
    assert b"%" in shown
