"""One stage's backward pass, whole and in halves, against plain autograd."""

import copy

import pytest
import torch
from support import Apply, Block, assert_close, assert_same_gradients
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.flop_counter import FlopCounterMode

import headrace as hr

STAGES = {
    "a block": lambda: Block(6),
    "a convolution": lambda: nn.Sequential(
        nn.Conv1d(5, 4, 3), nn.GroupNorm(2, 4), nn.Conv1d(4, 2, 1)
    ),
    "a weight used twice": lambda: Apply(
        lambda m, x: m.inner(m.inner(x).sin()), inner=nn.Linear(6, 6)
    ),
    "a recurrence": lambda: Apply(lambda m, x: m.inner(x)[0], inner=nn.LSTM(6, 3)),
    "a write to a slice": lambda: Apply(
        lambda m, x: (y := x.clone(), y[:, 1].mul_(m.inner.bias))[0], inner=nn.Linear(6, 6)
    ),
    "its input alone": lambda: Apply(
        lambda m, x: x + m.inner.weight[:5] @ m.inner.weight, inner=nn.Linear(6, 6)
    ),
}


@pytest.mark.parametrize("needs_gradient", [True, False])
@pytest.mark.parametrize("name", STAGES)
def test_halves_add_up_to_the_whole_with_no_more_work(name, needs_gradient):
    stage = STAGES[name]()
    whole, reference = copy.deepcopy(stage), copy.deepcopy(stage)
    x = torch.randn(2, 5, 6)
    inputs = [x.clone().requires_grad_(needs_gradient) for _ in range(3)]
    output = reference(inputs[0])
    cotangent = torch.randn_like(output)
    with FlopCounterMode(display=False) as plain:
        output.backward(cotangent)

    gradients = hr.stage_backward(whole(inputs[1]), cotangent, [inputs[1], "text"])
    assert_close(gradients[0], inputs[0].grad)
    assert gradients[1] is None
    assert_same_gradients(whole, reference)

    output = stage(inputs[2])
    with FlopCounterMode(display=False) as first:
        (gradient,), handle = hr.stage_backward_input([output], [cotangent], [inputs[2]])
    assert_close(gradient, inputs[0].grad)
    assert_close(inputs[2].grad, inputs[0].grad)
    assert all(p.grad is None for p in stage.parameters())
    with FlopCounterMode(display=False) as second:
        hr.stage_backward_weight(stage.parameters(), handle)
    assert_same_gradients(stage, reference)
    assert first.get_total_flops() + second.get_total_flops() == plain.get_total_flops()
    if name == "a weight used twice" and needs_gradient:
        assert first.get_total_flops() == second.get_total_flops()


def test_the_pass_stops_at_an_input_with_a_history():
    source, stage = torch.randn(4, 6, requires_grad=True), nn.Linear(6, 1)
    x = source.sin()
    (gradient,) = hr.stage_backward({"loss": stage(x).sum(), "flag": True}, None, [x])
    assert_close(gradient, stage.weight.expand(4, 6))
    assert source.grad is None
    x.backward(gradient)
    assert_close(source.grad, source.cos() * stage.weight)


def test_a_bare_tensor_is_one_input_and_none_is_no_gradient():
    stage, x = nn.Linear(6, 1), torch.randn(4, 6, requires_grad=True)
    output = stage(x)
    (gradient,), handle = hr.stage_backward_input(
        (output, output.sum()), (torch.ones(4, 1), None), x
    )
    assert_close(gradient, stage.weight.expand(4, 6))
    assert hr.stage_backward_weight(stage.bias, handle) == (4,)


def test_a_weight_pass_runs_twice_only_if_asked():
    stage, x = nn.Linear(6, 1), torch.randn(4, 6, requires_grad=True)
    _, handle = hr.stage_backward_input(stage(x).sum(), None, [x])
    hr.stage_backward_weight([stage.weight], handle, retain_graph=True)
    weight, bias = hr.stage_backward_weight(stage.parameters(), handle)
    assert_close(weight, 2 * x.sum(0, keepdim=True))
    assert bias == 4
    with pytest.raises(ValueError, match="has run already"):
        hr.stage_backward_weight(stage.parameters(), handle)


@pytest.mark.parametrize(
    ("gradients", "message"), [(None, "so it is no loss"), ([None] * 2, "2 gradients for 1")]
)
def test_gradients_must_fit_the_outputs(gradients, message):
    with pytest.raises(ValueError, match=message):
        hr.stage_backward([nn.Linear(6, 2)(torch.ones(6))], gradients, [])


def test_a_write_to_a_view_leaves_nothing_behind():
    x, scale = (torch.randn(2, 3, requires_grad=True) for _ in range(2))
    memory = StorageWeakRef(scale.untyped_storage())
    output = x.clone().view_as(x).mul_(scale)
    gradients = hr.stage_backward(output.sum(), None, [x, scale])
    assert_close(gradients[1], x)
    del output, scale
    assert memory.expired()
