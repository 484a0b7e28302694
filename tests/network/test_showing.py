from xml.etree import ElementTree

import pytest

import firesteel as fs
from firesteel import ops
from tests.graphs import random
from tests.networks import by_hand

ODD = '</text><script>"\\N&lt;\n\x1b\x00'


def test_the_listing_has_a_line_for_each_layer():
    def function(x):
        y = ops.softmax(x @ random(4, 3) + 1)
        return ops.if_else(y[0, 0] > 0.5, lambda: -y, lambda: y)

    assert str(by_hand(function, ("n", 4))).splitlines() == [
        "network(x0: float32[n, 4]):",
        "  matmul: float32[n, 3] = MatMul(x0, constant: float32[4, 3])",
        "  add: float32[n, 3] = Add(matmul, 1.)",
        "  softmax: float32[n, 3] = Softmax(add, axes=-1)",
        "  subscript: float32[] = Subscript(softmax, key=(0, 0))",
        "  greater: bool[] = Greater(subscript, 0.5)",
        "  if: float32[n, 3] = If(greater)",
        "    then_branch():",
        "      negative: float32[n, 3] = Neg(softmax)",
        "      return negative",
        "    else_branch():",
        "      identity: float32[n, 3] = Identity(softmax)",
        "      return identity",
        "  return y0=if",
    ]


def test_boxes_do_not_overlap_and_every_edge_is_drawn(tmp_path):
    network = by_hand(lambda x, y: [ops.relu(ops.exp(x) * -x) + x, y], (2,), (2,))
    network.draw(tmp_path / "n.svg")
    picture = ElementTree.parse(tmp_path / "n.svg").getroot()
    boxes = [
        [float(box.get(key)) for key in ("x", "y", "width", "height")]
        for box in picture.findall("{*}g/{*}rect")
    ]
    assert len(boxes) == 9
    for n, (x, y, width, height) in enumerate(boxes):
        assert x >= 0 and x + width <= float(picture.get("width"))
        for left, top, other, _ in boxes[n + 1 :]:
            assert top >= y + height or left >= x + width or left + other <= x
    arrows = [path for path in picture.findall("{*}path") if path.get("marker-end")]
    assert len(arrows) == network.to_dot().count("->") == 9


def test_names_stay_text():
    network = fs.Network()
    network.output("y", -network.input(ODD, "float32", [ODD]))
    picture = ElementTree.fromstring(network.to_svg())
    assert not picture.findall(".//{*}script")
    assert picture.find("{*}g/{*}text").text == '</text><script>"\\N&lt;\\n\\x1b\\x00'
    label = network.to_dot().splitlines()[2]
    assert label.count('"') == 4 and "\\\\N&amp;lt;" in label
    assert len(str(network).splitlines()) == 3 and "\x1b" not in str(network)
    assert fs.read(network.to_onnx()).input_names == [ODD]


def test_an_empty_network_is_drawn_and_an_unknown_format_is_not(tmp_path):
    assert ElementTree.fromstring(fs.Network().to_svg()).findall("{*}g") == []
    with pytest.raises(fs.OptionError, match=r"\.svg or \.dot"):
        fs.Network().draw(tmp_path / "n.png")
