import gc
import re
import weakref
from pathlib import Path

import numpy as np

import firesteel as fs
from firesteel.format import container
from tests import engines
from tests.onnx_models import random


def large_parts(image):
    return [x for parts in image.sections.values() for x in parts if len(x) >= 64 << 10]


def save_blob(path, seed, size=1 << 20):
    blob = np.random.default_rng(seed).bytes(size)
    image = container.assemble(engines.lookup().image.manifest, {"blob": [blob]})
    path.write_bytes(image.data)
    return blob


def mapping_of(path):
    """Kilobytes by kind, as the kernel counts them."""
    entry = Path("/proc/self/smaps").read_text().split(f"{path}\n")[1].split("VmFlags")[0]
    return {name: int(size) for name, size in re.findall(r"(\w+): +(\d+) kB", entry)}


def test_engines_for_different_shapes_hold_their_weights_once(tmp_path):
    weights = {name: random(engines.WIDTH, engines.WIDTH, seed=ord(name)) / 8 for name in "wv"}
    for count in (8, 24):
        shapes = {"x": (count, engines.WIDTH)}
        fs.build(engines.mlp_model(**weights), shapes=shapes).save(tmp_path / str(count))
    gc.collect()
    small, large = (fs.load(tmp_path / name) for name in ("8", "24"))
    shared = list(map(id, large_parts(small.image)))
    assert len(shared) == 2 and shared == list(map(id, large_parts(large.image)))
    del small
    x = engines.rows(24)
    np.testing.assert_allclose(large.run(x)["y"], engines.mlp_answer(x, **weights), 1e-3, 1e-6)


def test_a_file_is_mapped_and_a_duplicate_gives_its_pages_back(tmp_path):
    for name in "ab":
        save_blob(tmp_path / name, 1, 8 << 20)
    images = [container.read(tmp_path / name) for name in "ab"]
    assert images[0].parts("blob")[0] is images[1].parts("blob")[0]
    usage = mapping_of(tmp_path / "a")
    assert usage["Rss"] >= 8 << 10 and usage["Anonymous"] == 0  # So processes share these pages.
    assert str(tmp_path / "b") not in Path("/proc/self/maps").read_text()


def test_a_file_that_was_overwritten_is_not_shared(tmp_path):
    for seed, size in [(3, 1 << 20), (4, 1 << 10)]:
        blob = save_blob(tmp_path / "a", 2)
        save_blob(tmp_path / "b", 2)
        stale = container.read(tmp_path / "a")
        save_blob(tmp_path / "a", seed, size)
        assert container.read(tmp_path / "b").parts("blob")[0].tobytes() == blob
        del stale


def test_a_copy_outlives_its_file_and_nothing_outlives_its_engines(tmp_path):
    blob = save_blob(tmp_path / "a", 5)
    mapped, copied = container.read(tmp_path / "a"), container.read(tmp_path / "a", copy=True)
    (tmp_path / "a").write_bytes(b"")
    assert copied.parts("blob")[0].tobytes() == blob
    part = weakref.ref(copied.parts("blob")[0])
    del mapped, copied
    assert part() is None
