"""Random operators depend on the seed, the micro-batch and their place, and on nothing else."""

import pytest
import torch
import torch.nn.functional as F
from support import SCHEDULES, Around, assert_close, mlp, rows, seeded_step
from torch import nn
from torch.utils.checkpoint import checkpoint

import headrace as hr


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp()

    def forward(self, x):
        for i, layer in enumerate(self.layers):
            if i % 4 == 1 and torch.rand(()) < 0.5:
                continue
            x = F.dropout(layer(x), 0.2) + 0.1 * torch.randn(x.shape)
        return x


@pytest.mark.parametrize("recompute", ["never", "always"])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_one_seed_gives_one_step(schedule, recompute):
    model = Noisy()
    expected_loss, expected = seeded_step(model, 1, ranks=1)
    loss, actual = seeded_step(model, 1, ranks=3, schedule=schedule, checkpoint=recompute)
    assert_close(loss, expected_loss)
    for name, gradient in actual.items():
        assert_close(gradient, expected[name], name)
    assert seeded_step(model, 2)[0] != loss


def test_micro_batches_steps_and_operators_get_different_masks():
    model = Around(lambda _m, h, _x: h)
    model.register_forward_hook(
        lambda _m, _x, out: [F.dropout(out.repeat(1, 20)) for _ in range(2)]
    )
    pipe = hr.Pipeline(model, microbatches=4)
    masks = torch.cat([*pipe(torch.ones(4, 6)), *pipe(torch.ones(4, 6))]) != 0
    assert len(masks.unique(dim=0)) == 16
    assert 0.4 < masks.float().mean() < 0.6


@pytest.mark.parametrize(
    "drop", [F.dropout, lambda h: checkpoint(F.dropout, h, use_reentrant=False)]
)
def test_the_backward_pass_uses_the_forward_mask(drop):
    model = Around(lambda _m, h, _x: h)
    model.register_forward_hook(lambda _m, args, _out: drop(args[0]))
    x = torch.ones(8, 6, requires_grad=True)
    output = hr.Pipeline(model, ranks=1)(x)
    output.sum().backward()
    assert torch.equal(x.grad, output)


def test_only_a_random_model_moves_the_generator():
    x, y, plain, noisy = rows(), rows(), mlp(), Noisy()
    before = torch.get_rng_state()
    hr.Pipeline(plain, F.mse_loss).step(x, target=y)
    pipe = hr.Pipeline(noisy, F.mse_loss)
    pipe.prepare(x, target=y)
    assert torch.equal(torch.get_rng_state(), before)
    assert pipe.step(x, target=y) != pipe.step(x, target=y)
