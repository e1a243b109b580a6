"""Which rank holds which parameter or buffer, and how the copies stay up to date."""

import launch
import pytest
import torch
import torch.nn.functional as F
from ranks_support import RankTwins, assert_alike_where_shared, error_of, normal, randomized, words
from safetensors.torch import load_file
from support import (
    Around,
    Gpt,
    assert_close,
    mlp,
    token_loss,
)
from torch import nn
from torch.nn.utils.parametrize import register_parametrization

import headrace as hr


def freeze_and_leave_unused(_rank, kind):
    model = mlp(4)
    model[1][0].unused = nn.Parameter(torch.ones(3))
    twins = RankTwins(model, split=["2"], **kind)
    twins.step(normal(0, 8, 6), target=normal(1, 8, 6)).descend()
    twins.both(lambda each: each[:2].requires_grad_(False))
    twins.step(normal(2, 8, 6), target=normal(3, 8, 6))
    return list(twins.held())


def test_frozen_and_unused_parameters(kind):
    first, second = launch.run("threads", 2, freeze_and_leave_unused, kind)
    assert "1.0.unused" in first
    assert not set(first) & set(second)


def take_a_new_branch(_rank):
    def branch(self, hidden, x):
        hr.pipe_split()
        return self.rare(self.first(hidden)) if x[0, 0] > 5 else hidden.tanh()

    twins = RankTwins(Around(branch, rare=nn.Linear(6, 6)))
    x = normal(0, 8, 6)
    twins.step(x, target=normal(1, 8, 6)).descend()
    x[::2, 0] = 6
    for _ in range(2):
        twins.step(x, target=normal(1, 8, 6)).descend()


@pytest.mark.parametrize("transport", launch.THREADS)
def test_a_later_branch_reads_a_parameter_that_another_rank_holds(transport):
    launch.run(transport, 2, take_a_new_branch)


def start_tied_weights_apart(rank):
    twins = RankTwins(Gpt(), token_loss, seed=rank, schedule="1f1b")
    twins.pipe.prepare(words(0, 4, 3), target=words(1, 4, 3))
    return twins.held()


def test_a_tied_weight_starts_from_its_first_holders_values():
    assert_alike_where_shared(launch.run("threads", 2, start_tied_weights_apart))


def change_the_model_after_the_plan(_rank, kind, folder):
    twins = RankTwins(mlp(2), split=["1"], **kind)
    x, y = normal(0, 8, 6), normal(1, 8, 6)
    twins.step(x, target=y).descend()
    twins.both(lambda each: register_parametrization(each[1][0], "weight", nn.Identity()))
    twins.step(x, target=y).descend()
    twins.pipe.save(folder)
    twins.model[0][0] = nn.Linear(6, 6)
    for error in (error_of(twins.pipe, x), error_of(twins.pipe.save, folder)):
        assert '"0.0.weight" is new' in str(error)
    return twins.reference.state_dict()


def test_a_renamed_parameter_is_followed_and_a_new_one_refused(kind, tmp_path):
    expected = launch.run("threads", 2, change_the_model_after_the_plan, kind, tmp_path)[0]
    for name, tensor in saved_tensors(tmp_path).items():
        assert_close(tensor, expected[name], name)


def saved_tensors(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def use_two_pipelines(rank, kind, folder):
    twins = RankTwins(mlp(3), split=["1"], **kind)
    other = hr.Pipeline(twins.model, F.mse_loss, split=["2"], **kind)
    x, y = normal(0, 8, 6), normal(1, 8, 6)
    for _ in range(2):
        twins.step(x, target=y).descend()
        assert_close(other(x), twins.reference(x))
    assert "the pipeline's random number" in str(error_of([twins.pipe, other][rank], x))
    twins.pipe = other
    twins.step(x, target=y).descend()
    threads = hr.Pipeline(twins.model, F.mse_loss, ranks=2, **kind)
    assert "this process's copy is stale" in str(error_of(threads, x))
    other.save(folder)
    hr.load(folder, twins.model)
    assert_close(threads(x), twins.reference(x))


def test_a_second_pipeline_gets_the_trained_values(kind, tmp_path):
    launch.run("gloo", 2, use_two_pipelines, kind, tmp_path)


class CenteredLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("center", torch.zeros(()))

    def forward(self, output, target):
        self.center = 0.5 * self.center + output.detach().mean()
        return F.mse_loss(output, target)


def resume_the_losss_buffer(rank, kind, folder):
    losses = CenteredLoss(), CenteredLoss()
    first, second = (hr.Pipeline(randomized(mlp(2)), f, microbatches=1, **kind) for f in losses)
    first.step(normal(0, 8, 6), target=normal(1, 8, 6))
    first.save(folder)
    second.prepare(normal(0, 8, 6), target=normal(1, 8, 6))
    second.load(folder)
    if rank == first.plan.stages[-1].rank:
        assert losses[1].center == losses[0].center != 0


def test_a_buffer_of_the_loss_is_saved(kind, tmp_path):
    launch.run("threads", 2, resume_the_losss_buffer, kind, tmp_path)


def let_tied_copies_drift(rank):
    twins = RankTwins(Gpt(), token_loss, schedule="1f1b")
    twins.step(words(0, 4, 3), target=words(1, 4, 3))
    torch.optim.SGD(twins.pipe.parameters(), 0.1 + rank).step()
    return str(error_of(twins.pipe.step, words(0, 4, 3), target=words(1, 4, 3)))


def test_tied_copies_that_drift_are_noticed():
    for message in launch.run("threads", 2, let_tied_copies_drift):
        assert '"embed.weight" have drifted apart' in message


def train_with_a_stage_of_no_parameters(_rank):
    twins = RankTwins(nn.Sequential(nn.Linear(6, 6), nn.Tanh()), compile=False)
    for _ in range(2):
        twins.step(normal(0, 8, 6), target=normal(1, 8, 6)).descend()
    return list(twins.held())


def test_every_rank_has_a_parameter_for_its_optimizer():
    held = launch.run("threads", 2, train_with_a_stage_of_no_parameters)
    assert held == [["0.weight", "0.bias"], ["0.bias"]]
