"""Clipping, verifying, tracing and scaling a step across processes."""

import json
from functools import partial

import launch
import pytest
import torch
import torch.nn.functional as F
from ranks_support import RankTwins, assert_alike_where_shared, error_of, normal, randomized, words
from support import (
    Apply,
    assert_close,
    gradients,
    layered_gpt,
    mlp,
    token_loss,
)
from torch import nn

import headrace as hr


def use_the_other_members(rank, kind, folder):
    twins = RankTwins(layered_gpt(), token_loss, **kind)
    for call in (twins.pipe.parameters, partial(twins.pipe.clip_grad_norm, 1)):
        assert "Call prepare first" in str(error_of(call))
    x, y = words(0, 8, 5), words(1, 8, 5)
    twins.step(x, target=y)
    expected = nn.utils.clip_grad_norm_(twins.reference.parameters(), 0.01)
    assert_close(twins.pipe.clip_grad_norm(0.01), expected)
    twins.check_gradients()
    twins.descend()
    before = [each.clone() for each in twins.pipe.parameters()]
    twins.pipe.verify(x, target=y)
    assert all(map(torch.equal, before, twins.pipe.parameters()))
    assert not any(each is not None for each in gradients(twins.model).values())
    if rank == 1:
        twins.pipe.trace(folder / "trace.json")


@pytest.mark.parametrize("transport", ["ordered", "gloo"])
def test_clipping_verify_and_trace(transport, kind, tmp_path):
    launch.run(transport, 2, use_the_other_members, kind, tmp_path)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert len({(each["pid"], each["tid"]) for each in events if each["ph"] == "X"}) == 2


def verify_a_model_that_mixes_rows(_rank):
    model = randomized(nn.Sequential(nn.Linear(6, 6), Apply(lambda _, x: x - x.mean(0)), *mlp(1)))
    pipe = hr.Pipeline(model, F.mse_loss, microbatches=4, per_microbatch=True)
    return str(error_of(pipe.verify, normal(0, 8, 6), target=normal(1, 8, 6)))


def test_verify_raises_on_every_rank():
    for message in launch.run("threads", 2, verify_a_model_that_mixes_rows):
        assert "differs from the unsplit model's" in message


def scale_with_overflow(_rank, kind):
    twins = RankTwins(mlp(2), **kind)
    x, y = normal(0, 8, 6), normal(1, 8, 6)
    twins.pipe.prepare(x, target=y)
    optimizer, scaler = torch.optim.SGD(twins.pipe.parameters(), 0.1), torch.amp.GradScaler("cpu")
    before = twins.held()
    x[0, 0] = torch.inf  # tanh makes it finite, so only the first weight's gradient is not
    twins.pipe.step(x, target=y, loss_scale=scaler.scale(torch.ones(())))
    scaler.step(optimizer)
    scaler.update()
    assert_alike_where_shared([before, twins.held()])
    return scaler.get_scale()


def test_a_scaler_skips_on_all_ranks_or_on_none(kind):
    assert launch.run("threads", 2, scale_with_overflow, kind) == [32768, 32768]
