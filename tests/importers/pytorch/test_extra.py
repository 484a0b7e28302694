import sys
import zipfile

import pytest

import firesteel as fs


def test_without_pytorch_a_file_names_the_extra(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "model.pt2", "w") as archive:
        archive.writestr("model/archive_format", "pt2")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(fs.MissingExtraError, match=r'pip install ".\[torch\]"'):
        fs.read(tmp_path / "model.pt2")
