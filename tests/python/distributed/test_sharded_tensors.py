"""Sharded tensors over every transport."""

import launch
import pytest
import torch
import torch.nn.functional as F

import headrace as hr
from headrace import Partial, Replicate, Shard


def loss_of(x, up, down):
    return (F.dropout((x @ up).relu()) @ down).square().mean()


def compute(rank, tensors):
    mesh = hr.Mesh((2,))
    layouts = [Replicate()], [Shard(1)], [Shard(0)]
    x, up, down = map(hr.distribute_tensor, tensors, [mesh] * 3, layouts)
    # Only the first rank's seed counts.
    torch.manual_seed(1 if hr._C.spawned_group() else 1 + rank)
    loss = loss_of(x, up, down)
    loss.backward()
    moved = up.detach()
    for placement in (Shard(0), Partial(), Shard(1), Partial(), Replicate()):
        moved = hr.redistribute(moved, [placement])
    with pytest.raises(ValueError, match="the ranks disagree on the shape"):
        hr.from_local(torch.ones(2, 3 + rank), mesh, [Shard(0)])
    return [hr.full_tensor(each.detach()) for each in (loss, x.grad, up.grad, down.grad, moved)]


@pytest.mark.parametrize("transport", launch.TRANSPORTS)
def test_values_gradients_and_random_numbers(transport):
    launch.require(transport)
    shapes = (5, 4), (4, 5001), (5001, 3)
    tensors = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    results = launch.run(transport, 2, compute, tensors)
    torch.manual_seed(1)
    loss = loss_of(*tensors)
    expected = [loss, *torch.autograd.grad(loss, tensors), tensors[1]]
    torch.testing.assert_close(results, [expected] * 2)
