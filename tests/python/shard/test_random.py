"""Random values do not depend on the layout, and a small tensor's are those of a plain one."""

from contextlib import nullcontext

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


LARGE_DRAWS = {  # with the mean and the variance
    "uniform": (lambda x: x.clone().uniform_(-1, 3), 1, 16 / 12),
    "half": (lambda x: torch.rand_like(x.bfloat16()).float(), 0.5, 1 / 12),
    "normal": (lambda x: x.double().normal_(2, 3), 2, 9),
    "randn": (torch.randn_like, 0, 1),
    "exponential": (lambda x: x.clone().exponential_(2), 0.5, 0.25),
    "integers": (lambda x: torch.randint_like(x.long(), 2, 9).float(), 5, 4),
    "dropout": (lambda x: F.dropout(x, 0.2), 1, 0.25),
    "of values": (lambda x: (x / 4).bernoulli(), 0.25, 3 / 16),
}


@pytest.mark.parametrize("name", LARGE_DRAWS)
def test_a_large_tensor_has_its_distribution_in_any_layout(name):
    draw, mean, variance = LARGE_DRAWS[name]

    def main(mesh):
        drawn = []
        for placements in (
            [Replicate(), Replicate()],
            [Shard(2), Shard(0)],
            [Shard(1), Shard(1)],
            [Replicate(), hr.FactorShard(2, (3, 67), 1)],
        ):
            x = hr.distribute_tensor(torch.ones(5, 199, 201), mesh, placements)
            torch.manual_seed(5)
            drawn.append(hr.full_tensor(draw(x)))
        assert all(torch.equal(each, drawn[0]) for each in drawn)
        scores = [(each - mean) / variance**0.5 for each in (drawn[0], hr.full_tensor(draw(x)))]
        bound = 5 / drawn[0].numel() ** 0.5
        assert abs(scores[0].mean()) < bound
        assert abs(scores[0].var() - 1) < 3 * bound
        for other in (scores[1], *(scores[0].roll(1, dim) for dim in range(3))):
            assert abs((scores[0] * other).mean()) < bound

    on_mesh(main)


def test_a_large_draw_keeps_its_bounds_and_refuses_what_is_no_probability():
    def main(_rank):
        x = hr.from_local(torch.ones(2048, 4096), hr.Mesh((2,)), [Shard(0)])
        for _ in range(3):  # each has about one of the least and of the greatest uniform number
            assert x.exponential_().log().isfinite().all()
        with pytest.raises(RuntimeError, match="p_in"):
            (x[:, :32] * torch.nan).bernoulli()

    hr.spawn(2, main)


def test_a_rank_draws_only_its_shard():
    def main(rank):
        x = hr.from_local(torch.ones(1024, 256), hr.Mesh((4,)), [Shard(1)])
        with torch.profiler.profile(profile_memory=True) if rank == 0 else nullcontext() as profile:
            F.dropout(x)
        return profile and max(each.self_cpu_memory_usage for each in profile.events())

    assert hr.spawn(4, main)[0] == 1024 * 256 * 4


@pytest.mark.parametrize("dim", [1, 2])
def test_a_pipeline_draws_a_large_mask_alike_in_any_layout(dim):
    class Dropping(nn.Linear):
        def forward(self, x):
            return F.dropout(hr.redistribute(super().forward(x), [self.placement]))

    def main(_rank):
        mesh, gradients = hr.Mesh((1, 2), names=("pp", "tp")), []
        for placement in (Replicate(), Shard(dim)):
            model = Dropping(4, 128)
            model.placement = placement
            hr.shard_module(model, mesh["tp"], {})
            pipe = hr.Pipeline(model, lambda out, _: out.sum(), mesh=mesh)
            torch.manual_seed(1)
            hr.distribute_tensor(torch.ones(1), mesh["tp"], [Replicate()])  # once both have seeded
            pipe.step(torch.ones(8, 128, 4))
            assert pipe.plan.barriers == []
            gradients.append(hr.full_tensor(model.bias.grad))
        assert torch.equal(*gradients)
        assert 8 < gradients[0].std() < 64

    hr.spawn(2, main)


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
