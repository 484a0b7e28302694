import random as randomness
import re

import numpy as np
import pytest

import firesteel as fs
from firesteel.importers.caffe import text
from tests.caffe_models import caffemodel, layer, opencv_outputs
from tests.onnx_models import assert_close, evaluate, random

X = random(2, 3, 9, 9)
BLOBS = {"conv": [random(4, 3, 3, 3), random(4)], "fc": [random(5, 64) / 8, random(5)]}
WEIGHTS = caffemodel(BLOBS)
INPUT = 'input: "data"\ninput_dim: 10\ninput_dim: 3\ninput_dim: 9\ninput_dim: 9\n'
NET = f"""name: "small"
{INPUT}layer {{
  name: "conv"
  type: "Convolution"
  bottom: "data"
  top: "conv"
  param {{ lr_mult: 1 decay_mult: 0.5 }}
  convolution_param {{ num_output: 4 kernel_size: 3 pad: 1 weight_filler {{ type: "xavier" }} }}
}}
layer {{ name: "relu" type: "ReLU" bottom: "conv" top: "conv" }}
layer {{ name: "pool" type: "Pooling" bottom: "conv" top: "pool"
        pooling_param {{ pool: AVE kernel_size: 3 stride: 2 }} }}
layer {{ name: "fc" type: "InnerProduct" bottom: "pool" top: "fc"
        inner_product_param {{ num_output: 5 }} }}
layer {{ name: "drop" type: "Dropout" bottom: "fc" top: "fc" }}
layer {{ name: "prob" type: "Softmax" bottom: "fc" top: "prob" }}
"""
OLDER = f"""{INPUT}
layers {{ name: "conv" type: CONVOLUTION bottom: "data" top: "conv" blobs_lr: 1 blobs_lr: 2
         convolution_param {{ num_output: 4 kernel_size: 3 pad: 1 }} }}
layers {{ name: "relu" type: RELU bottom: "conv" top: "conv" }}
layers {{ name: "pool" type: POOLING bottom: "conv" top: "pool"
         pooling_param {{ pool: AVE kernel_size: 3 stride: 2 }} }}
layers {{ name: "fc" type: INNER_PRODUCT bottom: "pool" top: "fc"
         inner_product_param {{ num_output: 5 }} }}
layers {{ name: "prob" type: SOFTMAX bottom: "fc" top: "prob" }}
"""
OLDEST = f"""{INPUT}
layers {{ layer {{ name: "pad" type: "padding" pad: 1 }} bottom: "data" top: "pad" }}
layers {{ layer {{ name: "conv" type: "conv" num_output: 4 kernelsize: 3 blobs_lr: 1. }}
         bottom: "pad" top: "conv" }}
layers {{ layer {{ name: "relu" type: "relu" }} bottom: "conv" top: "conv" }}
layers {{ layer {{ name: "pool" type: "pool" pool: AVE kernelsize: 3 stride: 2 }}
         bottom: "conv" top: "pool" }}
layers {{ layer {{ name: "fc" type: "innerproduct" num_output: 5 }} bottom: "pool" top: "fc" }}
layers {{ layer {{ name: "drop" type: "dropout" dropout_ratio: 0.5 }} bottom: "fc" top: "fc" }}
layers {{ layer {{ name: "prob" type: "softmax" }} bottom: "fc" top: "prob" }}
"""


def read(source=NET, weights=WEIGHTS, **options):
    return fs.read(
        source.encode() if isinstance(source, str) else source, weights=weights, **options
    )


def results(network, x=X):
    return evaluate(network.origin, {"data": x})


@pytest.fixture(scope="module")
def expected():
    return opencv_outputs(NET.encode(), WEIGHTS, {"data": X})


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "net.prototxt").write_text(NET)
    (tmp_path / "net.caffemodel").write_bytes(WEIGHTS)
    return tmp_path


def test_an_engine_takes_any_batch_and_a_refit(folder, expected):
    engine = fs.build(folder / "net.prototxt", refittable=True)
    assert [(x.name, x.shape) for x in engine.inputs] == [("data", ("batch", 3, 9, 9))]
    assert_close(engine.run({"data": X})["prob"], expected[0])
    other = caffemodel({name: [-x for x in blobs] for name, blobs in BLOBS.items()})
    engine.refit(read(weights=other))
    assert_close(list(engine.run([X]).values()), opencv_outputs(NET.encode(), other, {"data": X}))


@pytest.mark.parametrize(("source", "syntax"), [(OLDER, 1), (OLDEST, 0), (NET, 1), (OLDER, 2)])
def test_older_syntaxes(source, syntax, expected):
    assert_close(results(read(source, caffemodel(BLOBS, syntax))), expected)


@pytest.mark.parametrize(
    "source",
    [
        NET.encode("utf-8-sig"),
        NET.replace("\n", "\r\n"),
        ("# A comment\n" + NET).replace("\n", "\r"),
        NET.replace('"', "'").replace(" ", "\t"),
        "# 卷积层\n".encode("gbk") + NET.encode(),
        NET.replace(" {", ": <").replace("}", ">;"),
        NET.replace("0.5", "5e-1f").replace("pad: 1", "pad: [1, 0x1], engine: CAFFE"),
        NET.replace(INPUT, 'input: "data" input_shape { dim: [1, 3, 9, 9] }'),
        NET.replace(
            INPUT, layer("Input", "data", "", "input_param { shape { dim: [1, 3, 9, 9] } }")
        ),
        NET.replace(
            INPUT,
            layer(
                "MemoryData",
                "d",
                "",
                "memory_data_param { batch_size: 1 channels: 3 height: 9 width: 9 }",
                "data label",
            ),
        ),
    ],
    ids=range(10),
)
def test_other_spellings(source, expected):
    assert_close(results(read(source)), expected)


def test_a_training_prototxt_is_read_at_test_time(expected):
    feeds = "".join(
        layer(
            "Data",
            "feed",
            "",
            f'include {{ phase: {x} }} data_param {{ source: "db" }}',
            "data label",
        )
        for x in ("TRAIN", "TEST")
    )
    source = NET.replace(INPUT, feeds + 'state { stage: "a" level: 1 }')
    source = source.replace(
        '"Softmax" bottom: "fc"', '"SoftmaxWithLoss" bottom: "fc" bottom: "label"'
    )
    source += layer("Accuracy", "accuracy", "fc label")
    for n, rule in enumerate(
        ["include { min_level: 2 }", 'exclude { stage: "a" }', 'include { not_stage: "a" }']
    ):
        source += layer("Unheard", f"left{n}", "fc", rule)
    with pytest.raises(fs.ShapeError, match=r"rank 'data' has. Give it in `shapes`"):
        read(source)
    network = read(source, shapes={"data": X.shape})
    assert (network.input_names, network.output_names) == (["data"], ["prob"])
    assert_close(results(network), expected)


def test_a_blob_is_its_last_value():
    before, after = results(read(outputs=["conv@conv", "conv"]))
    assert before.min() < 0
    assert_close(after, np.maximum(before, 0))
    network = read(INPUT + layer("AbsVal", "abs", "data", tops="data"), None)
    assert network.output_names == ["data@abs"]
    assert_close(results(network), [abs(X)])


def test_the_keywords_of_read(expected):
    (pooled,) = results(read(outputs=["pool"]))
    for shapes in (None, {"pool": ("n", 4, 4, 4)}):
        tail = fs.build(read(inputs=["pool"], shapes=shapes, dtypes={"prob": "float64"}))
        assert_close(tail.run({"pool": pooled})["prob"], expected[0].astype(np.float64), rtol=1e-4)
    assert read(constants={"data": X}).input_names == []
    head = read(outputs=["pool"], shapes={"data": (1, 3, "height", "width")})
    large = random(1, 3, 14, 21)
    assert_close(
        results(head, large), results(read(outputs=["pool"], shapes={"data": large.shape}), large)
    )
    with pytest.raises(fs.InputError, match="no such tensor"):
        read(outputs=["nothing"])


def test_layers_keep_their_names():
    sources = {(node.source.name, node.source.operator) for node in read().graph.nodes}
    assert {("conv", "Conv"), ("relu", "Relu"), ("fc", "Gemm")} <= sources


def test_each_file_finds_the_other(folder, expected):
    (folder / "other_deploy.caffemodel").write_bytes(b"")
    assert_close(results(fs.read(folder / "net.caffemodel")), expected)
    path = (folder / "net.prototxt").rename(folder / "net_deploy.prototxt")
    assert_close(results(fs.read(path)), expected)
    path = path.rename(folder / "deploy.prototxt")
    path.write_text(NET, "utf-16")
    with pytest.raises(
        fs.OptionError, match=r"net\.caffemodel.*other_deploy\.caffemodel.*--weights"
    ):
        fs.read(path)
    assert_close(results(fs.read(path, weights=folder / "net.caffemodel")), expected)
    (folder / "other_deploy.caffemodel").unlink()
    assert_close(results(fs.read(path)), expected)
    (folder / "net.caffemodel").unlink()
    with pytest.raises(fs.FileError, match=r"no \.caffemodel beside"):
        fs.read(path)


def test_all_weights_that_do_not_fit_are_named():
    blobs = {"conv": [random(3, 4, 3, 3), random(4)], "renamed": BLOBS["fc"]}
    with pytest.raises(fs.ModelError) as caught:
        read(weights=caffemodel(blobs))
    assert str(caught.value).splitlines()[1:] == [
        "  layer 'conv' needs [4, 3, 3, 3] and [4], but the file has [3, 4, 3, 3] and [4]",
        "  layer 'fc' needs [5, 64] and [5], but the file has none",
    ]
    with pytest.raises(fs.ModelError, match=r"'conv' needs \[4, 3, 3, 3\], but"):
        read(NET.replace("pad: 1", "pad: 1 bias_term: false"))
    with pytest.raises(fs.ModelError, match=r"'fc' needs \[5, 100\]"):
        read(shapes={"data": (1, 3, 11, 11)})
    with pytest.raises(fs.ModelError, match="git lfs pull"):
        read(weights=b"version https://git-lfs.github.com/spec/v1\n")


def test_all_unknown_layers_are_named_and_can_be_cut_off(expected):
    source = NET + layer("Magic", "a", "prob", "magic_param { x: 1 }")
    source += layer("Python", "b", "a") + layer("Magic", "c", "b")
    with pytest.raises(fs.UnsupportedError) as caught:
        read(source)
    assert str(caught.value).splitlines()[1:3] == [
        "  Magic in layers 'a', 'c'",
        "  Python in layer 'b'",
    ]
    assert_close(results(read(source, outputs=["prob"])), expected)


def test_a_custom_layer_binds_to_an_operator():
    source = INPUT + layer("Blend", "y", "data", "blend_param { share: 0.25 }")
    blend = fs.Operator("Blend", domain="example", ops=lambda x, w, *, share: x * share + w)
    engine = fs.build(source.encode(), weights=caffemodel({"y": [X[0]]}), operators=[blend])
    assert_close(engine.run([X])["y"], X * 0.25 + X[0])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("stride: 2", "strid: 2", "line 17.*'strid' is unknown here. Did you mean 'stride'"),
        ("pooling_param", "poolling_param", "line 16.*Did you mean 'pooling_param'"),
        ("pool: AVE", "pool: MEAN", "must be one of MAX, AVE, STOCHASTIC, not 'MEAN'"),
        ("num_output: 5", "num_output: 5.5", "whole number"),
        ("num_output: 5", "num_output: 5 num_output: 6", "given 2 times"),
        ("num_output: 5", "", "'num_output' is missing"),
        ("stride: 2", "stride: 0", "'pool' .Pooling.: its stride cannot be 0"),
        ("kernel_size: 3 stride", "kernel_h: 3 stride", "kernel size is missing"),
        ("pad: 1", "pad: 1 group: 2", "no 2 groups"),
        ('bottom: "pool"', 'bottom: "poo"', "reads 'poo', which no layer above it writes"),
        ('bottom: "pool"', 'bottom: "pool" bottom: "pool"', "cannot take 2 bottoms"),
        ('top: "prob"', 'top: "prob" top: "more"', "2 tops, but gives 1"),
        ('top: "prob"', 'top: "pool"', "writes 'pool', which exists"),
        ('top: "prob" }', 'top: "prob"', "block from line 21 is never closed"),
        ("input_dim: 3\n", "", "four `input_dim`"),
        ('name: "small"', 'net: "train.prototxt"', "solver"),
    ],
)
def test_mistakes(old, new, message):
    with pytest.raises(fs.ModelError, match=message):
        read(NET.replace(old, new))


def test_limits():
    for source in ("layer {" * 1000, NET + " " * text.MAX_BYTES):
        with pytest.raises(fs.LimitError):
            read(source)


def test_damaged_files_give_only_clear_errors():
    from tests.importers.caffe.test_layers import BY_FORMULA, LIKE_OPENCV, detector, model

    chance = randomness.Random(0)
    cases = [*LIKE_OPENCV, *(case for case, _ in BY_FORMULA)]
    seeds = [model(*case)[:2] for case in cases] + [detector("keep_top_k: 5")[:2]] * 5
    seeds += [(x.encode(), caffemodel(BLOBS, n)) for n, x in enumerate((OLDEST, OLDER, NET))] * 10
    numbers = [b"0", b"-1", b"1", b"2", b"-7", b"64", b"2147483647", b"1e30", b"0.5"]
    refused = 0
    for _ in range(600):
        source, weights = chance.choice(seeds)
        words = re.findall(rb"[^\s{}\[\],]+|\S", source)
        numeric = [n for n, word in enumerate(words) if word[-1:].isdigit()]
        at, damage = chance.randrange(len(words)), chance.random()
        if damage < 0.5 and numeric:
            words[chance.choice(numeric)] = chance.choice(numbers)
        elif damage < 0.8:
            words[at : at + chance.randrange(3)] = chance.choices(words, k=chance.randrange(3))
        else:
            at = chance.randrange(len(weights))
            weights = weights[:at] + chance.randbytes(1) + weights[at + chance.choice([1, 9999]) :]
        try:
            read(b" ".join(words), weights)
        except fs.Error as error:
            assert not isinstance(error, fs.CompilerError)
            refused += 1
    assert 200 < refused < 550
