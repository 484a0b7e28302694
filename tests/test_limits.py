"""docs/limits.md holds to the code, and a model past a limit is refused at little cost."""

import json
import re
import subprocess
import sys
from importlib import import_module
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest

import firesteel as fs
from firesteel.graph import folding
from tests import excessive_models

ROOT = Path(__file__).parents[1]
# The start of each row of the page, and where the code has its number.
LIMITS = {
    "Nodes": "importers.onnx.extents:MAX_NODES",
    "Nesting of subgraphs": "importers.onnx.extents:MAX_NESTING",
    "Versions of one body": "importers.onnx.extents:MAX_TRACES",
    "Run-time conditions": "importers.onnx.extents:MAX_CASES",
    "Axes of a model's tensor": "importers.onnx.extents:MAX_RANK",
    "Axes inside an operator": "graph.core:MAX_RANK",
    "Length of an axis": "symbolic.expressions:MAX_SIZE",
    "Elements of a tensor": "graph.core:MAX_ELEMENTS",
    "Elements of all sparse": "importers.onnx.extents:MAX_SPARSE",
    "Sizes that one tensor": "ops.sizes:MAX_BOUND",
    "Nesting of divisions": "symbolic.expressions:MAX_DEPTH",
    "Free sizes in one product": "symbolic.expressions:MAX_DEGREE",
    "Terms in a product": "symbolic.expressions:MAX_TERMS",
    "Elements of a custom": "custom.attributes:MAX_ELEMENTS",
    "Size of a prototxt": "importers.caffe.text:MAX_BYTES",
    "Layers of a prototxt": "importers.caffe.definition:MAX_LAYERS",
    "Nesting of a prototxt": "importers.caffe.text:MAX_NESTING",
    "Elements that one node adds": "graph.folding:MAX_GROWTH",
    "Elements for each": "graph.folding:MAX_EXPANSION",
    "Elements that are allowed": "graph.folding:MAX_FROM_NOTHING",
    "Side of a picture": "format.pictures:MAX_SIDE",
    "Pixels": "pipeline.decoding:MAX_PIXELS",
    "Size of a picture file": "pipeline.decoding:MAX_FILE_BYTES",
    "Workers": "pipeline.flow:MAX_WORKERS",
    "Body of a request": "serve.settings:Settings.max_body",
    "Outputs of a request": "serve.settings:Settings.max_answer",
    "Unanswered requests": "serve.settings:Settings.max_queue",
    "Length of a sorted axis": "backends.cpu.sorting:MAX_LENGTH",
    "Threads": "format.abi:MAX_THREADS",
    "GPU streams": "format.cuda:MAX_STREAMS",
    "Weights of a C export": "export:_MAX_WEIGHT_BYTES",
    "Axes of a C tensor": "export.tables:MAX_RANK",
    "Weights in one `ModelProto`": "network.saving:MAX_EMBEDDED",
}
UNITS = {"": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "GB": 10**9}


def number(text):
    if power := re.fullmatch("2([⁰¹²³⁴-⁹]+)", text):
        return 2 ** int(power[1].translate(str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹", "0123456789")))
    digits, _, unit = text.partition(" ")
    return int(digits.replace(",", "")) * UNITS[unit]


def test_the_page_states_the_numbers_of_the_code():
    page = (ROOT / "docs" / "limits.md").read_text().partition("## Growth")[0]
    stated = {}
    for what, limit in re.findall(r"^\| (.+?) \| (\d.*?) \|", page, re.MULTILINE):
        (start,) = filter(what.startswith, LIMITS)
        stated[start] = number(limit)
    places = {start: place.split(":") for start, place in LIMITS.items()}
    assert stated == {
        start: attrgetter(name)(import_module(f"firesteel.{module}"))
        for start, (module, name) in places.items()
    }


@pytest.mark.heavy
def test_models_past_the_limits_end_within_a_cap_on_memory_and_time():
    command = [sys.executable, "-m", excessive_models.__name__]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    outcomes = {name: rest for name, *rest in map(json.loads, done.stdout.splitlines())}
    assert outcomes.keys() == excessive_models.MODELS.keys()
    for name, (stage, error, message) in outcomes.items():
        expected_stage, expected_error, words = excessive_models.MODELS[name][0]
        assert (stage, error) == (expected_stage, expected_error), f"{name}: {message}"
        assert words in message, name


@pytest.mark.parametrize(("side", "is_folded"), [(64, True), (65, False)])
def test_a_constant_past_the_folding_limit_is_computed_by_the_run(monkeypatch, side, is_folded):
    monkeypatch.setattr(folding, "MAX_GROWTH", 0)
    monkeypatch.setattr(folding, "MAX_EXPANSION", 0)
    monkeypatch.setattr(folding, "MAX_FROM_NOTHING", 64 * 64)
    half = np.arange(32 * side, dtype=np.float32).reshape(32, side)
    model = excessive_models.model("n = Neg(w) c = Concat<axis=0>(w, n) y = Add(x, c)", w=half)
    primitives = {type(node.primitive).__name__ for node in fs.read(model).graph.nodes}
    assert ("Concat" not in primitives) == is_folded
    (y,) = fs.build(model).run([np.ones(1, np.float32)]).values()
    np.testing.assert_array_equal(y, np.concatenate([half, -half]) + 1)
