"""Random values are those of a plain tensor, whatever the layout."""

import pytest
import torch
import torch.nn.functional as F
from shard_support import assert_same, every_placement, numbers, on_mesh, spread
from torch import nn
from torch.utils.checkpoint import checkpoint

import headrace as hr
from headrace import Replicate, Shard

DRAWS = {
    "fills": lambda x: (x.clone().uniform_(), x.clone().t().normal_(), x.clone()[1].exponential_()),
    "like": lambda x: (torch.rand_like(x), torch.randn_like(x), torch.randint_like(x, 2, 9)),
    "dropout": lambda x: (F.dropout(x), F.dropout(x), *torch.native_dropout(x, 0.3, True)),
    "of values": lambda x: (x.sigmoid().bernoulli(), torch.normal(x), x.abs().multinomial(2)),
    "truncated": lambda x: [torch.nn.init.trunc_normal_(x.clone().requires_grad_())],
    "own generator": lambda x: [x.clone().normal_(generator=torch.Generator().manual_seed(3))],
}


@pytest.mark.parametrize("name", DRAWS)
def test_values_do_not_depend_on_the_layout(name):
    torch.manual_seed(5)
    expected = DRAWS[name](numbers(5, 7))
    following = torch.rand(1)

    def main(mesh):
        for placements in every_placement(2):
            torch.manual_seed(5)
            for pair in zip(
                DRAWS[name](spread(numbers(5, 7), mesh, placements)), expected, strict=True
            ):
                assert_same(*pair, placements)

    on_mesh(main)
    assert torch.rand(1) == following


def test_a_checkpoint_repeats_its_mask():
    def main(mesh):
        x = spread(torch.ones(6, 8).requires_grad_(), mesh, [Shard(0), Shard(1)])
        for _ in range(5):
            y = x
            for _ in range(2):
                y = checkpoint(F.dropout, y, use_reentrant=False)
            assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)

    on_mesh(main)


@pytest.mark.parametrize("wrap", [lambda model: model, hr.compile], ids=["eager", "compiled"])
def test_a_dropout_module_gives_a_plain_input_one_mask_on_all_ranks(wrap):
    def main(mesh):
        model = nn.Sequential(nn.Dropout(), nn.Linear(40, 6, bias=False))
        nn.init.ones_(model[1].weight)
        hr.shard_module(model, mesh, {"1.weight": [Shard(0), Replicate()]})
        x = torch.ones(5, 40, requires_grad=True)
        y = hr.full_tensor(wrap(model)(x))
        y.sum().backward()
        assert torch.equal(y, y[:, :1].expand(5, 6))
        assert torch.equal(x.grad.sum(1), 6 * y[:, 0])

    on_mesh(main)
