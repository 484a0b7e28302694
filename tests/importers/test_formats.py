import io
import pickle
import sys
import tarfile
import zipfile

import onnx
import pytest

import firesteel as fs
from firesteel.importers.formats import Format, recognize
from tests.onnx_models import assert_close, evaluate, parse, random

GRAPH = b"\n\x10\n\x01x\x12\x0bPlaceholder"
MODEL = parse("g (float[n] x) => (y) { y = Relu (x) }")


def zipped(*names):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name in names:
            archive.writestr(name, "")
    return data.getvalue()


def tarred():
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("model.onnx"))
    return data.getvalue()


@pytest.mark.parametrize(
    ("name", "data", "expected"),
    [
        ("model.pb", MODEL.SerializeToString(), Format.ONNX),
        ("model.onnx", GRAPH, Format.GRAPH),
        ("graph.txt", b'node {\n name: "x" }', Format.GRAPH_TEXT),
        ("saved_model.pb", b"\x08\x01\x12\0", Format.SAVED_MODEL),
        ("test.pt", b'# A net\nname: "a"\nlayers { }', Format.CAFFE_TEXT),
        ("a.caffemodel", b"\n\x01a", Format.CAFFE_WEIGHTS),
        ("a.pt", zipped("a/archive_format", "a/data/weights/data.pkl"), Format.PYTORCH),
        ("a.keras", zipped("config.json", "model.weights.h5"), Format.KERAS),
        ("a.hdf5", b"\x89HDF\r\n", Format.KERAS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_contents_decide(tmp_path, name, data, expected):
    (tmp_path / name).write_bytes(data)
    assert recognize(tmp_path / name) is expected


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.air", b"\n\x05model", 'MindSpore.*file_format="ONNX"'),
        ("a.bin", b"IMOD\0\1", "Ascend offline model.*that it was made from"),
        ("a.engine", b"ftrt\0\0", "TensorRT plan.*that it was made from"),
        ("a.plan", b"\0\0", "TensorRT plan"),
        ("a.onnx", pickle.dumps({}), "pickle.*example_inputs"),
        ("a.pth", zipped("a/data.pkl"), "pickle"),
        ("a.pt", zipped("a/data.pkl", "a/constants.pkl"), "TorchScript.*torch.export"),
        ("a.tflite", b"\x1c\0\0\0TFL3", "tf2onnx.convert --tflite"),
        ("a.safetensors", b'\x08\1\0\0\0\0\0\0{"w"', "weights but no graph"),
        ("a.ckpt.meta", b"\n\0", "checkpoint"),
        ("a.tar", tarred(), "Unpack it"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_formats_get_a_way_out(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(fs.UnsupportedError, match=message):
        fs.build(tmp_path / name)


@pytest.mark.parametrize("name", ["a.caffemodel", "a.pt2", "a.om", "saved_model.pb"])
def test_a_git_lfs_pointer_under_any_name(tmp_path, name):
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(fs.ModelError, match="git lfs pull"):
        fs.read(tmp_path if name == "saved_model.pb" else tmp_path / name)


def test_a_folder_suggests_its_model(tmp_path):
    onnx.save(MODEL, tmp_path / "inner.onnx")
    with pytest.raises(fs.FileError, match=r"no SavedModel.*inner\.onnx"):
        fs.read(tmp_path)


def test_a_keyword_of_another_format_is_refused():
    with pytest.raises(fs.OptionError, match="`weights` is for Caffe models, but this is an ONNX"):
        fs.read(MODEL, weights="a.caffemodel")


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "tf2onnx", None)
    with pytest.raises(fs.MissingExtraError, match=r'pip install "\.\[tensorflow\]"'):
        fs.read(GRAPH)


def test_a_declared_map_is_read():
    model = parse("g (float[n] x) => (y) <seq(map(int64, float)) unused> { y = Neg (x) }")
    before, x = model.SerializeToString(), random(3)
    assert_close(evaluate(model, {"x": x}), [-x])
    assert model.SerializeToString() == before
