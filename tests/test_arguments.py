"""An argument of the wrong type is refused where it is given, and by its name."""

import numpy as np
import pytest

import firesteel as fs
from firesteel import ops
from firesteel.serve.settings import Settings
from tests import graphs


@pytest.fixture(scope="module")
def engine():
    return graphs.build(graphs.trace(ops.relu, ("n", 3)))


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("max_events", lambda _: fs.Profiler(None)),
        ("on_batch", lambda engine: fs.Batcher(engine, on_batch="print")),
        ("timeout", lambda engine: fs.Batcher(engine, timeout=np.ones(2))),
        ("timeout", lambda engine: fs.Batcher(engine, timeout=10**400)),
        ("timeout", lambda _: fs.Stream().synchronize("1")),
        ("stop_timeout", lambda _: Settings(stop_timeout=None)),
        ("the update", lambda engine: engine.missing_weights(None)),
        ("the folder", lambda engine: fs.export.to_c(engine, None)),
        ("the compiler", lambda engine: fs.export.to_c(engine, "out", compiler=["cc"])),
        ("height", lambda _: fs.ImageInput(size=(8, 8)).picture_boxes([], 1.5, 2)),
        ("a target", lambda _: fs.build("model.onnx", target=[None])),
        ("options", lambda _: fs.build("model.onnx", options=["tf32"])),
        ("progress", lambda _: fs.build("model.onnx", progress=True)),
        ("library", lambda _: fs.Operator("Mine", library=1)),
        ("an ending", lambda _: fs.pipeline.files(".", None)),
    ],
)
def test_the_wrong_type(engine, name, call):
    with pytest.raises(fs.OptionError, match=f"^{name} must be"):
        call(engine)


def test_an_engine_loads_from_strided_bytes(engine):
    spread = np.frombuffer(b"".join(engine.image.chunks()), np.uint8).repeat(2)[::2]
    for source in spread, memoryview(spread):
        assert fs.load(source).run([[[-1, 0, 1]]])["y0"].tolist() == [[0, 0, 1]]
    with pytest.raises(fs.EngineFileError):
        fs.load(np.array([None, 1]))


def test_a_profiler_takes_its_room_as_a_float(engine):
    with fs.Profiler(3.0) as profiler:
        for _ in range(5):
            engine.run([[[1, 2, 3]]])
    assert sum(event["ph"] == "X" for event in profiler.timeline()["traceEvents"]) == 3
