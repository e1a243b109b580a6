"""Bad arguments are named before any work, and a failing rank fails the step cleanly."""

import os
import threading

import pytest
import torch
import torch.nn.functional as F
from support import SCHEDULES, Around, Twins, assert_close, gradients, mlp, rows
from torch import nn

import headrace as hr


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"ranks": 0}, ValueError, "ranks is 0 but must be from 1 to 1024"),
        ({"ranks": 10**6}, ValueError, "from 1 to 1024"),
        ({"ranks": "two"}, TypeError, "ranks is 'two' but must be int"),
        ({"microbatches": -1}, ValueError, "microbatches is -1"),
        ({"schedule": "zb"}, ValueError, 'unknown schedule "zb". Choose from gpipe, .*auto'),
        ({"schedule": hr.make_schedule("1f1b", 3, 4), "ranks": 2}, ValueError, "schedule has 3"),
        ({"checkpoint": "yes"}, ValueError, "never, except_last, always"),
        ({"reduction": "none"}, ValueError, "mean, sum"),
        ({"memory": 2, "schedule": "1f1b"}, ValueError, "memory is a positive limit"),
        ({"memory": 0.1}, ValueError, "memory"),
        ({"split": ["3.9"]}, ValueError, "'3.9', which is no submodule"),
        ({"split": "3"}, ValueError, r'Pass \["3"\]'),
        ({"split": ["3", "3.0"]}, ValueError, "begin at the same place"),
        ({"split": ["3"], "schedule": "zb-v"}, ValueError, "gives 2 stages, but .* needs 4"),
        ({"ranks": 9}, ValueError, "at most 8 stages"),
        ({"chunk_spec": {"mask": None}}, ValueError, 'names "mask", but the arguments are input'),
        ({"chunk_spec": {"input": 2}}, ValueError, "cannot be split along dimension 2"),
        ({"chunk_spec": {"input": None, "target": None}}, ValueError, "no tensor to split"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        hr.Pipeline(mlp(), F.mse_loss, **options).step(rows(), target=rows())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        pytest.param(
            *(lambda p: p.step(rows(), target=rows(6)), RuntimeError, r"\(8\) must match .* \(6\)"),
            marks=pytest.mark.filterwarnings("ignore:Using a target size"),
        ),
        (lambda p: p.step(rows(0), target=rows(0)), ValueError, "has no rows"),
        (lambda p: p.step(rows().numpy(), target=rows()), TypeError, "must be Tensor, not numpy"),
        (lambda p: p.step(rows().to_sparse(), target=rows()), ValueError, "plain dense"),
        (lambda p: p.step(), ValueError, "no tensor to split"),
        (lambda p: p.step(torch.ones(8, 5), target=rows()), RuntimeError, "cannot be multiplied"),
        (lambda p: torch.no_grad()(p.step)(rows(), target=rows()), ValueError, "grad mode is off"),
    ],
)
def test_bad_calls_leave_the_pipeline_usable(call, error, message):
    twins = Twins(mlp())
    with pytest.raises(error, match=message):
        call(twins.pipe)
    twins.step(rows(), target=rows())


def test_per_microbatch_needs_arguments_with_the_same_rows():
    with pytest.raises(ValueError, match='"target" has 6 rows but "input" has 8'):
        hr.Pipeline(mlp(), F.mse_loss, per_microbatch=True).step(rows(), target=rows(6))


def test_bad_losses():
    with pytest.raises(ValueError, match=r"one floating-point number.*f32\[8, 6\]"):
        hr.Pipeline(mlp(), torch.sub).step(rows(), target=rows())
    with pytest.raises(ValueError, match="a target but no loss_fn"):
        hr.Pipeline(mlp()).step(rows(), target=rows())
    with pytest.raises(ValueError, match="nothing that requires grad"):
        hr.Pipeline(mlp().requires_grad_(False), F.mse_loss).step(rows(), target=rows())


def test_the_models_own_exception_reaches_the_caller_as_itself():
    with pytest.raises(ZeroDivisionError):
        hr.Pipeline(Around(lambda _m, h, _x: h * (1 // 0)), F.mse_loss).step(rows(), target=rows())


class Lookups(nn.Module):
    """Stage i looks up column i of the indices."""

    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(5, 6) for _ in range(4))
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, indices):
        self.seen += len(indices)
        hidden = self.tables[0](indices[:, 0])
        for i in range(1, 4):
            hr.pipe_split()
            hidden = hidden.tanh() * self.tables[i](indices[:, i])
        return hidden


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_failure_anywhere_changes_nothing_and_the_next_step_works(schedule):
    twins = Twins(Lookups(), ranks=2 if schedule == "zb-v" else 4, schedule=schedule)
    good = torch.randint(5, (8, 4))
    for stage in range(4):
        for row in (0, 3, 7):
            before, seen, bad = gradients(twins.model), twins.model.seen.clone(), good.clone()
            bad[row, stage] = 5
            with pytest.raises(IndexError, match=f"stage {stage} on rank .*micro-batch {row // 2}"):
                twins.pipe.step(bad, target=rows())
            for name, gradient in gradients(twins.model).items():
                assert_close(gradient, before[name], name, tolerance=0)
            assert twins.model.seen == seen
            twins.step(good, target=rows())


def test_steps_from_several_threads_add_up():
    twins, x, y = Twins(mlp()), rows(), rows()
    steps = [lambda: [twins.pipe.step(x, target=y) for _ in range(5)]] * 4
    threads = [threading.Thread(target=step) for step in steps]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    (20 * F.mse_loss(twins.reference(x), y)).backward()
    twins.step(x, target=y)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_an_error_and_no_hang():
    pipe, x, y = hr.Pipeline(mlp(), F.mse_loss), rows(), rows()
    pipe.step(x, target=y)
    if (child := os.fork()) == 0:
        refused = False
        try:
            with pytest.raises(hr.Error, match="forked"):
                pipe.step(x, target=y)
            del pipe
            refused = True
        finally:
            os._exit(0 if refused else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_arguments_of_the_wrong_kind_name_the_fix():
    for options in ({"chunk_spec": (0,)}, {"chunk_spec": {0: "a"}}, {"split": None}):
        with pytest.raises(TypeError, match=f"Pipeline: {next(iter(options))} is .* Pass "):
            hr.Pipeline(mlp(), F.mse_loss, **options)
    with pytest.raises(TypeError, match="as target="):
        hr.Pipeline(mlp(), F.mse_loss).step(rows(), rows())
