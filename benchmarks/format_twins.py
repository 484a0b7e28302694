"""One network, with the same random weights, written natively in each format.

A network is a function of a `Format`, whose methods each add a layer as that format's users would.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests import caffe_models

SIDE, CLASSES, EPSILON = 224, 1000, 1e-5


class Format:
    def __init__(self) -> None:
        self.chance, self.count = np.random.default_rng(0), 0

    def name(self) -> str:
        self.count += 1
        return f"layer{self.count}"

    def filters(self, *shape: int) -> np.ndarray:
        return self.chance.standard_normal(shape, np.float32) / float(np.prod(shape[1:])) ** 0.5

    def statistics(self, channels: int) -> np.ndarray:
        """A batch normalization's scale, bias, mean and variance."""
        low = np.array([[1.0], [0.0], [0.0], [0.8]])
        return (low + 0.4 * self.chance.random((4, channels))).astype(np.float32)

    def block(
        self, x: Any, channels: tuple[int, int], size: int, stride: int, groups: int = 1
    ) -> Any:
        """A convolution and its normalization."""
        weight = self.filters(channels[1], channels[0] // groups, size, size)
        return self.convolve(x, weight, stride, groups, self.statistics(channels[1]))

    convolve: Callable[..., Any]


def resnet18(net: Any, x: Any) -> Any:
    x, width = net.max_pool(net.relu(net.block(x, (3, 64), 7, 2))), 64
    for wide in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = wide // width
        y = net.relu(net.block(x, (width, wide), 3, stride))
        y = net.block(y, (wide, wide), 3, 1)
        x, width = (
            net.relu(net.add(y, x if stride == 1 else net.block(x, (width, wide), 1, 2))),
            wide,
        )
    return net.classify(x, net.filters(CLASSES, width))


def mobilenet(net: Any, x: Any) -> Any:
    x, width = net.relu(net.block(x, (3, 32), 3, 2)), 32
    for wide in (64, 128, 128, 256, 256, *[512] * 6, 1024, 1024):
        x = net.relu(net.block(x, (width, width), 3, 2 if 64 <= width < wide else 1, width))
        x, width = net.relu(net.block(x, (width, wide), 1, 1)), wide
    return net.classify(x, net.filters(CLASSES, width))


NETWORKS = {"resnet18": resnet18, "mobilenet": mobilenet}


class Onnx(Format):
    def write(self, network: Callable[..., Any], folder: Path) -> Path:
        self.nodes, self.weights = list[onnx.NodeProto](), list[onnx.TensorProto]()
        x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, (1, 3, SIDE, SIDE))
        y = onnx.ValueInfoProto(name=network(self, "x"))
        graph = helper.make_graph(self.nodes, "twin", [x], [y], self.weights)
        onnx.save(
            helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)]),
            folder / "twin.onnx",
        )
        return folder / "twin.onnx"

    def node(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        names = [x if isinstance(x, str) else self.name() for x in inputs]
        arrays = (pair for pair in zip(inputs, names, strict=True) if not isinstance(pair[0], str))
        self.weights += (numpy_helper.from_array(*pair) for pair in arrays)
        self.nodes.append(helper.make_node(operator, names, [self.name()], **attributes))
        return self.nodes[-1].output[0]

    def convolve(self, x, weight, stride, groups, statistics):
        pads = [weight.shape[2] // 2] * 4
        y = self.node("Conv", x, weight, strides=[stride] * 2, pads=pads, group=groups)
        return self.node("BatchNormalization", y, *statistics, epsilon=EPSILON)

    def relu(self, x):
        return self.node("Relu", x)

    def add(self, x, y):
        return self.node("Add", x, y)

    def max_pool(self, x):
        return self.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1)

    def classify(self, x, weight):
        return self.node(
            "Gemm", self.node("Flatten", self.node("GlobalAveragePool", x)), weight, transB=1
        )


class Caffe(Format):
    def write(self, network: Callable[..., Any], folder: Path) -> Path:
        self.text = f'input: "x" input_shape {{ dim: [1, 3, {SIDE}, {SIDE}] }}\n'
        self.blobs: dict[str, Any] = {}
        network(self, "x")
        (folder / "twin.caffemodel").write_bytes(caffe_models.caffemodel(self.blobs))
        (folder / "twin.prototxt").write_text(self.text)
        return folder / "twin.prototxt"

    def layer(
        self, kind: str, x: str, section: str = "", *blobs: Any, in_place: bool = False
    ) -> str:
        name = self.name()
        self.text += caffe_models.layer(kind, name, x, section, x if in_place else name)
        self.blobs[name] = blobs
        return x if in_place else name

    def convolve(self, x, weight, stride, groups, statistics):
        (count, _, size, _), (scale, bias, mean, variance) = weight.shape, statistics
        fields = f"num_output: {count} kernel_size: {size} pad: {size // 2} stride: {stride}"
        section = f"convolution_param {{ {fields} group: {groups} bias_term: false }}"
        y = self.layer("Convolution", x, section, weight)
        self.layer("BatchNorm", y, "", mean, variance, [1], in_place=True)
        return self.layer("Scale", y, "scale_param { bias_term: true }", scale, bias, in_place=True)

    def relu(self, x):
        return self.layer("ReLU", x, in_place=True)

    def add(self, x, y):
        return self.layer("Eltwise", f"{x} {y}")

    def max_pool(self, x):
        return self.layer("Pooling", x, "pooling_param { kernel_size: 3 stride: 2 }")

    def classify(self, x, weight):
        y = self.layer("Pooling", x, "pooling_param { pool: AVE global_pooling: true }")
        section = f"inner_product_param {{ num_output: {CLASSES} bias_term: false }}"
        return self.layer("InnerProduct", y, section, weight)


class TensorFlow(Format):
    """Keras layers, with their channels last."""

    def write(self, network: Callable[..., Any], folder: Path) -> Path:
        import keras

        self.layers, x = keras.layers, keras.Input((SIDE, SIDE, 3), name="x")
        keras.Model(x, network(self, x)).export(folder / "saved", verbose=False)
        return folder / "saved"

    def weighted(self, layer: Any, x: Any, *weights: np.ndarray) -> Any:
        y = layer(x)
        layer.set_weights(weights)
        return y

    def convolve(self, x, weight, stride, groups, statistics):
        count, _, size, _ = weight.shape
        if stride > 1 and size > 1:
            x = self.layers.ZeroPadding2D(size // 2)(x)
        options = {
            "strides": stride,
            "padding": "valid" if stride > 1 else "same",
            "use_bias": False,
        }
        if groups > 1:
            layer, order = self.layers.DepthwiseConv2D(size, **options), (2, 3, 0, 1)
        else:
            layer, order = self.layers.Conv2D(count, size, **options), (2, 3, 1, 0)
        y = self.weighted(layer, x, weight.transpose(order))
        return self.weighted(self.layers.BatchNormalization(epsilon=EPSILON), y, *statistics)

    def relu(self, x):
        return self.layers.ReLU()(x)

    def add(self, x, y):
        return x + y

    def max_pool(self, x):
        return self.layers.MaxPool2D(3, 2, "same")(x)

    def classify(self, x, weight):
        dense = self.layers.Dense(CLASSES, use_bias=False)
        return self.weighted(dense, self.layers.GlobalAveragePooling2D()(x), weight.T)


class PyTorch(Format):
    def write(self, network: Callable[..., Any], folder: Path) -> Path:
        import torch

        self.torch, self.root, self.graph = torch, torch.nn.Module(), torch.fx.Graph()
        self.graph.output(network(self, self.graph.placeholder("x")))
        module = torch.fx.GraphModule(self.root, self.graph).eval()
        program = torch.export.export(module, (torch.zeros(1, 3, SIDE, SIDE),))
        torch.export.save(program, folder / "twin.pt2")
        return folder / "twin.pt2"

    def call(self, module: Any, x: Any, *weights: np.ndarray) -> Any:
        for tensor, array in zip(module.state_dict().values(), weights, strict=False):
            tensor.copy_(self.torch.from_numpy(array))
        self.root.add_module(name := self.name(), module)
        return self.graph.call_module(name, (x,))

    def convolve(self, x, weight, stride, groups, statistics):
        (count, depth, size, _), nn = weight.shape, self.torch.nn
        conv = nn.Conv2d(depth * groups, count, size, stride, size // 2, groups=groups, bias=False)
        return self.call(nn.BatchNorm2d(count, EPSILON), self.call(conv, x, weight), *statistics)

    def relu(self, x):
        return self.call(self.torch.nn.ReLU(), x)

    def add(self, x, y):
        return self.graph.call_function(self.torch.add, (x, y))

    def max_pool(self, x):
        return self.call(self.torch.nn.MaxPool2d(3, 2, ceil_mode=True), x)

    def classify(self, x, weight):
        nn = self.torch.nn
        pooled = self.call(nn.Flatten(), self.call(nn.AdaptiveAvgPool2d(1), x))
        return self.call(nn.Linear(weight.shape[1], CLASSES, bias=False), pooled, weight)


FORMATS = {"ONNX": Onnx, "Caffe": Caffe, "TensorFlow": TensorFlow, "PyTorch": PyTorch}
