"""Random models, cuts, batches and schedules against plain autograd. A test's id is its seed."""

import random

import pytest
import torch
import torch.nn.functional as F
from support import FAMILIES, Twins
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


def random_options(draw):
    """And the number of stages that they need."""
    ranks, schedule = draw.randint(1, 4), draw.choice([*FAMILIES, "auto"])
    options = {
        "ranks": ranks,
        "schedule": schedule,
        "microbatches": draw.randint(1, 6),
        "checkpoint": draw.choice(["never", "except_last", "always"]),
    }
    if schedule == "auto":
        return options, ranks + draw.randrange(3)
    return options, hr.make_schedule(schedule, ranks, 1).stages


def step_twice(draw, twins):
    for count in (draw.randint(1, 13), draw.randint(1, 13)):
        twins.step(torch.randn(count, 6).double(), target=torch.randn(count, 6).double())


@pytest.mark.parametrize("seed", range(60))
def test_a_random_model(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    options, stages = random_options(draw)
    step_twice(draw, Twins(RandomModel(draw, stages).double(), **options))


def random_layer(draw, linears, pending):
    """Takes and returns a pair. It may pop one of the `pending` names, and may stash a new one."""
    step, keeps = draw.choice(STEPS), draw.random() < 0.5
    popped = [pending.pop(draw.randrange(len(pending)))] if pending and draw.random() < 0.4 else []
    stashed = [str(draw.random())] if draw.random() < 0.4 else []
    pending += stashed

    @hr.skippable(stash=stashed, pop=popped)
    class Layer(nn.Module):
        def __init__(self, linear):
            super().__init__()
            self.linear = linear

        def forward(self, pair):
            a, b = pair if isinstance(pair, tuple) else (pair, self.linear(pair))
            for name in popped:
                b = b + (yield hr.pop(name))
            out = step(a, b, self.linear)
            for name in stashed:
                yield hr.stash(name, out)
            return out, b if keeps else a

    return Layer(draw.choice(linears))


def random_sequential(draw, least):
    linears, pending, layers = [nn.Linear(6, 6) for _ in range(5)], [], []
    for linear in linears[1:]:
        linear.requires_grad_(draw.random() > 0.25)
    for _ in range(least + draw.randrange(8)):
        layers.append(random_layer(draw, linears if layers else linears[:1], pending))

    @hr.skippable(pop=pending)
    class Last(nn.Module):
        def forward(self, pair):
            total = pair[0] + pair[1]
            for name in pending:
                total = total + (yield hr.pop(name))
            return total

    return nn.Sequential(*layers, Last(), linears[0])


@pytest.mark.parametrize("seed", range(40))
def test_a_random_sequential(seed, kind):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    options, stages = random_options(draw)
    model = random_sequential(draw, stages).double()
    cuts = draw.sample(range(1, len(model) - 1), stages - 1)
    twins = Twins(model, split=[str(cut) for cut in cuts], **options, **kind)
    step_twice(draw, twins)
