import io

import numpy as np
import onnx
import pytest

import firesteel as fs
from firesteel import tensor_files


def test_any_name_survives(tmp_path):
    names = ["file", "allow_pickle", "/a/b:0", "a=b,c", "../up", "y.npy", "名前", "a\\b", " ", "a/"]
    tensor_files.write(tmp_path / "y.npz", {name: np.array(n) for n, name in enumerate(names)})
    for arrays in (np.load(tmp_path / "y.npz"), tensor_files.read(tmp_path / "y.npz")):
        assert [(name, x.item()) for name, x in arrays.items()] == [
            (name, n) for n, name in enumerate(names)
        ]


@pytest.mark.parametrize("outputs", [{"a\0b": 1}, {"s": [1], "s/0": 2}])
def test_names_that_an_archive_would_lose_are_refused(tmp_path, outputs):
    with pytest.raises(fs.FileError, match="cannot hold"):
        tensor_files.write(tmp_path / "y.npz", outputs)


@pytest.mark.parametrize(("save", "name"), [(np.save, "x.npy"), (np.savez, "x.npz")])
def test_pickles_are_never_loaded(tmp_path, save, name):
    save(tmp_path / name, np.array([{}], object))
    with pytest.raises(fs.InputError, match="pickled"):
        tensor_files.read(tmp_path / name)


def test_a_tensor_proto_cannot_name_another_file(tmp_path):
    tensor = onnx.numpy_helper.from_array(np.zeros(4, np.uint8))
    onnx.external_data_helper.set_external_data(tensor, "x.pb")
    (tmp_path / "x.pb").write_bytes(tensor.SerializeToString())
    with pytest.raises(fs.InputError, match="another file"):
        tensor_files.read(tmp_path / "x.pb")


def _written(save):
    save(file := io.BytesIO(), np.arange(6.0))
    return file.getvalue()


@pytest.mark.parametrize(
    "whole",
    [
        _written(np.save),
        _written(np.savez_compressed),
        onnx.numpy_helper.from_array(np.arange(6.0)).SerializeToString(),
    ],
    ids=["npy", "npz", "pb"],
)
def test_a_file_that_is_cut_short_is_an_error(tmp_path, whole):
    for length in range(len(whole)):
        (tmp_path / "x.pb").write_bytes(whole[:length])
        with pytest.raises(fs.Error, match=r"x\.pb"):
            tensor_files.read(tmp_path / "x.pb")
