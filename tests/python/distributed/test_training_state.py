"""A checkpoint loses nothing of what trains a model, and can be written in the background."""

import resource
import shutil
import signal
import subprocess
import sys

import launch
import pytest
import torch
import torch.nn.functional as F
from ranks_support import error_of, normal, randomized, whole
from support import mlp
from torch import nn
from torch.optim import SGD, AdamW, lr_scheduler

import headrace as hr


class Warming(AdamW):
    """It keeps a count that only its own `state_dict` knows of."""

    count = 0

    def step(self):
        self.count += 1
        self.param_groups[0]["lr"] = 0.01 * self.count
        super().step()

    def state_dict(self):
        return super().state_dict() | {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]
        super().load_state_dict({key: state[key] for key in ("state", "param_groups")})


class Wrapping:
    """Its `state_dict` has a form of its own."""

    def __init__(self, parameters):
        self.inner = AdamW(parameters, 0.05)
        self.step, self.zero_grad = self.inner.step, self.inner.zero_grad

    @property
    def param_groups(self):
        return self.inner.param_groups

    def state_dict(self):
        return {"inner": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * (1 + self.calls / 10)

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def several(parameters):
    first, second = Warming(parameters[::2]), SGD(parameters[1::2], 0.1, momentum=0.9)
    scaler = torch.amp.GradScaler("cpu", init_scale=4, growth_interval=3)
    return [first, second, lr_scheduler.MultiStepLR(second, [1, 3]), scaler]


def train(_rank, folder, steps, make=several, fully_shard=False, background=False):
    model = randomized(nn.Sequential(*mlp(4), Counting()))
    pipe = hr.Pipeline(model, F.mse_loss, fully_shard=fully_shard)
    pipe.prepare(normal(0, 8, 6), target=normal(1, 8, 6))
    objects = make(list(pipe.parameters()))
    if hr.is_checkpoint(folder):
        pipe.load(folder, objects)
    while pipe.steps < steps:
        pipe.step(normal(pipe.steps, 8, 6), target=normal(9, 8, 6))
        for each in objects:
            if isinstance(each, torch.amp.GradScaler):
                each.scale(torch.ones(()))
                each.update(each.get_scale() * 2)
            else:
                each.step()
        model.zero_grad()
        pipe.save(folder, objects, background=background)
    pipe.finish_save()
    with pipe.gathered():
        state = [whole(each).detach().clone() for each in model.parameters()]
    return state, [each.get_scale() for each in objects if hasattr(each, "get_scale")]


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(("before", "after"), [(2, 2), (2, 4), (4, 1)])
def test_optimizers_schedulers_scalers_and_extra_state(before, after, background, tmp_path):
    expected = launch.run("threads", 1, train, tmp_path / "whole", 5)[0]
    launch.run("threads", before, train, tmp_path / "run", 2, several, before == 4, background)
    torch.testing.assert_close(
        launch.run("threads", after, train, tmp_path / "run", 5)[0], expected
    )
    assert not [*(tmp_path / "run").rglob("*.pending")]


def wrapping(parameters):
    return [Wrapping(parameters)]


def test_an_opaque_state_dict_needs_the_same_parameters(tmp_path):
    expected = train(0, tmp_path / "whole", 4, wrapping)
    train(0, tmp_path / "run", 2, wrapping)
    with pytest.raises(hr.ArgumentError, match="state_dict of its own"):
        launch.run("threads", 2, train, tmp_path / "run", 4, wrapping)
    torch.testing.assert_close(train(0, tmp_path / "run", 4, wrapping), expected)


class Unpicklable:
    def state_dict(self):
        return {"function": lambda: None}

    def load_state_dict(self, _state):
        raise AssertionError


def test_what_cannot_be_saved_whole_is_refused_before_anything_is_written(tmp_path):
    model = mlp()
    pipe, optimizer = hr.Pipeline(model), SGD(model.parameters())
    with pytest.raises(hr.ArgumentError, match=r"Unpicklable.*cannot be saved whole"):
        pipe.save(tmp_path / "run", [optimizer, Unpicklable()])
    with pytest.raises(hr.ArgumentError, match="two optimizers hold"):
        pipe.save(tmp_path / "run", [optimizer, AdamW(model.parameters())])
    assert not (tmp_path / "run").exists()
    pipe.save(tmp_path / "run", optimizer)
    with pytest.raises(hr.ArgumentError, match='no state of "Unpicklable'):
        pipe.load(tmp_path / "run", [optimizer, Unpicklable()])


def planned():
    pipe = hr.Pipeline(randomized(mlp()), F.mse_loss, timeout=20)
    pipe.prepare(normal(0, 8, 6), target=normal(1, 8, 6))
    return pipe


def save_on_one(rank, folder):
    pipe = planned()
    return str(error_of(pipe.save, folder, SGD(pipe.parameters()) if rank else None))


def test_an_optimizer_that_only_some_ranks_pass(tmp_path):
    for message in launch.run("threads", 2, save_on_one, tmp_path / "run"):
        assert "Pass it on all ranks" in message
    assert not (tmp_path / "run").exists()


def test_the_weights_load_without_the_training_files(tmp_path):
    model, other = mlp(), mlp()
    hr.Pipeline(model).save(tmp_path, SGD(model.parameters()))
    shutil.rmtree(tmp_path / "training")
    with pytest.raises(hr.ArgumentError, match="missing"):
        hr.load(tmp_path, other, SGD(other.parameters()))
    hr.load(tmp_path, other)
    torch.testing.assert_close(other.state_dict(), model.state_dict())


def save_to_a_full_disk(rank, folder):
    pipe = planned()
    if rank == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))
    pipe.save(folder, background=True)
    return str(error_of(pipe.finish_save))


def test_a_failure_in_the_background_reaches_all_ranks(tmp_path):
    for message in launch.run("gloo-plain", 2, save_to_a_full_disk, tmp_path, fresh=True):
        assert "File too large" in message
    assert not hr.is_checkpoint(tmp_path)


SAVING = """
import os, signal, sys, time, torch, headrace as hr
model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(8)))
pipe = hr.Pipeline(model)
for value in (1, 2, 3):
    for each in model.parameters():
        each.detach().fill_(value)
    if value < 3:
        pipe.save(sys.argv[1], background=True)
if sys.argv[2] != "exit":
    time.sleep(float(sys.argv[2]))
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize("ending", ["exit", "0", "0.02"])
def test_a_save_in_the_background_ends_whole_or_not_at_all(ending, tmp_path):
    ended = subprocess.run([sys.executable, "-c", SAVING, tmp_path, ending], check=False)
    assert ended.returncode == (0 if ending == "exit" else -signal.SIGKILL)
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(8)))
    hr.load(tmp_path, model)
    values = torch.cat([each.flatten() for each in model.parameters()]).unique().tolist()
    assert values == [2] or (values == [1] and ending != "exit")
