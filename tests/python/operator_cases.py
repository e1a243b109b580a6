"""A case for each operator that kernels compute. `a` is [4, 6, 19], and `b` broadcasts to it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F


@dataclass
class Case:
    function: Callable
    integers: bool = False  # it also takes integers
    booleans: bool = False
    exact: bool = False  # its values have eager's bits
    rows: bool = False  # it is fused only if `a` is contiguous
    positive: bool = False  # its gradient is compared on positive inputs
    shape: tuple = ()  # of `b`, if only one gives each of its elements a gradient
    aten: tuple = ()  # the operators of its forward pass that no kernel takes


def exact(function, **options):
    return Case(function, exact=True, **options)


def whole(function, **options):
    return exact(function, integers=True, **options)


def logic(function):
    return whole(function, booleans=True)


def rows(function, **options):
    return Case(function, rows=True, **options)


def unary(function, **options):
    return Case(lambda a, _b: function(a), **options)


def full(a, b):
    return b.expand_as(a)


def channels(a, b):
    return full(a, b)[0, :, 0]


def features(a, b):
    return full(a, b)[0, 0].contiguous()


def frozen_batch_norm(a, b):
    running = (channels(a, b).detach().abs() + 0.5).contiguous()
    return F.batch_norm(a, running - 1, running, channels(a, b) * 2, full(a, b)[1, :, 1] + 1)


def rotate(a, b):
    low, high = a[..., :18].chunk(2, -1)
    return a[..., :18] * 2 + torch.cat((-high, low), -1) * full(a, b)[..., 1:]


def classes(reduction):
    target = torch.tensor([3, -100, 18, 0] * 6)
    return rows(
        lambda a, _b: F.cross_entropy(a.flatten(0, 1), target.to(a.device), reduction=reduction),
        aten=("fill_", "nll_loss_forward"),  # the check of the targets
    )


ARITHMETIC = {
    **{f.__name__: unary(f) for f in (torch.exp, torch.expm1, torch.sin, torch.cos, torch.erf)},
    **{
        f.__name__: unary(f, positive=True)
        for f in (torch.sqrt, torch.rsqrt, torch.reciprocal, torch.log, torch.log1p)
    },
    "neg, abs, sign": whole(lambda a, b: [-a, b.abs(), a.sign()]),
    "add": logic(lambda a, b: a + b),
    "sub": whole(lambda a, b: [a - b, 2 - a, a - 1]),
    "scaled add": Case(lambda a, b: a.add(b, alpha=3), integers=True),
    "mul": logic(lambda a, b: a * b),
    "div": whole(lambda a, b: a / b, positive=True),
    "numbers": whole(lambda a, _b: [a * 0.1, a + 0.1, a / 3, a * 3, a + torch.inf]),
    "three operands": Case(
        lambda a, b: [a.addcmul(a, b, value=2), a.addcdiv(a, b, value=0.5)], positive=True
    ),
    "whole powers": unary(lambda a: [a**n for n in (1, 2, 3)], integers=True),
    "other powers": unary(lambda a: [a**n for n in (0.5, -0.5, -1, -2)], positive=True),
    "extremes": logic(lambda a, b: [a.maximum(b), a.minimum(b)]),
    "clamp": whole(lambda a, b: [a.clamp(0, 2), a.clamp(max=0.5), a.clamp(min=b), a.clamp_max(1)]),
    "comparisons": logic(lambda a, b: [a < b, a <= 0, a > b, a >= 0.1, a == b, a != 1, a.isnan()]),
    "logic": logic(lambda a, b: [a.logical_not(), a.logical_and(b), a.logical_xor(a > b)]),
    "masks": logic(lambda a, b: [~(a > 0) & (b > 0) | (a == b) ^ (b < 1), a.logical_or(b)]),
    "where": logic(lambda a, b: [torch.where(b > 0, a, b), torch.where(a > 0, a, 0.0)]),
    "masked_fill": exact(lambda a, b: a.masked_fill(b > 0, -torch.inf)),
    "casts": logic(
        lambda a, _b: [a.double() * 2, a.half() * 2, a.bfloat16() * 2, a.bool() | False]
    ),
    "casts to integers": logic(
        lambda a, _b: [
            (a > 1).to(dtype) + torch.where(a == a, a, 0).clamp(0, 9).to(dtype)
            for dtype in (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
        ]
    ),
    "in place": whole(lambda a, b: [(a * 2).add_(b).mul_(3).relu_(), (a + 1).copy_(b)]),
    "fills": whole(lambda a, b: torch.zeros_like(a) + torch.full_like(a, 3) * b + a.new_ones(19)),
}

ACTIVATIONS = {
    **{
        f.__name__: unary(f)
        for f in (
            *(torch.tanh, torch.sigmoid, F.silu, F.leaky_relu, F.elu, F.selu, F.softplus),
            *(F.mish, F.hardsigmoid, F.relu6),
        )
    },
    "relu": unary(F.relu, exact=True, integers=True),
    "hardswish": unary(F.hardswish),
    # At infinity, ATen's own answer depends on the library that it calls.
    "gelu": unary(lambda a: F.gelu(a.clamp(-30, 30))),
    "gelu by tanh": unary(lambda a: F.gelu(a.clamp(-30, 30), approximate="tanh")),
}

ASSEMBLY = {
    "across views": whole(lambda a, b: ((a + b).flatten() * 2).view(-1, 1) - 1),
    "transposed": whole(lambda a, b: (a + b).transpose(0, 1).contiguous() * 2),
    "slices": whole(lambda a, b: (a * b)[1:, 2, 3:-1] * 2 + a[:3, 0, 2:17]),
    "cat": whole(lambda a, b: torch.cat((a * 2, full(a, b)[:, :2], -a), 1) + 1),
    "stack": whole(lambda a, b: torch.stack((a * 2, a - b), -1)),
    "pad": whole(lambda a, _b: F.pad(a * 2, (0, 0, 1, 2), value=3) * 2),
    "rotation": whole(rotate),
    "gated halves": unary(lambda a: F.silu(a[:, :3]) * a[:, 3:]),
}

REDUCTIONS = {
    "row sum": rows(lambda a, b: (a * b).sum(-1)),
    "column sum": rows(lambda a, _b: (a * a).sum((0, 1))),
    "middle mean": rows(lambda a, _b: (a * a).mean(1, keepdim=True)),
    "total": rows(lambda a, _b: (a * a).mean()),
    "rows and columns": rows(lambda a, _b: [(a * a).sum(-1), (a + 1).sum((0, 1)), -a]),
    "amax, amin": rows(lambda a, _b: a.amax(-1, keepdim=True) - a * a.amin(-1, keepdim=True)),
    "var": rows(lambda a, _b: a.var(-1)),
    "logsumexp": rows(lambda a, _b: a.logsumexp(-1)),
    "softmax": rows(lambda a, b: (a * 0.5).softmax(-1) * b),
    "attention's softmax": rows(lambda a, _b: torch.ops.aten._safe_softmax(a * 2, -1)),
    "log_softmax": rows(lambda a, _b: a.log_softmax(-1)),
    **{f"cross_entropy, {each}": classes(each) for each in ("mean", "sum", "none")},
    "mse_loss": Case(lambda a, b: F.mse_loss(a * 2, full(a, b)), aten=("mse_loss",)),
}

NORMALIZATION = {
    "layer_norm": rows(lambda a, b: F.layer_norm(a + 1, (19,), b[0], b[1]), shape=(2, 19)),
    "plain layer_norm": rows(lambda a, _b: F.layer_norm(a, (6, 19))),
    "rms_norm": rows(lambda a, b: F.rms_norm(a, (19,), features(a, b), 1e-5)),
    "group_norm": rows(
        lambda a, b: F.group_norm(a, 2, channels(a, b) * 2, channels(a, b) + 1).relu()
    ),
    "batch_norm": rows(
        lambda a, b: F.batch_norm(a, None, None, channels(a, b) * 2, channels(a, b) + 1, True)
    ),
    "batch_norm in evaluation": rows(frozen_batch_norm),
    "batch_norm of columns": rows(
        lambda a, b: F.batch_norm(a.flatten(0, 1), None, None, features(a, b), training=True),
        aten=("mean",),
    ),
}

CASES = {**ARITHMETIC, **ACTIVATIONS, **ASSEMBLY, **REDUCTIONS, **NORMALIZATION}
