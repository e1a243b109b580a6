"""A compiled function's writes to buffers and arguments, and its outputs that share memory."""

import copy
from functools import partial

import pytest
import torch
from compile_support import assert_same
from support import (
    Apply,
    assert_close,
    assert_same_gradients,
    leaf,
    rows,
)
from torch import nn

import headrace as hr


def shift(self, x):
    old = self.current
    self.previous, self.current = old, x * 2
    return old


def shift_data(self, x):
    old = self.current.data
    self.previous.data, self.current.data = old, x * 2
    return old[1:]


@pytest.mark.parametrize("function", [shift, shift_data])
def test_a_replaced_buffer_lives_on_where_it_is_used(function):
    model = Apply(function, current=nn.Buffer(torch.randn(4)), previous=nn.Buffer(torch.randn(4)))
    reference, fast = copy.deepcopy(model), hr.compile(model)
    for x in torch.randn(3, 4):
        assert_close(fast(x), reference(x))
        assert_close(model.previous, reference.previous)
        assert_close(model.current, reference.current)


def test_two_modules_that_go_by_one_name_are_both_watched():
    def total(first, second, x):
        return first(x) + second(x)

    pair = [
        Apply(shift, current=nn.Buffer(torch.randn(4)), previous=nn.Buffer(torch.randn(4)))
        for _ in range(2)
    ]
    references = copy.deepcopy(pair)
    fast = hr.compile(partial(total, *pair))
    for x in torch.randn(3, 4):
        assert_close(fast(x), total(*references, x))
        for ours, theirs in zip(pair, references, strict=True):
            assert_close(ours.previous, theirs.previous)


def test_buffers_are_updated_by_calls_and_not_by_explain():
    model = nn.Sequential(
        nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6)), nn.BatchNorm1d(6)
    )
    reference, fast, x = copy.deepcopy(model), hr.compile(model), rows()
    fast.explain(x)
    for each in (fast, reference):
        (each(x).sin().sum() + each(x * 2).cos().sum()).backward()
    assert_same_gradients(model, reference)
    for ours, theirs in zip(model.buffers(), reference.buffers(), strict=True):
        assert_close(ours, theirs)


def scale_half(x, w):
    x[:2] *= w[:2]
    return x.sin()


WRITES = {
    "overlapping its read": lambda x, w: x.add_(x.flip(0)) * w,
    "returned": lambda x, w: x.mul_(w),
    "returned as a view": lambda x, w: x.add_(w).view(2, 2)[1],
    "through a view": scale_half,
    "after it is saved": lambda x, w: (x * 2 * w).sin() + x.relu_(),
}


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("name", WRITES)
def test_writes_to_arguments(name, requires_grad):
    origin, w, results = torch.randn(8, requires_grad=requires_grad), leaf(4), []
    for function in (hr.compile(WRITES[name]), WRITES[name]):
        whole = origin * 1
        output = function(whole[::2], w)
        shares = output.untyped_storage().data_ptr() == whole.untyped_storage().data_ptr()
        loss = output.square().sum() + whole.cos().sum()
        gradients = torch.autograd.grad(loss, [w, origin][: 1 + requires_grad])
        results.append([torch.tensor(float(shares)), whole, output, *gradients])
    for ours, theirs in zip(*results, strict=True):
        assert_close(ours, theirs)


def test_writes_that_cannot_be_made():
    fast, x = hr.compile(lambda x, y: x.add_(y) + y), torch.ones(4)
    with pytest.raises(RuntimeError, match="leaf Variable"):
        fast(leaf(4), x)
    with pytest.raises(ValueError, match='writes to "x", which shares memory with "y"'):
        fast(x, x[:])
    with pytest.raises(ValueError, match='writes to "y", which shares memory with "constant"'):
        hr.compile(lambda y: y.add_(1) * x)(x)
    assert x.eq(1).all()


ALIASES = {
    "an argument": lambda x: (x, x.view(2, 3)),
    "views of an argument": lambda x: (x[1:4], x[2:]),
    "twice": lambda x: [x * 2] * 2,
    "a result and its view": lambda x: (y := x * 2, y.view(3, 2).t()),
    "views of a result": lambda x: ((y := x * 2)[:4], y[2:]),
    "detached": lambda x: (y := x * 2, y.detach()),
}


@pytest.mark.parametrize("name", ALIASES)
def test_outputs_alias_as_in_eager(name):
    origin, results = leaf(7), []
    for function in (hr.compile(ALIASES[name]), ALIASES[name]):
        x = (origin * 1)[1:]
        first, second = function(x)
        first.mul_(3)
        (gradient,) = torch.autograd.grad(sum(t.sin().sum() for t in (x, first, second)), origin)
        results.append([x, first, second, gradient, torch.tensor([first is x, first is second])])
    for ours, theirs in zip(*results, strict=True):
        assert_close(ours, theirs)


def test_a_view_with_a_gradient_of_its_own():
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.view_as(x)

        @staticmethod
        def backward(ctx, gradient):
            return -gradient

    assert_same(lambda x: Reverse.apply(x)[1:], leaf(4))


def test_a_returned_constant_is_the_callers_own():
    fast = hr.compile(lambda: torch.tensor([1.0, 2.0]))
    fast().add_(1)
    assert fast().tolist() == [1, 2]
