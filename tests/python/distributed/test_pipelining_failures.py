"""What the schedules of `headrace.compat.pipelining` refuse, and how they fail."""

import os
import signal
import time

import pytest
import torch
import torch.nn.functional as F
from pipelining_support import WIDTH, Chain, batch, blocks, on_two, schedule_of, stage_count
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import headrace as hr
from headrace.compat import pipelining as ours
from headrace.compat.pipelining import PipelineStage


def on_call(module, number, action):
    """Runs `action` on the output of that call, counted from now."""
    calls = []

    def hook(_module, _inputs, output):
        calls.append(None)
        if len(calls) == number:
            action(output)

    return module.register_forward_hook(hook)


def spoil(*_):
    raise KeyError("spoilt")


def failing(rank, name, direction):
    chain, (x, y) = Chain(name), batch()
    chain.step_both(x, target=y)
    for stage in range(stage_count(name)):
        action = spoil if direction == "forward" else lambda output: output.register_hook(spoil)
        on_call(chain.modules[stage], 3, action)
        culprit = chain.schedule.stage_index_to_group_rank[stage]
        place = f"rank {culprit} failed in the {direction} pass of stage {stage}, micro-batch 2"
        with pytest.raises(hr.RankError, match=f"(?s){name}.step: {place}: .*spoilt") as caught:
            chain.call(x, target=y)
        assert caught.value.rank == culprit
        assert isinstance(caught.value.__cause__, KeyError) == (rank == culprit)
        chain.check()
        chain.step_both(x, target=y)


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("name", ["Schedule1F1B", "ScheduleZBVZeroBubble"])
def test_an_exception_reaches_all_ranks_and_changes_no_gradient(name, direction):
    on_two(failing, name, direction)


def interrupted(rank, victim, pids):
    def interrupt(_):
        os.kill(pids[victim], signal.SIGINT)
        time.sleep(0.5)

    chain, (x, y) = Chain("Schedule1F1B"), batch()
    on_call(chain.modules[0], 1, interrupt)
    with pytest.raises(KeyboardInterrupt if rank == victim else hr.RankError):
        chain.call(x, target=y)
    chain.step_both(x, target=y)


def own_pid(_):
    return os.getpid()


@pytest.mark.parametrize("victim", [0, 1], ids=["computing", "waiting"])
def test_ctrl_c_stops_a_step_and_the_next_works(victim):
    on_two(interrupted, victim, on_two(own_pid))


def bad_calls(rank):
    chain, (x, y) = Chain("ScheduleGPipe"), batch()

    def refused(pattern, call):
        with pytest.raises((hr.Error, TypeError), match=pattern):
            call()
        chain.step_both(x, target=y)

    def with_options(**options):
        return lambda: Chain("ScheduleGPipe", **options).call(x, target=y)

    refused("no target. Pass target=", lambda: chain.call(x))
    refused("losses is a tuple", lambda: chain.call(x, target=y, losses=() if rank else None))
    refused("3 micro-batches on rank 0 but for 4 on rank 1", lambda: chain.call(x[:3], target=y))
    refused(
        "disagree about what to do", lambda: chain.call(x, target=y, method=["step", "eval"][rank])
    )
    refused("gradients to be enabled", torch.no_grad()(lambda: chain.call(x, target=y)))
    refused("loss_fn is not given, but", with_options(loss_fn=F.mse_loss if rank else None))
    refused("microbatches is 2, but on rank 1 it is 3", with_options(microbatches=2 + rank))
    refused("scale_grads is false", with_options(scale_grads=bool(rank)))
    refused(r"shape \[2, 6\]. Reduce it", with_options(loss_fn=torch.sub))
    refused("returned a float", with_options(loss_fn=lambda *_: 1.0))
    refused("does not require grad", with_options(loss_fn=lambda out, _: out.sum().detach()))
    refused("the spec has 2", with_options(output_merge_spec=(None, None)))
    hook = on_call(chain.modules[0], 1, lambda _: chain.call(x, target=y))
    refused("running already", lambda: chain.call(x, target=y))
    hook.remove()


def test_a_bad_call_raises_on_all_ranks():
    on_two(bad_calls)


class Twice(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return y, y[:, :WIDTH]


class Overwrites(nn.Module):
    def forward(self, x, same):
        return x.mul_(2) + same


def aliased(_):
    chain, (x, y) = Chain("ScheduleGPipe", [Twice(WIDTH, WIDTH), Overwrites()]), batch()
    for method, mode in ("step", torch.enable_grad), ("eval", torch.inference_mode):
        with pytest.raises(hr.RankError, match="Stage 1 writes in place to an input"), mode():
            chain.call(x, target=y, method=method)


def test_a_write_to_one_of_two_aliases_is_refused():
    on_two(aliased)


def bad_stages(rank):
    from torch.distributed.fsdp import fully_shard

    def stages(indices, count):
        return [PipelineStage(nn.Identity(), i, count, "cpu") for i in indices]

    def refused(pattern, make, *args):
        with pytest.raises((ValueError, TypeError), match=pattern):
            make(*args)

    refused("Stage index 2 is out of range of 2", stages, [2], 2)
    refused("group size 2 cannot be larger than number of stages 1", stages, [0], 1)
    looped = stages([rank, rank + 2], 4)
    vee = rf"rank {rank} has the stages \[{rank}, {rank + 2}\], but .* \[{rank}, {3 - rank}\]"
    refused(vee, ours.ScheduleZBVZeroBubble, looped, 4)
    refused("has 2 stages per rank, not 1", ours.ScheduleDualPipeV, stages([rank], 2), 4)
    refused("num_stages is 4, but 2 ranks with 1 each", ours.ScheduleGPipe, looped[0], 4)
    refused("Pass a list", ours.ScheduleLoopedBFS, looped[0], 4)
    refused("was given a builtins.list for a stage", ours.ScheduleGPipe, looped, 4)
    refused("overrides forward_one_chunk", type, "Own", (PipelineStage,), {"forward_one_chunk": 0})
    pipe = ours.pipeline(nn.Sequential(*blocks(2)), (batch()[0],), None, {"0": ours.SplitPoint.END})
    refused("not stage 1 of", ours.build_stage, pipe.get_stage_module(0), 1, pipe.info(), "cpu")
    refused("holds a FSDPLinear", PipelineStage, fully_shard(nn.Linear(2, 2)), rank, 2, "cpu")
    wrapped = DistributedDataParallel(nn.Linear(2, 2))
    refused(
        "holds a DistributedDataParallel", PipelineStage, nn.Sequential(wrapped), rank, 2, "cpu"
    )
    wrapped.register_comm_hook(None, lambda state, bucket: None)
    refused("has a communication hook", PipelineStage, wrapped, rank, 2, "cpu")


def test_bad_stages_are_refused():
    on_two(bad_stages)


def test_a_stage_needs_a_group():
    with pytest.raises(ValueError, match="there is no group of ranks"):
        schedule_of("ScheduleGPipe", [PipelineStage(nn.Identity(), 0, 1, "cpu")])
