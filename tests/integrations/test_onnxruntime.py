import json
import os
import queue
import subprocess
import sys

import numpy as np
import onnx
import pytest

import firesteel as fs
from firesteel.integrations import onnxruntime as ort
from firesteel.integrations.onnxruntime.cache import Cache
from tests import engines
from tests.engines import PATIENCE
from tests.onnx_models import assert_close, parse

X = np.float32([[1, -2], [3, 4]])
SCALE = """scale (float[batch, 2] x, float[2] w) => (float[batch, m] y, int64[?] shape) {
    y = Mul(x, w)  shape = Shape(x)
}"""


def scale(w=(2, 3)):
    model = parse(SCALE, w=np.float32(w))
    model.producer_name, model.doc_string, model.model_version = "a test", "Scales.", 7
    onnx.helper.set_model_props(model, {"character": "a\né"})
    return model


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def builds(shared, monkeypatch):
    """The options of each build. Tests share a cache, unless they take `cache`."""
    monkeypatch.setenv("FIRESTEEL_CACHE", str(shared))
    monkeypatch.delenv("FIRESTEEL_CACHE_MIB", raising=False)
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    build, seen = fs.build, []
    monkeypatch.setattr(fs, "build", lambda x, **kw: seen.append(kw) or build(x, **kw))
    return seen


@pytest.fixture
def cache(builds, tmp_path, monkeypatch):
    monkeypatch.setenv("FIRESTEEL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "engines"


def session(model=None, *arguments):
    return ort.InferenceSession((model or scale()).SerializeToString(), *arguments)


def program(ort, model):
    """What an ordinary program sees."""
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    ort.set_default_logger_severity(3)
    s = ort.InferenceSession(model, sess_options=options, providers=[("CPUExecutionProvider", {})])
    sides = (s.get_inputs(), s.get_outputs(), s.get_overridable_initializers())
    meta = s.get_modelmeta()
    facts = [
        [[(x.name, x.type, x.shape) for x in side] for side in sides],
        [meta.custom_metadata_map, meta.producer_name, meta.graph_name, meta.description],
        [meta.version, s.get_providers(), s.get_session_options().intra_op_num_threads],
    ]
    value, y = ort.OrtValue.ortvalue_from_numpy(X.copy()), np.zeros_like(X)
    facts.append([value.shape(), value.data_type(), value.element_type(), value.device_name()])
    binding = s.io_binding()
    binding.bind_ortvalue_input("x", value)
    binding.bind_output("shape")
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    value.update_inplace(X + 1)
    s.run_with_iobinding(binding)
    again, kept = s.io_binding(), ort.OrtValue.ortvalue_from_shape_and_type(X.shape, np.float32)
    again.bind_cpu_input("x", X[:1])
    again.bind_output("shape")
    again.clear_binding_inputs()
    again.clear_binding_outputs()
    again.bind_input("x", "cpu", 0, np.float32, X.shape, X.ctypes.data)
    again.bind_ortvalue_output("y", kept)
    s.run_with_iobinding(again)
    facts.append([kept.has_value(), len(again.get_outputs())])
    return facts, [
        [kept.numpy().copy()],
        s.run(None, {"x": X}),
        s.run(["shape", "y"], {"x": X.tolist()}, ort.RunOptions()),
        s.run([], {"x": X, "w": np.float32([5, 7])}),
        s.run(["y"], {"x": value}),
        [x.numpy() for x in s.run_with_ort_values(["y"], {"x": value})],
        [y, *binding.copy_outputs_to_cpu()],
    ]


def test_a_program_sees_what_it_would_with_onnx_runtime(tmp_path):
    import onnxruntime

    onnx.save(scale(), path := tmp_path / "model.onnx")
    (facts, outputs), expected = program(ort, path), program(onnxruntime, path)
    assert facts == expected[0]
    assert_close(outputs, expected[1])


@pytest.mark.parametrize(
    ("text", "feeds"),
    [
        ("g (float[] x) => (y) { y = Neg(x) }", [{"x": X}, {"x": X[0]}]),
        (
            "g (float[n] a, float[n] b) => (y) { y = Concat<axis = 0>(a, b) }",
            [{"a": X[0], "b": X.ravel()}],
        ),
        (
            "g (optional(float[2]) x) => (y) { y = OptionalHasElement(x) }",
            [{}, {"x": X[0]}],
        ),
        (
            """g (float[n, 2] x, string[n] s) => (seq(map(int64, float[])) y, string[n] t) {
                y = ai.onnx.ml.ZipMap<classlabels_int64s = [4, 5]>(x)  t = Identity(s)
            }""",
            [{"x": X, "s": np.array(["a", "é"], object)}],
        ),
    ],
)
def test_what_else_onnx_runtime_takes(text, feeds):
    import onnxruntime

    data = parse(text).SerializeToString()
    ours, theirs = ort.InferenceSession(data), onnxruntime.InferenceSession(data)
    assert [(x.type, x.shape) for x in ours.get_inputs()] == [
        (x.type, x.shape) for x in theirs.get_inputs()
    ]
    for feed in feeds:
        assert_close(ours.run(None, feed), theirs.run(None, feed))


def test_options(tmp_path):
    import onnxruntime

    for options in (ort.SessionOptions(), onnxruntime.SessionOptions()):
        options.intra_op_num_threads = 3
        assert session(None, options)._usual.threads == 3
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_name("batch", 2)
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    fixed = session(None, options)
    fixed.run(None, {"x": X})
    with open(fixed.end_profiling()) as file:  # noqa: PTH123
        assert json.load(file)["traceEvents"]
    assert fixed.get_inputs()[0].shape == fixed.get_outputs()[0].shape == [2, 2]
    with pytest.warns(UserWarning, match="CoreMLExecutionProvider is not available"):
        other = session(None, None, ["CoreMLExecutionProvider"])
    assert other.get_providers() == ["CPUExecutionProvider"]


def test_async_runs_and_terminating():
    s, done = ort.InferenceSession(engines.counter()), queue.Queue()
    options = ort.RunOptions()
    s.run_async(None, engines.FOREVER, lambda *result: done.put(result), "first", options)
    options.terminate = True
    assert done.get(timeout=PATIENCE) == ([], "first", "the run was terminated")
    with pytest.raises(fs.CancelledError):
        s.run(None, engines.FOREVER, options)
    s.run_async(["y"], {"trips": 2, "x": [1]}, lambda *result: done.put(result), None)
    assert done.get(timeout=PATIENCE) == ([3], None, "")


def test_mistakes_are_named(tmp_path):
    s = session()
    with pytest.raises(fs.InputError, match=r"has \['z'\], but the model takes \['x'\]"):
        s.run(None, {"z": X})
    with pytest.raises(fs.InputError, match="no output 'z'"):
        s.run(["z"], {"x": X})
    with pytest.raises(fs.ShapeError, match="'x'"):
        s.run(None, {"x": X[0]})
    with pytest.raises(fs.FileError, match="absent"):
        ort.InferenceSession(tmp_path / "absent.onnx")
    for data in (b"", b"\x08not a model", b"version https://git-lfs"):
        with pytest.raises(fs.ModelError):
            ort.InferenceSession(data)


def test_the_key_is_the_content_the_options_the_target_and_the_release(
    cache, builds, tmp_path, monkeypatch
):
    def answer(options=None):
        return ort.InferenceSession(path, options).run(["y"], {"x": X})[0][0].tolist(), len(builds)

    path, weights = tmp_path / "model.onnx", tmp_path / "w.bin"
    onnx.save(scale(), path, save_as_external_data=True, location=weights.name, size_threshold=0)
    assert [answer(), answer(ort.SessionOptions(intra_op_num_threads=1))] == [([2, -6], 1)] * 2
    before = weights.stat()
    weights.write_bytes(np.float32([4, 5]).tobytes())
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert answer() == ([4, -10], 2)
    path = path.rename(tmp_path / "renamed.onnx")
    assert answer()[1] == 2
    assert answer(ort.SessionOptions(precision="int16"))[1] == 3
    monkeypatch.setattr("firesteel.format.processor.identity", lambda: ["another"])
    assert answer()[1] == 4
    monkeypatch.setattr("firesteel.release.source_hash", lambda: "next")
    assert answer()[1] == 5
    weights.unlink()
    with pytest.raises(fs.FileError, match=r"w\.bin"):
        answer()


def test_processes_build_once_and_a_hit_imports_no_compiler(cache, tmp_path):
    script = """
import sys, numpy as np, firesteel as fs
s = fs.InferenceSession(sys.argv[1])
assert s.run(["y"], {"x": np.ones((1, 2))})[0].tolist() == [[2, 3]] and s.get_outputs()
print(*sys.modules)
"""
    onnx.save(scale(), path := tmp_path / "model.onnx")

    def imported(count):
        command = [sys.executable, "-c", script, path]
        started = [
            subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(count)
        ]
        return [set(process.communicate()[0].split()) for process in started]

    racers = imported(3)
    assert all(racers) and sum("firesteel.compiler" in modules for modules in racers) == 1
    (hit,) = imported(1)
    assert "firesteel.runtime" in hit
    assert not hit & {"firesteel.compiler", "firesteel.graph", "onnx", "onnx_ir", "onnxruntime"}


def test_a_damaged_entry_is_replaced(cache, builds):
    session()
    for path in [*cache.glob("*.engine"), *cache.glob("*.json")]:
        path.write_bytes(path.read_bytes()[:-3])
    for _ in range(2):
        assert_close(session().run(["y"], {"x": X}), [X * np.float32([2, 3])])
    assert len(builds) == 2


def test_the_cache_is_private_and_a_session_works_without_it(cache, builds, monkeypatch):
    session()
    assert cache.stat().st_mode & 0o777 == 0o700
    cache.chmod(0o777)
    with pytest.warns(UserWarning, match="another user can write"):
        session()
    monkeypatch.setenv("FIRESTEEL_CACHE", __file__)
    with pytest.warns(UserWarning, match="Set FIRESTEEL_CACHE"):
        session()
    assert len(builds) == 3
    monkeypatch.setenv("FIRESTEEL_CACHE_MIB", "lots")
    with pytest.raises(fs.OptionError, match="FIRESTEEL_CACHE_MIB"):
        session()


def test_the_least_recently_used_entries_make_room(cache, monkeypatch):
    monkeypatch.setenv("FIRESTEEL_CACHE_MIB", "1")
    store = Cache()

    def fetch(digit, size=400_000):
        name = f"{digit * 64}.engine"
        return store.fetch(
            name, lambda path: path.stat() and "hit", lambda: ("miss", [bytes(size)])
        )

    (cache / "notes.txt").write_bytes(bytes(2 << 20))
    assert [fetch("a"), fetch("b")] == ["miss", "miss"]
    for path in cache.iterdir():
        os.utime(path, (1, 1))
    assert [fetch("a"), fetch("c")] == ["hit", "miss"]
    with pytest.warns(UserWarning, match="more than FIRESTEEL_CACHE_MIB"):
        assert fetch("d", 2 << 20) == "miss"
    assert sorted(path.name[0] for path in cache.glob("*.engine")) == ["a", "c"]
    assert (cache / "notes.txt").exists()
