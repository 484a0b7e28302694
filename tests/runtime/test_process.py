"""What only a process of its own can show: imports, forks, signals, exits and memory."""

import signal

import pytest

from tests.engines import calling, counter, lookup, mlp, python


def test_running_and_refitting_import_no_compiler(tmp_path):
    script = """
        engine = fs.load("mlp")
        engine.refit({"b": engine.weights["b"] + 1})
        fs.Batcher(engine).run(x), engine.submit(x).result(), fs.devices()
        print(*sys.modules)
    """
    modules = python(tmp_path, script, mlp=mlp(refittable=True)).split()
    assert not {"onnx", "onnx_ir", "sympy", "google.protobuf", "asyncio"} & set(modules)
    ours = {name.split(".")[1] for name in modules if name.startswith("firesteel.")}
    assert ours == {"arguments", "dtypes", "errors", "extras", "format", "runtime"}


def test_a_fork_while_other_threads_run_load_and_queue(tmp_path):
    script = """
        engine, stream = fs.load("mlp", threads=3, memory_limit=10**8), fs.Stream()
        batcher = fs.Batcher(engine, max_batch=64)
        expected, stop = engine.run(x)["y"].tobytes(), threading.Event()

        def churn():
            while not stop.is_set():
                fs.load("mlp", threads=3).run(x), batcher.run(x)

        thread = threading.Thread(target=churn)
        thread.start()
        endless = fs.load("counter").submit({"trips": 2**39, "x": np.zeros(9)}, stream=stream)
        for _ in range(5):
            if (child := os.fork()) == 0:
                signal.alarm(60)
                results = engine.run(x), engine.submit(x, stream=stream).result(), batcher.run(x)
                results += (fs.load("mlp").run(x),)
                is_right = {y["y"].tobytes() for y in results} == {expected}
                has_workers = len(os.listdir("/proc/self/task")) >= 4
                os._exit(0 if is_right and has_workers and endless.cancelled() else 1)
            print(os.waitpid(child, 0)[1], end="")
        stop.set(), thread.join()
        assert endless.cancel() and engine.run(x)["y"].tobytes() == expected
    """
    assert python(tmp_path, script, mlp=mlp(), counter=counter()) == "00000"


def test_a_pickle_into_a_spawned_worker(tmp_path):
    script = """
        import multiprocessing
        if __name__ == "__main__":
            engine = fs.load("mlp")
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.apply(engine.run, [x])["y"].tobytes() == engine.run(x)["y"].tobytes())
    """
    assert python(tmp_path, script, mlp=mlp()) == "True\n"


def test_an_exit_finishes_queued_work_and_survives_a_daemon_in_mid_run(tmp_path):
    script = """
        engine, stream = fs.load("mlp", threads=2), fs.Stream()
        expected = engine.run(x)["y"].tobytes()
        endless = {"trips": 2**39, "x": np.zeros(100_000)}
        threading.Thread(target=fs.load("counter").run, args=[endless], daemon=True).start()
        fs.load("counter").submit({"trips": 300_000, "x": np.zeros(9)}, stream=stream)
        futures = [engine.submit(x, stream=stream) for _ in range(20)]
        futures.append(fs.Batcher(engine, max_batch=65, timeout=0.2).submit(x))
        for future in futures:
            future.add_done_callback(
                lambda done: os.write(1, b"%d" % (done.result()["y"].tobytes() == expected))
            )
    """
    assert python(tmp_path, script, mlp=mlp(), counter=counter()) == "1" * 21


def test_ctrl_c_stops_a_long_run_and_the_engine_goes_on(tmp_path):
    script = """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        counter = fs.load("counter", threads=2)
        for long in (
            lambda: counter.run({"trips": 2**39, "x": np.zeros(3)}),
            lambda: counter.run({"trips": 2**39, "x": np.zeros(100_000)}),
            lambda: counter.run({"trips": 2**39, "x": np.zeros(0)}),
        ):
            threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
            try:
                long()
            except KeyboardInterrupt:
                print(counter.run({"trips": 5, "x": [1]})["y"], end="")

        # A handler that raises nothing lets the run go on.
        ticks = []
        signal.signal(signal.SIGALRM, lambda *_: ticks.append(1))
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
        print(counter.run({"trips": 3_000_000, "x": [0]})["y"], len(ticks) > 1)
        signal.setitimer(signal.ITIMER_REAL, 0)
    """
    assert python(tmp_path, script, counter=counter()) == "[6.][6.][6.][3000000.] True\n"


def test_ctrl_c_ends_a_program_that_has_endless_work_queued(tmp_path):
    script = """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.excepthook = lambda *_: None
        counter, stream = fs.load("counter"), fs.Stream()
        futures = [counter.submit({"trips": 2**39, "x": [0]}, stream=stream) for _ in range(3)]
        fs.Batcher(counter).submit({"trips": 2**39, "x": [0]})
        threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
        futures[-1].result()
    """
    assert python(tmp_path, script, -signal.SIGINT, counter=counter()) == ""


def test_a_signal_at_any_moment_around_a_python_operator_is_never_lost(tmp_path):
    script = """
        class Alarm(BaseException):
            pass

        def ring(*_):
            raise Alarm

        engine = fs.load("calling", operators={"hook": lambda x: [x]})
        signal.signal(signal.SIGALRM, ring)
        x = np.ones(3, np.float32)
        engine.run(x)
        for n in range(300):
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-6 * (n + 1))
                for _ in range(100_000):
                    assert engine.run(x)["y"].tolist() == [2, 2, 2]
                print("never rang")
            except Alarm:
                pass
    """
    assert python(tmp_path, script, calling=calling()) == ""


@pytest.mark.parametrize("limit", [None, 10**9])
def test_a_signal_at_any_moment_of_a_submit_leaves_its_stream_working(tmp_path, limit):
    script = f"""
        def ring(*_):
            rings.append(1)
            raise KeyboardInterrupt

        engine, stream, rings = fs.load("mlp", memory_limit={limit}), fs.Stream(), []
        engine.submit(x[:1], stream=stream).result()
        signal.signal(signal.SIGALRM, ring)
        sys.unraisablehook = lambda _: None  # Python drops a signal that lands in a finalizer.
        for n in range(1000):
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-6 * (n % 300 + 1))
                while len(rings) == n:
                    engine.submit(x[:1], stream=stream).result()
            except KeyboardInterrupt:
                stream.synchronize(30)
        assert engine._budget is None or all(owner.done() for owner in engine._budget._asked)
    """
    assert python(tmp_path, script, mlp=mlp()) == ""


def test_code_links_where_the_only_free_pages_are_gigabytes_apart(tmp_path):
    script = """
        import ctypes, mmap
        import llvmlite.binding

        libc = ctypes.CDLL(None)
        libc.mmap.restype = ctypes.c_void_p

        def reserve(size):
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
            return libc.mmap(None, ctypes.c_size_t(size), 0, flags, -1, 0)

        expected = fs.load("mlp").run(x)["y"].tobytes()
        ranges = [reserve(4 << 30) for _ in range(40)]
        while reserve(mmap.PAGESIZE) > min(ranges):  # Fill every hole above them.
            pass
        for start in ranges:
            libc.munmap(ctypes.c_void_p(start + 2 * mmap.PAGESIZE), mmap.PAGESIZE)
        print(fs.load("mlp").run(x)["y"].tobytes() == expected, fs.load("lookup").run([[1]])["y"])
    """
    assert python(tmp_path, script, mlp=mlp(), lookup=lookup()) == "True [2.]\n"


def test_an_idle_engine_sleeps(tmp_path):
    script = """
        engine = fs.load("mlp", threads=4)
        engine.run(x), engine.submit(x).result(), fs.Batcher(engine).run(x)
        time.sleep(0.3)
        before = time.process_time()
        time.sleep(1)
        print(time.process_time() - before)
    """
    assert float(python(tmp_path, script, mlp=mlp())) < 0.01


@pytest.mark.parametrize(
    ("runs", "loads"), [(10_000, 100), pytest.param(100_000, 1000, marks=pytest.mark.heavy)]
)
def test_memory_and_descriptors_stay_flat(tmp_path, runs, loads):
    script = f"""
        import gc
        gc.disable()  # What a run or an engine holds must go when it does.

        def held():
            resident = int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE")
            counts = [len(os.listdir("/proc/self/" + kind)) for kind in ("fd", "task")]
            return np.array([resident, *counts])

        def work(runs, loads):
            for n in range(runs):
                lookup.run(np.arange(n % 997) % 10), mlp.run(x[: n % 7])
                n % 10 or mlp.submit(x[:1], stream=stream).result()
            for _ in range(loads):
                fs.load("mlp").run(x)

        lookup, mlp, stream = fs.load("lookup"), fs.load("mlp"), fs.Stream()
        [tuple(range(n)) for n in range(21) for _ in range(2000)]  # Fill Python's free lists.
        work(1000, 20)
        before = held()
        work({runs}, {loads})
        print(*held() - before)
    """
    resident, files, threads = map(
        int, python(tmp_path, script, mlp=mlp(), lookup=lookup()).split()
    )
    assert (files, threads) == (0, 0) and resident < 500_000
