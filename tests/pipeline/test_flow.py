import functools
import gc
import itertools
import json
import threading
import time
from random import Random

import numpy as np
import pytest

import firesteel as fs
from firesteel import pipeline
from firesteel.pipeline.pool import Pool
from tests import graphs, pictures


def values(flow):
    return [item.value for item in flow]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def workers():
    return [t for t in threading.enumerate() if t.name.startswith("firesteel pipeline")]


@pytest.fixture(autouse=True)
def no_thread_outlives_its_run():
    yield
    assert workers() == []


def test_order_holds_when_the_first_item_finishes_last():
    finished = []

    def work(n):
        wait_until(lambda: n or len(finished) >= 3)
        finished.append(n)
        return -n

    results = list(pipeline.items(range(50)).map(work, workers=3))
    assert [(x.name, x.value) for x in results] == [(str(n), -n) for n in range(50)]
    assert finished[0] != 0


def test_a_fast_source_is_held_back():
    source = itertools.count()
    with pipeline.items(source).map(abs).start(queue=2) as run:
        assert next(run).value == 0
        wait_until(lambda: all(stage.blocked > 0.5 for stage in run.report().stages[:2]))
    assert next(source) <= 1 + 2 + 2 + 1  # One came out, each queue has two, and one waits.


def test_batches_fill_and_the_last_is_flushed():
    assert values(pipeline.items(range(7)).batch(3, None)) == [[0, 1, 2], [3, 4, 5], [6]]
    assert values(pipeline.items([]).batch(3)) == []


def test_a_timeout_sends_a_partial_batch():
    answered = threading.Event()

    def camera():
        yield 0
        assert answered.wait(60)
        yield 1

    with pipeline.items(camera()).batch(8, 0.01).start() as run:
        assert next(run).value == [0]
        answered.set()
        assert values(run) == [[1]]


def test_a_batch_goes_on_filling_while_the_one_before_it_waits():
    def camera():
        yield 0
        wait_until(lambda: runs and runs[0].report().stages[1].items == 1)
        for n in (1, 2, 3):
            time.sleep(0.01)
            yield n

    runs = []
    runs.append(pipeline.items(camera()).batch(3, 0).start())
    wait_until(lambda: runs[0].report().stages[1].items == 2)
    assert values(runs[0]) == [[0], [1, 2, 3]]


@pytest.mark.parametrize("queue", [1, 4])
def test_branches_join_around_parts_and_batches_larger_than_any_queue(queue):
    counts = [0, 3, 1, 0, 0, 25, 2, *[0] * 70, 4, 1]
    source = pipeline.items(counts)
    doubled = source.split(range).batch(16, None).map(lambda xs: [2 * x for x in xs], workers=2)
    kept = source.filter(lambda n: n != 1).batch(5, None).unbatch()
    run = pipeline.join(source, doubled.unbatch().gather(), kept).start(queue=queue)
    assert values(run) == [(n, list(range(0, 2 * n, 2)), n) for n in counts if n != 1]


def test_parts_nest_and_are_named():
    parts = pipeline.items([[[1, 2], []], [], [[3]]]).split().split()
    assert [x.name for x in parts] == ["0#0#0", "0#0#1", "2#0#0"]
    pairs = pipeline.join(parts, parts.map(str).filter(lambda x: x != "2"))
    assert values(pairs.gather().gather()) == [[[(1, "1")], []], [], [[(3, "3")]]]


def test_several_ends_share_their_stages_and_show_progress():
    calls, left, right, heard = [], [], [], []
    shared = pipeline.items(range(20)).map(lambda n: calls.append(n) or n)
    ends = shared.map(left.append), shared.batch(6, None).map(right.extend)
    pipeline.run(*ends, progress=lambda *counts: heard.append(counts))
    assert calls == left == right == list(range(20))
    assert heard[-1] == (40, 40) and heard == sorted(heard)


def test_an_error_comes_after_the_items_before_it():
    source, results = pipeline.items(itertools.count()), []
    failing = source.map(lambda n: 1 / (5 - n), workers=3, name="divide").batch(4, None).unbatch()
    with pytest.raises(ZeroDivisionError) as caught:
        results.extend(
            item.value[0] for item in pipeline.join(source.batch(9, None).unbatch(), failing)
        )
    assert results == [0, 1, 2, 3, 4]
    assert caught.value.__notes__ == ["The pipeline's stage 'divide' was working on '5'."]


def test_a_stray_stop_iteration_does_not_pass_for_the_end():
    with pytest.raises(RuntimeError, match="StopIteration"):
        values(pipeline.items([[1], [], [2]]).map(lambda x: next(iter(x))))


def test_a_source_may_fail():
    with pytest.raises(KeyError):
        values(pipeline.items({0: 0}[n] for n in range(2)).map(abs))


def test_skipped_items_are_reported_by_name(caplog):
    with pipeline.items(["1", "x", "3"]).map(int, errors="skip").start() as run:
        assert values(run) == [1, 3]
    (failure,) = run.report().failures
    assert (failure.name, failure.stage) == ("1", "int")
    assert str(failure) in caplog.text and str(failure) in str(run.report())


def test_leaving_a_loop_stops_the_stages():
    endless = pipeline.items(itertools.count()).split(itertools.count).map(abs, workers=2).batch(2)
    for _ in endless:
        assert workers()
        break
    gc.collect()
    assert workers() == []
    with pytest.raises(KeyboardInterrupt), endless.start() as run:
        raise KeyboardInterrupt
    assert values(run) == []


def test_the_report_names_the_bottleneck():
    def slow(_):
        wait_until(lambda: runs and runs[0].report().stages[2].busy > 0.8)

    runs = []
    runs.append(pipeline.items(range(30)).map(abs).map(slow).map(str).start())
    assert len(values(runs[0])) == 30
    report = runs[0].report()
    assert [(x.name, x.items) for x in report.stages] == [
        (name, 30) for name in ("items", "abs", "slow", "str", "your loop")
    ]
    assert report.bottleneck == "slow" and "The bottleneck is 'slow'" in str(report)


def test_regions_of_several_frames_share_a_run(monkeypatch):
    engine, frames = pictures.engine(), [pictures.picture("nv12", 40, 50 + n) for n in range(3)]
    boxes = [[(0, 0, 9, 9), (5, 3, 40, 30)], [], [(1, 1, 2, 2)]]
    expected = [
        [engine.run(x.crop(box))["y"] for box in own] for x, own in zip(frames, boxes, strict=True)
    ]
    sizes, run = [], fs.Engine.run
    monkeypatch.setattr(fs.Engine, "run", lambda e, x: sizes.append(len(x[0])) or run(e, x))
    regions = pipeline.items(zip(frames, boxes, strict=True)).crop()
    answers = (
        regions.batch(8, None).infer(engine, workers=2).unbatch().map(lambda x: x["y"]).gather()
    )
    np.testing.assert_equal(values(answers), expected)
    assert sizes == [3]


@pytest.mark.parametrize("rows", ["n", 2])
def test_tensors_are_batched_within_the_engines_limits(rows):
    engine = graphs.build(graphs.trace(lambda x: -x, (rows, "length")))
    given = [graphs.random(n, length) for n, length in [(1, 3), (3, 3), (1, 4), (1, 3)]]
    answers = values(pipeline.items(given).batch(3, None).infer(engine).unbatch())
    np.testing.assert_equal(answers, [{"y0": -x} for x in given])


def test_workers_follow_a_refit():
    network = fs.Network()
    x = network.input("x", "float32", (2,))
    network.output("y", x * network.constant(np.float32([1, 2]), name="w"))
    engine = fs.build(network, refittable=True)
    flow = pipeline.items([np.float32([1, 1])]).infer(engine, threads=engine.threads + 1)
    engine.refit({"w": np.float32([3, 4])})
    np.testing.assert_equal(values(flow), [{"y": [3, 4]}])


def test_the_resize_stage():
    x = pictures.noise(50, 60, 3)
    (small,) = values(pipeline.items([x]).resize(pictures.SIZE))
    np.testing.assert_array_equal(
        small.array(), pictures.engine().run(x)["y"][0].transpose(1, 2, 0)
    )
    (swapped,) = values(pipeline.items([x]).resize(pictures.SIZE, format="bgr"))
    np.testing.assert_array_equal(swapped.array(), small.array()[..., ::-1])


def test_a_pool_reuses_aligned_memory_only_after_its_last_view_is_gone():
    pool = Pool()
    view = pool.take([100, 100])[50:]
    address = view.ctypes.data - 5000
    other = pool.take([100, 100])
    assert address % 64 == 0 and other.ctypes.data != address
    del view
    assert pool.take([9000]).ctypes.data == address


def test_files_are_listed_read_and_written(tmp_path):
    for name in ("b.JPG", "a.png", "a.jpg", "sub/a.png", ".hidden.png", ".git/x.png", "notes.txt"):
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_text(name)
    (tmp_path / "in/gone.png").symlink_to("nowhere")
    data = pipeline.files(tmp_path / "in").read().map(bytes)
    sizes = data.map(lambda x: {"size": np.float32([len(x), np.nan])})
    report = pipeline.run(
        data.write(tmp_path / "out", ".txt"), sizes.write_lines(tmp_path / "lines")
    )
    names = ["a.jpg", "a.png", "b.JPG", "sub/a.png"]
    assert [(tmp_path / f"out/{name}.txt").read_text() for name in names] == names
    assert list(map(json.loads, (tmp_path / "lines").read_text().splitlines())) == [
        {"name": str(tmp_path / "in" / name), "value": {"size": [len(name), None]}}
        for name in names
    ]
    assert [x.name for x in report.failures] == [str(tmp_path / "in/gone.png")]
    with pytest.raises(fs.FileError, match="is the file that was read"):
        data.write(tmp_path / "in").run()


def test_linked_folders_are_listed_once(tmp_path):
    for name in ("set/a/1.png", "far/2.png", "far/in/3.png", "outside.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    links = {"set/b": "far/in", "set/c": "far", "set/d": "set/a", "far/back": "set", "set/up": "."}
    for name, target in links.items():
        (tmp_path / name).symlink_to(tmp_path / target)
    names = [item.short_name for item in pipeline.files(tmp_path / "set")]
    assert names == ["a/1.png", "b/3.png", "c/2.png"]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda flow: pipeline.join(flow, flow.batch(2)), "must `unbatch`"),
        (lambda flow: pipeline.join(flow, pipeline.items([])), "branches of one flow"),
        (lambda flow: flow.split().batch(2).gather(), "follows a `split`"),
        (lambda flow: flow.batch(2).read(), "Put `unbatch` before it"),
        (lambda flow: flow.batch(0), "size must be"),
        (lambda flow: flow.batch(2, float("nan")), "timeout is"),
        (lambda flow: flow.map(abs, workers=0), "workers must be"),
        (lambda flow: flow.map(3), "takes a function"),
        (lambda flow: flow.infer("model.engine"), "takes an Engine"),
        (lambda flow: flow.batch(2).map(lambda xs: xs[:1]).unbatch().run(), "needs 2 values"),
        (lambda flow: flow.resize(8, mean=0.5), "has no 'mean'"),
        (lambda flow: pipeline.items("photos"), "use `files`"),
        (lambda flow: pipeline.files([1]), "a list of paths"),
        (lambda flow: pipeline.files(["a\0"]).read(errors="raise").run(), "null character"),
        (lambda flow: pipeline.files("no such folder"), "no file or folder"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(fs.Error, match=message):
        mistake(pipeline.items([1, 2]))


def random_stages(random, flow, depth):
    """A longer flow of numbers, and what it makes of one: None if it drops it."""
    meaning = [lambda n: n]
    for _ in range(random.randint(1, 3)):
        kinds = ["map", "filter", "fail", "batch", *(["split", "join"] if depth else [])]
        kind, k = random.choice(kinds), random.randint(1, 5)
        if kind == "map":
            flow = flow.map(step := lambda n, k=k: 3 * n + k, workers=k)
        elif kind == "filter":
            flow = flow.filter(lambda n, k=k: n % (k + 1))
            step = lambda n, k=k: n if n % (k + 1) else None  # noqa: E731
        elif kind == "fail":
            flow = flow.map(lambda n: n + 0 // (n % 7), workers=k, errors="skip")
            step = lambda n: n if n % 7 else None  # noqa: E731
        elif kind == "batch":
            flow, step = flow.batch(3 * k, random.choice([None, 0])).unbatch(), abs
        elif kind == "split":
            parts, inner = random_stages(random, flow.split(lambda n: range(n % 4)), depth - 1)
            flow = parts.gather().map(sum)
            step = lambda n, inner=inner: sum(inner(x) or 0 for x in range(n % 4))  # noqa: E731
        else:
            flows, sides = zip(*(random_stages(random, flow, depth - 1) for _ in "ab"), strict=True)
            flow = pipeline.join(flow, *flows).map(sum)

            def step(n, sides=sides):
                found = [n, *(side(n) for side in sides)]
                return None if None in found else sum(found)

        meaning.append(step)
    return flow, lambda n: functools.reduce(lambda x, f: None if x is None else f(x), meaning, n)


@pytest.mark.parametrize("seed", range(20))
def test_random_pipelines_agree_with_a_plain_loop(seed):
    random = Random(seed)
    flow, meaning = random_stages(random, pipeline.items(range(40)), 3)
    expected = [n for n in map(meaning, range(40)) if n is not None]
    assert values(flow.start(queue=1)) == expected
    with flow.start(queue=2) as run:
        assert values(itertools.islice(run, 3)) == expected[:3]
