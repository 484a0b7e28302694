import numpy as np
import onnx
import onnx.parser
import pytest

import firesteel as fs
from firesteel import ops
from firesteel.network import saving
from tests.graphs import assert_same, random
from tests.networks import by_hand, check_saved, evaluate, in_onnx_runtime

W = random(6, 4)
FILTERS = random(4, 2, 3, 3)


def whole(x, dtype="int64"):
    return ops.cast(x * 20, dtype)


def heads(x):
    return ops.split_heads(x, 2)


def paged(x):
    q, cache = heads(x[:1]), np.zeros((9, 2, 2, 2), np.float32)
    places = np.arange(9)[None, ::-1], ops.shape(x)[1:2]
    return ops.paged_attention(q, *ops.write_cache(q, q, cache, cache, *places), *places)


def growing(x):
    def body(trip, rows):
        return ops.concat([rows, x[trip] * rows.shape[0]]), ops.reduce_sum(rows)

    return ops.for_loop(x.shape[0], body, x[0])


def halving(x):
    def halve(y):
        return ops.if_else(ops.mean(y) > 0, lambda: y / 2, lambda: y[:, ::-1] / -3)

    return ops.while_loop(lambda y: ops.reduce_max(abs(y)) > 0.1, halve, x)


# Each takes [batch, tokens, 4].
CASES = {
    "arithmetic": lambda x: (1 - x) * x[:1] / (abs(x) + 1) ** 1.5 + x % 0.7 + x // 0.3,
    "functions": lambda x: [
        f(x) for f in (ops.floor, ops.ceil, ops.trunc, ops.rint, ops.exp, ops.erf, ops.sin, ops.cos)
    ],
    "roots": lambda x: (
        ops.sqrt(abs(x)) + ops.log(abs(x) + 1) + ops.fmod(x, 0.3) + ops.clip(x, 0, 1)
    ),
    "extremes": lambda x: ops.equal(ops.minimum(x, 0), x),
    "activations": lambda x: [
        *(f(x) for f in (ops.relu, ops.sigmoid, ops.tanh, ops.elu, ops.gelu, ops.silu, ops.mish)),
        *(f(x) for f in (ops.softplus, ops.glu, ops.swiglu, ops.geglu)),
        ops.leaky_relu(x, 0.1) + ops.hard_sigmoid(x, 0.2, 0.5),
    ],
    "softmax": lambda x: [f(x, at) for f in (ops.softmax, ops.log_softmax) for at in (1, (1, 2))],
    "conditions": lambda x: [
        ops.where(x > 0, x < 1, ops.is_nan(x)) ^ ~(x <= 0.5) & ops.not_equal(x, 0) | (x >= 1),
        ops.reduce_max(x > 1, 1),
    ],
    "integers": lambda x: [whole(x) // 3, whole(x) % -3, whole(x) / 3, ~whole(x) & 5 | 8],
    "narrow integers": lambda x: [
        ops.maximum(whole(x, "int8") * 9, -7),
        ops.bitcast(whole(x, "int8"), "uint8") + 200,
        ops.reduce_sum(whole(x, "int16"), 1),
    ],
    "shifts": lambda x: [whole(x, "int32") >> whole(x, "int32"), whole(x) << whole(x) * 3],
    "halves": lambda x: ops.relu(ops.cast(x, "float16")) * 2,
    "reductions": lambda x: [
        *(f(x, 1, True) for f in (ops.reduce_sum, ops.reduce_min, ops.mean)),
        *(f(x, 1) for f in (ops.argmax, ops.argmin, ops.cumsum, ops.argsort)),
        *ops.top_k(x, 2),
        ops.mean(x),
    ],
    "norms": lambda x: [
        ops.layer_norm(x, W[0], W[1]),
        ops.rms_norm(x, W[0]),
        ops.standardize(x, 2, 1e-5),
        ops.batch_norm(ops.move_axis(x, 2, 1), W[0], W[1], W[2], abs(W[3])),
    ],
    "slices": lambda x: [x[:, 1:], x[:, ::-2], x[-1, :, None, 1:3], x[:, -2:], ops.flip(x, 0)],
    "reshapes": lambda x: [
        ops.reshape(x, (-1, 2)),
        ops.reshape(x, (x.shape[1], 1, x.shape[0] * 4)),
        ops.transpose(x),
        ops.merge_heads(heads(x) + 1),
        ops.squeeze(ops.unsqueeze(x, 1), 1),
        ops.reshape(x, x.shape),
    ],
    "copies": lambda x: [
        ops.broadcast_to(x[:, :1], (2, *x.shape)),
        ops.tile(x, (1, 2, 3)),
        ops.pad(x, (0, 1, -1), (1, x.shape[0], 0), 7),
        ops.stack([x, -x], 2),
        *ops.split(ops.concat([x, x], 1), 1, parts=2),
    ],
    "sizes": lambda x: [
        ops.shape(x),
        ops.arange(x.shape[1]) * x.shape[0],
        ops.full((x.shape[0], (x.shape[1] - 7) // 2 + 4), 3, "int32"),
    ],
    "indices": lambda x: [
        ops.gather(x, np.array([[0, -1]], np.int32), 1),
        ops.gather(x, np.array([3, 1], np.uint8), 2),
        ops.gather_along_axis(x, ops.argsort(x, 1), 1),
        ops.scatter_along_axis(x, ops.argsort(x, 2)[..., :2], -x[..., :2], 2),
        ops.embedding(abs(whole(x)) % 6, W),
    ],
    "sizes from data": lambda x: [
        found := ops.stack(ops.nonzero(x > 0), 1),
        ops.arange(found.shape[0] + 1)[1:] + found[:, 0],
    ],
    "products": lambda x: [
        ops.linear(x, W, W[:, 0]),
        x @ ops.transpose(x, (0, 2, 1)),
        ops.einsum("btk,bsk->ts", x, x),
        x @ W[0],
    ],
    "quantized": lambda x: [
        ops.linear(x, ops.quantize_weights(W, bits, 16), round_inputs=False) for bits in (4, 8)
    ],
    "attention": lambda x: ops.attention(
        ops.rotary_embedding(heads(x), *ops.rotary_tables(ops.arange(x.shape[1]), 2)),
        heads(x)[:, :1],
        heads(x)[:, 1:],
        causal=True,
    ),
    "paged attention": paged,
    "convolutions": lambda x: [
        y := ops.convolution(heads(x), FILTERS, W[0], stride=(2, 1), padding=((2, 1), 1)),
        ops.transposed_convolution(y, FILTERS, stride=2, groups=2),
        ops.max_pool(y, 2, padding=1),
        ops.average_pool(y, 3, stride=1, padding=1),
        *(ops.interpolate(y, (y.shape[2] * 2, 3), mode) for mode in ("nearest", "linear")),
    ],
    "loop that grows": growing,
    "branch in a loop": halving,
    "branches of two sizes": lambda x: -ops.if_else(x[0, 0, 0] > 0, lambda: x, lambda: x[:, 1:]),
}


@pytest.mark.parametrize("case", CASES)
def test_a_hand_made_network_round_trips_and_runs_in_onnx_runtime(case):
    network = by_hand(CASES[case], ("batch", "tokens", 4))
    check_saved(network, [random(2, 5, 4)], [random(1, 1, 4)], [-random(2, 5, 4)])


def test_the_cases_cover_the_library():
    used = set()
    for function in CASES.values():
        nodes = (layer.node for layer in by_hand(function, ("batch", "tokens", 4)).layers)
        used |= {node.meta["call"].operator.name for node in nodes if "call" in node.meta}
    assert ops.LIBRARY.keys() - used == {"sample"}


def test_sampling_draws_anew_in_onnx_runtime():
    model = by_hand(lambda x: ops.sample(x, top_k=2), ("batch", 4)).to_onnx()
    onnx.checker.check_model(model, full_check=True)
    (tokens,) = in_onnx_runtime(model, ["x0"], [np.tile(np.float32([0, 1, 0, 1]), (200, 1))])
    assert set(tokens.ravel()) == {1, 3}


def test_a_broadcast_that_only_a_run_decides():
    network = by_hand(lambda a, b: a + b, ("m", 2), ("n", 2))
    model = check_saved(network, [random(3, 2), random(1, 2)], [random(1, 2), random(3, 2)])
    assert [node.op_type for node in model.graph.node][-1] == "Add"


def test_the_file_reads_as_the_network_was_written(tmp_path):
    network = fs.Network()
    x = network.input("x", "float32", ("batch", 2, 8, 8))
    y = ops.convolution(x, network.constant(FILTERS, name="filters"), padding=1)
    y.producer.name = "stem"
    y = ops.reshape(ops.max_pool(ops.relu(y), 2), (-1, 64))
    network.output("y", ops.softmax(y @ random(64, 5) + 1))
    network.metadata["about"] = "a test"
    network.save(tmp_path / "m.onnx")
    again = fs.read(tmp_path / "m.onnx")
    assert [x.operator for x in again.layers] == [x.operator for x in network.layers]
    assert again.layer("stem").inputs[1].name == "filters"
    assert (str(again.inputs[0].shape[0]), again.metadata) == ("batch", {"about": "a test"})


def test_an_old_opset_is_raised_only_for_hand_made_layers():
    text = """<ir_version: 3, opset_import: ["": 9]>
    old (float[1, 1, n, 2] x) => (float[1, 1, m, 4] y) {
        scales = Constant<value = float[4] {1, 1, 2, 2}>()
        padded = Pad<mode = "reflect", pads = [0, 0, 1, 0, 0, 0, 1, 0]>(x)
        soft = Softmax<axis = 2>(padded)
        y = Upsample(soft, scales)
    }"""
    network, x = fs.read(onnx.parser.parse_model(text)), random(1, 1, 3, 2)
    network.insert("x", lambda x: network.node("Tanh", x))
    assert check_saved(network, [x]).opset_import[0].version == 9
    network.insert("padded", lambda x: x[:, :, 1:] * 2)
    assert check_saved(network, [x]).opset_import[0].version == 18


@pytest.mark.parametrize(
    ("opset", "node"),
    [(7, "ImageScaler<scale = 2.0, bias = [1.0, 2.0]>(x)"), (10, "Resize(x, scales)")],
)
def test_operators_that_onnx_cannot_convert_are_written_out(opset, node):
    text = f"""<ir_version: 4, opset_import: ["": {opset}]>
    old (float[1, 2, 4, 4] x) => (y) <float[4] scales = {{1, 1, 0.75, 0.6}}> {{ y = {node} }}"""
    network = fs.read(onnx.parser.parse_model(text))
    network.insert("x", lambda x: x + 1)
    check_saved(network, [random(1, 2, 4, 4)])


def test_a_custom_operator_is_saved_as_its_node_or_as_its_body():
    def rule(x):
        return x.dtype, x.shape

    attributes = {"by": 1.0, "axes": (0,), "mode": "plain"}
    own = fs.Operator(
        "Scale", domain="mine", attributes=attributes, rule=rule, numpy=lambda x, *, by: x * by
    )
    composed = fs.Operator("Twice", domain="mine", ops=lambda x: ops.relu(x) * 2)
    x = random(3, 2)
    check_saved(by_hand(composed, ("n", 2)), [x])
    text = """<ir_version: 7, opset_import: ["": 13, "mine": 1]>
    main (float[n, 2] x) => (float[n, 2] y) { y = mine.Twice(x) }"""
    check_saved(fs.read(onnx.parser.parse_model(text), operators=[composed]), [x])
    model = by_hand(lambda x: own(composed(x), by=3.0), ("n", 2)).to_onnx()
    onnx.checker.check_model(model, full_check=True)
    again = fs.read(model, operators=[own])
    (layer,) = again.find("Scale")
    assert (layer.domain, layer.attributes) == ("mine", {**attributes, "by": 3.0})
    again.insert(layer, ops.negative)
    assert_same(fs.build(again.to_onnx(), operators=[own]).run(x)["y0"], np.maximum(x, 0) * -6)


def test_functions_and_sequences_are_kept():
    text = """<ir_version: 8, opset_import: ["": 18, "mine": 1]>
    main (seq(float[2]) xs) => (float[n] y) {
        joined = ConcatFromSequence<axis = 0>(xs)
        y = mine.Twice(joined)
    }
    <domain: "mine", opset_import: ["": 18]> Twice (a) => (b) { b = Add(a, a) }"""
    network = fs.read(onnx.parser.parse_model(text))
    network.insert("joined", ops.relu)
    model, xs = network.to_onnx(), [random(2), random(2, seed=1)]
    onnx.checker.check_model(model, full_check=True)
    assert [node.op_type for node in model.graph.node] == ["ConcatFromSequence", "Relu", "Twice"]
    assert_same(in_onnx_runtime(model, ["xs"], [xs])[0], 2 * np.maximum(np.concatenate(xs), 0))


def test_large_weights_go_beside_the_file_which_can_be_saved_over(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "MAX_EMBEDDED", 100)
    w, x, path = random(32, 32), random(2, 32), tmp_path / "m.onnx"
    network = by_hand(lambda x: x @ w, ("n", 32))
    with pytest.raises(fs.LimitError, match="Use `save`"):
        network.to_onnx()
    network.save(path)
    again = fs.read(path)
    again.insert("y0", lambda y: y @ w)
    again.save(path)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["m.onnx", "m.onnx.data"]
    onnx.checker.check_model(path)
    assert_same(in_onnx_runtime(path, ["x0"], [x])[0], x @ w @ w)
    assert_same(evaluate(again, x)[0], x @ w @ w)


def test_what_onnx_cannot_say_is_refused(tmp_path):
    with pytest.raises(fs.UnsupportedError, match="'bitcast': ONNX has no bitcast of float32"):
        by_hand(lambda x: ops.bitcast(x, "int32"), (2,)).save(tmp_path / "m.onnx")
    with pytest.raises(fs.FileError, match="cannot write"):
        by_hand(ops.relu, (2,)).save(tmp_path / "missing" / "m.onnx")
    assert not list(tmp_path.iterdir())
