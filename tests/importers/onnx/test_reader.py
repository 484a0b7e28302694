import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import firesteel as fs
from firesteel import graph, symbolic
from firesteel.importers.onnx import read
from tests.onnx_models import assert_close, evaluate, parse, random, run

W = random(3, 300)
X, Y = random(2, 3), random(2, 300)


def two_layers():
    text = """g (float[batch, 3] x, float[batch, 300] y) => (float[batch, 300] z) {
        product = MatMul (x, w)
        active = Relu (product)
        z = Add (active, y)
    }"""
    return parse(text, w=W)


def shapes_of(network):
    return [[n if isinstance(n, int) else str(n) for n in x.shape] for x in network.graph.inputs]


def assert_is_two_layers(source):
    assert_close(evaluate(source, {"x": X, "y": Y}), [np.maximum(X @ W, 0) + Y])


def test_reads_a_path_bytes_or_a_proto(tmp_path):
    model, path = two_layers(), tmp_path / "model.onnx"
    onnx.save(model, path)
    for source in (path, str(path), path.read_bytes(), model):
        assert_is_two_layers(source)
    assert model == two_layers()


def test_names_and_metadata_are_kept():
    model = two_layers()
    helper.set_model_props(model, {"labels": "cat,dog"})
    network = read(model)
    assert (network.input_names, network.output_names) == (["x", "y"], ["z"])
    assert network.metadata == {"labels": "cat,dog"}
    assert "w" in {x.name for node in network.graph.nodes for x in node.inputs}
    assert {node.source.operator for node in network.graph.nodes} == {"MatMul", "Relu", "Add"}


def test_missing_file(tmp_path):
    for path in (tmp_path / "absent.onnx", tmp_path):
        with pytest.raises(fs.FileError, match=path.name):
            read(path)


@pytest.mark.parametrize("data", [b"", b"<html></html>", b"PK\x03\x04" + bytes(40), b"\x08\x07"])
def test_not_a_model(data):
    with pytest.raises(fs.ModelError, match="ONNX model"):
        read(data)


def test_git_lfs_pointer():
    with pytest.raises(fs.ModelError, match="git lfs pull"):
        read(b"version https://git-lfs.github.com/spec/v1\n")


def test_truncated_file():
    model = two_layers()
    del model.opset_import[1:]
    data = model.SerializeToString()
    for length in [*range(0, len(data), 97), *range(len(data) - 20, len(data))]:
        with pytest.raises(fs.ModelError):
            read(data[:length])


def test_damaged_bytes_give_an_error_or_a_graph():
    data = parse(
        """g (float[n, 2, 4, 4] x) => (y)
        <float[2, 2, 1, 1] w = {1, 2, 3, 4}, int64[2] s = {0, -1}> {
        c = Conv <strides = [2, 2], auto_pad = "VALID"> (x, w) r = Reshape (c, s) y = Softmax (r)
    }"""
    ).SerializeToString()
    for position in range(len(data)):
        for flip in (0x01, 0x08, 0x80):
            damaged = bytearray(data)
            damaged[position] ^= flip
            try:
                graph.check(read(damaged).graph)
            except fs.Error as error:
                assert not isinstance(error, fs.CompilerError)


def test_weight_of_the_wrong_length():
    model = two_layers()
    model.graph.initializer[0].raw_data = bytes(8)
    with pytest.raises(fs.ModelError, match="'w' is damaged"):
        read(model)


def test_something_that_is_no_model():
    with pytest.raises(fs.OptionError, match="not int"):
        read(3)


def save_with_external_data(folder):
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(two_layers(), folder / "model.onnx", save_as_external_data=True, location="weights")
    return folder / "model.onnx"


def test_external_data_by_a_relative_path(tmp_path, monkeypatch):
    save_with_external_data(tmp_path)
    monkeypatch.chdir(tmp_path)
    assert_is_two_layers("model.onnx")


def test_links_of_a_hugging_face_cache(tmp_path):
    save_with_external_data(tmp_path / "blobs")
    snapshot = tmp_path / "snapshots" / "main" / "onnx"
    snapshot.mkdir(parents=True)
    for name, digest in (("model.onnx", "a1"), ("weights", "b2")):
        (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / digest)
        (snapshot / name).symlink_to(f"../../../blobs/{digest}")
    assert_is_two_layers(snapshot / "model.onnx")


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_external_data_outside_the_folder(tmp_path, way):
    path = save_with_external_data(tmp_path / "inside")
    path.with_name("weights").rename(tmp_path / "outside")
    path.with_name("link").symlink_to(tmp_path / "outside")
    model = onnx.load(path, load_external_data=False)
    locations = {"parent": "../outside", "absolute": str(tmp_path / "outside"), "link": "link"}
    model.graph.initializer[0].external_data[0].value = locations[way]
    path.write_bytes(model.SerializeToString())
    with pytest.raises(fs.ModelError, match="outside the model's folder"):
        read(path)


def test_external_data_that_is_short_missing_or_not_findable(tmp_path):
    path = save_with_external_data(tmp_path)
    with pytest.raises(fs.FileError, match="read from its path"):
        read(path.read_bytes())
    path.with_name("weights").write_bytes(bytes(100))
    with pytest.raises(fs.ModelError, match="truncated"):
        read(path)
    path.with_name("weights").unlink()
    with pytest.raises(fs.FileError, match="'weights'"):
        read(path)


def test_weights_past_two_gigabytes_are_mapped(tmp_path):
    rows = 2**20
    with (tmp_path / "weights").open("wb") as file:
        file.seek((rows - 1) * 4096)
        file.write(np.arange(1024, dtype=np.float32).tobytes())
    model = parse("g (int64[n] ids) => (y) { y = Gather (table, ids) }")
    table = model.graph.initializer.add(name="table", dims=[rows, 1024], data_type=1)
    table.data_location = table.EXTERNAL
    table.external_data.add(key="location", value="weights")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    (y,) = evaluate(tmp_path / "model.onnx", {"ids": np.int64([-1])})
    assert_close(y, np.arange(1024, dtype=np.float32)[None])


def test_sparse_initializer():
    model = parse("g (float[2, 2] x) => (y) { y = Add (x, w) }")
    values = numpy_helper.from_array(np.float32([5, 7]), "w")
    indices = numpy_helper.from_array(np.int64([[0, 1], [1, 0]]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2, 2]))
    assert_close(evaluate(model, {"x": np.zeros((2, 2))}), [np.float32([[0, 5], [7, 0]])])


def test_initializer_that_is_listed_as_an_input():
    model = parse("g (float[3] x, float[3] w) => (y) { y = Add (x, w) }", w=X[0])
    assert read(model).input_names == ["x"]
    assert read(model, inputs=["w"]).input_names == ["w", "x"]
    assert_close(evaluate(model, {"x": X[0]}, constants={"w": X[1]}), [X[0] + X[1]])


def test_anonymous_sizes_are_unrelated():
    model = parse("g (float[a, a, a, a, a] x, float[a] z) => (y) { y = Identity (x) }")
    dims = model.graph.input[0].type.tensor_type.shape.dim
    dims[0].dim_param, dims[1].dim_param, dims[2].dim_value, dims[3].dim_param = "?", "?", -1, ""
    assert shapes_of(read(model)) == [["x[0]", "x[1]", "x[2]", "x[3]", "a"], ["a"]]


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ({"x": (4, 3)}, [[4, 3], [4, 300]]),
        ({"x": ("n", None)}, [["n", 3], ["n", 300]]),
        ({"x": (4, 3), "y": (1, 300)}, [[4, 3], [1, 300]]),
        ({"y": (-1, "width")}, [["batch", 3], ["batch", "width"]]),
        ({"x": (fs.Range(2, 2), 3)}, [[2, 3], [2, 300]]),
    ],
)
def test_shapes(shapes, expected):
    assert shapes_of(read(two_layers(), shapes=shapes)) == expected


def test_ranges_are_checked_in_the_run():
    shapes = {"x": (fs.Range(1, 8), 3), "y": (fs.Range(3, 20), 300)}
    x, y = read(two_layers(), shapes=shapes).graph.inputs
    assert x.shape[0] is y.shape[0] and symbolic.bounds(x.shape[0]) == (3, 8)
    with pytest.raises(fs.ShapeError, match="'x'"):
        fs.build(two_layers(), shapes=shapes).run({"x": X, "y": Y})


def test_input_of_unknown_rank():
    model = parse("g (float[] x) => (y) { y = Relu (x) }")
    with pytest.raises(fs.ShapeError, match="`shapes`"):
        read(model)
    assert shapes_of(read(model, shapes={"x": (2, "n")})) == [[2, "n"]]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"shapes": {"q": (1,)}}, fs.InputError, "no such input. It has 'x', 'y'"),
        ({"shapes": {"x": (1,)}}, fs.ShapeError, "rank 1, but it has rank 2"),
        ({"shapes": {"x": 3}}, fs.OptionError, "sequence of sizes"),
        ({"shapes": {"x": (1.5, 3)}}, fs.OptionError, "cannot be 1.5"),
        ({"shapes": {"x": (1, 4)}}, fs.ShapeError, "MatMul.*cannot multiply"),
        (
            {"shapes": {"x": (fs.Range(1, 2), 3), "y": (fs.Range(3, 4), 300)}},
            fs.OptionError,
            "common",
        ),
        ({"dtypes": {"x": "float33"}}, fs.OptionError, "unknown type"),
        ({"dtypes": {"x": object}}, fs.OptionError, "cannot convert"),
        ({"dtypes": {"active": "float16"}}, fs.InputError, "'active'"),
        ({"constants": {"x": [1, 2]}}, fs.ShapeError, r"shape \[2\]"),
        ({"constants": {"x": "text"}}, fs.InputError, "not a float32"),
        ({"outputs": ["nothing"]}, fs.InputError, "'nothing'"),
        ({"outputs": []}, fs.OptionError, "no tensor"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        read(two_layers(), **options)


def test_dtypes():
    x = np.uint8([[1, 2, 3], [4, 5, 255]])
    outputs = run(two_layers(), {"x": x, "y": Y}, dtypes={"x": "uint8", "z": np.float16})
    assert_close(outputs, [(np.maximum(x @ W, 0) + Y).astype(np.float16)])


def test_pinned_scalar():
    model = parse("g (float[n] x, int64[1] k) => (y) { y = Tile (x, k) }")
    network = read(model, constants={"k": 2})
    assert network.input_names == ["x"] and str(network.graph.outputs[0]) == "float32[2*n]"
    with pytest.raises(fs.InputError, match="cannot hold"):
        read(model, constants={"k": 2.5})


def test_cutting_at_outputs_drops_unused_inputs():
    assert read(two_layers(), outputs=["active"]).input_names == ["x"]
    outputs = evaluate(two_layers(), {"x": X}, outputs=["active", "product"])
    assert_close(outputs, [np.maximum(X @ W, 0), X @ W])


def test_cutting_at_an_input_infers_its_type():
    assert shapes_of(read(two_layers(), inputs=["product"])) == [["batch", 300]] * 2
    outputs = evaluate(two_layers(), {"product": Y, "y": Y}, inputs=["product"])
    assert_close(outputs, [np.maximum(Y, 0) + Y])


def test_cutting_away_an_unsupported_operator():
    model = parse("g (float[n] x) => (y) <float[n] t> { t = local.Magic (x) y = Neg (t) }")
    assert_close(evaluate(model, {"t": X[0]}, inputs=["t"]), [-X[0]])


@pytest.mark.parametrize(("stride", "hint"), [(2, 128), (160, 8192)])
def test_a_waveform_is_taken_to_be_long(stride, hint):
    text = f"""g (float[batch, 1, samples] x) => (y) {{
        w = ConstantOfShape <value = float[1] {{1}}> (shape)
        y = Conv <strides = [{stride}]> (x, w)
    }}"""
    (x,) = read(parse(text, shape=np.array([4, 1, 2 * stride]))).graph.inputs
    assert list(map(symbolic.hint, x.shape)) == [1, 1, hint]
