"""Calling the pipeline itself."""

import collections
import contextlib

import pytest
import torch
from support import SCHEDULES, Gpt, Twins, assert_close, assert_same_gradients, mlp, rows, tokens
from torch import nn

import headrace as hr


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, contextlib.nullcontext])
def test_evaluation_before_and_between_steps(mode):
    twins = Twins(nn.Sequential(*mlp(), nn.Dropout(1.0)))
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


def test_a_step_on_the_pipelines_own_output():
    twins, x, y = Twins(mlp()), rows(), rows()
    twins.pipe.step(twins.pipe(x), target=y)
    twins.loss_fn(twins.reference(twins.reference(x)), y).backward()
    assert_same_gradients(twins.model, twins.reference)


def test_a_weight_changed_before_the_backward_pass_is_an_error():
    model = mlp()
    output = hr.Pipeline(model)(rows())
    with torch.no_grad():
        model[3][0].weight.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


Pair = collections.namedtuple("Pair", "flat mean")


class Rich(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp(2)

    def forward(self, x):
        y = self.body(x)
        return {
            "pair": Pair(y.flatten(), y.mean()),
            "others": [
                x,
                y.t(),
                y.argmax(1),
                (y > 0).sum(),
                torch.ones(len(x)),
                self.body[0][0].bias,
            ],
            "label": "text",
            "nothing": None,
        }


def test_structured_outputs_are_joined():
    twins, x = Twins(Rich()), rows(10)
    output, expected = twins.pipe(x), twins.reference(x)
    assert (output.pop("label"), type(output["pair"])) == (expected.pop("label"), Pair)
    torch.testing.assert_close(output, expected)
    for each in (output, expected):
        (each["pair"].mean + each["others"][-1].sum()).backward()
    assert_same_gradients(twins.model, twins.reference)


def test_an_output_with_no_batch_dimension_is_refused():
    model = mlp()
    model.register_forward_hook(lambda _m, _x, out: out.mean(0))
    with pytest.raises(hr.Error, match="no dimension along which to join"):
        hr.Pipeline(model, microbatches=2)(rows(10))
