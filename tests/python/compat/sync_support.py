"""What the tests of headrace.compat.sync share."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import assert_close, assert_same_gradients
from torch import nn

from headrace.compat.sync import Pipe
from headrace.compat.sync.skip import Namespace, pop, skippable, stash

CPU, META = torch.device("cpu"), torch.device("meta")
each_mode = pytest.mark.parametrize("checkpoint", ["always", "except_last", "never"])


class Do(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def pipe_of(*functions, **options):
    return Pipe(nn.Sequential(*map(Do, functions)), **options)


def compare(model, x, steps=2, **options):
    reference = copy.deepcopy(model)
    pipe = Pipe(model, **options)
    for _ in range(steps):
        inputs = [x.detach().clone().requires_grad_(x.requires_grad) for _ in range(2)]
        outputs = pipe(inputs[0]).local_value(), reference(inputs[1])
        assert_close(*outputs, "output")
        target = torch.randn_like(outputs[1])
        for output in outputs:
            F.mse_loss(output, target).backward()
        assert_close(inputs[0].grad, inputs[1].grad, "input")
        assert_same_gradients(model, reference)


@skippable(stash=["skip"])
class Down(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(6, 6)

    def forward(self, x):
        yield stash("skip", x)
        return self.linear(x)


@skippable(pop=["skip"])
class Up(nn.Module):
    def forward(self, x):
        return x.tanh() * (yield pop("skip"))


def u_net():
    outer, inner = Namespace(), Namespace()
    down = Down().isolate(outer), Down().isolate(inner)
    return nn.Sequential(*down, nn.Linear(6, 6), Up().isolate(inner), Up().isolate(outer))
