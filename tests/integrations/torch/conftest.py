import pytest

import firesteel as fs


@pytest.fixture
def torch():
    """PyTorch, with nothing compiled, and no gradients unless a test asks for them."""
    import torch

    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield torch


@pytest.fixture
def engines(monkeypatch):
    """The engines that a test builds."""
    built, build = [], fs.build

    def recording(*args, **kwargs):
        built.append(build(*args, **kwargs))
        return built[-1]

    monkeypatch.setattr(fs, "build", recording)
    return built
