"""Runs the code of each page from top to bottom, in an empty folder.

Every `python` and `sh` block runs, unless its label ends in `no-run`. Shell commands that install
or start a script are passed over. `files.py` has the files that pages may name, and `VARIABLES` the
names that a page takes for granted, beside `fs`, `np` and `x`.
"""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import firesteel as fs
from firesteel import cli
from tests.docs import files, pages
from tests.docs.files import X
from tests.engines import PATIENCE

LABELS = {"python", "sh", "python no-run", "sh no-run", "c", "cpp", "json", ""}
PASSED_OVER = {"pip", "micromamba", "make", "python"}
# These need an extra, or a C compiler.
HEAVY = {
    "c-api",
    "custom-operators",
    "gpu",
    "pictures",
    "pipelines",
    "pytorch",
    "serving",
    "tensorflow",
}


def _running():
    return {"engine": files.engine("model"), "inputs": {"x": X}}


def _on_gpu():
    x, y = fs.Buffer.from_array(X, "cuda"), fs.Buffer((len(X), 5), "float32", "cuda")
    return {"batches": [X, X], "x_gpu": x, "y_gpu": y}


def _detecting():
    return {
        "detector": files.engine("resnet18"),
        "classifier": files.engine("resnet18"),
        "find_boxes": lambda _: [(0, 0, 20, 20), (10, 5, 40, 30)],
        "draw": lambda joined: joined[0],
    }


def _tokens():
    inputs = dict.fromkeys(files.TOKENS, np.ones((3, 7), np.int64))
    return {"engine": files.engine("minilm"), "inputs": inputs}


VARIABLES = {
    "batching": _tokens,
    "errors": _running,
    "gpu": _on_gpu,
    "pipelines": _detecting,
    "precision": lambda: {"model": files.classifier(), "samples": [{"x": X}, {"x": X / 2}]},
    "profiling": _running,
    "refit": lambda: dict(zip("wb", files.WEIGHTS.values(), strict=True)),
}


class Reader:
    """Types in what one page shows."""

    def __init__(self, page, stack):
        self.page, self.stack, self.address = page, stack, "127.0.0.1:8000"
        self.names = {"__name__": "page", "fs": fs, "np": np, "x": X}
        if page.stem == "gpu":
            from tests.cuda import simulator

            stack.enter_context(simulator.simulated())
            stack.callback(self.names.clear)  # Its engines must go before their driver does.
        self.names |= VARIABLES.get(page.stem, dict)()

    def python(self, block):
        # A kernel's source is read from its file. The blank lines give it the page's numbers.
        path = Path(f"{self.page.stem}-{block.line}.py").absolute()
        path.write_text("\n" * block.line + self.to_own_server(block.text))
        files.provide(block.text)
        exec(compile(path.read_text(), path, "exec"), self.names)

    def sh(self, block):
        for text, (program, *arguments) in pages.commands(block):
            if program in PASSED_OVER:
                continue
            files.provide(text)
            if program == "firesteel":
                self.firesteel(*arguments)
            else:
                script = self.to_own_server(text)
                subprocess.run(["sh", "-ec", script], check=True, timeout=10 * PATIENCE)

    def firesteel(self, command, *arguments):
        if command == "serve":
            from benchmarks.serving import served

            server = served(*arguments, "--host", "127.0.0.1", "--port", "0")
            _, self.address = self.stack.enter_context(server)
            return
        briefly = ["--duration", "0.05"] if command in ("bench", "profile") else []
        with pytest.raises(SystemExit) as ending:
            cli.main([command, *arguments, *briefly])
        assert ending.value.code == 0, f"firesteel {command} {' '.join(arguments)}"

    def to_own_server(self, code):
        """Port 8000 may be another program's."""
        code = code.replace("127.0.0.1:8000", self.address)
        assert ":8000" not in code, "write 127.0.0.1:8000, after a `firesteel serve`"
        return code


def _runnable(page):
    return [block for block in pages.blocks(page) if block.label in ("python", "sh")]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.stem, marks=[pytest.mark.heavy] * (page.stem in HEAVY))
        for page in filter(_runnable, pages.PAGES)
    ],
)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("FIRESTEEL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr("firesteel.runtime.limits._BYTES", 1 << 20)
    monkeypatch.setattr("firesteel.runtime.limits._ROUNDS", 1000)
    # Ray contacts other hosts when it starts, so only its own confined test may import it.
    monkeypatch.setitem(sys.modules, "ray", None)
    with contextlib.ExitStack() as stack:
        reader = Reader(page, stack)
        for block in _runnable(page):
            getattr(reader, block.label)(block)


@pytest.mark.parametrize("page", pages.PAGES, ids=lambda page: page.stem)
def test_no_block_escapes_by_its_label(page):
    for block in pages.blocks(page):
        assert block.label in LABELS, f"line {block.line}"
        if block.label == "python no-run":
            compile("\n" * block.line + block.text, page, "exec")


@pytest.mark.parametrize("page", pages.PAGES, ids=lambda page: page.stem)
def test_the_scripts_and_targets_that_are_passed_over_exist(page):
    makefile = (pages.ROOT / "Makefile").read_text()
    for block in _runnable(page):
        for _, words in pages.commands(block) if block.label == "sh" else ():
            match words:
                case ["make", target, *_]:
                    assert f"\n{target}:" in makefile
                case ["python", "-m", module, *_]:
                    assert (pages.ROOT / f"{module.replace('.', '/')}.py").exists()
                case ["python", script, *_]:
                    assert (pages.ROOT / script).exists()
