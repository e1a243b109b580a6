"""Runs many functions as one, so that their kernels are built by one run of the compiler."""

import re

import torch

TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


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
    cotangents = [
        (c.round() if whole else c).to(r.dtype) for c, r in zip(cotangents, roots, strict=True)
    ]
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
