"""The test cases that ship inside the onnx package, and what counts as passing one.

    python -m tests.conformance.suite [PATTERN] [--numpy]

runs the matching cases at ONNX's own tolerances, and prints each one that does not pass.
"""

import argparse
import re
import tomllib
import traceback
import warnings
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test import loader

import firesteel as fs
from firesteel import backend
from tests import onnx_models

EXCEPTIONS = tomllib.loads(Path(__file__).with_name("exceptions.toml").read_text())

only_for_listed_onnx = pytest.mark.skipif(
    not onnx.__version__.startswith(EXCEPTIONS["onnx"] + "."),
    reason="another release of onnx has other operators and cases",
)


def exception(name):
    """The entry of `exceptions.toml` for a case, or None if it has to pass."""
    return next((group for group in EXCEPTIONS["group"] if name in group["cases"]), None)


@dataclass(frozen=True)
class Case:
    name: str
    kind: str
    model: onnx.ModelProto
    data_sets: list
    rtol: float
    atol: float


@cache
def cases():
    with warnings.catch_warnings(action="ignore"):
        found = [
            (kind, case)
            for kind in ("node", "simple", "real")
            for case in loader.load_model_tests(kind=kind)
        ]
    return [Case(case.name, kind, *_contents(case), case.rtol, case.atol) for kind, case in found]


def _contents(case):
    if case.model is not None:
        return case.model, [[list(map(_plain, side)) for side in each] for each in case.data_sets]
    if case.model_dir is None:
        return _light(Path(onnx.__file__).parent.parent / case.url)
    model = onnx.load(Path(case.model_dir, "model.onnx"))
    folders = sorted(Path(case.model_dir).glob("test_data_set_*"))
    sides = {"input": _fed_inputs(model), "output": model.graph.output}
    return model, [
        [
            [_stored(folder / f"{side}_{n}.pb", info) for n, info in enumerate(infos)]
            for side, infos in sides.items()
        ]
        for folder in folders
    ]


def _light(path):
    """A real model with constant weights. ONNX's runner makes up its input in this way."""
    model = onnx.load(path)
    (declared,) = _fed_inputs(model)
    shape = [dim.dim_value or 1 for dim in declared.type.tensor_type.shape.dim]
    x = (np.arange(np.prod(shape)).reshape(shape) / np.prod(shape)).astype(np.float32)
    return model, [([x], [_stored(path.with_name(f"{path.stem}_output_0.pb"), declared)])]


def _fed_inputs(model):
    weights = {tensor.name for tensor in model.graph.initializer}
    return [info for info in model.graph.input if info.name not in weights]


def _stored(path, info):
    if info.type.HasField("sequence_type"):
        return numpy_helper.to_list(onnx.SequenceProto.FromString(path.read_bytes()))
    return numpy_helper.to_array(onnx.load_tensor(path))


def _plain(item):
    return numpy_helper.to_array(item) if isinstance(item, onnx.TensorProto) else item


def with_engine(model):
    return backend.prepare(model).run


def with_numpy(model):
    names = [info.name for info in _fed_inputs(model)]
    return lambda inputs: onnx_models.evaluate(model, dict(zip(names, inputs, strict=True)))


def check(case, prepare=with_engine, values=True):
    """Raise unless each output has the expected type, shape and, if asked, values."""
    run = prepare(case.model)
    for inputs, outputs in case.data_sets:
        _compare(list(run(list(inputs))), list(outputs), case, values)


def _compare(actual, expected, case, values):
    if expected is None:
        assert actual is None, f"{actual} is not an empty optional"
    elif isinstance(expected, list):
        assert isinstance(actual, list) and len(actual) == len(expected), "the lengths differ"
        for pair in zip(actual, expected, strict=True):
            _compare(*pair, case, values)
    else:
        expected = np.asarray(expected)
        expected = expected.astype(object) if expected.dtype.kind == "U" else expected
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if values:
            # As ONNX's own runner does, allow bfloat16 two units in the last place.
            rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
            onnx_models.assert_close(actual, expected, rtol=rtol, atol=case.atol)


def outcome(case, prepare=with_engine):
    """One of passed, refused and failed, and why."""
    try:
        check(case, prepare)
    except Exception as error:
        on_purpose = isinstance(error, fs.Error) and not isinstance(error, fs.CompilerError)
        place = traceback.extract_tb((error.__cause__ or error).__traceback__)[-1]
        text = " ".join(str(error).split())[:300]
        why = f"{type(error).__name__}: {text} ({Path(place.filename).name}:{place.lineno})"
        return "refused" if on_purpose else "failed", why
    return "passed", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--numpy", action="store_true", help="evaluate graphs, and build nothing")
    arguments = parser.parse_args()
    counts = Counter()
    for case in cases():
        if re.search(arguments.pattern, case.name):
            result, why = outcome(case, with_numpy if arguments.numpy else with_engine)
            counts[case.kind, result] += 1
            if result != "passed":
                print(result, case.name, why, flush=True)
    for (kind, result), count in sorted(counts.items()):
        print(f"{kind} cases {result}: {count}")


if __name__ == "__main__":
    main()
