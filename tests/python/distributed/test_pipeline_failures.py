"""When one rank of a pipeline fails, differs, dies or stops, every rank says so and none hangs."""

import os
import signal
import threading
import time

import launch
import pytest
import torch
import torch.nn.functional as F
from network import two_machines
from ranks_support import RankTwins, error_of, normal, randomized, words
from support import Apply, Around, around, gradients, mlp
from torch import nn

import headrace as hr

X, Y = normal(0, 8, 6), normal(1, 8, 6)


def has_no_gradient(model):
    return all(each is None for each in gradients(model).values())


def raise_in_a_stage(rank, place):
    armed = [True]

    def act(now):
        if armed[0] and now == place:
            raise ValueError("boom")

    def layer(_, x):
        act("forward")
        x.register_hook(lambda _: act("backward"))
        return x

    twins = RankTwins(around(layer), split=["1"], compile=False)
    error = error_of(twins.pipe.step, X, target=Y)
    assert has_no_gradient(twins.model)
    assert isinstance(error.__cause__, ValueError) == (rank == 1)
    armed[0] = False
    twins.step(X, target=Y)
    return type(error), error.rank, str(error)


@pytest.mark.parametrize("transport", [*launch.TRANSPORTS, "gloo-plain"])
@pytest.mark.parametrize("place", ["forward", "backward"])
def test_an_exception_is_raised_on_all_ranks_and_the_next_step_works(transport, place):
    for kind, rank, message in launch.run(transport, 2, raise_in_a_stage, place):
        assert (kind, rank) == (hr.RankError, 1)
        assert f"rank 1 failed in the {place} pass of stage 1, micro-batch" in message
        assert "boom" in message


def fail_outside_the_stages(rank, place, axis, kind):
    armed = []

    def act(now):
        if rank == 1 and now in armed:
            raise OSError("boom")

    twins = RankTwins(
        around(lambda _, x: act("capture") or x), mesh=hr.Mesh((2,), names=[axis]), **kind
    )
    for parameter in twins.model.parameters():
        parameter.register_hook(lambda _: act("hook"))
    rows = slice(rank, None, 2) if axis == "dp" else slice(None)
    twins.step(X, target=Y, rows=rows)
    armed.append(place)
    message = str(error_of(twins.pipe.step, X.repeat(2, 1), target=Y.repeat(2, 1)))
    armed.clear()
    twins.both(nn.Module.zero_grad)
    twins.step(X, target=Y, rows=rows)
    return message, twins.pipe.steps


@pytest.mark.parametrize("axis", ["pp", "dp"])
@pytest.mark.parametrize("place", ["capture", "hook"])
def test_a_failure_just_before_or_after_the_run_keeps_the_ranks_in_step(place, axis, kind):
    for message, steps in launch.run("ordered", 2, fail_outside_the_stages, place, axis, kind):
        assert "boom" in message
        assert steps == 2


def index_out_of_range(_rank):
    twins = RankTwins(nn.Sequential(nn.Embedding(31, 6), *mlp(2)), split=["1", "2"])
    error = error_of(twins.pipe.step, words(0, 8) + 31, target=Y)
    twins.step(words(0, 8), target=Y)
    return str(error)


@pytest.mark.parametrize("transport", launch.THREADS)
def test_an_operators_error_in_a_compiled_stage(transport):
    for message in launch.run(transport, 3, index_out_of_range):
        assert "rank 0 failed in the forward pass of stage 0, micro-batch 0" in message
        assert "out of range" in message


def fail_while_the_first_rank_has_much_to_do(_rank):
    calls = []

    def slow(_, x):
        calls.append(time.sleep(0.1))
        return x

    model = nn.Sequential(Apply(slow), Apply(lambda *_: 1 / 0))
    pipe = hr.Pipeline(model, F.mse_loss, microbatches=200, schedule="gpipe", compile=False)
    assert "ZeroDivisionError" in str(error_of(pipe.step, torch.ones(200), target=torch.ones(200)))
    return len(calls)


@pytest.mark.parametrize("transport", ["threads", "gloo", "mpi"])
def test_a_rank_that_waits_for_no_message_stops_computing_too(transport):
    assert launch.run(transport, 2, fail_while_the_first_rank_has_much_to_do)[0] < 100


def disagree(rank, case):
    odd = rank == 1
    model = Around(lambda self, hidden, _: hidden * self.scale, scale=1)
    if odd and case == "model":
        model.last = nn.Linear(6, 6, bias=False)
    pipe = hr.Pipeline(randomized(model), F.mse_loss, microbatches=2 + (odd and case == "option"))
    if case not in ("model", "option"):
        pipe.prepare(X, target=Y)
    calls = {
        "shape": lambda: pipe.step(X[:6], target=Y[:6]),
        "values": lambda: pipe.step(X.flip(0), target=Y),
        "call": lambda: pipe(X),
        "scale": lambda: pipe.step(X, target=Y, loss_scale=2),
        "bad argument": lambda: pipe.step(X, x=X, target=Y),
    }
    model.train(not (odd and case == "mode"))
    model.scale += odd and case == "flag"
    model.first.bias.requires_grad_(not (odd and case == "frozen"))
    error = error_of(calls[case] if odd and case in calls else lambda: pipe.step(X, target=Y))
    assert has_no_gradient(model)
    if case not in ("model", "option"):
        model.scale = 1
        model.requires_grad_().train()
        pipe.step(X, target=Y)
    return str(error)


DISAGREEMENTS = {
    "model": 'about the model. On rank 0, "last.bias" is Float[6] that requires grad, but on '
    "rank 1 it is missing.",
    "mode": "call train() and eval() on all",
    "frozen": "freeze the same parameters",
    "option": "about the options. On rank 0, microbatches is 2, but on rank 1 it is 3.",
    "shape": 'about the batch. On rank 0, argument "x" is Float[8, 6], split along 0, but on '
    "rank 1 it is Float[6, 6]",
    "values": 'the checksum of the values in "x"',
    "call": "On rank 0, the call is Pipeline.step, but on rank 1 it is Pipeline.",
    "scale": "loss_scale is 1",
    "flag": "about what the model computes",
    "bad argument": 'argument "x" is given twice',
}


@pytest.mark.parametrize("transport", ["ordered", "gloo"])
@pytest.mark.parametrize("case", DISAGREEMENTS)
def test_ranks_that_disagree_are_all_told(transport, case):
    for message in launch.run(transport, 2, disagree, case):
        assert DISAGREEMENTS[case] in message


def disagree_on_the_mesh(rank):
    pipe = hr.Pipeline(mlp(), F.mse_loss, mesh=hr.Mesh((2,), names=[["pp", "dp"][rank]]))
    return str(error_of(pipe.step, X, target=Y))


def test_ranks_with_other_meshes_are_told():
    for message in launch.run("threads", 2, disagree_on_the_mesh):
        assert "the mesh is (2) named (pp), but on rank 1 it is (2) named (dp)" in message


def signal_from_a_stage(rank, number):
    armed = []

    def layer(_, x):
        if armed:
            os.kill(os.getpid(), number)
        return x

    model = randomized(nn.Sequential(*mlp(2), Apply(layer)))
    pipe = hr.Pipeline(model, F.mse_loss, split=["1", "2"], compile=False, timeout=5)
    pipe.step(X, target=Y)
    armed.append(rank)
    error = error_of(pipe.step, X, target=Y)
    return error.rank, str(error)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
def test_the_others_name_a_rank_that_is_gone(number):
    with launch.Workers("gloo", 3) as workers:
        for rank, message in workers.call(signal_from_a_stage, number, without=[2])[:2]:
            assert rank == 2
            assert "rank 2" in message.lower()


def step_across_the_link(_rank, is_cut):
    twins = RankTwins(mlp(2), timeout=5)
    if not is_cut:
        return twins.step(X, target=Y).pipe.steps
    return error_of(twins.pipe.step, X, target=Y).rank


def test_each_machine_names_the_other_when_their_link_is_cut():
    with (
        two_machines() as machines,
        launch.Workers("gloo", 2, machines.prefixes(0, 1), machines.interface) as workers,
    ):
        assert workers.call(step_across_the_link, False) == [1, 1]
        machines.cut()
        assert workers.call(step_across_the_link, True) == [1, 0]


def interrupt(rank, options):
    calls, armed = [], [rank == 0]

    def slow(_, x):
        if armed[0]:
            calls.append(time.sleep(0.1))
            if len(calls) == 2:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return x

    model = nn.Sequential(Apply(slow), *mlp(2))
    twins = RankTwins(model, microbatches=200, compile=False, split=["2"], **options)
    x = normal(0, 200, 6)
    error = error_of(twins.pipe.step, x, target=x)
    assert len(calls) < 100
    assert has_no_gradient(model)
    armed[0] = False
    twins.step(x, target=x)
    return type(error), str(error)


def test_ctrl_c_stops_a_step_on_threads():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell may ignore it
    try:
        assert interrupt(0, {"ranks": 2})[0] is KeyboardInterrupt
    finally:
        signal.signal(signal.SIGINT, previous)


def test_ctrl_c_on_one_rank_stops_the_step_on_all():
    (first, _), (second, message) = launch.run("gloo", 2, interrupt, {})
    assert (first, second) == (KeyboardInterrupt, hr.RankError)
    assert "rank 0 failed: KeyboardInterrupt" in message


def interrupt_compiled_stages(rank):
    """The whole step would be four TFLOP. Nothing in it is Python, so it runs on this thread."""
    halves = (nn.Sequential(*[nn.Linear(512, 512), nn.Tanh()] * 20) for _ in range(2))
    model = nn.Sequential(*halves)
    pipe = hr.Pipeline(model, F.mse_loss, microbatches=256, split=["1"], schedule="1f1b")
    x = normal(0, 1, 512).expand(256 * 256, 512)
    pipe.prepare(x, target=x)
    start = time.monotonic()
    pipe.prepare(x, target=x)  # all that a step does before its stages run
    delay = 0.5 + 3 * (time.monotonic() - start)
    if rank == 0:
        threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)).start()
    error = error_of(pipe.step, x, target=x)
    assert has_no_gradient(model)
    assert pipe.step(x[:2], target=x[:2]).isfinite()
    return type(error), str(error)


def test_ctrl_c_stops_compiled_stages_on_all_ranks():
    (first, _), (second, message) = launch.run("gloo", 2, interrupt_compiled_stages)
    assert (first, second) == (KeyboardInterrupt, hr.RankError)
    assert "rank 0 failed: KeyboardInterrupt" in message
