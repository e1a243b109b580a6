"""A Pipe's gradients, statistics, modes, order of work and failures."""

import copy
import threading

import pytest
import torch
import torch.nn.functional as F
from support import assert_close, assert_same_gradients, mlp, needs_torchscript, rows
from sync_support import Do, compare, each_mode, pipe_of
from torch import nn

from headrace.compat.sync import Pipe, is_checkpointing, is_recomputing
from headrace.compat.sync.pipeline import _clock_cycles


@each_mode
@pytest.mark.parametrize("chunks", [1, 4, 16])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_gradients(checkpoint, chunks, requires_grad):
    compare(mlp(3), rows(10).requires_grad_(requires_grad), chunks=chunks, checkpoint=checkpoint)


@each_mode
def test_shared_frozen_and_unused_parameters(checkpoint):
    model = mlp(4)
    model[3][0].weight = model[1][0].weight
    model[0].requires_grad_(False)
    model[2][0].unused = nn.Parameter(torch.ones(1))
    compare(model, rows(), chunks=4, checkpoint=checkpoint)


@each_mode
def test_in_place_layers_at_a_partitions_edge(checkpoint):
    model = nn.Sequential(
        Do(lambda x: x.mul_(2)), nn.Linear(6, 6), nn.ReLU(inplace=True), nn.Linear(6, 6)
    )
    compare(model, rows(), chunks=4, checkpoint=checkpoint)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, note=lambda: None):
        ctx.note = note
        return x

    @staticmethod
    def backward(ctx, gradient):
        ctx.note()
        return -gradient, None


@each_mode
def test_a_custom_autograd_function(checkpoint):
    model = nn.Sequential(nn.Linear(6, 6), Do(Reverse.apply), nn.Linear(6, 6))
    compare(model, rows(), chunks=2, checkpoint=checkpoint)


def test_a_hundred_and_more_partitions():
    model = nn.Sequential(*(nn.Linear(6, 6) if i % 16 == 0 else nn.Tanh() for i in range(128)))
    compare(model, rows(), steps=1, chunks=2)


@each_mode
def test_two_calls_before_one_backward(checkpoint):
    model, x = mlp(2), rows()
    reference, pipe = copy.deepcopy(model), Pipe(model, chunks=2, checkpoint=checkpoint)
    pipe(pipe(x).local_value()).local_value().sum().backward()
    reference(reference(x)).sum().backward()
    assert_same_gradients(model, reference)


def test_a_parameters_hook_gets_the_whole_gradient():
    pipe, seen = Pipe(mlp(2), chunks=4), []
    pipe[0].weight.register_hook(seen.append)
    pipe(rows()).local_value().sum().backward()
    (gradient,) = seen
    assert_close(gradient, pipe[0].weight.grad)


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_layer():
    model, x = mlp(2), rows()
    reference = copy.deepcopy(model)
    model[0] = torch.jit.script(model[0])
    Pipe(model, chunks=2)(x).local_value().sum().backward()
    reference(x).sum().backward()
    assert_same_gradients(model, reference)


def test_a_tensor_that_leaves_by_a_hook_has_no_way_back():
    pipe, kept = Pipe(mlp(2)), []
    pipe.partitions[1].register_forward_hook(lambda *args: kept.append(args[2]))
    pipe(rows())
    with pytest.raises(RuntimeError, match=r"left its stage.*Return it from the layer"):
        kept[0].sum().backward()


def test_lazy_layers():
    model, x = nn.Sequential(nn.LazyLinear(4), nn.LazyLinear(2)), rows()
    Pipe(model, chunks=2, checkpoint="never")(x).local_value().sum().backward()
    expected = torch.autograd.grad(model(x).sum(), list(model.parameters()))
    for parameter, gradient in zip(model.parameters(), expected, strict=True):
        assert_close(parameter.grad, gradient)


def test_recomputation_repeats_the_dropout_masks():
    pipe = Pipe(nn.Sequential(nn.Dropout(0.3), nn.Dropout(0.3)), chunks=4, checkpoint="always")
    x = torch.ones(4, 64, requires_grad=True)
    y = pipe(x).local_value()
    y.sum().backward()
    assert_close(x.grad, y)
    assert len(y.unique(dim=0)) == 4
    assert not torch.equal(pipe(x).local_value(), y)


PLAIN, FIRST, AGAIN = (False, False), (True, False), (False, True)


@pytest.mark.parametrize(
    ("checkpoint", "training", "expected"),
    [
        ("always", True, [FIRST] * 3 + [AGAIN] * 3),
        ("except_last", True, [FIRST, FIRST, PLAIN, AGAIN, AGAIN]),
        ("never", True, [PLAIN] * 3),
        ("always", False, [PLAIN] * 3),
    ],
)
def test_which_runs_are_checkpointed(checkpoint, training, expected):
    runs = []

    def layer(x):
        runs.append((is_checkpointing(), is_recomputing()))
        return x.sin(), torch.tensor([False])

    pipe = pipe_of(layer, lambda x, _: x * 2, chunks=3, checkpoint=checkpoint).train(training)
    x = rows(3).requires_grad_()
    pipe(x).local_value().sum().backward()
    assert runs == expected
    assert_close(x.grad, 2 * x.cos())
    assert (is_checkpointing(), is_recomputing()) == PLAIN


def test_attributes_may_change_between_calls():
    pipe, x = pipe_of(lambda x: (x, is_checkpointing())), rows().requires_grad_()
    assert pipe(x).local_value()[1] == [False]
    pipe.chunks, pipe.checkpoint = 2, "always"
    assert pipe(x).local_value()[1] == [True, True]


@each_mode
@pytest.mark.parametrize("momentum", [0.1, None])
def test_deferred_batch_norm(checkpoint, momentum):
    model = nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3, momentum=momentum))
    whole, chunked = copy.deepcopy(model), copy.deepcopy(model)
    pipe = Pipe(model, chunks=4, checkpoint=checkpoint, deferred_batch_norm=True)
    for count in (8, 7, 3):
        x = torch.randn(count, 3, 4, 4) + torch.arange(count).view(-1, 1, 1, 1)
        target = torch.randn_like(x)
        F.mse_loss(pipe(x).local_value(), target).backward()
        F.mse_loss(torch.cat([chunked(part) for part in x.chunk(4)]), target).backward()
        whole(x)
        for name, expected in whole[1].named_buffers():
            assert_close(getattr(pipe[1], name), expected, name)
    assert_close(pipe[1].weight.grad, chunked[1].weight.grad)
    assert_close(pipe.eval()(x).local_value(), whole.eval()(x))


@each_mode
def test_batch_norm_is_otherwise_updated_once_per_microbatch(checkpoint):
    model, x = nn.Sequential(nn.BatchNorm1d(6)), rows()
    reference = copy.deepcopy(model)
    Pipe(model, chunks=2, checkpoint=checkpoint)(x).local_value().sum().backward()
    for part in x.chunk(2):
        reference(part)
    for actual, expected in zip(model.buffers(), reference.buffers(), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_grad_mode_reaches_the_workers(mode):
    model, x, seen = mlp(2), rows(), []
    pipe = Pipe(model, chunks=2)
    pipe.partitions[1].register_forward_hook(lambda *args: seen.append(args[2].requires_grad))
    with mode():
        output = pipe(x).local_value()
    assert [*seen, output.requires_grad] == [mode is torch.enable_grad] * 3
    assert_close(output, model(x))


@each_mode
def test_autocast_reaches_the_workers(checkpoint):
    model, x = mlp(2), rows()
    reference = copy.deepcopy(model)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        outputs = Pipe(model, chunks=2, checkpoint=checkpoint)(x).local_value(), reference(x)
    assert_close(*outputs, tolerance=1e-2)
    for output in outputs:
        output.sum().backward()
    assert_same_gradients(model, reference, tolerance=2e-2)


def logging_pipe(log, partitions, act=lambda i, j: None, **options):
    """Micro-batch i holds the number i."""

    def layer(j):
        def run(x):
            act(int(x.item()), j)
            log.append((int(x.item()), j))
            return x

        return run

    return pipe_of(*map(layer, range(partitions)), **options)


def test_forward_runs_in_ticks_whose_tasks_overlap():
    log, ticks = [], list(_clock_cycles(4, 3))
    barriers = [threading.Barrier(len(tick), timeout=60) for tick in ticks]
    logging_pipe(log, 3, lambda i, j: barriers[i + j].wait(), chunks=4)(torch.arange(4.0))
    assert sorted(log) == sorted(pair for tick in ticks for pair in tick)
    assert log == sorted(log, key=sum)


@each_mode
def test_backward_takes_the_microbatches_in_reverse(checkpoint):
    logs = [], []
    layers = [lambda x, log=log: Reverse.apply(x, lambda: log.append(x.item())) for log in logs]
    pipe = pipe_of(*layers, chunks=4, checkpoint=checkpoint)
    pipe(torch.arange(4.0, requires_grad=True)).local_value().sum().backward()
    assert logs == ([3, 2, 1, 0], [3, 2, 1, 0])


class ExpectedError(Exception):
    pass


@pytest.mark.parametrize("failing", [(0, 0), (0, 3), (2, 1), (3, 0), (3, 3)])
def test_the_failing_tick_completes_and_is_the_last(failing):
    log, errors = [], [ExpectedError()]

    def act(i, j):
        if errors and (i, j) == failing:
            raise errors[0]

    pipe, x = logging_pipe(log, 4, act, chunks=4), torch.arange(4.0)
    with pytest.raises(ExpectedError) as caught:
        pipe(x)
    assert caught.value is errors.pop()
    assert caught.traceback[-1].name == "act"
    done = {(i, j) for i in range(4) for j in range(4) if i + j <= sum(failing)}
    assert set(log) == done - {failing}
    assert torch.equal(pipe(x).local_value(), x)


@pytest.mark.parametrize("where", ["recomputation", "backward"])
def test_an_exception_in_the_backward_pass(where):
    error = ExpectedError()

    def fail():
        raise error

    def layer(x):
        return fail() if where == "recomputation" and is_recomputing() else Reverse.apply(x, fail)

    pipe = Pipe(nn.Sequential(nn.Linear(6, 6), Do(layer), nn.Linear(6, 6)), 2, "always")
    loss = pipe(rows()).local_value().sum()
    with pytest.raises(ExpectedError) as caught:
        loss.backward()
    assert caught.value is error
    assert all(each.grad is None for each in pipe.parameters())
