"""A model's own activation checkpointing, with autocast and sharded weights."""

import copy
import functools
import itertools
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import Apply, Twins, assert_close, assert_same_gradients, rows
from torch import nn
from torch.utils.checkpoint import checkpoint

import headrace as hr


class Checkpointed(nn.Module):
    """The last of its blocks is not."""

    def __init__(self):
        super().__init__()
        blocks = (nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)) for _ in range(4))
        self.blocks = nn.ModuleList(blocks)

    def forward(self, x):
        for block in self.blocks[:-1]:
            x = x + checkpoint(block, x, use_reentrant=False)
        return x + self.blocks[-1](x)


def test_no_pass_holds_what_a_checkpoint_computes_again(monkeypatch, capfd):
    monkeypatch.setenv("HEADRACE_DUMP", "graph")
    pipe = hr.Pipeline(Checkpointed(), F.mse_loss, ranks=2, microbatches=1, split=["blocks.2"])
    pipe.prepare(torch.randn(4, 8), target=torch.randn(4, 8))
    assert pipe.plan.stages[0].saved_bytes == 2 * 4 * 8 * 4  # each block's input
    in_w = "".join(re.findall(r"\nW:\n(?:  .*\n)*", capfd.readouterr().err))
    assert set(re.findall(r"grad %blocks\.(\d)", in_w)) == {"3"}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize("interface", ["pipeline", "compile"])
def test_under_spawn(interface, is_sharded, autocast):
    original, (x, y) = Checkpointed(), torch.randn(2, 8, 8)

    def main(_rank):
        model, plain = copy.deepcopy(original), copy.deepcopy(original)
        mesh = hr.Mesh((2, 2), ("pp", "tp")) if is_sharded else None
        if is_sharded:
            placements = {"blocks.*.0.*": [hr.Shard(0)], "blocks.*.2.weight": [hr.Shard(1)]}
            hr.shard_module(model, mesh["tp"], placements)
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            losses = [F.mse_loss(plain(x), y)]
            if interface == "pipeline":
                hr.Pipeline(model, F.mse_loss, mesh=mesh, microbatches=2).step(x, target=y)
            else:
                losses.append(F.mse_loss(hr.compile(model)(x), y))
            assert torch.is_autocast_cache_enabled()
        for loss in losses:
            loss.backward()
        pairs = zip(model.parameters(), plain.parameters(), strict=True)
        held = [(ours.grad, theirs.grad) for ours, theirs in pairs if ours.grad is not None]
        for ours, theirs in held:
            whole = hr.full_tensor(ours) if is_sharded else ours
            assert_close(whole, theirs, tolerance=3e-2 if autocast else 1e-4)
        return len(held)

    for _ in range(3):
        assert sum(hr.spawn(4 if is_sharded else 2, main)) >= 16


def flip_one(x, call):
    mask = np.ones(x.shape, dtype=np.float32)
    mask.flat[1 + 2 * call] = 0
    return x * torch.from_numpy(mask)


LEVEL = torch.ones(4096)
DRIFTS = {
    "number": lambda x, call: x * (1 + 1e-6 * call),
    "tensor": lambda x, call: x * torch.tensor([1 + 1e-6 * call] * 4096),
    "gradient alone": lambda x, call: x.detach() + (x - x.detach()) * (call + 1),
    "one element of many": flip_one,
    "outside tensor": lambda x, _call: x * LEVEL.add_(1e-6).clone(),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("drift", DRIFTS.values(), ids=DRIFTS)
def test_a_slight_change_is_noticed(drift, dtype):
    calls = itertools.count()
    model = nn.Sequential(nn.Linear(4, 4096), Apply(lambda _m, x: drift(x, next(calls)))).to(dtype)
    options = {"ranks": 1, "microbatches": 1, "compile": False, "checkpoint": "always"}
    pipe = hr.Pipeline(model, lambda out, _y: out.square().mean(), **options)
    x = torch.ones(2, 4, dtype=dtype)
    with pytest.raises(RuntimeError, match="another result when it was recomputed"):
        pipe.step(x, target=x)


def test_a_cache_that_the_first_run_fills_is_no_change():
    table = functools.cache(lambda: torch.tensor([1.0, 2, 3, 4, 5, 6]).sin())
    model = nn.Sequential(nn.Linear(6, 6), Apply(lambda _m, x: x * table()), nn.Linear(6, 6))
    Twins(model, compile=False, checkpoint="always").step(rows(), target=rows())


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.factor * gradient, None


def scale_by_hook(x, factor):
    x = x.clone()
    x.register_hook(lambda gradient: gradient * factor)
    return x


@pytest.mark.parametrize("per_microbatch", [False, True])
@pytest.mark.parametrize("use", [Reversal.apply, scale_by_hook, torch.mul])
def test_a_recomputation_sees_the_first_runs_attributes(use, per_microbatch):
    def anneal(layer, x):
        layer.calls += 1
        return use(x, layer.calls)

    model = nn.Sequential(nn.Linear(6, 6), Apply(anneal, calls=0), nn.Linear(6, 6))
    options = {"checkpoint": "always", "microbatches": 1, "per_microbatch": per_microbatch}
    twins = Twins(model, compile=False, **options)
    for _ in range(2):
        twins.step(rows(), target=rows())
    assert twins.model[1].calls == 2


@pytest.mark.parametrize("use", [Reversal.apply, scale_by_hook])
def test_the_whole_batch_keeps_the_first_runs_hooks(use):
    calls = []
    counts = Apply(lambda _layer, x: calls.append(0) or use(x, len(calls)))
    model, x = nn.Sequential(nn.Linear(6, 6), counts, nn.Linear(6, 6)), rows()
    expected = torch.autograd.grad(F.mse_loss(model(x), x), model.parameters())
    calls.clear()
    options = {"ranks": 2, "microbatches": 1, "compile": False, "checkpoint": "always"}
    hr.Pipeline(model, F.mse_loss, **options).step(x, target=x)
    for parameter, gradient in zip(model.parameters(), expected, strict=True):
        assert_close(parameter.grad, gradient)


def scale_by_tensor(x, factor):
    return scale_by_hook(x, torch.tensor(factor))


def test_a_hook_may_fill_a_cache_and_change_between_backward_passes():
    table, factors = functools.cache(lambda: torch.linspace(1, 2, 6)), [0.7]

    def scale(_layer, x):
        x = x.clone()
        x.register_hook(lambda gradient: gradient * table() * factors[0])
        return x

    twins, x = (
        Twins(nn.Sequential(nn.Linear(6, 6), Apply(scale), nn.Linear(6, 6)), compile=False),
        rows(),
    )
    for forward in (twins.pipe, twins.reference):
        loss = forward(x).sum()
        for factor in (0.7, -0.3):
            factors[0] = factor
            loss.backward(retain_graph=True)
    assert_same_gradients(twins.model, twins.reference)


@pytest.mark.parametrize(
    ("use", "checkpoint"),
    [
        *itertools.product([Reversal.apply, scale_by_hook], ["never", "always"]),
        (scale_by_tensor, "never"),
    ],
)
def test_a_counter_that_feeds_only_the_backward_pass_is_refused(use, checkpoint):
    calls = itertools.count(100)
    model = nn.Sequential(
        nn.Linear(6, 6), Apply(lambda _m, x: use(x, next(calls))), nn.Linear(6, 6)
    )
    options = {"ranks": 2, "microbatches": 4, "compile": False, "checkpoint": checkpoint}
    with pytest.raises(RuntimeError, match="backward function computes otherwise for each micro"):
        hr.Pipeline(model, F.mse_loss, **options).step(rows(), target=rows())
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_forward_mode_derivative_is_recomputed():
    def slope(_layer, x):
        return torch.func.jvp(lambda t: t.sin() * 2, (x,), (torch.ones_like(x),))[1]

    model = nn.Sequential(nn.Linear(6, 6), Apply(slope), nn.Linear(6, 6))
    Twins(model, compile=False, checkpoint="always", microbatches=1).step(rows(), target=rows())
