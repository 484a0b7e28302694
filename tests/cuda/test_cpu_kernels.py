"""Mixed placement: what has no GPU kernel runs as compiled CPU code."""

import json
from unittest import mock

import numpy as np
import onnx
import pytest

import firesteel as fs
from firesteel import lang, ops
from firesteel.backends.cuda import variants
from firesteel.cli import main
from firesteel.graph import emit
from firesteel.graph.serial import Scan
from tests import graphs, onnx_models
from tests.cuda import engines
from tests.custom import bodies
from tests.graphs import random

X, Y, TABLE = random(7, 5), random(7, 5, seed=1), random(9, 4)


@lang.kernel
def _take_rows(table, rows, taken):
    for i in lang.parallel(rows.size):
        for j in range(4):
            taken[i, j] = table[rows[i], j]


TAKE = fs.Operator(
    "Take",
    domain="local",
    rule=lambda table, rows: [(table.dtype, (*rows.shape, 4))],
    kernel=_take_rows,
    check_bounds=True,
)
LOOKUP = onnx_models.parse(
    """lookup (int64[n] i) => (y) {
        rows = Abs(i)  [take] taken = local.Take(table, rows)  y = Neg(taken)
    }""",
    table=TABLE,
)


def with_body(kind, folder):
    if kind == "kernel":
        return bodies.operator(kernel=bodies.with_kernel)
    return bodies.operator(library=bodies.compile_library(folder), symbol="power_difference")


@pytest.mark.parametrize("kind", ["kernel", "library"])
def test_a_custom_operator_runs_between_gpu_kernels(gpu, kind, tmp_path):
    operators = [with_body(kind, tmp_path)]
    fs.build(bodies.MODEL, target="cuda", operators=operators).save(tmp_path / "mixed.engine")
    engine = fs.load(tmp_path / "mixed.engine", operators=operators * (kind == "library"))
    assert [x.is_on_cpu for x in engine.program.launches] == [False, True, False]
    assert not engine.program.host_calls
    stream = fs.Stream()
    for n in (7, 7, 0, 2):
        x, y = X[:n], fs.Buffer.from_array(Y[:n], gpu)
        for outputs in (engine.run([x, y]), engine.submit([x, y], stream=stream).result()):
            for name, wanted in bodies.expected(x, Y[:n]).items():
                graphs.assert_same(outputs[name], np.asarray(wanted))
    assert min(engine.time_launches([X, Y])) > 0


def test_weights_stay_on_the_host_and_failures_are_reported(gpu):
    engine = fs.load(fs.build(LOOKUP, target="cuda", operators=[TAKE], refittable=True))
    with mock.patch.object(gpu.gpu, "copy", wraps=gpu.gpu.copy) as copy:
        graphs.assert_same(engine.run(np.array([1, -8]))["y"], -TABLE[[1, 8]])
    assert [call.args[2] for call in copy.call_args_list] == [16, 16, 32, 32]
    with pytest.raises(fs.KernelError, match="a load reaches element"):
        engine.run(np.array([9]))
    engine.refit({"table": TABLE * 2})
    graphs.assert_same(engine.run(np.array([3]))["y"], -2 * TABLE[[3]])


def test_a_cpu_kernel_that_writes_part_of_a_buffer(gpu):
    def function(x):
        return ops.concat([ops.sin(x), emit(Scan("add"), x) * 2, emit(Scan("max"), x)], 0)

    with mock.patch.dict(variants._UNTILED):
        del variants._UNTILED[Scan]
        engine = engines.check(function, X, free=True)
    assert sum(x.is_on_cpu for x in engine.program.launches) == 2


def test_the_option_refuses_all_but_some_types(gpu):
    def build(allowed):
        return fs.build(LOOKUP, target="cuda", operators=[TAKE], options={"cpu_operators": allowed})

    for allowed in (False, ["Other"]):
        with pytest.raises(fs.HostOperatorError, match=r"cpu_operators refuses: .*take"):
            build(allowed)
    with pytest.raises(fs.OptionError, match="list of types"):
        build("Take")
    assert build(["Take"]).device == gpu


def test_the_command_line_lists_and_refuses_them(gpu, tmp_path, capsys):
    model, engine, source = (str(tmp_path / name) for name in ("m.onnx", "m.engine", "own.py"))
    onnx.save(LOOKUP, model)
    (tmp_path / "own.py").write_text("from tests.cuda.test_cpu_kernels import TAKE")

    def run(*arguments):
        with pytest.raises(SystemExit) as exit:
            raise SystemExit(main(list(arguments)))
        return exit.value.code or 0, "".join(capsys.readouterr())

    build = "build", model, "-o", engine, "--target", "cuda", "--operators", source
    status, text = run(*build, "--no-cpu-operators")
    assert status and "no GPU kernel" in text
    for status, text in (run(*build, "--allow-cpu-operator", "Take"), run("inspect", engine)):
        assert (
            not status
            and "On the CPU, as they have no GPU kernel" in text
            and "take (Take)" in text
        )
    assert json.loads(run("inspect", engine, "--json")[1])["cpu_operators"] == ["take (Take)"]
