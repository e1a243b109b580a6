"""The schedules of `headrace.compat.pipelining`, against the unsplit model and PyTorch's own."""

import functools
import inspect
import os
import subprocess
import sys
from pathlib import Path

import launch
import pytest
import torch
import torch.nn.functional as F
from pipelining_support import (
    SCHEDULES,
    WIDTH,
    Chain,
    assert_same_gradients_of,
    batch,
    blocks,
    on_two,
    seeded,
    stage_count,
)
from support import assert_close
from torch import nn
from torch.utils.checkpoint import checkpoint

from headrace.compat import pipelining as ours
from headrace.compat.pipelining.microbatch import TensorChunkSpec, _Replicate, sum_reducer
from headrace.compat.pipelining.schedules import get_schedule_class

WHOLE_AND_SPLIT = ["Schedule1F1B", "ScheduleZBVZeroBubble"]
SUM = functools.partial(F.mse_loss, reduction="sum")


def test_it_has_the_originals_names_and_signatures():
    from torch.distributed import pipelining as theirs

    def formals(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    for name in SCHEDULES:
        assert get_schedule_class(name.removeprefix("Schedule").upper()) is getattr(ours, name)
    if not torch.__version__.startswith("2.13"):
        return
    assert set(theirs.__all__) <= set(ours.__all__)
    for name in [*SCHEDULES, "PipelineStage", "build_stage"]:
        assert formals(getattr(ours, name)) == formals(getattr(theirs, name)), name
    for owner, method in (
        ("Pipe", "build_stage"),
        ("Schedule1F1B", "step"),
        ("Schedule1F1B", "eval"),
    ):
        own, other = (getattr(getattr(each, owner), method) for each in (ours, theirs))
        assert formals(own) == formals(other), method


def like_pytorch(_, name, loss_fn, scale_grads):
    from torch.distributed import pipelining as theirs

    x, y = batch()
    chains, results = [], []
    for package in ours, theirs:
        chain = Chain(name, package=package, loss_fn=loss_fn, scale_grads=scale_grads)
        losses = ["stale"]
        output = chain.call(x, target=y, losses=losses)
        chains.append(chain)
        results.append([output, *losses] if chain.is_last else [output])
        assert chain.is_last or losses == ["stale"]
    for own, other in zip(*results, strict=True):
        assert_close(own, other)
    assert_same_gradients_of(chains[0].modules, chains[1].modules)


@pytest.mark.parametrize("name", SCHEDULES)
def test_losses_outputs_and_gradients_are_pytorchs(name):
    on_two(like_pytorch, name, F.mse_loss, True)


@pytest.mark.parametrize(("loss_fn", "scale"), [(SUM, False), (SUM, True), (F.mse_loss, False)])
def test_scale_grads_is_pytorchs(loss_fn, scale):
    on_two(like_pytorch, "ScheduleGPipe", loss_fn, scale)


def changing_batches(_, name, per_rank=None):
    chain = Chain(name, per_rank and blocks(2 * per_rank))
    for seed, sizes in enumerate([(8,), (10,), (3,), (1, 2), (8, 5)]):
        x, y = batch(*sizes, seed=seed)
        chain.step_both(x, target=y)


@pytest.mark.parametrize("name", SCHEDULES)
def test_steps_on_changing_batches_add_up(name):
    on_two(changing_batches, name)


@pytest.mark.parametrize("per_rank", [1, 3])
def test_a_looped_schedule_takes_any_number_of_stages(per_rank):
    on_two(changing_batches, "ScheduleInterleavedZeroBubble", per_rank)


@pytest.mark.parametrize(("transport", "ranks"), [("threads", 1), ("ordered", 3)])
@pytest.mark.parametrize("name", SCHEDULES)
def test_other_groups(transport, ranks, name):
    launch.run(transport, ranks, changing_batches, name)


def ignored_targets(_, name):
    chain = Chain(name, loss_fn=F.cross_entropy)
    target = torch.tensor([-100, -100, -100, -100, 2, 3, 0, 5, 4, -100])
    chain.step_both(batch(10)[0], target=target, loss_fn=F.cross_entropy)


@pytest.mark.parametrize("name", WHOLE_AND_SPLIT)
def test_a_mean_over_ignored_targets_is_the_whole_batchs(name):
    on_two(ignored_targets, name)


def evaluation(_, name):
    chain, (x, y) = Chain(name), batch()
    expected = chain.unsplit(x)
    for mode in torch.enable_grad, torch.no_grad, torch.inference_mode:
        losses = []
        with mode():
            output = chain.call(x, target=y, losses=losses, method="eval")
        assert_close(output, expected if chain.is_last else None)
        if chain.is_last:
            pairs = zip(expected.chunk(4), y.chunk(4), strict=True)
            assert_close(torch.stack(losses), torch.stack([F.mse_loss(*each) for each in pairs]))
        chain.check()
        chain.step_both(x, target=y)
    assert chain.call(x, target=y, return_outputs=False) is None
    assert chain.call(x, method="eval", return_outputs=False) is None
    plain = Chain(name, loss_fn=None)
    assert_close(plain.call(x), expected if plain.is_last else None)


@pytest.mark.parametrize("name", WHOLE_AND_SPLIT)
def test_evaluation_changes_no_gradient(name):
    on_two(evaluation, name)


class Scaled(nn.Module):
    """Its batch lies along dimension 1."""

    def __init__(self, is_last):
        super().__init__()
        self.linear, self.is_last = nn.Linear(WIDTH, WIDTH), is_last

    def forward(self, x, *, mask, table, gain):
        y = self.linear(x * mask[:, None]) @ table * gain
        return {"y": y, "total": y.sum()} if self.is_last else y


def specs(_, name):
    def loss_fn(output, target, weight):
        return weight * SUM(output["y"], target["y"].transpose(0, 1))

    count = stage_count(name)
    chain = Chain(
        name,
        seeded(0, lambda: nn.ModuleList(Scaled(i == count - 1) for i in range(count))),
        loss_fn=loss_fn,
        scale_grads=False,
        args_chunk_spec=(TensorChunkSpec(1),),
        kwargs_chunk_spec={"mask": TensorChunkSpec(0), "table": _Replicate, "gain": _Replicate},
        output_merge_spec={"y": TensorChunkSpec(1), "total": sum_reducer},
    )
    x, y = batch(3, 8)
    target = {"y": y.transpose(0, 1)}
    kwargs = {"mask": torch.arange(8) % 3 > 0, "table": batch(WIDTH)[0], "gain": 0.5}
    output = chain.call(x, target=target, loss_kwargs={"weight": 3}, **kwargs)
    expected = chain.unsplit(x, **kwargs)
    loss_fn(expected, target, 3).backward()
    chain.check()
    for key in expected if chain.is_last else ():
        assert_close(output[key], expected[key], key)


@pytest.mark.parametrize("name", WHOLE_AND_SPLIT)
def test_keywords_and_specs(name):
    on_two(specs, name)


class Awkward(nn.Module):
    """Writes to its input, uses one weight twice and another never, and hands on all sorts."""

    def __init__(self, is_last):
        super().__init__()
        self.linear, self.unused = nn.Linear(WIDTH, WIDTH), nn.Linear(2, 2)
        self.is_last = is_last

    def forward(self, x, positions=None, extras=None, nothing=None):
        if extras is None:
            x, positions, extras = x * 1, torch.arange(WIDTH), {"flag": True, "side": x.cos()}
        assert (nothing, extras["flag"]) == (None, True)
        y = self.linear(self.linear(x.relu_()).tanh()) + positions + extras["side"]
        return y if self.is_last else [y, positions, {"flag": True, "side": 2 * y}, None]


def awkward(_, name):
    count = stage_count(name)
    chain = Chain(
        name, seeded(0, lambda: nn.ModuleList(Awkward(i == count - 1) for i in range(count)))
    )
    x, y = batch()
    chain.step_both(x, target=y)
    for frozen in 0, count - 1:
        for modules in chain.modules, chain.reference:
            modules.zero_grad()
            modules.requires_grad_(True)[frozen].requires_grad_(False)
        chain.step_both(x, target=y)


@pytest.mark.parametrize("name", WHOLE_AND_SPLIT)
def test_awkward_and_frozen_stages(name):
    on_two(awkward, name)


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(2.0))

    def forward(self, output, target):
        return F.mse_loss(output * self.temperature, target)


def outside_weights(_, name):
    before, own_before, loss_fn, own_loss_fn = blocks(1, 5), blocks(1, 5), Tempered(), Tempered()
    chain, (x, y), seen = Chain(name, loss_fn=own_loss_fn), batch(), []
    weight = chain.modules[chain.indices[0]][0].weight
    weight.register_hook(seen.append)
    chain.call(own_before[0](x), target=y)
    loss_fn(chain.unsplit(before[0](x)), y).backward()
    chain.check()
    assert_close(torch.cat(seen), weight.grad)
    if chain.is_first:
        assert_same_gradients_of(own_before, before)
    if chain.is_last:
        assert_same_gradients_of(own_loss_fn, loss_fn)


@pytest.mark.parametrize("name", WHOLE_AND_SPLIT)
def test_gradients_reach_the_input_the_loss_and_hooks(name):
    on_two(outside_weights, name)


class Checkpointed(nn.Module):
    def __init__(self, block, reentrant):
        super().__init__()
        self.block, self.reentrant, self.runs = block, reentrant, 0

    def run(self, x):
        self.runs += 1
        return self.block(x)

    def forward(self, x):
        return checkpoint(self.run, x, use_reentrant=self.reentrant)


def checkpoints(_, name):
    modules = nn.ModuleList(
        Checkpointed(block, i % 2 == 1) for i, block in enumerate(blocks(stage_count(name)))
    )
    chain, (x, y) = Chain(name, modules), batch()
    chain.step_both(x, target=y)
    chain.step_both(x, target=y)
    assert {modules[i].runs for i in chain.indices} == {2 * 2 * 4}


@pytest.mark.parametrize("name", WHOLE_AND_SPLIT)
def test_checkpoints_recompute_once(name):
    on_two(checkpoints, name)


def autocast_and_dropout(_):
    from torch.distributed import pipelining as theirs

    chains, (x, y) = [], batch()
    for package in ours, theirs:
        modules = nn.ModuleList(nn.Sequential(nn.Dropout(), block) for block in blocks(2))
        chains.append(Chain("Schedule1F1B", modules, package))
        torch.manual_seed(3)
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=package is ours):
            with torch.random.fork_rng(devices=[]):
                if package is ours:
                    chains[-1].call(x, target=y, method="eval")
            chains[-1].call(x, target=y)
    assert_same_gradients_of(chains[0].modules, chains[1].modules)


def test_autocast_and_dropout_are_pytorchs():
    on_two(autocast_and_dropout)


class LeavesItsWeight(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, module, _):
        ctx.module, ctx.x = module, x.detach()
        return x @ module.weight

    @staticmethod
    def backward(ctx, gradient):
        ctx.module.pending.append((ctx.x, gradient))
        return gradient @ ctx.module.weight.T, None, None


class Deferring(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = (nn.Parameter(torch.ones(n, WIDTH)) for n in (WIDTH, 1))
        self.pending, self.most_pending, self.defers = [], 0, False

    def forward(self, x):
        product = LeavesItsWeight.apply(x, self, self.weight) if self.defers else x @ self.weight
        return (product + self.bias).tanh()

    def finish(self):
        self.most_pending = max(self.most_pending, len(self.pending))
        x, gradient = self.pending.pop(0)
        self.weight.grad += x.T @ gradient


def deferred_weights(_, name):
    def options(module):
        module.defers, module.weight.grad = True, torch.zeros(WIDTH, WIDTH)
        return {"dw_builder": lambda: module.finish}

    modules = seeded(0, lambda: nn.ModuleList(Deferring() for _ in range(stage_count(name))))
    chain, (x, y) = Chain(name, modules, stage_options=options), batch()
    chain.step_both(x, target=y)
    chain.step_both(x, target=y)
    return max(module.most_pending for module in modules)


def test_dw_builder_runs_as_the_w_pass():
    assert max(on_two(deferred_weights, "Schedule1F1B")) == 1
    assert max(on_two(deferred_weights, "ScheduleInterleavedZeroBubble")) > 1


def compiled(_):
    chain = Chain("ScheduleZBVZeroBubble")
    for stage in chain.stages:
        stage.submod = torch.compile(stage.submod, backend="eager")
    for rows in 8, 10:
        x, y = batch(rows)
        chain.step_both(x, target=y)


def test_stages_under_torch_compile():
    launch.run("threads", 1, compiled)


def tensor_parallel(_):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import parallel

    def block():
        return nn.Sequential(nn.Linear(WIDTH, 8), nn.Tanh(), nn.Linear(8, WIDTH))

    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("pp", "tp"))
    modules = seeded(0, lambda: nn.ModuleList([block(), block()]))
    chain, (x, y) = Chain("ScheduleZBVZeroBubble", modules, group=mesh["pp"].get_group()), batch()
    for module in modules:
        styles = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        parallel.parallelize_module(module, mesh["tp"], styles)
    for _ in range(2):
        chain.call(x, target=y)
        F.mse_loss(chain.unsplit(x), y).backward()
    for own, plain in zip(modules.parameters(), chain.reference.parameters(), strict=True):
        assert_close(own.grad.full_tensor(), plain.grad)


def test_dtensor_weights_within_stages():
    on_two(tensor_parallel)


def test_a_script_for_pytorch_runs_with_its_import_changed(tmp_path):
    original = Path(__file__).with_name("pipelining_script.py").read_text()
    script = tmp_path / "script.py"
    script.write_text(
        original.replace("torch.distributed.pipelining", "headrace.compat.pipelining")
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(
        [*torchrun, *local, script], env=environment, stdout=subprocess.PIPE, text=True
    ) as launcher:
        try:
            output, _ = launcher.communicate(timeout=launch.DEADLINE)
        finally:
            launcher.terminate()  # torchrun then ends its ranks
    assert launcher.returncode == 0
    assert output.count("headrace.compat.pipelining.schedules trained") == 2
