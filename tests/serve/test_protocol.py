import json
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies

import firesteel as fs
from firesteel import dtypes
from firesteel.format.manifest import TensorSpec
from firesteel.serve import protocol, tensors

SEEDED = settings(max_examples=250, derandomize=True, deadline=None, database=None)


def spec(name, dtype, *shape):
    bounds = tuple((n, n) if isinstance(n, int) else (0, None) for n in shape)
    return TensorSpec(name, dtypes.of(dtype), shape, bounds)


INPUTS = (
    spec("x", "float32", "n", 2),
    spec("ids", "uint8", "n"),
    spec("text", "object", "n"),
    spec("flag", "bool"),
)
OUTPUTS = (spec("y", "float32", "n"), spec("z", "int64"))
X = np.float32([[1.5, -2]])


def message():
    return {
        "id": "7",
        "parameters": {"binary_data_output": True},
        "inputs": [
            {"name": "ids", "datatype": "UINT8", "shape": [1], "data": [3]},
            {"name": "x", "datatype": "FP32", "shape": [1, 2], "data": X.tolist()},
            {"name": "flag", "datatype": "BOOL", "shape": [], "data": [True]},
            {"name": "text", "datatype": "BYTES", "shape": [1], "parameters": sized(6)},
        ],
        "outputs": [{"name": "z"}, {"name": "y", "parameters": {"binary_data": False}}],
    }


def sized(size):
    return {"binary_data_size": size}


TAIL = struct.pack("<I", 2) + "é".encode()


def parse(item, tail=TAIL):
    text = json.dumps(item).encode()
    return protocol.parse(text + tail, len(text), INPUTS, OUTPUTS)


def changed(path, value):
    holder = item = message()
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]] = value
    return item


def test_a_request_mixes_json_and_binary_tensors_in_any_order():
    request = parse(message())
    assert [x.tolist() for x in request.inputs] == [X.tolist(), [3], ["é"], True]
    assert (request.id, list(request.outputs.items())) == ("7", [("z", True), ("y", False)])
    assert parse(changed(["outputs"], [])).outputs == {"y": True, "z": True}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_body_saved_by_an_editor(encoding):
    item = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1.5, -2]}]}
    body = json.dumps(item, indent=2).replace("\n", "\r\n").encode(encoding)
    assert protocol.parse(body, None, INPUTS[:1], OUTPUTS).inputs[0].tolist() == X.tolist()


def test_a_body_with_no_json_is_the_only_input():
    request = protocol.parse(X.tobytes() * 3, 0, INPUTS[:1], OUTPUTS)
    assert request.inputs[0].tolist() == X.tolist() * 3
    with pytest.raises(fs.ShapeError, match="has 9 bytes"):
        protocol.parse(bytes(9), 0, INPUTS[:1], OUTPUTS)
    with pytest.raises(fs.InputError, match="one numeric input"):
        protocol.parse(bytes(8), 0, INPUTS, OUTPUTS)


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        (["inputs"], None, 'has no "inputs"'),
        (["inputs"], message()["inputs"][1:], "'ids' is missing"),
        (["inputs", 0], 5, "must be an object"),
        (["inputs", 0, "name"], "x", "named twice"),
        (["inputs", 0, "name"], "other", "no input 'other'"),
        (["inputs", 0, "datatype"], "INT8", "needs 'UINT8'"),
        (["inputs", 0, "shape"], [-1], "list of sizes"),
        (["inputs", 0, "shape"], [True], "list of sizes"),
        (["inputs", 0, "shape"], [1, 1], "needs rank 1"),
        (["inputs", 0, "shape"], [2**40], "do not fill"),
        (["inputs", 0, "data"], [256], "uint8 cannot"),
        (["inputs", 0, "data"], [1.5], "holds 1.5"),
        (["inputs", 0, "data"], ["1"], "holds '1'"),
        (["inputs", 0, "data"], None, "either"),
        (["inputs", 0, "parameters"], sized(1), "either"),
        (["inputs", 1, "shape"], [2, 1], "has 1 along axis 1, but needs 2"),
        (["inputs", 1, "data"], [[1], [2]], "not nested like"),
        (["inputs", 1, "data"], [1, None], "holds None"),
        (["inputs", 1, "data"], [1, 1e39], "float32 cannot"),
        (["inputs", 2, "data"], [2], "bool cannot"),
        (["inputs", 3, "shape"], [2**40], "not 1099511627776 strings"),
        (["inputs", 3, "parameters"], sized(7), "6 bytes are left"),
        (["inputs", 3, "parameters"], sized(-1), "6 bytes are left"),
        (["inputs", 3, "parameters"], {"shared_memory_region": "a"}, "does not support"),
        (["outputs", 0, "name"], "w", "no output 'w'"),
        (["outputs", 1, "parameters"], {"classification": 5}, "does not support"),
        (["id"], 7, "must be a string"),
        (["id"], "\ud800", "not valid JSON"),
    ],
)
def test_a_bad_request_names_its_fault(path, value, words):
    with pytest.raises((fs.InputError, fs.ShapeError), match=words):
        parse(changed(path, value))


def test_bad_framing():
    with pytest.raises(fs.InputError, match="1 bytes that no"):
        parse(message(), TAIL + b"!")
    with pytest.raises(fs.InputError, match="not UTF-8"):
        parse(message(), TAIL[:4] + b"\xff\xff")
    with pytest.raises(fs.InputError, match="only 2 bytes"):
        protocol.parse(b"{}", 3, INPUTS, OUTPUTS)
    for body in (b"", b"{", b"[" * 100_000, b"1" * 100_000):
        with pytest.raises(fs.InputError, match="not valid JSON"):
            protocol.parse(body, None, INPUTS, OUTPUTS)


def test_an_empty_tensor_cannot_claim_endless_rows():
    free = spec("x", "float32", "n", "m")
    tensors.check_shape([1000, 0], free)
    with pytest.raises(fs.ShapeError, match="is empty"):
        tensors.check_shape([2**40, 0], free)


def test_a_sequence_is_refused_by_name():
    with pytest.raises(fs.InputError, match="'y' is a sequence"):
        protocol.response("m", protocol.Request([], {"y": False}), {"y": [X]})


@st.composite
def any_array(draw):
    dtype = dtypes.of(draw(st.sampled_from(list(tensors.DATATYPES))))
    shape = draw(numpy_strategies.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3))
    count = int(np.prod(shape))
    if dtype.hasobject or dtype == dtypes.BOOL:
        values = st.text(max_size=4) if dtype.hasobject else st.booleans()
        return np.array(draw(st.lists(values, min_size=count, max_size=count)), dtype).reshape(
            shape
        )
    size = count * dtype.itemsize
    array = np.frombuffer(draw(st.binary(min_size=size, max_size=size)), dtype).copy()
    if dtypes.is_float(dtype):
        array[:1] = draw(st.sampled_from([0.1, -0.0, np.inf, -np.inf, np.nan]))
    return array.reshape(shape)


@SEEDED
@given(any_array(), st.booleans())
@pytest.mark.filterwarnings("ignore:invalid value")  # Signalling NaNs.
def test_what_is_sent_reads_back_exactly(array, is_binary):
    body, split = protocol.response("m", protocol.Request([], {"t": is_binary}), {"t": array})
    entries = json.loads(body[:split])["outputs"]
    text = json.dumps({"inputs": entries}).encode()
    specs = [spec("t", array.dtype, *array.shape)]
    (back,) = protocol.parse(text + body[split or len(body) :], len(text), specs, specs).inputs
    assert (back.dtype, back.shape) == (array.dtype, array.shape)
    assert repr(back.tolist()) == repr(array.tolist())


def paths(item, path=()):
    keys = item if isinstance(item, dict) else range(len(item)) if isinstance(item, list) else ()
    for key in keys:
        yield (*path, key)
        yield from paths(item[key], (*path, key))


SCALARS = st.sampled_from([None, True, 0, 1, 2, -1, 2**63, 2**64, 10**400, "FP32", "x", "\ud800"])
VALUES = st.recursive(
    SCALARS | st.floats() | st.integers() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["name", "data", "binary_data_size"]), inner, max_size=2)
    ),
    max_leaves=6,
)


def parses_or_is_refused(body, split):
    try:
        request = protocol.parse(body, split, INPUTS, OUTPUTS)
    except (fs.InputError, fs.ShapeError) as error:
        assert len(str(error).encode()) < 1000
        return
    assert [(x.dtype, x.ndim) for x in request.inputs] == [(s.dtype, len(s.shape)) for s in INPUTS]
    assert request.inputs[0].shape[1] == 2 and request.inputs[0].flags.aligned
    assert request.outputs.keys() <= {"y", "z"}
    protocol.response("m", request, {"y": request.inputs[2], "z": request.inputs[0]})


@settings(SEEDED, max_examples=600)
@given(st.sampled_from(list(paths(message()))), VALUES)
def test_any_value_in_any_field_parses_or_is_refused(path, value):
    text = json.dumps(changed(path, value)).encode()
    parses_or_is_refused(text + TAIL, len(text))


TEXT = json.dumps(message()).encode()


@SEEDED
@given(
    st.integers(0, len(TEXT + TAIL)), st.integers(0, 3), st.binary(max_size=3), st.integers(-2, 2)
)
def test_any_damage_to_the_bytes_parses_or_is_refused(place, cut, inserted, error):
    body = bytearray(TEXT + TAIL)
    body[place : place + cut] = inserted
    parses_or_is_refused(body, len(body) - len(TAIL) + error)
