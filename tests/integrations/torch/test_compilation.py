import copy

import pytest

import firesteel as fs

pytestmark = pytest.mark.heavy


def agree(torch, function, *calls, **keywords):
    """Equal results, strides and changes to the arguments, for each tuple of arguments."""
    compiled = torch.compile(function, backend="firesteel", **keywords)
    for arguments in calls:
        own = copy.deepcopy(arguments)
        torch.testing.assert_close(compiled(*own), function(*arguments), check_stride=True)
        torch.testing.assert_close(own, arguments)
    return compiled


def test_a_resnet_and_a_bert_from_transformers(torch, engines):
    import transformers

    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
    resnet = transformers.ResNetForImageClassification(config).eval()
    agree(torch, resnet, (torch.randn(1, 3, 32, 32),))
    config = transformers.BertConfig(hidden_size=48, num_hidden_layers=1, intermediate_size=64)
    bert = transformers.BertModel(config).eval()
    calls = [(torch.randint(100, shape), torch.rand(shape) < 0.8) for shape in [(2, 9), (3, 17)]]
    agree(torch, bert, *calls, dynamic=True)
    assert len(engines) == 2


def test_one_engine_serves_all_sizes_and_numbers(torch, engines):
    def function(x, count, scale):
        return x.reshape(x.shape[0] * 2, -1).repeat(count, 1) * scale, x.shape[0] + count

    calls = [(torch.randn(n, 2 * m), m, n / 4) for n, m in [(3, 5), (7, 2), (4, 9)]]
    agree(torch, function, *calls, dynamic=True)
    assert len(engines) == 1


def test_graph_breaks(torch, engines):
    def function(x):
        y = x.t().sin()
        return y.t().view(-1) + 1 if y.sum() > 0 else y * 2

    agree(torch, function, (torch.rand(3, 4),), (-torch.rand(3, 4),))
    assert len(engines) == 3


def test_inputs_that_are_changed_in_place(torch):
    def function(x, y):
        x[1:, ::2] = y[0]
        x[0].mul_(2)
        y.copy_(x[:1, :2].sum())
        return x + 1

    agree(torch, function, (torch.randn(3, 4), torch.randn(3, 2)))


def test_inputs_that_overlap(torch):
    def function(a, b):
        return a.add_(1).sum() + b

    x, y = torch.arange(6.0), torch.arange(6.0)
    result = torch.compile(function, backend="firesteel")(x[:4], x[2:])
    torch.testing.assert_close((result, x), (function(y[:4], y[2:]), y))


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_fused_layers_that_pytorch_takes_without_gradients(torch, norm_first):
    layer = torch.nn.TransformerEncoderLayer(
        8, 2, 16, batch_first=True, norm_first=norm_first
    ).eval()
    x, ahead = torch.randn(2, 5, 8), torch.ones(5, 5).triu(1).bool()

    def function(x, padding):
        return layer(x, src_key_padding_mask=padding), layer(x, ahead), layer.self_attn(x, x, x)

    agree(torch, function, (x, ahead[2:4]))


def test_buffers_that_the_model_changes(torch, engines):
    eager = torch.nn.BatchNorm1d(4).train()
    model = copy.deepcopy(eager)
    compiled = torch.compile(lambda x: model(x), backend="firesteel")
    for x in torch.randn(3, 8, 4):
        torch.testing.assert_close(compiled(x), eager(x))
    torch.testing.assert_close(model.state_dict(), eager.state_dict())
    assert len(engines) == 1


def test_tensors_that_are_not_contiguous(torch):
    x = torch.randn(2, 3, 8, 8)
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.ReLU())
    compiled = agree(torch, model, (x.to(memory_format=torch.channels_last),))
    for view in (x[:, :, ::2, 1:], x[:1].expand(2, -1, -1, -1)):
        torch.testing.assert_close(compiled(view), model(view))


@pytest.mark.parametrize("dynamic", [False, True])
def test_results_share_memory_as_they_do_in_pytorch(torch, dynamic):
    def function(x):
        y = x * 2
        return x[1:].t(), y, y[1:, 2], y.split(2)[1]

    x = torch.randn(5, 3)
    compiled = agree(torch, function, (x,), dynamic=dynamic)
    of_input, whole, column, rows = compiled(x)
    whole.fill_(7)
    assert of_input.data_ptr() == x[1:].data_ptr()
    assert column.tolist() == [7] * 4 and rows.tolist() == [[7] * 3] * 2


def test_tensors_cross_without_a_copy(torch, monkeypatch):
    seen, run = [], fs.Engine.run

    def recording(engine, inputs):
        outputs = run(engine, inputs)
        seen.extend(array.ctypes.data for array in (*inputs, *outputs.values()))
        return outputs

    monkeypatch.setattr(fs.Engine, "run", recording)
    x = torch.randn(2, 3, 4, 5).bfloat16().to(memory_format=torch.channels_last)
    y = torch.compile(lambda x: -x, backend="firesteel")(x)
    assert seen == [x.data_ptr(), y.data_ptr()]
    torch.testing.assert_close(y, -x, check_stride=True)


def test_types_scalars_and_empty_tensors(torch):
    def function(z, flags, number, empty):
        return z * z, ~flags, number / 2, empty.sum(0), flags * torch.tensor([1.5, 2.5]).double()

    z = torch.randn(3, dtype=torch.complex64)
    agree(torch, function, (z, torch.tensor([True, False]), torch.tensor(3), torch.ones(0, 2)))


def test_backward_is_refused_and_forward_is_not(torch):
    class Model(torch.nn.Linear):
        def forward(self, x, total):
            with torch.no_grad():
                frozen = x.cos()
            y = super().forward(frozen)
            total += y
            return y, frozen

    model, x, total = Model(3, 3), torch.randn(2, 3), torch.zeros(2, 3)
    with torch.enable_grad():
        y, frozen = torch.compile(model, backend="firesteel")(x, total)
        torch.testing.assert_close(y, model(x, torch.zeros(2, 3))[0])
        assert torch.is_grad_enabled() and not frozen.requires_grad
        for result in (y, total):
            with pytest.raises(fs.UnsupportedError, match="Train with the original module"):
                result.sum().backward()


def test_inference_mode_and_options(torch, engines):
    with torch.inference_mode():
        model, x = torch.nn.Linear(64, 64), torch.randn(8, 64)
        options = {"precision": "bf16", "threads": 1}
        error = (torch.compile(model, backend="firesteel", options=options)(x) - model(x)).abs()
    assert 1e-5 < error.max() < 2e-2
    with pytest.raises(RuntimeError, match=r"no option 'max_autotune'. The options are"):
        torch.compile(lambda x: x + 1, backend="firesteel", options={"max_autotune": True})(x)


def test_unknown_operators_are_named_together(torch):
    def function(x):
        return torch.linalg.qr(x)[0] + torch.special.airy_ai(x)

    with pytest.raises(RuntimeError, match=r"(?s)UnsupportedError.*linalg_qr.*airy_ai"):
        torch.compile(function, backend="firesteel")(torch.randn(3, 3))
