"""Stages on devices, against a plain model on the CPU. What needs a GPU skips without one."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import (
    SCHEDULES,
    Block,
    Twins,
    assert_close,
    gradients,
    mlp,
    needs_gpu,
    rows,
    token_loss,
    tokens,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import headrace as hr
from headrace import _C

GPUS = torch.accelerator.device_count() if torch.accelerator.is_available() else 0
needs_two_gpus = [needs_gpu, pytest.mark.skipif(GPUS == 1, reason="needs two GPUs")]


@pytest.fixture(
    params=[
        pytest.param((["cpu", "cpu"], True), id="cpu-compiled"),
        pytest.param((["cpu", "cpu"], False), id="cpu-eager"),
        pytest.param(([0, 0], True), id="one-gpu-compiled", marks=needs_gpu),
        pytest.param(([0, 0], False), id="one-gpu-eager", marks=needs_gpu),
        pytest.param((["cpu", 0], False), id="cpu-then-gpu", marks=needs_gpu),
        pytest.param(([0, "cpu"], False), id="gpu-then-cpu", marks=needs_gpu),
        pytest.param(([0, 1], True), id="two-gpus-compiled", marks=needs_two_gpus),
        pytest.param(([1, 0], False), id="two-gpus-eager", marks=needs_two_gpus),
    ]
)
def placed(request):
    """Options for each way to place two ranks."""
    devices, compile = request.param
    return {"devices": [torch.device(each) for each in devices], "compile": compile}


class HostTwins(Twins):
    """The plain copy stays on the CPU."""

    def step(self, x, target):
        expected = self.loss_fn(self.reference(x.cpu()), target.cpu())
        expected.backward()
        loss = self.pipe.step(x, target=target)
        assert loss.device == x.device
        assert_close(loss.cpu(), expected, "loss")
        self.compare()

    def compare(self):
        expected = gradients(self.reference)
        largest = max(each.norm() for each in expected.values())
        for name, weight in self.model.named_parameters():
            assert weight.grad.device == weight.device
            assert_close(weight.grad.cpu(), expected[name], name, scale=largest)


def tied_transformer():
    model = nn.Sequential(
        nn.Embedding(31, 16), *(Block(16) for _ in range(3)), nn.Linear(16, 31, bias=False)
    )
    model[-1].weight = model[0].weight
    return model


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("mode", ["never", "always"])
def test_a_tied_transformer_at_two_shapes(placed, schedule, mode):
    twins = HostTwins(tied_transformer(), token_loss, schedule=schedule, checkpoint=mode, **placed)
    twins.step(tokens(), tokens())
    twins.step(tokens(5, 3), tokens(5, 3))


def graph_launches(step):
    with torch.profiler.profile() as profile:
        step()
    return sum("GraphLaunch" in each.name for each in profile.events())


@needs_gpu
@pytest.mark.parametrize(("ranks", "schedule"), [(1, "1f1b"), (2, "1f1b"), (2, "zb-v")])
@pytest.mark.parametrize("mode", ["never", "always"])
def test_shapes_that_repeat_are_replayed_as_graphs(ranks, schedule, mode):
    options = {"devices": [0] * ranks, "schedule": schedule, "checkpoint": mode}
    twins = HostTwins(tied_transformer(), token_loss, ranks=ranks, **options)
    optimizers = [torch.optim.SGD(m.parameters(), 0.1) for m in (twins.model, twins.reference)]
    for shape in [(8, 5), (5, 3)] * 3:
        twins.step(tokens(*shape), tokens(*shape))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert graph_launches(lambda: twins.step(tokens(8, 5), tokens(8, 5))) > 0


@needs_gpu
@pytest.mark.parametrize("autocast", [False, True])
def test_graphs_change_no_gradient_of_a_model_with_dropout(autocast, monkeypatch):
    def train(setting):
        monkeypatch.setenv("HEADRACE_CUDA_GRAPHS", setting)
        torch.manual_seed(0)
        model = nn.Sequential(mlp(2), nn.Dropout(0.3), mlp(2)).cuda()
        pipe, x, seen = hr.Pipeline(model, F.mse_loss, ranks=2), rows().cuda(), []
        for _ in range(4):
            model.zero_grad()
            with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
                pipe.step(x, target=x)
            seen.append([each.grad for each in model.parameters()])
        return seen

    torch.testing.assert_close(train("1"), train("0"), rtol=0, atol=0)


@needs_gpu
def test_the_plan_predicts_a_gpus_peak(monkeypatch):
    monkeypatch.setenv("HEADRACE_CUDA_GRAPHS", "0")
    x = torch.randn(65536, 1024, device="cuda")
    x[:64] @ x[:64].t()  # cuBLAS keeps a workspace
    before = torch.cuda.memory_allocated() - x.nbytes
    model = nn.Sequential(*(nn.Sequential(nn.Linear(1024, 1024), nn.GELU()) for _ in range(16)))
    pipe = hr.Pipeline(model.cuda(), lambda out, _y: out.square().mean(), ranks=1, microbatches=2)
    for _ in range(2):
        model.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        pipe.step(x, target=x)
    measured = torch.cuda.max_memory_allocated() - before
    assert pipe.plan.peak_bytes[0] == pytest.approx(measured, rel=0.05)


def test_prepare_moves_weights_under_an_optimizer(placed):
    twins = HostTwins(mlp(), **placed)
    weights = dict(twins.model.named_parameters())
    optimizers = [torch.optim.SGD(m.parameters(), 0.1, 0.9) for m in (twins.model, twins.reference)]
    x = rows()
    twins.both(lambda model: model(x).sum().backward())
    twins.pipe.prepare(x, target=x)
    for stage in twins.pipe.plan.stages:
        assert stage.device == placed["devices"][stage.rank]
        for name in stage.parameters:
            assert twins.model.get_parameter(name) is weights[name]
            assert weights[name].device == stage.device
    is_on_cpu = all(device.type == "cpu" for device in placed["devices"])
    assert ("device" in str(twins.pipe.plan)) != is_on_cpu
    for _ in range(3):
        twins.step(rows(), rows())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def test_a_call_is_differentiable_and_returns_to_the_batch(placed):
    twins = HostTwins(mlp(), **placed)
    plain_x = rows().requires_grad_()
    x = plain_x.detach().to(placed["devices"][0]).requires_grad_()
    output = twins.pipe(x)
    assert output.device == x.device
    output.square().sum().backward()
    twins.reference(plain_x).square().sum().backward()
    twins.compare()
    assert_close(x.grad.cpu(), plain_x.grad)


def test_verifying_clipping_and_a_failed_step(placed):
    twins = HostTwins(tied_transformer(), token_loss, **placed)
    twins.pipe.verify(tokens(), target=tokens())
    twins.step(tokens(), tokens())
    with pytest.raises(ValueError, match="batch_size"):
        twins.pipe.step(tokens(), target=tokens(8, 4))
    expected = nn.utils.clip_grad_norm_(twins.reference.parameters(), 0.1)
    assert_close(twins.pipe.clip_grad_norm(0.1).cpu(), expected)
    twins.compare()


def test_deferred_statistics(placed):
    model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6), nn.BatchNorm1d(6))
    reference, x = copy.deepcopy(model), rows(32)
    pipe = hr.Pipeline(model, F.mse_loss, split=["2"], deferred_batch_norm=True, **placed)
    pipe.step(x, target=x)
    reference(x)
    for name, buffer in model.named_buffers():
        assert buffer.device == placed["devices"][1]
        assert_close(buffer.cpu(), reference.get_buffer(name), name)


def test_a_recomputation_draws_the_same_masks(placed):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(6, 6), nn.Dropout()) for _ in range(2)))
    x, results = rows(), []
    for mode in ("never", "always"):
        model.zero_grad()
        torch.manual_seed(1)
        hr.Pipeline(model, F.mse_loss, checkpoint=mode, **placed).step(x, target=x)
        results.append(gradients(model))
    for name, gradient in results[0].items():
        assert_close(results[1][name].cpu(), gradient.cpu(), name)


class Recomputed(nn.Linear):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=True, preserve_rng_state=False)


def test_a_tied_weight_inside_a_reentrant_checkpoint(placed):
    model = nn.Sequential(nn.Linear(6, 6), Recomputed(6, 6))
    model[1].weight = model[0].weight
    HostTwins(model, **{**placed, "compile": False}).step(rows(), rows())


def test_a_loss_has_its_own_tensors_on_the_last_device(placed):
    loss_fn, target = nn.CrossEntropyLoss(weight=torch.rand(6)), torch.randint(6, (8,))
    twins = HostTwins(mlp(), loss_fn, schedule="1f1b", **placed)
    twins.loss_fn = copy.deepcopy(loss_fn)
    twins.step(rows(), target)
    assert loss_fn.weight.device == placed["devices"][1]


def test_devices_give_the_ranks(kind):
    devices = ("cpu", torch.device("cpu"), "cpu:0")
    twins = Twins(mlp(), ranks=None, devices=devices, **kind).step(rows(), target=rows())
    assert twins.pipe.plan.schedule.ranks == 3
    assert {stage.device for stage in twins.pipe.plan.stages} == {torch.device("cpu")}


def test_by_default_the_ranks_are_the_gpus_or_two_threads(kind):
    twins = HostTwins(mlp(16), ranks=None, **kind)
    twins.step(rows(), rows())
    expected = [torch.device(i) for i in range(GPUS)] or [torch.device("cpu")] * 2
    assert twins.pipe.plan.schedule.ranks == len(expected)
    assert all(stage.device == expected[stage.rank] for stage in twins.pipe.plan.stages)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": ["cpu"] * 2, "ranks": 3}, "ranks is 3 but devices names 2"),
        (
            {"devices": ["cpu"] * 2, "schedule": hr.make_schedule("1f1b", 3, 4)},
            "the schedule has 3 ranks but devices names 2",
        ),
        ({"devices": []}, "devices is empty"),
        ({"devices": "cpu"}, "must be a list"),
        ({"devices": 2}, "must be a list"),
        ({"devices": ["cpu", "gpu"]}, "names 'gpu', which is no device"),
        ({"devices": [None]}, "names None, which is no device"),
        ({"devices": [-1]}, "names -1, which is no device"),
        ({"devices": [99]}, "devices names .*99"),
        ({"devices": ["cuda:99"]}, "names cuda:99, but .* have only cpu"),
        ({"devices": ["meta"]}, "names meta, but .* have only cpu"),
        pytest.param({"devices": ["cpu", 0]}, "Pass compile=False", marks=needs_gpu),
    ],
)
def test_bad_devices(options, message):
    with pytest.raises(hr.ArgumentError, match=message):
        hr.Pipeline(mlp(), F.mse_loss, **options)


def test_weights_without_values_cannot_be_placed():
    pipe = hr.Pipeline(mlp().to("meta"), F.mse_loss, devices=["cpu"] * 2, compile=False)
    with pytest.raises(hr.ArgumentError, match="on the meta device"):
        pipe.step(rows(), target=rows())


@needs_gpu
def test_with_ranks_alone_a_model_stays_on_its_gpu_and_stream(kind):
    device = torch.device(GPUS - 1)
    twins = HostTwins(mlp(), **kind)
    with _C.new_stream(device):
        twins.model.to(device)
        twins.step(rows().to(device), rows().to(device))
    assert {stage.device for stage in twins.pipe.plan.stages} == {device}


@pytest.mark.parametrize("name", ["cpu", pytest.param(0, marks=needs_gpu)])
def test_a_side_stream_reads_a_view(name):
    device = torch.device(name)
    current, side = _C.current_stream(device), _C.new_stream(device)
    assert current == _C.default_stream(device)
    assert (side.device, side == current) == (device, name == "cpu")
    view = torch.arange(8.0, device=device)[4:]
    _C.wait_stream(side, current)
    _C.record_stream(view, side)
    _C.wait_stream(_C.current_stream(torch.device("cpu")), side)
    assert view.tolist() == [4, 5, 6, 7]
