"""Small stand-ins for the files that the pages name. Each is made before a block that names it."""

import functools
import re
from pathlib import Path

import numpy as np
import onnx

import firesteel as fs
from tests import caffe_models
from tests.docs import pages
from tests.onnx_models import parse, random
from tests.pictures import noise

X = random(2, 3, 8, 224)
WEIGHTS = {"classifier.weight": random(5, 4), "classifier.bias": random(5)}
TOKENS = "input_ids", "attention_mask", "token_type_ids"


def classifier(x="x", y="y", sizes="height, width", **weights):
    """It has the layers and the tensor that pages ask for by name."""
    hidden = '"/encoder/layer.2/output/Add_output_0"'
    text = f"""classifier (float[batch, 3, {sizes}] {x}) => (float[batch, 5] {y}) {{
        small = ReduceMax({x}, axes)
        features = Conv(small, filters)
        flat = Flatten(features)
        ["/head/Gemm"] {hidden} = Gemm<transB = 1>(flat, "classifier.weight", "classifier.bias")
        [node_linear] {y} = MatMul({hidden}, last)
    }}"""
    fixed = {"axes": np.array([2, 3]), "filters": random(4, 3, 1, 1), "last": random(5, 5)}
    return parse(text, **fixed, **WEIGHTS | weights)


def resnet():
    return classifier("pixel_values", "logits", "224, 224")


def minilm():
    inputs = ", ".join(f"int64[batch_size, sequence_length] {name}" for name in TOKENS)
    text = f"""minilm ({inputs}) => (last_hidden_state) {{
        kept = Mul(input_ids, attention_mask)
        ids = Add(kept, token_type_ids)
        last_hidden_state = Gather(table, ids)
    }}"""
    return parse(text, table=random(8000, 4))


def vad():
    text = """vad (float[n, length] input, float[n, 1] state, int64 sr) => (output, stateN) {
        loudest = ReduceMax(input, axes)
        stateN = Add(state, loudest)
        rate = CastLike(sr, input)
        output = Div(stateN, rate)
    }"""
    return parse(text, axes=np.array([1]))


MODELS = {
    "model": classifier,
    "fine-tuned": lambda: classifier(**{"classifier.bias": random(5, seed=1)}),
    "detector": classifier,
    "resnet18": resnet,
    "resnet50": classifier,
    "vit": classifier,
    "minilm": minilm,
    "silero_vad": vad,
    "encoder": lambda: parse("encoder (float[n, 3, a, b] x) => (h) { h = Relu(x) }"),
    "decoder": lambda: parse("decoder (float[n, 3, a, b] h) => (y) { y = Neg(h) }"),
}


@functools.cache
def engine(name):
    return fs.build(MODELS[name](), images=fs.ImageInput() if name == "resnet18" else None)


def _samples(folder):
    folder.mkdir()
    for n in range(3):
        np.save(folder / f"{n}.npy", random(*X.shape, seed=n))


def _photo(path):
    from PIL import Image

    Image.fromarray(noise(300, 400, 3)).save(path)


def _photos(folder):
    folder.mkdir()
    for n in range(5):
        _photo(folder / f"{n}.jpg")


def _video(path):
    fs.pipeline.items(map(fs.Picture, noise(3, 48, 64, 3))).write_video(path, 30).run()


def _prototxt(path):
    filters = "convolution_param { num_output: 2 kernel_size: 1 }"
    text = caffe_models.declared({"data": X}) + caffe_models.layer(
        "Convolution", "c", "data", filters
    )
    path.write_text(text)
    _caffemodel(path.with_suffix(".caffemodel"))


def _caffemodel(path):
    path.write_bytes(caffe_models.caffemodel({"c": [random(2, 3, 1, 1), random(2)]}))


def _frozen_graph(path):
    import tensorflow as tf

    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, (1, 8, 8, 3), name="input")
        tf.nn.softmax(tf.reduce_mean(x, (1, 2), name="logits"))
    path.write_bytes(graph.as_graph_def().SerializeToString())


def _c_function(path):
    (block,) = [x for x in pages.blocks(pages.ROOT / "docs/custom-operators.md") if x.label == "c"]
    path.write_text(block.text)


_OPERATORS = """import firesteel as fs
flat = fs.Operator("Flatten", rule=lambda x: (x.dtype, x.shape[:2]), numpy=lambda x: x[..., 0, 0])
"""

FILES = {
    **{f"{x}.onnx": lambda path: onnx.save(MODELS[path.stem](), path) for x in MODELS},
    **{f"{x}.engine": lambda path: engine(path.stem).save(path) for x in MODELS},
    "x.npy": lambda path: np.save(path, X),
    "audio.npy": lambda path: np.save(path, random(1, 576)),
    "last.npz": lambda path: np.savez(path, stateN=random(1, 1)),
    "samples": _samples,
    "others": _samples,
    "photo.jpg": _photo,
    "photos": _photos,
    "street.mp4": _video,
    "deploy.prototxt": _prototxt,
    "det1.prototxt": _prototxt,
    "iter_9000.caffemodel": _caffemodel,
    "frozen.pb": _frozen_graph,
    "scale.c": _c_function,
    "my_operators.py": lambda path: path.write_text(_OPERATORS),
}


def provide(code):
    """Make those that the code names and the working folder lacks."""
    for name in dict.fromkeys(re.findall(r"[\w.-]+", code)):
        if name in FILES and not Path(name).exists():
            FILES[name](Path(name))
