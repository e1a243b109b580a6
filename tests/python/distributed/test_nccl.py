"""Pipelines, replicas and shards over NCCL, with all ranks on one GPU. Gloo runs the same tests."""

import copy

import launch
import pytest
import torch
from ranks_support import error_of, randomized, whole, words
from support import Gpt, assert_close, needs_gpu, token_loss
from test_expert_parallel import EXPERTS, MODELS
from torch import nn

import headrace as hr

pytestmark = pytest.mark.parametrize(
    ("transport", "device"),
    [("gloo-ordered", "cpu"), pytest.param("nccl", "cuda", marks=needs_gpu)],
)


def train(rank, device, replicas, autocast, options):
    plain = randomized(Gpt()).to(device)
    model = copy.deepcopy(plain)
    mesh = hr.Mesh((replicas, 2), ("dp", "pp"))
    pipe = hr.Pipeline(model, token_loss, mesh=mesh, microbatches=4, **options)
    for step in range(3):
        x, target = (words(2 * step + i, 8 * replicas, 5).to(device) for i in (0, 1))
        own = slice(8 * (rank // 2), 8 * (rank // 2 + 1))
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = pipe.step(x[own], target=target[own])
            expected = token_loss(plain(x), target)
        expected.backward()
        tolerance = 3e-2 if autocast else 1e-4
        assert_close(loss, expected, "loss", tolerance)
        largest = max(each.grad.norm() for each in plain.parameters())
        for name, weight in pipe.named_parameters():
            assert_close(
                whole(weight.grad), plain.get_parameter(name).grad, name, tolerance, largest
            )


@pytest.mark.parametrize(
    ("replicas", "autocast", "schedule"),
    [(1, False, "1f1b"), (1, True, "zb-v"), (2, False, "auto")],
)
def test_a_tied_transformer(transport, device, replicas, autocast, schedule):
    launch.run(transport, 2 * replicas, train, device, replicas, autocast, {"schedule": schedule})


@pytest.mark.parametrize(("autocast", "limit"), [(True, None), (False, "1GB")])
def test_fully_sharded(transport, device, autocast, limit):
    options = {"schedule": "zb-v", "fully_shard": True, "memory_limit": limit}
    launch.run(transport, 4, train, device, 2, autocast, options)


def step_with_a_mixture(rank, device, axis):
    """Along "dp" its experts are cut, and along "tp" its weights and its sequences."""
    plain = randomized(MODELS["mixtral"]()).to(device)
    model, mesh = copy.deepcopy(plain), hr.Mesh((1, 2), ("pp", axis))
    plan = EXPERTS | ({"*.[qkv]_proj.*": [hr.Shard(0)]} if axis == "tp" else {})
    hr.shard_module(model, mesh[axis], plan)
    if axis == "tp":
        model.model.embed_tokens.register_forward_hook(
            lambda _, __, output: hr.redistribute(output, [hr.Shard(1)])
        )
    x = words(0, 4, 8).to(device)
    own = x.chunk(2)[rank] if axis == "dp" else x
    pipe = hr.Pipeline(model, mesh=mesh, microbatches=2, fully_shard=axis == "dp")
    pipe.step(input_ids=own, labels=own)
    plain(input_ids=x, labels=x).loss.backward()
    for name, weight in pipe.named_parameters():
        assert_close(whole(weight.grad), plain.get_parameter(name).grad, name)


@pytest.mark.parametrize("axis", ["dp", "tp"])
def test_experts_and_sequences(transport, device, axis):
    launch.run(transport, 2, step_with_a_mixture, device, axis)


def fail_and_go_on(rank, device):
    plain = randomized(Gpt()).to(device)
    pipe = hr.Pipeline(copy.deepcopy(plain), token_loss, microbatches=2)
    x = words(0, 4, 5).to(device)
    error = error_of(pipe.step, x[: 4 - rank], target=x[: 4 - rank])
    assert_close(pipe.step(x, target=x), token_loss(plain(x), x))
    return isinstance(error, hr.Error | ValueError)


def test_ranks_that_disagree_raise_and_the_next_step_works(transport, device):
    assert launch.run(transport, 2, fail_and_go_on, device) == [True, True]


def shard(_rank, device):
    plain = randomized(nn.Sequential(nn.Linear(6, 8), nn.GELU(), nn.Linear(8, 6))).to(device)
    model, x = copy.deepcopy(plain), words(0, 4, 6).to(device) / 31
    placements = {"0.*": [hr.Shard(0)], "2.weight": [hr.Shard(1)]}
    hr.shard_module(model, hr.Mesh((2,), ("tp",)), placements)
    for each in (model, plain):
        each(x).square().sum().backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert_close(hr.full_tensor(ours.grad), theirs.grad)


def test_sharded_weights(transport, device):
    launch.run(transport, 2, shard, device)


def step_with_shards(_rank, device):
    plain = randomized(nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 8), nn.GELU(), nn.Linear(8, 6)))
    model, mesh = copy.deepcopy(plain.to(device)), hr.Mesh((1, 2), ("pp", "tp"))
    hr.shard_module(model, mesh["tp"], {"1.*": [hr.Shard(0)], "3.weight": [hr.Shard(1)]})
    pipe = hr.Pipeline(model, nn.functional.mse_loss, mesh=mesh)
    for step in range(3):
        x = words(step, 8, 6).to(device) / 31
        pipe.step(x, target=x)
        nn.functional.mse_loss(plain(x), x).backward()
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            assert_close(hr.full_tensor(ours.grad), theirs.grad)


def test_a_pipeline_with_sharded_weights(transport, device):
    launch.run(transport, 2, step_with_shards, device)
