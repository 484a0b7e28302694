import json

import pytest

import firesteel as fs
from firesteel.format import abi
from firesteel.runtime import limits
from tests import engines
from tests.engines import PATIENCE, counter, mlp, rows, same
from tests.onnx_models import parse, random


def test_totals_for_each_kernel_and_layer():
    expected = mlp().run(rows(99))["y"]
    with fs.Profiler() as profiler:
        for _ in range(3):
            same(mlp().run(rows(99))["y"], expected)
    mlp().run(rows(99))
    for table in (profiler.kernels(), profiler.layers()):
        assert sum(row.calls for row in table) == 3 * len(mlp().program.launches)
        assert all(0 < row.minimum <= row.mean <= row.maximum <= row.total for row in table)
        assert [row.total for row in table] == sorted((row.total for row in table), reverse=True)
    operators = {name for row in profiler.layers() for name in row.detail.split(" + ")}
    assert operators >= {"MatMul", "Relu", "Softmax"}
    assert all(seconds > 0 for seconds in mlp().time_launches(rows(9), 2))


def test_work_is_counted_at_the_sizes_of_each_run():
    engine = fs.build(parse("g (float[n, 64] x) => (y) { y = MatMul(x, w) }", w=random(64, 128)))
    with fs.Profiler() as profiler:
        engine.run(random(3, 64)), engine.run(random(7, 64))
    (row,) = profiler.kernels()
    assert row.operations == 2 * 10 * 64 * 128
    assert row.bytes == 4 * (10 * 64 + 2 * 64 * 128 + 10 * 128)


def test_the_share_of_the_nearer_limit(monkeypatch):
    assert limits.Limits(100, 10).share(50, 1, 2) == ("compute", 0.25)
    assert limits.Limits(100, 10).share(50, 10, 2) == ("memory", 0.5)
    monkeypatch.setattr(limits, "_BYTES", 1 << 20)
    measured = mlp().measure_limits()
    assert measured.operations_per_second > 0 and measured.bytes_per_second > 0


def test_a_long_loop_is_counted_in_full_though_the_timeline_is_capped():
    trips = 3 * abi.LOG_ENTRIES
    with fs.Profiler(max_events=100) as profiler:
        assert counter().run({"trips": trips, "x": [0]})["y"] == [trips]
    assert sum(row.calls for row in profiler.layers() if "Add" in row.detail) == trips
    assert sum(x["ph"] == "X" for x in profiler.timeline()["traceEvents"]) == 100
    assert profiler.dropped_events >= trips - 100


def test_the_timeline_has_a_track_for_each_thread_and_stream(tmp_path):
    engine, stream = fs.load(mlp(), threads=2), fs.Stream('a "stream"\n')
    buffer = fs.Buffer(rows(2000).shape, "float32")
    with fs.Profiler() as profiler:
        buffer.copy_from(rows(2000), stream)
        engine.submit(buffer, stream=stream).result(PATIENCE)
        while not any("worker" in str(x) for x in profiler.timeline()["traceEvents"]):
            engine.run(buffer)
        engine.run(buffer)
    profiler.save_timeline(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = {x["tid"]: x["args"]["name"] for x in events if x["ph"] == "M"}
    tracks = {name: [] for name in names.values()}
    for event in (x for x in events if x["ph"] == "X"):
        tracks[names[event["tid"]]].append(event)
    assert [x["name"] for x in tracks[stream.name]] == ["copy", "run"]
    main = tracks["MainThread"]
    assert [x["name"] for x in main[:2]] == ["submit", "run"] and main[2]["cat"] == "kernel"
    assert (
        main[1]["ts"]
        <= main[2]["ts"]
        < main[2]["ts"] + main[2]["dur"]
        <= main[1]["ts"] + main[1]["dur"]
    )


def test_one_profiler_at_a_time_and_a_failed_run_is_still_shown():
    with fs.Profiler() as profiler:
        with pytest.raises(fs.OptionError), fs.Profiler():
            pass
        with pytest.raises(fs.DataError):
            engines.lookup().run([[99]])
    assert profiler.kernels()
