import pytest

import firesteel as fs
from tests.quantize import networks
from tests.quantize.networks import chain, rows


@pytest.mark.parametrize(
    ("precision", "layers", "expected"),
    [
        ("int16", {"second": "fp32"}, "int16 float32 int16"),
        ("model", {"*d": "bf16"}, "float32 bfloat16 bfloat16"),
        ("fp16", {"Gemm": "int16", "first": "bf16"}, "bfloat16 float16 int16"),
        ("int16", {"third": "fp16", "*ir*": "bf16", "MatMul": "fp32"}, "bfloat16 float32 float16"),
        ("fp16", {"*": "int16", "s*": "fp32"}, "int16 float32 int16"),
    ],
)
def test_the_most_specific_rule_wins(precision, layers, expected):
    graph = networks.quantized(chain(), precision, layers=layers)
    assert list(networks.operands(graph).values()) == expected.split()


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ({"secnod": "fp32"}, "no layer has the name.* 'secnod'. The nearest are 'second'"),
        ({"Conv": "fp32"}, "no layer has"),
        ({"": "fp32"}, "no layer has"),
        ({"rectify": "int16"}, "'rectify' cannot be int16"),
        ({"first": "int4"}, "no precision 'int4' for 'first'"),
        ({"first": "int8"}, "int8 needs calibration"),
        (["first"], "layers must be a file, or a dict"),
    ],
)
def test_bad_rules(layers, message):
    with pytest.raises(fs.OptionError, match=message):
        fs.build(chain(), layers=layers)


def test_reports_find_the_layer_at_fault():
    calibration = fs.Calibrator(rows(), smoothing=0)
    samples = [{"x": 1.5 * sample["x"]} for sample in rows(2)]
    first, second, third = fs.compare_layers(
        chain(), samples, precision="int8", calibration=calibration
    )
    assert (second.name, second.precision, third.operator) == ("second", "int8", "Gemm")
    assert second.own_error > 5 * max(first.own_error, third.own_error)
    assert third.total_error > 5 * third.own_error
    assert first.own_error == pytest.approx(first.total_error)
    assert 0 < first.clipped < 0.05 and first.low < first.mean < first.high


@pytest.mark.heavy
def test_reports_count_an_overflow():
    samples = [{"x": 200 * sample["x"]} for sample in rows(1)]
    first, second, third = fs.compare_layers(chain(), samples, precision="all-fp16")
    # A sum is float32, and overflows where the next product reads it.
    assert first.high > 65504 and first.infinities == first.nans == 0 and first.clipped is None
    assert second.infinities > 0 and second.own_error == float("inf")
    assert third.nans > 0 and third.own_error < 1e-3 and third.total_error == float("inf")


@pytest.mark.heavy
def test_tuning_raises_only_the_layer_at_fault(tmp_path):
    building = {"precision": "int8", "calibration": fs.Calibrator(rows(), smoothing=0)}
    found = fs.tune(chain(), rows(), budget=0.05, **building)
    assert found.raised == ["second"] and found.error < 0.05 < found.error_before
    found.save(tmp_path / "layers.json")
    engine = fs.build(chain(), layers=tmp_path / "layers.json", **building)
    assert networks.error(engine, chain(), rows(1)[0]) < 0.05


@pytest.mark.heavy
@pytest.mark.parametrize(("budget", "raised"), [(1, []), (1e-7, ["first", "second", "third"])])
def test_tuning_at_its_extremes(budget, raised):
    data = iter(rows())
    assert (
        fs.tune(chain(), data, budget=budget, precision="int8", calibration=data).raised == raised
    )


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["MatMul", "*"])
def test_tuning_raises_no_layer_that_a_name_happens_to_match(name):
    model, building = chain(), {"calibration": fs.Calibrator(rows(), smoothing=0)}
    model.graph.node[1].name = name
    found = fs.tune(model, rows(), budget=0.05, precision="int8", **building)
    graph = networks.quantized(model, "int8", layers=found.layers, **building)
    assert networks.operands(graph) == {"first": "uint8", name: "float32", "third": "uint8"}
