import dataclasses
import errno
import os
import signal
import struct
import threading

import numpy as np
import pytest
import xxhash

import firesteel as fs
from firesteel.format import container
from tests import engines
from tests.engines import lookup, mlp, rows, same


def resealed(data, old, new):
    """The file with a change to its header, and a checksum that fits."""
    data = bytearray(data.replace(old, new, 1))
    (start,) = struct.unpack_from("<Q", data, 24)
    struct.pack_into("<Q", data, 8, xxhash.xxh3_64_intdigest(data[16:start]))
    return bytes(data)


@pytest.mark.parametrize("copy", [False, True])
def test_a_saved_engine_gives_the_same_answers_and_the_same_file(tmp_path, copy):
    mlp().save(tmp_path / "a")
    loaded = fs.load(tmp_path / "a", copy=copy)
    loaded.save(tmp_path / "b")
    same(loaded.run(rows(5))["y"], mlp().run(rows(5))["y"])
    assert loaded.image.manifest == mlp().image.manifest
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    assert (tmp_path / "a").stat().st_size == loaded.image.nbytes


def test_every_flipped_byte_is_refused():
    data = lookup().image.data.copy()
    for at in range(len(data)):
        data[at] ^= 1 << at % 8
        with pytest.raises(fs.EngineFileError):
            container._parse(data, "it")
        data[at] ^= 1 << at % 8
    assert fs.load(data).run([[3]])["y"] == [6]


def test_every_truncation_and_any_addition_is_refused(tmp_path):
    data = lookup().image.data
    for size in range(len(data)):
        with pytest.raises(fs.EngineFileError):
            container._parse(data[:size], "it")
    for damaged in (b"", data[:8], data[:100], data[:-1], data.tobytes() + b"\0"):
        (tmp_path / "a").write_bytes(damaged)
        for source, copy in [(tmp_path / "a", False), (tmp_path / "a", True), (damaged, False)]:
            with pytest.raises(fs.EngineFileError):
                fs.load(source, copy=copy)


def test_a_newer_version_is_named_and_a_new_field_is_passed_over():
    data = lookup().image.data.tobytes()
    with pytest.raises(fs.EngineFileError, match=r"format version 2.*Upgrade"):
        fs.load(resealed(data, data[:24], data[:16] + struct.pack("<Q", 2)))
    assert fs.load(resealed(data, b'"frozen"', b'"future"')).run([[3]])["y"] == [6]
    with pytest.raises(fs.EngineFileError, match="manifest cannot be read"):
        fs.load(resealed(data, b'"programs"', b'"pr0grams"'))


def test_what_is_not_an_engine(tmp_path):
    (tmp_path / "model.onnx").write_bytes(engines.mlp_model().SerializeToString())
    with pytest.raises(fs.EngineFileError, match="not a Firesteel engine"):
        fs.load(tmp_path / "model.onnx")
    for path in (tmp_path / "missing", tmp_path, "a\0b"):
        with pytest.raises(fs.FileError, match="cannot read"):
            fs.load(path)
    with pytest.raises(fs.OptionError, match="path or bytes"):
        fs.load(3)


@pytest.mark.parametrize("path", [None, "a\0", b"a"])
def test_what_is_not_a_path(path):
    with pytest.raises(fs.OptionError, match="must be a path"):
        mlp().save(path)


def test_a_pipe_is_written_and_read_through(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=lookup().save, args=[pipe])
    writer.start()
    assert fs.load(pipe).run([[3]])["y"] == [6]
    writer.join()
    assert pipe.is_fifo()


def test_saving_keeps_links_modes_and_engines_that_map_the_old_file(tmp_path):
    mlp().save(real := tmp_path / "real")
    real.chmod(0o600)
    (link := tmp_path / "link").symlink_to(real)
    old = fs.load(link)
    lookup().save(link)
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o600
    assert fs.load(real).inputs == lookup().inputs
    same(old.run(rows(2))["y"], mlp().run(rows(2))["y"])


def test_a_failed_save_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "a").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(fs.FileError, match="No space"):
        mlp().save(tmp_path / "a")
    assert [(x.name, x.read_bytes()) for x in tmp_path.iterdir()] == [("a", b"old")]
    with pytest.raises(fs.FileError, match="cannot write"):
        mlp().save(tmp_path / "missing" / "a")


def test_a_kill_during_save_leaves_the_old_file(tmp_path):
    script = """
        engine = fs.load("new")
        whole = list(engine.image.chunks())
        def half(_):
            yield from whole[:-2]
            os.kill(os.getpid(), signal.SIGKILL)
        type(engine.image).chunks = half
        engine.save("old")
    """
    engines.python(tmp_path, script, -signal.SIGKILL, old=lookup(), new=mlp())
    assert (tmp_path / "old").read_bytes() == lookup().image.data.tobytes()
    (draft,) = tmp_path.glob(".old.*.part")
    with pytest.raises(fs.EngineFileError, match="damaged"):
        fs.load(draft)


def test_equal_parts_are_stored_once_and_every_part_is_aligned():
    parts = [b"abc", np.arange(6, dtype=np.int16).reshape(2, 3).T, b"", b"abc"]
    manifest = dataclasses.replace(lookup().image.manifest, programs=())
    data = container.assemble(manifest, {"s": parts}).data
    found = container.read(data).parts("s")
    assert [x.tobytes() for x in found] == [b"abc", parts[1].tobytes(), b"", b"abc"]
    assert found[0] is found[3] and not any(x.ctypes.data % 64 for x in found if x.size)
