"""Whole networks, in each precision."""

import pytest

import firesteel as fs
from tests import graphs
from tests.quantize import networks


@pytest.mark.parametrize("precision", networks.ERRORS)
@pytest.mark.parametrize("name", networks.CASES)
@pytest.mark.parametrize("target", ["cuda", "cuda:sm_80"])
def test_one_engine_serves_every_batch(gpu, is_real, target, name, precision):
    make, inputs = networks.CASES[name]
    engine = fs.build(make(), target=target, precision=precision)
    least, most = networks.ERRORS[precision]
    for batch in [2, *[1, 7, 64, 300, 300] * is_real]:
        assert least < networks.error(engine, make(), inputs(batch)) < most


@pytest.mark.parametrize("refittable", [False, True])
def test_queries_keys_and_values_are_one_launch(gpu, refittable):
    model = networks.transformer()
    engine = fs.build(model, target="cuda", precision="fp16", refittable=refittable)
    assert graphs.kinds(engine).count("tiledmatmul") == 4
    assert networks.error(engine, model, networks.transformer_inputs(2, 5)) < 2e-3
