import numpy as np
import pytest
from onnx import helper

import firesteel as fs
from firesteel import backend
from tests.onnx_models import assert_close, parse, random

MODEL = parse("g (float[n] a, float[n] b) => (sum, gap) { sum = Add (a, b) gap = Sub (a, b) }")
A, B = random(3), random(3, seed=1)


def test_inputs_by_position_or_name_and_outputs_by_either():
    prepared = backend.prepare(MODEL)
    assert_close(prepared.run([A, B]), [A + B, A - B])
    assert_close(prepared.run({"b": B, "a": A})["gap"], A - B)
    with pytest.raises(fs.InputError, match=r"\['a', 'b'\], but got 1"):
        prepared.run([A])


def test_run_model_passes_its_keywords_to_build():
    assert_close(backend.run_model(MODEL, A, constants={"b": B}), [A + B, A - B])


def test_run_node_in_a_chosen_opset():
    node = helper.make_node("Softmax", ["x"], ["y"])
    x = np.zeros((1, 2, 4), np.float32)
    assert_close(backend.run_node(node, [x]), [x + 1 / 4])
    assert_close(backend.run_node(node, [x], opset_version=11), [x + 1 / 8])


def test_other_devices_are_refused():
    assert backend.supports_device("CPU")
    assert not backend.supports_device("TPU")
    with pytest.raises(fs.TargetError, match="TPU"):
        backend.prepare(MODEL, "TPU")
