"""The three backward functions, beside PyTorch's own and plain autograd."""

import copy

import pytest
import torch
from support import assert_close, assert_same_gradients, mlp, rows

from headrace.compat.pipelining import _backward as ours

theirs = pytest.importorskip("torch.distributed.pipelining._backward")


def twins():
    model = mlp(3)
    return model, copy.deepcopy(model)


def inputs_and_outputs(model):
    torch.manual_seed(1)
    x, plain, unused = rows().requires_grad_(), rows(), rows().requires_grad_()
    return [x, plain, 3, unused], [model(x) * plain, x.sin(), plain > 0]


def test_a_whole_pass_does_what_the_original_does():
    models, results = twins(), []
    for module, model in zip((ours, theirs), models, strict=True):
        for _ in range(2):
            inputs, (a, b, mask) = inputs_and_outputs(model)
            inputs[0].grad = rows()
            gradients = module.stage_backward(
                stage_output={"a": a, "rest": (b, mask, None)},
                output_grads={"a": rows(), "rest": (rows(), None, None)},
                input_values=inputs,
            )
        assert inputs[0].grad is None
        results.append(gradients)
    torch.testing.assert_close(*results)
    assert_same_gradients(*models)


def test_a_whole_pass_reaches_the_batch_behind_a_microbatch():
    model, x = mlp(1), rows().requires_grad_()
    (expected,) = torch.autograd.grad(model(x[:4]).sum(), x)
    part = x[:4]
    (gradient,) = ours.stage_backward([None, model(part).sum()], [None, None], (part,), [1])
    assert_close(x.grad, expected)
    assert_close(gradient, expected[:4])


@pytest.mark.parametrize("has_gradients", [False, True])
def test_the_halves_do_what_the_originals_do(has_gradients):
    models, results = twins(), []
    for module, model in zip((ours, theirs), models, strict=True):
        halves = []
        for _ in range(3):
            inputs, outputs = inputs_and_outputs(model)
            given = [rows(), rows(), None] if has_gradients else None
            gradients, rest = module.stage_backward_input(
                outputs, given, inputs, model.parameters()
            )
            assert not outputs[0].requires_grad
            halves.append(rest)
        assert all(weight.grad is None for weight in model.parameters())
        for rest in halves:
            module.stage_backward_weight(model.parameters(), rest)
        results.append((gradients, inputs[0].grad))
    torch.testing.assert_close(*results)
    assert_same_gradients(*models)


@pytest.mark.parametrize("keyword", ["stage_outputs", "stage_outputs_or_loss"])
@pytest.mark.parametrize("needs_gradient", [False, True])
def test_the_halves_of_a_loss(keyword, needs_gradient):
    model, reference = twins()
    x = rows().requires_grad_(needs_gradient)
    same, weights = copy.deepcopy(x), model.parameters()
    (gradient,), rest = ours.stage_backward_input(
        **{keyword: (model(x).sum(),)}, output_grads=None, input_values=[x], weights=weights
    )
    returned = ours.stage_backward_weight(weights=weights, param_groups=rest, retain_graph=True)
    reference(same).sum().backward()
    assert_close(gradient, same.grad)
    assert_close(x.grad, same.grad)
    assert_same_gradients(model, reference)
    assert all(a is b.grad for a, b in zip(returned, model.parameters(), strict=True))
    ours.stage_backward_weight(model.parameters(), rest)
    assert_close(model[0][0].bias.grad, 2 * reference[0][0].bias.grad)
    with pytest.raises(ValueError, match="has run already"):
        ours.stage_backward_weight(model.parameters(), rest)


def test_the_outputs_are_passed_once():
    with pytest.raises(TypeError, match="pass the outputs once"):
        ours.stage_backward_input([rows()], stage_outputs=[rows()])
