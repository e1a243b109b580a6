"""Calling the pipeline itself."""

import collections
import contextlib

import pytest
import torch
from support import (
    SCHEDULES,
    Apply,
    Gpt,
    Twins,
    assert_close,
    assert_same_gradients,
    mlp,
    rows,
    tokens,
)
from torch import nn

import headrace as hr


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, contextlib.nullcontext])
def test_evaluation_before_and_between_steps(mode, kind):
    twins = Twins(nn.Sequential(*mlp(), nn.Dropout(1.0)), **kind)
    for _ in range(2):
        twins.both(nn.Module.eval)
        with mode():
            x = rows(7)
            output, expected = twins.pipe(x), twins.reference(x)
        assert_close(output, expected)
        assert output.requires_grad == expected.requires_grad
        twins.step(rows(), target=rows())
        twins.both(nn.Module.train)
        assert not twins.pipe(rows()).any()


@pytest.mark.parametrize("checkpoint", ["never", "except_last"])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_output_is_differentiable(schedule, checkpoint):
    twins, first, second = (
        Twins(Gpt(), schedule=schedule, checkpoint=checkpoint),
        tokens(),
        tokens(5),
    )
    for function in (twins.pipe, twins.reference):
        loss = (function(first).std(0) * function(second).mean(0)).sum()
        loss.backward(retain_graph=True)
        loss.backward()
    assert_same_gradients(twins.model, twins.reference)


def test_a_step_on_the_pipelines_own_output(kind):
    twins, x, y = Twins(mlp(), **kind), rows(), rows()
    twins.pipe.step(twins.pipe(x), target=y)
    twins.loss_fn(twins.reference(twins.reference(x)), y).backward()
    assert_same_gradients(twins.model, twins.reference)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model[3][0].weight.zero_(), "modified by an inplace operation"),
        (lambda model: model[4][0].weight.zero_(), "modified by an inplace operation"),
        (lambda model: model.half(), "changed its shape or dtype"),
    ],
)
def test_a_weight_changed_before_the_backward_pass_is_an_error(change, message):
    model = mlp()
    model[4].requires_grad_(False)
    output = hr.Pipeline(model)(rows())
    with torch.no_grad():
        change(model)
    with pytest.raises(RuntimeError, match=message):
        output.sum().backward()


Pair = collections.namedtuple("Pair", "flat mean")


class Rich(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp(2)

    def forward(self, x):
        y = self.body(x)
        return {
            "pair": Pair(y[:, :1].squeeze(), y.mean()),
            "others": [
                x,
                y.t(),
                y.argmax(1),
                (y > 0).sum(),
                torch.ones(len(x)),
                self.body[0][0].bias,
            ],
            "layers": torch.stack([y, 2 * y]),
            "total": y.sum(),
            "part of a weight": self.body[0][0].weight[:2] * 2,
            "label": "text",
            "nothing": None,
        }


@pytest.mark.parametrize("count", [1, 4, 6, 8, 10])
def test_structured_outputs_are_joined(count):
    twins, x = Twins(Rich()), rows(count)
    output, expected = twins.pipe(x), twins.reference(x)
    assert (output.pop("label"), type(output["pair"])) == (expected.pop("label"), Pair)
    torch.testing.assert_close(output, expected)
    for each in (output, expected):
        (each["pair"].mean + each["others"][-1].sum()).backward()
    assert_same_gradients(twins.model, twins.reference)


def ending_with(function):
    model = mlp(2)
    model.register_forward_hook(lambda _m, args, out: function(out, args[0]))
    return model


@pytest.mark.parametrize(
    "function",
    [lambda y, _: y.mean(0), lambda y, _: y.amax(), lambda y, _: y @ y.t(), lambda y, x: y[x > 0]],
)
def test_an_output_with_no_batch_dimension(function):
    twins, x = Twins(ending_with(function)), rows()
    output, expected = twins.pipe(x), twins.reference(x)
    assert_close(output, expected)
    for each in (output, expected):
        each.sin().sum().backward()
    assert_same_gradients(twins.model, twins.reference)


def test_per_microbatch_refuses_an_output_that_cannot_be_joined():
    with pytest.raises(hr.Error, match="no dimension along which to join"):
        hr.Pipeline(ending_with(lambda y, _: y.mean(0)), per_microbatch=True)(rows())


def test_flattened_rows_are_joined():
    model, x = ending_with(lambda y, _: (y.flatten(), y.t().flatten())), rows()
    torch.testing.assert_close(hr.Pipeline(model)(x), model(x))


def test_an_unused_output_sends_back_no_gradient():
    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.used, self.unused = mlp(3)

        def forward(self, x):
            hidden = self.body(x)
            return self.used(hidden), (self.unused(hidden) * 0).sqrt()

    twins, x = Twins(Heads()), rows()
    for function in (twins.pipe, twins.reference):
        function(x)[0].sum().backward()
    assert_same_gradients(twins.model, twins.reference)


@pytest.mark.parametrize(
    "function",
    [
        lambda y: y.square().mean().exp(),
        lambda y: y.amax() + 1,
        lambda y: y.mean(0),
        lambda y: y.sum() + y.mean(),
    ],
)
def test_what_reduces_the_whole_batch(function, kind):
    model, x = mlp(2).append(Apply(lambda _m, y: function(y))), rows()
    assert_close(hr.Pipeline(model, microbatches=4, **kind)(x), model(x))


@pytest.mark.parametrize("microbatches", [4, 8])
@pytest.mark.parametrize(
    "last",
    [
        lambda: nn.GRU(6, 6, num_layers=2, batch_first=True),
        lambda: Apply(lambda _m, y: torch.stack([y, 2 * y])),
        lambda: Apply(
            lambda _m, y: (y, torch.ones(1), torch.eye(2), y.abs().sum() + y.square().sum())
        ),
    ],
)
def test_sizes_that_equal_the_rows_by_chance(last, microbatches, kind):
    model, x = mlp(2).append(last()), torch.randn(8, 5, 6)
    pipe = hr.Pipeline(model, microbatches=microbatches, **kind)
    for _ in range(2):
        torch.testing.assert_close(pipe(x), model(x))
