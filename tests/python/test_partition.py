"""What the forward pass saves, what the backward pass computes again, and `explain`."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from support import (
    Around,
    Block,
    Gpt,
    Twins,
    assert_close,
    assert_same_gradients,
    leaf,
    rows,
    tokens,
)
from torch import nn

import headrace as hr


def operators(report, name):
    return "\n".join(report.steps).count(f"aten::{name}(")


@pytest.mark.parametrize(
    ("partition", "counts"), [("save-all", [1, 3, 3, 1]), ("min-cut", [1, 2, 2, 1])]
)
def test_a_cube(partition, counts):
    report = hr.compile(lambda x: x * x * x, partition).explain(leaf(10))
    passes = report.forward, report.backward
    assert [len(each) for one in passes for each in (one.inputs, one.outputs)] == counts
    assert report.saved_bytes == 40 * (counts[1] - 1)
    assert len(report.forward.kernels) == 1
    assert str(report).startswith("forward(%x: f32[10]), 1 kernel:")
    assert str(report).endswith(f"saved: {report.saved_bytes} bytes")


def test_there_is_no_backward_pass_without_gradients():
    report = hr.compile(torch.sin).explain(torch.ones(3))
    assert (report.backward.inputs, report.backward.steps, report.saved_bytes) == ([], [], 0)


CUTS = {  # the function of two matrices and a row, and the bytes per element that it saves
    "a chain, from its start": (lambda x, y, b: x.sin().cos().exp().tanh(), 4),
    "a sum, in place of its terms": (lambda x, y, b: (x + y).cos().cos(), 4),
    "an input and a row, in place of writing their sum": (
        lambda x, y, b: F.gelu(x + b),
        4 + 1 / 16,
    ),
    "a mask, in place of what it is made from": (lambda x, y, b: x.clamp(-1, 1), 1),
    "nothing": (lambda x, y, b: x * 2 + y, 0),
}


@pytest.mark.parametrize("name", CUTS)
def test_what_is_saved(name):
    function, per_element = CUTS[name]
    report = hr.compile(function).explain(leaf(64, 8), leaf(64, 8), leaf(8))
    assert report.saved_bytes == per_element * 64 * 8, report


def test_saved_bytes_are_what_autograd_holds():
    block, x, saved = Block(16), leaf(2, 8, 16), []
    fast = hr.compile(block)
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        fast(x)
    held = sum(each.nbytes for each in saved if not isinstance(each, nn.Parameter))
    assert (
        held == fast.explain(x).saved_bytes < hr.compile(block, "save-all").explain(x).saved_bytes
    )


def test_a_pipeline_plans_with_what_its_stages_save():
    def chain(_model, hidden, _x):
        return hidden.sin().cos().exp()

    pipe, x = hr.Pipeline(Around(chain), F.mse_loss, ranks=1, microbatches=1), rows()
    pipe.prepare(x, target=rows())
    # The input, the target, and what enters the chain and leaves the last layer.
    assert pipe.plan.stages[0].saved_bytes == 4 * x.nbytes


def test_products_run_again_only_under_a_budget():
    model, x = Gpt(), tokens(8, 16)
    reference = copy.deepcopy(model)
    reference(x).sin().sum().backward()
    products = operators(hr.compile(model, "save-all").explain(x).backward, "mm")
    full = hr.compile(model).explain(x)
    assert operators(full.backward, "mm") == products
    saved = []
    for budget in (1, 0.8, 0.5, 0.2, 0):
        fast = hr.compile(model, memory_budget=budget)
        saved.append(fast.explain(x).saved_bytes)
        assert saved[-1] <= max(budget * full.saved_bytes, x.nbytes)
        assert saved[-1] >= (budget - 0.1) * full.saved_bytes
        model.zero_grad()
        fast(x).sin().sum().backward()
        assert_same_gradients(model, reference)
    assert saved[0] == full.saved_bytes


def test_a_budget_takes_the_cheapest_first():
    def function(x):
        return (x @ x).sin() * x.cumsum(0).sin()

    x = leaf(128, 128)
    report = hr.compile(function, memory_budget=0.7).explain(x)
    assert report.saved_bytes == 2 * x.nbytes
    assert operators(report.backward, "mm") == 2


@pytest.mark.parametrize("budget", [None, 0.5, 0])
def test_random_numbers_are_drawn_once(budget):
    fast = hr.compile(lambda x: F.dropout(x.exp()) * torch.randn_like(x), memory_budget=budget)
    x = leaf(256)
    output = fast(x)
    output.sum().backward()
    assert_close(x.grad, output)


@pytest.mark.parametrize("budget", [None, 0])
def test_a_maximum_is_found_again(budget):
    x = leaf(37, 41)
    for function in (lambda x: x.t().exp().amax(0), lambda x: (x.t()[::2].sin() * 3 + 1).amax()):
        fast = hr.compile(function, memory_budget=budget)
        assert_close(*(torch.autograd.grad(f(x).sum(), x)[0] for f in (fast, function)))


def test_a_deep_chain():
    def function(x):
        for _ in range(300):
            x = x + 0.01 * x.sin()
        return x

    x = leaf(4)
    fast = hr.compile(function)
    assert fast.explain(x).saved_bytes == x.nbytes
    assert_close(*(torch.autograd.grad(f(x).sum(), x)[0] for f in (fast, function)))


class Tangle(nn.Module):
    """Random operators, each on any two earlier values."""

    STEPS = (
        lambda layer, a, b: layer(a),
        lambda layer, a, b: layer(a) + b,
        lambda layer, a, b: a.sin() * b,
        lambda layer, a, b: (a + layer.bias).relu_(),
        lambda layer, a, b: a.clamp(-0.5, 0.5) * layer.bias,
        lambda layer, a, b: torch.where(a > 0.1, a, b.tanh()),
        lambda layer, a, b: F.layer_norm(a + layer(b), (6,), layer.bias),
        lambda layer, a, b: torch.cat([a[:, 3:], b[:, :3].sigmoid()], 1),
        lambda layer, a, b: a.softmax(1) + b.sort(1).values,
    )

    def __init__(self, seed):
        super().__init__()
        pick = random.Random(seed)
        self.plan = [
            (pick.randrange(len(self.STEPS)) if i % 4 else 0, pick.randint(0, i)) for i in range(12)
        ]
        self.layers = nn.ModuleList(nn.Linear(6, 6) for _ in self.plan)

    def forward(self, x):
        values = [x]
        for layer, (step, other) in zip(self.layers, self.plan, strict=True):
            values.append(self.STEPS[step](layer, values[-1], values[other]))
        return values[-1]


@pytest.mark.parametrize("seed", range(6))
def test_random_graphs(seed):
    twins, x, y = Twins(Tangle(seed), schedule="zb-h1"), rows(), rows()
    twins.step(x, target=y)
    for budget in (None, 0.5, 0):
        twins.model.zero_grad()
        F.mse_loss(hr.compile(twins.model, memory_budget=budget)(x), y).backward()
        assert_same_gradients(twins.model, twins.reference)
