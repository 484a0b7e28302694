import copy
import gc
import weakref

import numpy as np
import pytest

pytestmark = pytest.mark.heavy


def small(torch):
    nn = torch.nn
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 8)).eval()


def checker(torch, model):
    """A function that requires the compiled model's answer to be right, and new unless told."""
    compiled, x, last = torch.compile(model, backend="firesteel"), torch.randn(5, 4), []

    def check(is_new=True):
        # Before the eager model, which must not be what reveals a change.
        actual = compiled(x)
        torch.testing.assert_close(actual, model(x))
        assert not last or torch.equal(last.pop(), actual) != is_new
        last.append(actual)

    check()
    return check


def test_every_usual_way_to_change_weights(torch, engines):
    model = small(torch)
    check, first = checker(torch, model), model[0]

    def step(**kind):
        with torch.enable_grad():
            model(torch.randn(3, 4)).square().sum().backward()
        torch.optim.Adam(model.parameters(), 0.1, **kind).step()

    changes = [
        lambda: first.weight.mul_(2),
        lambda: first.weight.data.add_(1),
        lambda: first.weight.data[3].__setitem__(2, 9.0),
        lambda: first.weight.detach().numpy().__imul__(0.5),
        lambda: setattr(first.weight, "data", torch.randn(8, 4)),
        lambda: setattr(first, "bias", torch.nn.Parameter(torch.randn(8))),
        lambda: model.load_state_dict(small(torch).state_dict()),
        lambda: model.load_state_dict(small(torch).state_dict(), assign=True),
        lambda: model[1].running_mean.data.add_(1),
        step,
        lambda: step(foreach=True),
        lambda: step(fused=True),
    ]
    for change in changes:
        change()
        check()
        check(is_new=False)
    assert len(engines) == 2  # The rest are refits.


def test_unchanged_weights_are_not_read(torch, monkeypatch, tmp_path):
    import xxhash
    from safetensors.torch import load_file, save_file

    model = small(torch)
    save_file(model.state_dict(), tmp_path / "weights")
    model.load_state_dict(load_file(tmp_path / "weights"), assign=True)
    check = checker(torch, model)
    with monkeypatch.context() as patch:
        patch.delattr(xxhash, "xxh3_128_intdigest")
        check(is_new=False)
        check(is_new=False)
    model[0].weight.data.neg_()
    check()


def test_memory_that_numpy_can_write(torch):
    model, own = small(torch), np.ones(8, np.float32)
    model[0].bias.data = torch.from_numpy(own)
    alias = model[2].weight.detach().numpy()
    check = checker(torch, model)
    for array in (own, alias, own, alias):
        array[1] += 1
        check()


@pytest.mark.parametrize("is_mapped", [False, True])
def test_memory_that_dlpack_can_write(torch, tmp_path, is_mapped):
    model = small(torch)
    if is_mapped:  # To move these would leave the arrays dangling.
        torch.save({"mean": torch.zeros(8)}, tmp_path / "mean")
        model[1].running_mean = torch.load(tmp_path / "mean", mmap=True)["mean"]
    arrays = [np.from_dlpack(model[1].running_mean), np.from_dlpack(model[0].weight.data)]
    check = checker(torch, model)
    arrays.append(np.from_dlpack(model[2].bias.detach()))
    check(is_new=False)
    for array in arrays * 2:
        array[1] += 1
        check()


def test_instances_of_one_class_keep_their_own_weights(torch, engines):
    models = [small(torch) for _ in range(5)]
    for model in models:
        model[1].running_var.uniform_(1, 2)
    checks = [checker(torch, model) for model in [*models, copy.deepcopy(models[-1])]]
    models[1][0].weight.data.neg_()
    for n, check in enumerate(checks):
        check(is_new=n == 1)
    assert len(engines) == 2


def test_two_graphs_both_see_one_write(torch):
    model = small(torch)
    check = checker(torch, model)
    other, x = torch.compile(lambda x: model[0](x), backend="firesteel"), torch.randn(2, 4)
    other(x)
    check(is_new=False)
    model[0].weight.data.neg_()
    torch.testing.assert_close(other(x), model[0](x))
    check()


def test_scalars_indices_and_state_become_inputs(torch, engines):
    class Model(torch.nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.gain = torch.nn.Parameter(torch.tensor(2.0))
            self.register_buffer("order", torch.arange(4))
            self.register_buffer("state", torch.zeros(4))

        def forward(self, x):
            return super().forward(x)[:, self.order] * self.gain + self.state

    model = Model()
    check = checker(torch, model)
    for _ in range(2):
        model.gain.data.add_(1)
        model.order.copy_(model.order.roll(1))
        check()
    for _ in range(4):
        model.state = model.state + 1
        check()
    assert len(engines[-1].inputs) == 4


def test_an_engine_goes_with_its_weights(torch, monkeypatch):
    import firesteel as fs

    placed, load = weakref.WeakSet(), fs.load
    monkeypatch.setattr(fs, "load", lambda *a, **k: placed.add(e := load(*a, **k)) or e)
    for _ in range(5):
        checker(torch, small(torch))
        gc.collect()
    assert len(placed) <= 2
