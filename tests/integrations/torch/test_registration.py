import io

import numpy as np
import pytest

import firesteel as fs

pytestmark = pytest.mark.heavy


@pytest.fixture
def register(torch):
    from firesteel.integrations.torch import register

    return register


def test_a_kernel_runs_eagerly_and_is_compiled_into_the_model(torch, register, engines):
    @fs.lang.kernel
    def difference(x, y, out, *, scale):
        for i in range(out.size):
            out[i] = (x[i] - y[i]) * scale

    operator = fs.Operator(
        "Difference",
        domain="com.example",
        attributes={"scale": 2.0},
        rule=lambda x, y: x,
        kernel=difference,
    )
    assert register(operator) is torch.ops.com_example.Difference

    class Model(torch.nn.Linear):
        def forward(self, x):
            return torch.ops.com_example.Difference(super().forward(x), x, scale=3).relu()

    model, x = Model(4, 4), torch.randn(4, 5).t()
    torch.testing.assert_close(torch.ops.com_example.Difference(x, -x), 4 * x)
    expected = (3 * (torch.nn.Linear.forward(model, x) - x)).relu()
    torch.testing.assert_close(model(x), expected)
    engines.clear()
    compiled = torch.compile(model, backend="firesteel", fullgraph=True, dynamic=True)
    torch.testing.assert_close(compiled(x), expected)
    assert len(engines) == 1 and not engines[0].program.host_calls
    file = io.BytesIO()
    torch.export.save(torch.export.export(model, (x,)), file)
    np.testing.assert_allclose(fs.build(file.getvalue()).run(x)["output"], expected, atol=1e-5)


def test_several_results_and_sizes_that_follow_from_a_rule(torch, register):
    operator = fs.Operator(
        "Halves",
        attributes={"signs": (1, 1)},
        rule=lambda x: [(x.dtype, (x.shape[0] // 2,)), (x.dtype, ((x.shape[0] + 1) // 2,))],
        numpy=lambda x, *, signs: (x[1::2] * signs[0], x[::2] * signs[1]),
    )
    with pytest.raises(fs.OptionError, match="outputs=2"):
        register(operator)(torch.ones(3))
    halves = register(operator, outputs=2)
    torch.library.opcheck(halves.default, (torch.ones(5),), test_utils="test_faketensor")
    function = torch.compile(
        lambda x: torch.cat(halves(x, signs=[1, -1])), backend="firesteel", dynamic=True
    )
    assert function(torch.arange(5.0)).tolist() == [1, 3, 0, -2, -4]
    assert function(torch.arange(6.0)).tolist() == [1, 3, 5, 0, -2, -4]


def test_an_operator_stands_in_for_a_custom_operator_of_pytorch(torch):
    schema = "(Tensor x, int by=3) -> Tensor"
    shift = torch.library.custom_op(
        "theirs::shift", lambda x, by=3: x + by, mutates_args=(), schema=schema
    )
    shift.register_fake(lambda x, by=3: torch.empty_like(x))
    model, x = (
        type("Model", (torch.nn.Module,), {"forward": lambda _, x: shift(x)})(),
        torch.ones(2),
    )
    with pytest.raises(fs.UnsupportedError, match="theirs::shift in node 'shift'"):
        fs.read(model, example_inputs=x)
    ours = fs.Operator("shift", domain="theirs", ops=lambda x, *, by: x + by)
    assert fs.build(model, example_inputs=x, operators=[ours]).run(x)["output"].tolist() == [4, 4]
