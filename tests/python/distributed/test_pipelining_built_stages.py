"""Stages from `build_stage`, and stages wrapped in DDP, against the unsplit model."""

import copy

import launch
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from pipelining_support import (
    WIDTH,
    Chain,
    assert_same_gradients_of,
    batch,
    own_indices,
    schedule_of,
    seeded,
    stage_count,
)
from support import assert_close
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import headrace as hr
from headrace._group import world
from headrace.compat.pipelining import PipelineStage, build_stage, pipe_split, pipeline


class Tangled(nn.Module):
    """The first stage's result and weight are read by all later ones, and `x` by the last."""

    def __init__(self, stages):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(stages))

    def forward(self, x, gate):
        first = y = self.layers[0](x).tanh()
        for layer in self.layers[1:]:
            pipe_split()
            y = F.linear(layer(y) + first, self.layers[0].weight).tanh()
        return y * gate + x


def split_tangled(stages):
    model = seeded(0, lambda: Tangled(stages))
    x, gate = batch(2)
    return copy.deepcopy(model), pipeline(model, (x,), {"gate": gate})


def tangled(rank, name):
    ranks = world().size
    count = stage_count(name, ranks)
    reference, pipe = split_tangled(count)
    indices = own_indices(name, rank, ranks, count)
    stages = [pipe.build_stage(i, torch.device("cpu")) for i in indices]
    schedule, is_last = schedule_of(name, stages), count - 1 in indices
    if rank > 0:
        with torch.no_grad():
            pipe.get_stage_module(indices[0]).get_parameter("layers.0.weight").zero_()
    for rows, gate_rank in (8, 0), (6, schedule.stage_index_to_group_rank[count - 1]):
        (x, y), gate = batch(rows), batch(rows, seed=2)[0]
        own_x, plain_x = x.clone().requires_grad_(), x.clone().requires_grad_()
        keywords = {"gate": gate} if rank == gate_rank else {}
        output = schedule.step(*[own_x][: rank == 0], target=y, **keywords)
        expected = reference(plain_x, gate)
        F.mse_loss(expected, y).backward()
        assert_close(output, expected if is_last else None)
        assert_close(own_x.grad, plain_x.grad if rank == 0 else None)
        for stage in stages:
            assert_same_gradients_of(stage.submod, reference)
    assert_close(schedule.eval(x, gate=gate), expected if is_last else None)
    with pytest.raises(hr.RankError, match=f'Stage {count - 1} reads the argument "gate". Pass it'):
        schedule.step(x, target=y)


@pytest.mark.parametrize("name", ["Schedule1F1B", "ScheduleInterleaved1F1B", "ScheduleDualPipeV"])
def test_skip_connections_and_tied_weights(name):
    launch.run("gloo", 2, tangled, name)


def grid(rank):
    """This rank's pipeline and its replicas."""
    groups = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3], [0, 2], [1, 3])]
    return groups[rank // 2], groups[2 + rank % 2]


def replicated_by_hand(rank, stages, replicas, name):
    chain, (x, y) = Chain(name, group=stages), batch(16)
    wrapped = [
        PipelineStage(
            DistributedDataParallel(chain.modules[i], process_group=replicas),
            i,
            len(chain.modules),
            "cpu",
            group=stages,
        )
        for i in chain.indices
    ]
    chain.schedule = schedule_of(name, wrapped)
    own_x, own_y = x.chunk(2)[rank // 2], y.chunk(2)[rank // 2]
    for _ in range(2):
        chain.call(own_x, target=own_y)
        F.mse_loss(chain.unsplit(x), y).backward()
        chain.check()
        with pytest.raises(hr.RankError, match="rank 2 failed in the forward pass of stage 0"):
            chain.call(own_x[:, : WIDTH - rank // 2], target=own_y)
        chain.check()
    if rank < 2:
        chain.call(x, method="eval")


def replicated_pipe(rank, stages, replicas):
    reference, pipe = split_tangled(2)
    module = pipe.get_stage_module(rank % 2)
    wrapped = DistributedDataParallel(module, process_group=replicas)
    schedule = schedule_of(
        "ScheduleGPipe", [build_stage(wrapped, rank % 2, pipe.info(), "cpu", stages)]
    )
    (x, y), gate = batch(16), batch(16, seed=2)[0]
    own_x, own_y, own_gate = (each.chunk(2)[rank // 2] for each in (x, y, gate))
    schedule.step(own_x, target=own_y, gate=own_gate)
    F.mse_loss(reference(x, gate), y).backward()
    assert_same_gradients_of(module, reference)
    return [parameter.grad for parameter in module.parameters()]


def on_four(rank):
    tangled(rank, "Schedule1F1B")
    stages, replicas = grid(rank)
    for name in "Schedule1F1B", "ScheduleZBVZeroBubble":
        replicated_by_hand(rank, stages, replicas, name)
    return replicated_pipe(rank, stages, replicas)


def test_four_ranks_as_one_pipeline_and_as_two_replicas():
    gradients = launch.run("gloo", 4, on_four, deadline=300)
    for rank in 0, 1:
        assert all(map(torch.equal, gradients[rank], gradients[rank + 2]))


def sparse_and_unused(rank):
    alone = [dist.new_group([each]) for each in range(2)][rank]
    model = seeded(0, lambda: nn.Sequential(nn.Embedding(5, WIDTH, sparse=True)))
    model.unused = nn.Parameter(torch.ones(2))
    reference, x, y = copy.deepcopy(model), torch.arange(8) % 5, batch()[1]
    stage = PipelineStage(DistributedDataParallel(model), 0, 1, "cpu", group=alone)
    schedule_of("ScheduleGPipe", [stage]).step(x.chunk(2)[rank], target=y.chunk(2)[rank])
    F.mse_loss(reference(x), y).backward()
    assert model.unused.grad is None
    assert_close(model[0].weight.grad.to_dense(), reference[0].weight.grad.to_dense())


def test_replicas_keep_sparse_and_missing_gradients():
    launch.run("gloo", 2, sparse_and_unused)
