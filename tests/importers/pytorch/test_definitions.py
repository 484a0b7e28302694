"""Each operator that is not left to PyTorch's exporter, against eager PyTorch."""

import pytest

import firesteel as fs
from firesteel.graph import evaluate

pytestmark = pytest.mark.heavy


def attention(torch, functional, x):
    attend, mask = functional.scaled_dot_product_attention, x[0, 0, :, :5] > 0
    mask = mask & (torch.arange(5) > 0)[:, None]  # The first query sees nothing.
    return [
        attend(x, x, x, mask),
        attend(x, x, x, torch.where(mask, 0.5, -torch.inf), scale=0.3),
        attend(x[0], x[1, :, :3], x[1, :, 2:], is_causal=True),
        attend(x, x[:, :2], x[:, 2:], enable_gqa=True),
    ]


def pools(torch, functional, x):
    return [
        functional.avg_pool2d(x, 3, 2, 1, divisor_override=2),
        functional.adaptive_avg_pool2d(x, (3, 2)),
        functional.adaptive_avg_pool3d(x, (2, 3, 4)),
        *functional.adaptive_max_pool2d(x.round(), (2, 4), return_indices=True),
    ]


def reductions(torch, functional, x):
    return [
        x.amax(),
        x.amin(),
        torch.linalg.vector_norm(x[0, 0, 0], keepdim=True),
        functional.batch_norm(x, torch.zeros(4), torch.ones(4), training=True),
        torch.cdist(x[0], x[1], 1),
    ]


def selections(torch, functional, x):
    index, table = (x[0, 0].abs() * 9).long() % 5, x[0, 0]
    bags = index.flatten(), table, torch.tensor([0, 4, 4, 11])
    return [
        x.masked_select(x[0] > 0),
        *x.round().sort(stable=True, descending=True),
        torch.searchsorted(torch.linspace(-1, 1, 3), x.round(), right=True),
        table.scatter_reduce(0, index, x[1, 1], "mean", include_self=False),
        *(functional.embedding_bag(*bags, mode=m, padding_idx=2) for m in ("sum", "mean", "max")),
    ]


def elements_and_views(torch, functional, x):
    filled = torch.zeros(5, 6).t().copy_(x[0, 0, 0, :5])
    return [
        filled.t().view(-1),
        x.diagonal_scatter(-x.diagonal(1, 3, 1), 1, 3, 1),
        x.mT.as_strided_scatter(x[0, 0, :2, :3], (2, 3), (7, 2), 1),
        (x.double() * 0.1 - x.double() / 10) * 1e6,
        (x > 1) + (x[0, 0, 0, 0] < 0),
        torch.fmax(x.log(), x[0]) + torch.fmin(x[0], x.log()),
        x.squeeze(1) + 1,
        (x.transpose(1, 3) * 2)[1:].as_strided((3, 4), (5, 2)),
    ]


def recurrent(torch, functional, x):
    weights = [x.flatten()[: 2 * gates * n].view(2 * gates, n) for gates in (4, 3) for n in (6, 2)]
    state, settings = torch.ones(1, 5, 2), (False, 1, 0.0, False, False, False)
    return [
        *torch.lstm(x[0], (state, state), weights[:2], *settings),
        *torch.gru(x[0], state, weights[2:], *settings),
    ]


@pytest.mark.parametrize(
    "case", [attention, pools, reductions, selections, elements_and_views, recurrent]
)
def test_as_in_pytorch(case):
    import torch

    class Model(torch.nn.Module):
        def forward(self, x):
            return case(torch, torch.nn.functional, x)

    x = torch.randn(2, 4, 5, 6, generator=torch.Generator().manual_seed(0))
    results = evaluate(fs.read(Model(), example_inputs=x).graph, [x.numpy()])
    torch.testing.assert_close(list(map(torch.tensor, results)), Model()(x))
