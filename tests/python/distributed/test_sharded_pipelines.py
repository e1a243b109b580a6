"""Pipelines of models whose parameters are sharded along a third axis."""

import copy
import re
import runpy
import sys
from functools import partial
from pathlib import Path

import launch
import pytest
import torch
import torch.nn.functional as F
from ranks_support import error_of, normal, randomized, words
from support import Gpt, assert_close, mlp, token_loss
from torch import nn

import headrace as hr
from headrace import Replicate, Shard

ROOT = Path(__file__).parents[3]
GPT_PLAN = {
    "blocks.*.qkv.*": [Shard(0)],
    "blocks.*.up.*": [Shard(0)],
    "blocks.*.out.weight": [Shard(1)],
    "blocks.*.down.weight": [Shard(1)],
    "embed.weight": [Shard(0)],
}
MLP_PLAN = {"0.*": [Shard(0)], "1.0.weight": [Shard(1)], "2.*": [Shard(0)]}


def test_the_example_follows_the_plain_model_and_moves_to_another_mesh(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["train_3d"])
    runpy.run_path(str(ROOT / "examples/train_3d.py"), run_name="__main__")
    lines = re.findall(r"on (. x . x .)  loss (\S+)  plain (\S+)", capsys.readouterr().out)
    assert [mesh for mesh, _, _ in lines] == ["2 x 2 x 2"] * 20 + ["2 x 1 x 4"] * 2
    for _, loss, plain in lines:
        assert float(loss) == pytest.approx(float(plain), rel=1e-4)
    assert float(lines[-1][1]) < float(lines[0][1]) - 1


class ShardedTwins:
    def __init__(self, model, plan, loss_fn=F.mse_loss, shape=(2, 2), **options):
        mesh = hr.Mesh(shape, names=("pp", "tp", "sp")[: len(shape)])
        self.plain, self.loss_fn = copy.deepcopy(randomized(model)), loss_fn
        self.model = hr.shard_module(model, mesh[mesh.names[1:]], plan)
        self.pipe = hr.Pipeline(model, loss_fn, mesh=mesh, microbatches=3, **options)

    def step(self, x, y):
        expected = self.loss_fn(self.plain(x), y)
        expected.backward()
        assert_close(self.pipe.step(x, target=y), expected, "loss")
        self.check_gradients()

    def check_gradients(self):
        expected = {name: each.grad for name, each in self.plain.named_parameters()}
        largest = max(each.norm() for each in expected.values())
        for name, parameter in self.pipe.named_parameters():
            assert hr.placements(parameter.grad) == hr.placements(parameter)
            assert_close(hr.full_tensor(parameter.grad), expected[name], name, scale=largest)


def train_gpt(_rank, schedule, checkpoint, folder):
    loss_fn = partial(token_loss, label_smoothing=0.1 if checkpoint == "always" else 0)
    twins = ShardedTwins(Gpt(), GPT_PLAN, loss_fn, schedule=schedule, checkpoint=checkpoint)
    for step, shape in enumerate([(7, 5), (2, 3)]):
        x, y = words(step, *shape), words(step + 9, *shape)
        y[1:4, 1:] = -100
        twins.step(x, y)
    expected = nn.utils.clip_grad_norm_(twins.plain.parameters(), 0.5)
    assert_close(twins.pipe.clip_grad_norm(0.5), expected)
    twins.check_gradients()
    optimizers = [torch.optim.SGD(m.parameters(), 0.1, 0.9) for m in (twins.pipe, twins.plain)]
    for optimizer in optimizers:
        optimizer.step()
    with torch.no_grad():
        assert_close(twins.pipe(x), twins.plain(x))
    twins.pipe.verify(x, target=y)
    twins.pipe.save(folder, optimizers[0])
    return twins.plain, optimizers[1]


@pytest.mark.parametrize(
    ("transport", "schedule", "checkpoint"),
    [("threads", "1f1b", "always"), ("ordered", "zb-v", "never"), ("gloo", "auto", "never")],
)
def test_a_gpt_with_ignored_targets_and_a_sharded_vocabulary(
    transport, schedule, checkpoint, tmp_path
):
    plain, expected = launch.run(transport, 4, train_gpt, schedule, checkpoint, tmp_path)[0]
    loaded = Gpt()
    optimizer = torch.optim.SGD(loaded.parameters(), 0.1, 0.9)
    hr.load(tmp_path, loaded, optimizer)
    for actual, wanted in zip(loaded.parameters(), plain.parameters(), strict=True):
        assert_close(actual, wanted)
        momenta = optimizer.state[actual], expected.state[wanted]
        assert_close(*(each["momentum_buffer"] for each in momenta), scale=1)


def reduce_a_cut_output(_rank):
    x, y = normal(0, 7, 6), normal(1, 7, 6)
    ShardedTwins(mlp(3), MLP_PLAN).step(x, y)
    ShardedTwins(mlp(3), MLP_PLAN, lambda out, y: (out - y).square().mean()).step(x, y)
    summed = partial(F.mse_loss, reduction="sum")
    ShardedTwins(mlp(3), MLP_PLAN, summed, reduction="sum").step(x, y)
    for loss_fn in (
        summed,
        lambda out, y: F.mse_loss(out, y).sqrt(),
        lambda out, _: out.var(0).sum(),
    ):
        ShardedTwins(mlp(3), MLP_PLAN, loss_fn).step(x, y)


def test_losses_of_an_output_that_is_cut():
    launch.run("threads", 4, reduce_a_cut_output)


def drop_out(rank, plan):
    model = randomized(nn.Sequential(*mlp(3), nn.Dropout()))
    mesh = hr.Mesh((2, 2), names=("pp", "tp"))
    pipe = hr.Pipeline(hr.shard_module(model, mesh["tp"], plan), F.mse_loss, mesh=mesh)
    torch.manual_seed(rank)
    return pipe.step(torch.ones(8, 6), target=torch.zeros(8, 6))


def test_masks_follow_the_first_ranks_seed_in_every_layout():
    cut, whole = (launch.run("gloo", 4, drop_out, p) for p in (MLP_PLAN, {"*": [Replicate()]}))
    for loss in cut + whole:
        assert_close(loss, whole[0])


failing_ranks = set()


@torch.library.custom_op("headrace_tests::fail_on_rank", mutates_args=())
def fail_on_rank(x: torch.Tensor, rank: int) -> torch.Tensor:
    if rank in failing_ranks and x.any():
        raise ValueError("boom")
    return x.clone()


fail_on_rank.register_autograd(lambda _, gradient: (gradient, None))
hr.register_rule("headrace_tests::fail_on_rank", "ij->ij")


def fail_in_one_shard(_rank, shape, plan):
    def fail(_, arguments):
        mesh, placements = hr.mesh_of(arguments[0]), hr.placements(arguments[0])
        shard = fail_on_rank(hr.to_local(arguments[0]), mesh.rank)
        return hr.from_local(shard, mesh, placements, shape=arguments[0].shape)

    twins = ShardedTwins(mlp(3), plan, shape=shape, split=["2"], timeout=30)
    twins.model[1].register_forward_pre_hook(fail)
    x, y = normal(0, 7, 6), normal(1, 7, 6)
    error = error_of(twins.pipe.step, x, target=y)
    failing_ranks.clear()
    twins.step(x, y)
    return error.rank, str(error)


@pytest.mark.parametrize(
    ("transport", "shape"), [("threads", (2, 2)), ("ordered", (2, 2)), ("threads", (2, 2, 2))]
)
def test_one_shards_failure_leaves_none_in_a_collective(transport, shape):
    plan = {name: placements * (len(shape) - 1) for name, placements in MLP_PLAN.items()}
    failing_ranks.add(1)
    for rank, message in launch.run(transport, 2 ** len(shape), fail_in_one_shard, shape, plan):
        assert rank == 1
        assert "rank 1 failed in the forward pass of stage 0" in message


def shard_wrongly(_rank):
    mesh, x = hr.Mesh((2, 2), names=("pp", "tp")), normal(0, 8, 6)
    cases = [(mesh["pp"], {"mesh": mesh}), (mesh["tp"], {"ranks": 2})]
    cases.append((mesh["tp"], {"mesh": mesh, "compile": False}))
    pipes = [hr.Pipeline(hr.shard_module(mlp(3), m, MLP_PLAN), F.mse_loss, **o) for m, o in cases]
    return [str(error_of(pipe.step, x, target=x)) for pipe in pipes]


def test_shards_must_share_a_compiled_stage():
    for across_stages, on_threads, eager in launch.run("threads", 4, shard_wrongly):
        assert 'as in mesh["tp"]' in across_stages
        assert 'as in mesh["tp"]' in on_threads
        assert "only compiled stages" in eager


def pass_what_stages_cannot_take(_rank):
    mesh, x = hr.Mesh((1, 2), names=("pp", "tp")), normal(0, 8, 6)

    def refusal(model, plan, argument=x, **options):
        pipe = hr.Pipeline(
            hr.shard_module(model, mesh["tp"], plan), F.mse_loss, mesh=mesh, **options
        )
        return str(error_of(pipe.step, argument, target=x))

    assert '"0.0.weight" is Partial' in refusal(mlp(1), {"*weight": [hr.Partial()]})
    rows = hr.distribute_tensor(x, mesh["tp"], [Shard(0)])
    assert 'argument "input" is sharded' in refusal(mlp(3), MLP_PLAN, rows)
    normalized = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6))
    assert "cannot be deferred" in refusal(
        normalized, {"0.*": [Shard(0)]}, deferred_batch_norm=True, per_microbatch=True
    )


def test_pending_parameters_sharded_arguments_and_deferred_statistics_are_refused():
    launch.run("threads", 2, pass_what_stages_cannot_take)


def save_after_one_rank_could_not(rank, folder):
    twins = ShardedTwins(Gpt(), GPT_PLAN, token_loss, timeout=10)
    twins.step(words(0, 6, 3), words(1, 6, 3))
    for culprit in range(4):
        optimizer = torch.optim.SGD(twins.pipe.parameters(), 0.1, 0.9)
        optimizer.step()
        if rank == culprit:
            next(iter(optimizer.state.values()))["odd"] = {1, 2}
        with pytest.raises(hr.Error, match="is a set"):
            twins.pipe.save(folder, optimizer)
        twins.pipe.save(folder)


def test_a_shard_that_cannot_save_leaves_the_ranks_in_step(tmp_path):
    launch.run("threads", 4, save_after_one_rank_could_not, tmp_path)
    assert hr.is_checkpoint(tmp_path)


def gradient_addresses(_rank):
    mesh, model = hr.Mesh((1, 2), names=("pp", "tp")), torch.nn.Linear(6, 6)
    hr.shard_module(model, mesh["tp"], {"weight": [hr.Shard(0)]})
    pipe, addresses, others = hr.Pipeline(model, F.mse_loss, mesh=mesh), set(), []
    for _ in range(4):
        pipe.step(torch.ones(4, 6), target=torch.ones(4, 6))
        addresses.add(hr.to_local(model.weight.grad).data_ptr())
        model.zero_grad()
        others += [torch.empty(3, 6) for _ in range(50)]  # these would take freed memory
    return len(addresses)


def test_a_sharded_gradient_is_the_memory_that_it_was_summed_in():
    assert launch.run("threads", 2, gradient_addresses) == [1, 1]
