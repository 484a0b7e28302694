import ctypes
from pathlib import Path


def test_export_writes_a_library_that_loads(firesteel, samples):
    listed = firesteel("export", samples("scale.engine"), "-o", "a/b", "--name", "scale").out
    assert all(str(file) in listed for file in Path("a/b").iterdir())
    assert ctypes.CDLL("a/b/libscale.so").scale_model


def test_export_names_the_layers_that_need_python(firesteel, samples):
    assert "has no Python" in firesteel.error("export", samples("text.engine"), "-o", "out")
    assert not Path("out").exists()
