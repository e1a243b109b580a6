"""Runs many functions as one, so that their kernels are built by one run of the compiler."""

import re
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def rope(x, cos, sin):
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat((-high, low), -1) * sin


def rms_norm(x, weight):
    """As Hugging Face writes it."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * weight


def cross_entropy(x):
    targets = torch.arange(len(x), device=x.device) * 7919 % x.size(1)
    return F.cross_entropy(x.to(torch.promote_types(x.dtype, torch.float32)), targets)


class Fusion(NamedTuple):
    function: Callable
    operands: str  # m for a matrix, v for one row, h for heads of matrices and t for one of those

    def shapes(self, rows, width):
        heads = 256 if rows % 256 == 0 else 3
        table = (max(rows // heads, 1), width)
        kinds = {"m": (rows, width), "v": (width,), "h": (heads, *table), "t": table}
        return [kinds[each] for each in self.operands]


FUSIONS = {
    "sin_cos": Fusion(lambda a, b: a.sin() + b.cos(), "mm"),
    "bias_gelu": Fusion(lambda x, b: F.gelu(x + b, approximate="tanh"), "mv"),
    "swiglu": Fusion(lambda g, u: F.silu(g) * u, "mm"),
    "rms_norm": Fusion(rms_norm, "mv"),
    "add_layer_norm": Fusion(lambda x, r, w, b: F.layer_norm(x + r, w.shape, w, b), "mmvv"),
    "scaled_softmax": Fusion(lambda x, m: torch.softmax(x * 0.125 + m, -1), "mv"),
    "rope": Fusion(rope, "htt"),
    "cross_entropy": Fusion(cross_entropy, "m"),
}


def as_list(outputs):
    return list(outputs) if isinstance(outputs, list | tuple) else [outputs]


def together(functions, inputs):
    """One function of all the inputs, which returns a list of outputs for each function."""

    def call(*flat):
        rest = iter(flat)
        return [
            as_list(f(*(next(rest) for _ in own))) for f, own in zip(functions, inputs, strict=True)
        ]

    return call


def values_and_gradients(function, inputs, *, whole=False):
    """For each part of a function made by `together`, its outputs and its inputs' gradients."""
    flat = [each for own in inputs for each in own]
    outputs = function(*flat)
    roots = [each for own in outputs for each in own if each.requires_grad]
    leaves = [each for each in flat if each.requires_grad]
    generator = torch.Generator().manual_seed(0)
    cotangents = [torch.randn(each.shape, generator=generator) for each in roots]
    cotangents = [(c.round() if whole else c).to(r) for c, r in zip(cotangents, roots, strict=True)]
    found = iter(
        torch.autograd.grad(roots, leaves, cotangents, materialize_grads=True) if roots else ()
    )
    return [
        (values, [next(found) for each in own if each.requires_grad and roots])
        for values, own in zip(outputs, inputs, strict=True)
    ]


def assert_alike(actual, expected, name, tolerance=None):
    """Element by element, within a share of the element and of the tensor's typical size."""
    assert len(actual) == len(expected), name
    for ours, theirs in zip(actual, expected, strict=True):
        share = TOLERANCES.get(theirs.dtype, 0) if tolerance is None else tolerance
        finite = theirs.detach().double().nan_to_num(0, 0, 0).abs()
        typical = float(finite.mean()) if finite.numel() else 0
        torch.testing.assert_close(
            ours,
            theirs,
            rtol=share,
            atol=share * typical,
            equal_nan=True,
            msg=lambda m: f"{name}: {m}",
        )


def steps_of(report):
    """For one pass, "kernel" for each kernel and the name of each operator that calls ATen."""
    return [re.search(r"= (?:aten::)?(\w+)", step)[1] for step in report.steps]
