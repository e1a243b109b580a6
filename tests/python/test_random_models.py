"""Random models, cuts, batches and schedules against plain autograd. A test's id is its seed."""

import random

import pytest
import torch
import torch.nn.functional as F
from support import SCHEDULES, Twins
from torch import nn

import headrace as hr


def write_a_slice(a, b, _layer):
    out = a.clone()
    out[:, 1:4].mul_(b[:, :3].detach()).add_(b[:, 3:])
    return out


STEPS = [
    lambda a, _b, layer: layer(a),
    lambda a, _b, layer: layer(a).relu_(),
    lambda a, b, layer: layer(a * b).tanh(),
    lambda a, _b, layer: a @ layer.weight,
    lambda a, _b, layer: a * layer.weight[2] + layer.weight.t().sum(0),
    lambda a, _b, layer: F.layer_norm(a, (6,), layer.weight[0], layer.bias),
    lambda a, b, _layer: a + b,
    lambda a, b, _layer: a.sigmoid() * b.detach(),
    lambda a, b, _layer: torch.where(b > 0, a, b.sin()),
    lambda a, b, _layer: torch.cat([a[:, ::2], b[:, :3]], 1),
    lambda a, _b, _layer: a.reshape(-1, 2, 3).transpose(1, 2).reshape(-1, 6),
    lambda a, b, _layer: (a.t() * 2 - b.t()).t(),
    lambda a, b, _layer: a.softmax(1) + b.mean(1, keepdim=True),
    lambda a, b, _layer: (a[:, :, None] * b[:, None]).cos().mean(1),
    lambda a, _b, _layer: a[:, :1].expand(-1, 6),
    write_a_slice,
]


class RandomModel(nn.Module):
    def __init__(self, draw, stages):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(5))
        for parameter in self.layers[1:].parameters():
            parameter.requires_grad_(draw.random() > 0.25)
        count = draw.randint(4, 20)
        self.program = [
            (
                draw.choice(STEPS),
                draw.randint(max(0, i - 1), i),
                draw.randint(0, i),
                draw.randrange(5),
            )
            for i in range(count)
        ]
        self.cuts = [draw.randrange(count) for _ in range(stages - 1)]

    def forward(self, x):
        values = [self.layers[0](x)]
        for i, (step, a, b, layer) in enumerate(self.program):
            for _ in range(self.cuts.count(i)):
                hr.pipe_split()
            values.append(step(values[a], values[b], self.layers[layer]))
        return values[-1] + values[-2] + values[0]


@pytest.mark.parametrize("seed", range(60))
def test_a_random_model(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    ranks, schedule = draw.randint(1, 4), draw.choice([*SCHEDULES, "auto"])
    stages = {"zb-v": 2 * ranks, "auto": ranks + draw.randrange(3)}.get(schedule, ranks)
    twins = Twins(
        RandomModel(draw, stages).double(),
        ranks=ranks,
        schedule=schedule,
        microbatches=draw.randint(1, 6),
        checkpoint=draw.choice(["never", "except_last", "always"]),
    )
    for count in (draw.randint(1, 13), draw.randint(1, 13)):
        twins.step(torch.randn(count, 6).double(), target=torch.randn(count, 6).double())
