"""hr.compile under autograd, against the function that it compiles."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from support import (
    assert_close,
    assert_same_gradients,
    leaf,
    mlp,
    rows,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import headrace as hr


def test_retain_graph_and_a_second_backward_pass():
    a, b = leaf(64), leaf(64)
    loss = hr.compile(lambda a, b: (a @ b * a).exp().sin())(a / 8, b).sum()
    first = torch.autograd.grad(loss, a, retain_graph=True)[0]
    assert torch.equal(first, torch.autograd.grad(loss, a)[0])
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_an_unused_output_gives_no_gradient_and_no_nan():
    def function(a, b):
        return a.sin(), (a * 0).sqrt() + b, a > 0

    a, b = leaf(5), leaf(5)
    used, _, mask = hr.compile(function)(a, b)
    used.sum().backward()
    assert_close(a.grad, a.cos())
    assert b.grad is None
    assert not mask.requires_grad


def test_gradients_share_no_memory():
    a, b, c, d = leaf(6), leaf(6), leaf(2, 3), leaf(3, 2)
    fast = hr.compile(lambda a, b, c, d: (a + b + c.view(6) + d.view(6)) * 2)
    for _ in range(2):
        fast(a, b, c, d).sum().backward()
    assert all(each.grad.eq(4).all() for each in (a, b, c, d))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    model, x = nn.Sequential(mlp(2), nn.BatchNorm1d(6)), rows()
    reference, fast = copy.deepcopy(model), hr.compile(model)
    for _ in range(2):
        with mode():
            output = fast(x * 1)
            assert not output.requires_grad
            assert_close(output, reference(x))
        assert fast(x).requires_grad
        reference(x)
    assert_close(model[1].running_var, reference[1].running_var)


def test_autocast():
    model, x = mlp(2), rows()
    reference, fast = copy.deepcopy(model), hr.compile(model)
    assert fast(x).dtype == torch.float32
    with torch.autocast("cpu", torch.bfloat16):
        actual, expected = fast(x), reference(x)
    assert_close(actual, expected, tolerance=1e-2)
    (actual.sum() + expected.sum()).backward()
    assert_same_gradients(model, reference, tolerance=1e-2)


def test_only_saved_tensors_must_stay_unchanged():
    fast = hr.compile(lambda a, b, w: (a.sin() + b, (a @ w).exp() @ w))
    a, b, w = leaf(4, 4) * 1, leaf(4, 4) * 1, leaf(4, 4)
    total, _ = fast(a, b, w)
    b.add_(1)
    total.mul_(2).sum().backward(retain_graph=True)
    a.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.sum().backward()
    saved_output = hr.compile(torch.exp, "save-all")(w)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved_output.add_(1).sum().backward()


def test_what_is_saved_is_freed_by_the_backward_pass_or_with_the_graph():
    fast, w = hr.compile(lambda x, w: (x @ w).sin().sum()), leaf(8, 8)
    storages = []

    def pack(tensor):
        if tensor is not w:
            storages.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        first, second = fast(torch.randn(4, 8), w), fast(torch.randn(4, 8), w)
    assert [each() is not None for each in storages] == [True] * 4
    first.backward()
    assert [each() is not None for each in storages] == [False, False, True, True]
    del second
    gc.collect()
    assert not any(each() is not None for each in storages)


def test_several_calls_before_one_backward_pass():
    model = mlp(2)
    reference, x = copy.deepcopy(model), rows()
    for each in (hr.compile(model), reference):
        (each(each(each(x))).sum() + each(x[:3]).square().sum()).backward()
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("reentrant", [False, True])
def test_inside_a_checkpoint(reentrant):
    x = leaf(64)
    output = checkpoint(hr.compile(lambda x: F.dropout(x.exp())), x, use_reentrant=reentrant)
    output.sum().backward()
    assert_close(x.grad, output)


def test_only_first_derivatives_in_reverse_mode():
    fast, x = hr.compile(torch.sin), leaf(3)
    with pytest.raises(RuntimeError, match="cannot be differentiated twice"):
        torch.autograd.grad(fast(x).sum(), x, create_graph=True)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(ValueError, match="has a tangent"):
        fast(torch.autograd.forward_ad.make_dual(x, x))
    with torch.autograd.forward_ad.dual_level():
        bias = torch.autograd.forward_ad.make_dual(torch.ones(3), torch.ones(3))
        with pytest.raises(ValueError, match='weight "bias" has a tangent'):
            torch.func.functional_call(hr.compile(nn.Linear(3, 3)), {"bias": bias}, x)


@pytest.mark.parametrize(
    "observe",
    [
        lambda first, loss: (first.register_hook(torch.neg), loss.backward()),
        lambda first, loss: (first.retain_grad(), loss.backward()),
        lambda first, loss: torch.autograd.grad(loss, first, allow_unused=True),
    ],
)
def test_a_part_of_a_results_gradient_is_never_shown_for_the_whole(observe):
    def function(x):
        first = x.sin()
        return first.exp().sum(), first

    compiled = hr.compile(function)
    last, first = compiled(leaf(3))
    with pytest.raises(RuntimeError, match="Compile the two parts apart"):
        observe(first, last)
    results = []
    for each in (function, compiled):  # with no use of the other, it is whole
        x = torch.arange(3.0).requires_grad_()
        first = each(x)[1]
        results.append((observe(first, first.square().sum())[-1], x.grad))
    torch.testing.assert_close(*results)
