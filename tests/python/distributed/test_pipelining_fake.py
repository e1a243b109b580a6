"""One rank alone, on PyTorch's backend "fake"."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from pipelining_support import WIDTH, assert_same_gradients_of, batch, blocks, schedule_of
from torch.testing._internal.distributed.fake_pg import FakeStore

import headrace as hr
from headrace.compat.pipelining import PipelineStage


@pytest.fixture
def join():
    yield lambda rank, ranks: dist.init_process_group(
        "fake", store=FakeStore(), rank=rank, world_size=ranks
    )
    dist.destroy_process_group()


def test_a_group_of_one_trains(join):
    join(0, 1)
    module, (x, y) = blocks(1)[0], batch()
    plain = copy.deepcopy(module)
    schedule_of("ScheduleGPipe", [PipelineStage(module, 0, 1, "cpu")]).step(x, target=y)
    F.mse_loss(plain(x), y).backward()
    assert_same_gradients_of(module, plain)


@pytest.mark.parametrize("rank", range(4))
def test_a_rank_runs_its_own_order_on_zeros(join, rank):
    join(rank, 4)
    module, (x, y), order = blocks(1)[0], batch(), []
    plain = copy.deepcopy(module)

    def note(_module, _inputs, output):
        order.append("F")
        output.register_hook(lambda _: order.append("B"))

    module.register_forward_hook(note)
    stage = PipelineStage(module, rank, 4, "cpu", input_args=torch.empty(2, WIDTH, device="meta"))
    output = schedule_of("Schedule1F1B", [stage]).step(*[x][rank:], target=y if rank == 3 else None)
    assert "".join(order) == "F" * (3 - rank) + "FB" * (rank + 1) + "B" * (3 - rank)
    assert (output is None) == (rank < 3)
    (F.mse_loss(plain(torch.zeros_like(x)), y) * (rank == 3)).backward()
    assert_same_gradients_of(module, plain)


def test_several_stages_on_a_rank(join):
    join(0, 2)
    modules, (x, y) = blocks(2), batch()
    stages = [
        PipelineStage(module, index, 4, "cpu", input_args=(x[:2],))
        for module, index in zip(modules, (0, 3), strict=True)
    ]
    output = schedule_of("ScheduleZBVZeroBubble", stages).step(x, target=y)
    torch.testing.assert_close(output, modules[1](torch.zeros_like(x)))


def test_what_needs_the_other_ranks_is_refused(join):
    join(1, 2)
    with pytest.raises(hr.ArgumentError, match="pass one micro-batch's inputs as input_args"):
        schedule_of("ScheduleGPipe", [PipelineStage(blocks(1)[0], 1, 2, "cpu")])
    with pytest.raises(hr.ArgumentError, match='"fake" moves no data'):
        hr.Pipeline(blocks(1)[0], F.mse_loss)
