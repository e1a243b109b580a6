"""A step's program: its calls to the backend, its buckets, its shards and its failures."""

import copy
import math
import os
import re
import subprocess
import sys
from collections import Counter

import launch
import pytest
import torch
import torch.nn.functional as F
from ranks_support import error_of, normal, randomized, words
from support import mlp
from torch import nn

import headrace as hr


def backend_calls(_rank):
    pipe = hr.Pipeline(mlp(2), F.mse_loss, mesh=hr.Mesh((2,), names=("dp",)))
    x = normal(0, 8, 6)
    for _ in range(3):
        pipe.step(x, target=x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        pipe.step(x, target=x)
    return Counter(each.name for each in profile.events() if each.name.startswith("gloo:"))


def test_two_replicas_make_few_calls_and_no_send():
    for calls in launch.run("gloo-plain", 2, backend_calls):
        assert 0 < calls.total() <= 6, calls
        assert not {"gloo:send", "gloo:recv"} & set(calls)


def test_the_programs_are_dumped():
    script = """
import torch, headrace as hr
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
pipe = hr.Pipeline(model, torch.nn.functional.mse_loss, ranks=2, microbatches=2, schedule="gpipe")
pipe.step(torch.ones(4, 4), target=torch.ones(4, 4))
"""
    environment = os.environ | {"HEADRACE_DUMP": "program"}
    dump = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True
    ).stderr
    counts = Counter(dump.split())
    assert (counts["Run"], counts["Send"], counts["Recv"]) == (2 * 2 * 3, 4, 4)


def predict_peaks(_rank):
    pipe = hr.Pipeline(mlp(4), F.mse_loss, split=["1"], schedule="1f1b")
    pipe.prepare(normal(0, 8, 6), target=normal(0, 8, 6))
    prepared = pipe.plan.peak_bytes
    pipe.step(normal(0, 80, 6), target=normal(0, 80, 6))
    return prepared, pipe.plan.peak_bytes


def test_each_process_knows_all_peaks():
    pipe = hr.Pipeline(mlp(4), F.mse_loss, ranks=2, split=["1"], schedule="1f1b")
    expected = []
    for count in (8, 80):
        pipe.prepare(normal(0, count, 6), target=normal(0, count, 6))
        expected.append(pipe.plan.peak_bytes)
    assert hr.spawn(2, predict_peaks) == [tuple(expected)] * 2


def dumped_stages(main, monkeypatch, capfd):
    monkeypatch.setenv("HEADRACE_DUMP", "graph")
    hr.spawn(2, main)
    sections = re.split(r"== (.*) ==\n", capfd.readouterr().err)
    return [pair for pair in zip(sections[1::2], sections[2::2], strict=True) if "stage" in pair[0]]


def test_a_rank_compiles_only_its_own_stage(monkeypatch, capfd):
    def main(_rank):
        pipe = hr.Pipeline(mlp(4), F.mse_loss, split=["2"], schedule="1f1b")
        pipe.prepare(normal(0, 8, 6), target=normal(0, 8, 6))

    stages = dumped_stages(main, monkeypatch, capfd)
    compiled = sorted((title, "aten::" in text) for title, text in stages)
    assert compiled == [(f"stage {i}", is_own) for i in (0, 1) for is_own in (False, True)]


def test_weight_gradients_overlap_a_shards_collective(monkeypatch, capfd):
    def main(_rank):
        mesh = hr.Mesh((1, 2), names=("pp", "tp"))
        model = randomized(nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 8), nn.Linear(8, 6)))
        hr.shard_module(model, mesh["tp"], {"1.*": [hr.Shard(0)], "2.weight": [hr.Shard(1)]})
        hr.Pipeline(model, F.mse_loss, mesh=mesh).step(normal(0, 8, 6), target=normal(0, 8, 6))

    (_, first), (_, second) = dumped_stages(main, monkeypatch, capfd)
    for text in (first, second):
        assert re.search(r"I:.*all_reduce.*grad %2.weight.*wait for", text, re.DOTALL), text


def train_with_a_temperature(rank):
    def make():
        model = randomized(mlp(2))
        model.temperature = nn.Parameter(normal(2, 6))  # which no layer registers
        return model, lambda output, y: F.mse_loss(output * model.temperature, y)

    (model, loss_fn), (plain, plain_loss_fn) = make(), make()
    x, y = normal(0, 8, 6), normal(1, 8, 6)
    plain_loss_fn(plain(x), y).backward()
    pipe = hr.Pipeline(model, loss_fn, mesh=hr.Mesh((2,), names=("dp",)), compile=False)
    pipe.step(x.chunk(2)[rank], target=y.chunk(2)[rank])
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)


def test_a_bucket_keeps_a_gradient_that_it_did_not_expect():
    launch.run("threads", 2, train_with_a_temperature)


def train_with_an_empty_shard(_rank, shape, layer, split="auto"):
    mesh = hr.Mesh(shape, names=("dp", "pp", "tp"))
    model = randomized(nn.Sequential(nn.Linear(4, 1), nn.Tanh(), nn.Linear(1, 1), nn.Linear(1, 2)))
    plain, x, y = copy.deepcopy(model), normal(0, 8, 4), normal(1, 8, 2)
    F.mse_loss(plain(x), y).backward()
    hr.shard_module(model, mesh["tp"], {f"{layer}.*": [hr.Shard(0)]})
    pipe, rows = (
        hr.Pipeline(model, F.mse_loss, mesh=mesh, split=split),
        slice(mesh["dp"].rank, None, shape[0]),
    )
    for _ in range(2):
        model.zero_grad()
        pipe.step(x[rows], target=y[rows])
    assert f'shard of "{layer}.weight" is empty' in pipe.plan.barriers[0]
    for name, parameter in pipe.named_parameters():
        gradient = hr.full_tensor(parameter.grad) if hr.is_sharded(parameter) else parameter.grad
        torch.testing.assert_close(gradient, plain.get_parameter(name).grad)


@pytest.mark.parametrize("layer", [0, 2])
@pytest.mark.parametrize("shape", [(1, 1, 2), (2, 1, 2), (1, 2, 2)])
def test_a_rank_with_an_empty_shard(shape, layer):
    launch.run("threads", math.prod(shape), train_with_an_empty_shard, shape, layer)


@pytest.mark.parametrize("layer", [0, 2])
@pytest.mark.parametrize("start", ["2", "3"])
def test_an_empty_shard_on_either_side_of_a_cut(layer, start):
    launch.run("threads", 4, train_with_an_empty_shard, (1, 2, 2), layer, [start])


class DividesByWhatItReceives(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(31, 6), nn.Linear(6, 6)

    def forward(self, tokens):
        hidden, divisor = self.embedding(tokens), tokens + 1
        hr.pipe_split()
        return self.head(hidden + (100 // divisor)[:, None])


def blamed_ranks(_rank):
    pipe = hr.Pipeline(DividesByWhatItReceives(), F.mse_loss, microbatches=3, schedule="1f1b")
    x, y = words(0, 12), normal(0, 12, 6)
    pipe.step(x, target=y)
    x[0] = 99
    return {error_of(pipe.step, x, target=y).rank for _ in range(20)}


def test_the_zeros_of_a_failed_rank_get_no_other_blamed():
    assert launch.run("gloo", 2, blamed_ranks) == [{0}, {0}]
