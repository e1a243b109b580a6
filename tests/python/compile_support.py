"""A small function, and its comparison with what hr.compile makes of it."""

import torch
from support import (
    assert_close,
)

import headrace as hr


def assert_same(function, *inputs, **options):
    """Values and gradients, on a capturing call and on a later one."""
    fast = hr.compile(function, **options)
    wanted = [each for each in inputs if each.requires_grad]
    for _ in range(2):
        actual, expected = fast(*inputs), function(*inputs)
        assert_close(actual, expected)
        cotangent = torch.randn_like(expected)
        pairs = [torch.autograd.grad(each, wanted, cotangent) for each in (actual, expected)]
        for ours, theirs in zip(*pairs, strict=True):
            assert_close(ours, theirs)


def wave(a, b):
    return (a * b).sin() + b.cos()
