from pathlib import Path

from tests.caffe_models import caffemodel, declared, layer
from tests.onnx_models import random


def test_commands_take_a_caffe_model(firesteel):
    product = layer("InnerProduct", "y", "x", "inner_product_param { num_output: 2 }")
    Path("net.prototxt").write_text(declared({"x": random(1, 3)}) + product)
    weights = caffemodel({"y": [random(2, 3), random(2)]})
    for name in ("a.caffemodel", "b.caffemodel"):
        Path(name).write_bytes(weights)
    assert "--weights" in firesteel.error("inspect", "net.prototxt")
    model = "net.prototxt", "--weights", "a.caffemodel"
    assert "float32[batch, 2]" in firesteel("build", *model, "-o", "net.engine").out
    assert firesteel("compare", *model, "net.engine", "--json").json["passes"]
    assert "cannot write" in firesteel.error("build", *model, "-o", "b.caffemodel")
    assert Path("b.caffemodel").read_bytes() == weights
