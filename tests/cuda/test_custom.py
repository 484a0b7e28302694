from importlib import import_module

import numpy as np
import pytest

import firesteel as fs
from tests import graphs
from tests.cuda import engines
from tests.custom import bodies
from tests.custom.bodies import MODEL, check
from tests.graphs import random


@pytest.fixture
def kernels():
    return import_module("tests.cuda.triton_bodies")


def test_a_triton_body_is_held_by_the_engine(gpu, kernels, tmp_path):
    operator = kernels.with_triton(kernel=bodies.with_kernel)
    fs.build(MODEL, operators=[operator], target=["cuda", "host"]).save(tmp_path / "engine")
    for device, kind in ((gpu, "tritonbody"), ("cpu", "kernelbody")):
        engine = fs.load(tmp_path / "engine", device=device)
        assert kind in graphs.kinds(engine)
        for rows in (0, 3, 50):
            check(engine, rows)


def test_a_grid_of_two_axes(gpu, kernels):
    engine = engines.build(graphs.trace(lambda x: kernels.SCALE(x, alpha=-0.5), ("n", "m")))
    for shape in ((3, 40), (1, 1), (0, 4)):
        x = random(*shape)
        graphs.assert_same(engine.run(x)["y0"], x * -0.5 + len(x))


def test_a_triton_body_runs_at_once_on_buffers(gpu, kernels):
    x = random(2, 20)
    result = kernels.SCALE(fs.Buffer.from_array(x, gpu), alpha=2.0)
    graphs.assert_same(result.numpy(), x * 2 + 2)


@pytest.mark.parametrize("kind", ["kernel", "library", "numpy", "ops"])
def test_other_bodies_serve_a_gpu_engine(gpu, kind, tmp_path):
    body = {kind: getattr(bodies, f"with_{kind}", None)}
    if kind == "library":
        body = {"library": bodies.compile_library(tmp_path), "symbol": "power_difference"}
    elif kind == "ops":
        body["kernel"] = bodies.with_kernel
    engine = fs.build(MODEL, operators=[bodies.operator(**body)], target="cuda")
    assert ("kernelbody" in graphs.kinds(engine)) == (kind == "kernel")
    check(engine)


@pytest.mark.heavy
@pytest.mark.parametrize("target", ["cuda:sm_80", "cuda:sm_90"])
def test_triton_bodies_compile_to_cubins(target, kernels):
    operator = kernels.with_triton()
    traced = graphs.trace(lambda x: operator(kernels.SCALE(x, alpha=np.inf), x), ("n", "m"))
    image = engines.build(traced, target).image
    assert sum(bytes(part[:4]) == b"\x7fELF" for part in image.parts(f"{target}/kernels")) == 2


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"count": 1, "BLOCK": 64}, "PowerDifference: .*must give a 'grid'"),
        ({"grid": 1, "BLOCK": 64}, "gives the argument 'count'"),
        ({"grid": 1, "count": 1, "BLOCK": 64, "block": 1}, "gives 'block', which"),
        ({"grid": 1, "count": 1, "BLOCK": 64, "num_warps": 3}, "num_warps"),
        ({"grid": 1, "count": 1, "BLOCK": 63}, "(?s)power_difference.*power of 2"),
    ],
)
def test_mistakes_in_a_launch_are_named(settings, message, kernels):
    operator = kernels.with_triton(launch=lambda x, y: settings)
    with pytest.raises(fs.KernelError, match=message):
        fs.build(MODEL, operators=[operator], target="cuda:sm_90")


@pytest.mark.heavy
def test_a_cpu_cannot_run_a_triton_body(kernels):
    with pytest.raises(fs.TargetError, match=r"node 'power'.*only body is a Triton kernel"):
        fs.build(MODEL, operators=[kernels.with_triton()])


def test_the_gpu_step_of_the_matrix_product_example(gpu, capsys):
    example = import_module("examples.matmul_steps")
    a, b = random(256, 256), random(256, 128)
    example.time_on_gpu(example.Table(a, b), a, b)
    assert 1e-5 < float(capsys.readouterr().out.split()[-1]) < 6e-4
