import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

import firesteel as fs
from firesteel.runtime import cores
from tests import engines
from tests.engines import PATIENCE, mlp, rows, same

CORES = os.sched_getaffinity(0)
FIRST, LAST = min(CORES), max(CORES)


def test_the_cpu_comes_first_with_its_memory_and_load():
    cpu = fs.devices()[0]
    usage = cpu.usage()
    assert cpu == fs.Device() and set(cpu.cores) == CORES and cores.text(CORES) in cpu.description
    assert 0 < usage.free_bytes <= usage.total_bytes and 0 <= (usage.load or 0) <= 1


def test_names():
    assert cores.text(cores.parse("8,0-2,3,5")) == "0-3,5,8"
    device = fs.Device(cores=[FIRST, FIRST])
    assert device == fs.Device(f"cpu:{FIRST}") == pickle.loads(pickle.dumps(device))
    for name in ("gpu", "cpu:", "cpu:a", "cpu:9999", "cpu:0-99999999999", "cpu:-1", 0):
        with pytest.raises(fs.DeviceError):
            fs.load(mlp(), device=name)
    with pytest.raises(fs.DeviceError):
        fs.Device(cores=[])


def test_a_block_or_a_thread_binds_a_device():
    outer, inner = fs.Device(cores=[FIRST]), fs.Device(cores=[LAST])
    with outer:
        with inner:
            assert os.sched_getaffinity(0) == {LAST} and fs.Buffer(1, "int8").device == inner
        engine = fs.load(mlp())
        assert os.sched_getaffinity(0) == {FIRST} and fs.load(mlp(), device=inner).device == inner
    assert os.sched_getaffinity(0) == CORES and fs.load(mlp()).device == fs.Device()
    assert (engine.device, engine.threads) == (outer, 1)
    with ThreadPoolExecutor(1, initializer=inner.bind) as thread:
        assert thread.submit(lambda: fs.load(mlp()).device).result() == inner
    assert fs.load(mlp()).device == fs.Device()


def test_a_run_stays_on_its_device_and_its_caller_comes_back():
    seen = []
    hook = {"hook": lambda x: [seen.append(os.sched_getaffinity(0)) or x]}
    pinned = fs.load(engines.calling(), device=f"cpu:{LAST}", operators=hook)
    free = fs.load(engines.calling(), operators=hook)
    pinned.run([[1]]), pinned.submit([[1]]).result(PATIENCE)
    assert os.sched_getaffinity(0) == CORES
    with fs.Device(cores=[FIRST]):
        pinned.run([[1]]), free.submit([[1]]).result(PATIENCE)
        assert os.sched_getaffinity(0) == {FIRST}
    assert seen == [{LAST}, {LAST}, {LAST}, CORES]
    on_one = fs.load(mlp(), device=f"cpu:{LAST}", threads=2)
    same(on_one.run(rows(99))["y"], mlp().run(rows(99))["y"])


@pytest.mark.skipif(FIRST == LAST, reason="it needs two cores")
def test_engines_share_their_devices_pool_whose_workers_stay_on_its_cores(tmp_path):
    script = f"""
        known = set(os.listdir("/proc/self/task"))
        for device in ("cpu:{FIRST}", "cpu:{FIRST}", "cpu:{LAST}", "cpu"):
            with fs.Device("cpu:{FIRST}"):
                fs.load("mlp", device=device, threads=3).run(x)
            new = set(os.listdir("/proc/self/task")) - known
            print([sorted(os.sched_getaffinity(int(thread))) for thread in new])
            known |= new
    """
    expected = [[[FIRST]] * 2, [], [[LAST]] * 2, [sorted(CORES)] * 2]
    assert engines.python(tmp_path, script, mlp=mlp()).splitlines() == list(map(str, expected))


def test_threads_follow_a_containers_quota(monkeypatch):
    monkeypatch.setattr(cores, "quota", lambda: 1)
    assert fs.load(mlp()).threads == 1
