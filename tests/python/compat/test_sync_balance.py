"""Balancing by time and by size."""

import copy
import functools
import types

import pytest
import torch
from support import mlp, rows
from sync_support import Do, u_net
from torch import nn

from headrace.compat.sync._balance import balance_by_size, balance_by_time, blockpartition, profile

either = pytest.mark.parametrize(
    "balance",
    [functools.partial(balance_by_time, timeout=0), balance_by_size],
    ids=["time", "size"],
)


def test_blockpartition():
    assert blockpartition.solve([1, 2, 3, 4, 5, 6], partitions=2) == [[1, 2, 3, 4], [5, 6]]
    assert blockpartition.solve([0, 0], partitions=2) == [[0], [0]]
    with pytest.raises(ValueError, match="partitions must be a positive integer"):
        blockpartition.solve([1], partitions=0)
    with pytest.raises(ValueError, match=r"shorter than intended partitions \(1 < 2\)"):
        blockpartition.solve([1], partitions=2)


def test_time_counts_forward_and_backward(monkeypatch):
    spent = []
    monkeypatch.setattr(profile, "time", types.SimpleNamespace(perf_counter=lambda: sum(spent)))

    def taking(forward, backward):
        def layer(x):
            spent.append(forward)
            y = 2 * x
            y.register_hook(lambda _: spent.append(backward))
            return y

        return Do(layer)

    model = nn.Sequential(*(taking(1, backward) for backward in range(6)))
    assert balance_by_time(2, model, rows().requires_grad_(), timeout=50) == [4, 2]
    assert sum(spent) == 3 * 21


class Keeps(nn.Module):
    """Has `kept` activations, and makes more that it drops."""

    def __init__(self, kept, weights=0):
        super().__init__()
        self.kept, self.weight = kept, nn.Parameter(torch.ones(weights))

    def forward(self, x):
        for _ in range(10 - self.kept):
            x = x + 1
        for _ in range(self.kept):
            x = x.tanh().view_as(x)
        return x


def test_size_counts_what_is_kept_and_the_parameters():
    model = nn.Sequential(*(Keeps(kept, 128 * (7 - kept)) for kept in range(1, 7)))
    x = torch.ones(4, 128, requires_grad=True)
    sizes = profile.profile_sizes(model, x, 2, 3, torch.device("cpu"))
    assert sizes == [1024 * kept + 3 * 512 * (7 - kept) for kept in range(1, 7)]
    assert balance_by_size(2, model, x, param_scale=0) == [4, 2]
    assert balance_by_size(2, model, x, param_scale=100) == [2, 4]


@either
def test_nothing_is_touched(balance):
    modes = []
    model = nn.Sequential(
        nn.ReLU(inplace=True), nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 6)
    ).eval()
    model[2].register_forward_hook(lambda layer, *_: modes.append(layer.training))
    x = rows().requires_grad_()
    before = copy.deepcopy([x, torch.get_rng_state(), *model.state_dict().values()])
    with torch.no_grad():
        assert sum(balance(3, model, x)) == 4
    assert all(map(torch.equal, before, [x, torch.get_rng_state(), *model.state_dict().values()]))
    assert all(each.grad is None for each in (x, *model.parameters()))
    assert set(modes) == {True}
    assert not any(layer.training for layer in model)


@either
def test_tuples_and_skips(balance):
    model = nn.Sequential(Do(lambda x, n: (x * n, x.detach())), Do(torch.add), *u_net())
    assert balance(7, model, (rows().requires_grad_(), 2)) == [1] * 7


def test_a_model_that_has_gradients():
    model, x = mlp(2), rows()
    model(x).sum().backward()
    before = [each.grad.clone() for each in model.parameters()]
    assert balance_by_size(2, model, x) == [1, 1]
    with pytest.raises(ValueError, match="some parameter already has gradient"):
        balance_by_time(2, model, x)
    assert all(map(torch.equal, before, (each.grad for each in model.parameters())))
