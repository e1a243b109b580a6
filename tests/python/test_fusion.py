"""Generated kernels give what ATen does: values, NaN and gradients."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import headrace as hr

OPERATORS = {
    "unary": lambda a, _b: [
        f(a)
        for f in (
            *(torch.neg, torch.abs, torch.sqrt, torch.rsqrt, torch.reciprocal, torch.erf),
            *(torch.exp, torch.expm1, torch.log, torch.log1p, torch.sin, torch.cos),
        )
    ],
    "activations": lambda a, _b: [
        f(a) for f in (torch.tanh, torch.sigmoid, F.relu, F.silu, F.leaky_relu)
    ],
    "gelu": lambda a, _b: [
        F.gelu(a.nan_to_num(0, 9, -9), approximate=kind) for kind in ("none", "tanh")
    ],
    "arithmetic": lambda a, b: [a + b, a - b, a * b, a / b, 2 - a, a.add(b, alpha=3), a / 3],
    "three operands": lambda a, b: [a.addcmul(a, b, value=2), a.addcdiv(a, b, value=0.5)],
    "powers": lambda a, _b: [a**n for n in (1, 2, 3, 0.5, -0.5, -1)],
    "limits": lambda a, b: [
        *(a.maximum(b), a.minimum(b), a.clamp(-1, 1), a.clamp(max=0.5), a.clamp(min=b)),
        *(a.clamp_min(0), a.clamp_max(0)),
    ],
    "comparisons": lambda a, b: [a < b, a <= 0, a > b, a >= 1, a == b, a != 0, a * (b > 0)],
    "logic": lambda a, b: [(a > 0).logical_not(), (a > 0).logical_and(b > 0), a.logical_or(b)],
    "selection": lambda a, b: [torch.where(b > 0, a, b), a.masked_fill(b > 0, -torch.inf)],
    "conversion": lambda a, b: [a.double() * 2, a.float() + 1, a.bool(), (a + 1).copy_(b)],
    "in place": lambda a, b: [(a * 2).add_(b).mul_(3).relu_()],
    "across views": lambda a, b: [((a + b).reshape(len(a), -1) * 2).reshape(-1, 1).exp()],
}


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def run(function, *inputs):
    return hr.Pipeline(Function(function), ranks=1, microbatches=1, chunk_spec={1: None})(*inputs)


def operands(layout, dtype):
    a = torch.randn(4, 3, 19, dtype=dtype) * 2
    a[0, 0, :6] = torch.tensor([0, 1, -1, torch.inf, -torch.inf, torch.nan])
    return {
        "dense": (a, a.flip(0)),
        "row": (a, torch.randn(19, dtype=dtype)),
        "column": (a, torch.randn(3, 1, dtype=dtype)),
        "scalar": (a, torch.randn((), dtype=dtype)),
        "transposed": (a.permute(2, 0, 1), torch.randn(19, 4, 3, dtype=dtype)),
    }[layout]


@pytest.mark.parametrize(
    ("layout", "dtype"),
    [
        ("dense", torch.float64),
        *((each, torch.float32) for each in ("dense", "row", "column", "scalar", "transposed")),
    ],
)
@pytest.mark.parametrize("function", OPERATORS.values(), ids=OPERATORS)
def test_values_and_gradients(function, layout, dtype):
    inputs = [each.requires_grad_() for each in operands(layout, dtype)]
    torch.testing.assert_close(run(function, *inputs), function(*inputs), equal_nan=True)
    # Away from the poles and from NaN, which would hide every other term of a sum.
    inputs = [(each.detach().nan_to_num(1, 1, 1).abs() + 0.5).requires_grad_() for each in inputs]
    if function in (OPERATORS["activations"], OPERATORS["gelu"], OPERATORS["limits"]):
        inputs[0] = (inputs[0].detach() - 2).requires_grad_()
    results = []
    for outputs in (run(function, *inputs), function(*inputs)):
        total = sum((i + 1) * each.sum() for i, each in enumerate(outputs)) + 0 * inputs[0].sum()
        results.append(torch.autograd.grad(total, inputs, materialize_grads=True))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def stage_dump(function, inputs, monkeypatch, capfd):
    monkeypatch.setenv("HEADRACE_DUMP", "graph")
    run(function, *inputs)
    return capfd.readouterr().err.partition("== stage 0 ==")[2]


@pytest.mark.parametrize("function", OPERATORS.values(), ids=OPERATORS)
def test_the_operators_run_in_kernels(function, monkeypatch, capfd):
    text = stage_dump(function, operands("row", torch.float32), monkeypatch, capfd)
    calls = [line for line in text.splitlines() if line.startswith("  %") and "kernel" not in line]
    assert "kernel" in text
    assert [line for line in calls if "nan_to_num" not in line] == []


def test_a_chain_with_broadcasting_and_views_is_one_kernel(monkeypatch, capfd):
    def chain(a, b):
        return F.gelu((a.sin() + b * a.cos()).view(12, 19)) * 2

    assert (
        stage_dump(chain, operands("row", torch.float32), monkeypatch, capfd).count("kernel") == 1
    )


def test_with_no_compiler_it_warns_once_and_runs_aten(tmp_path):
    script = "from support import *\nfor _ in range(2): Twins(mlp()).step(rows(), target=rows())"
    environment = {**os.environ, "HEADRACE_CXX": "no-such-c++", "HEADRACE_CACHE": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-W", "always", "-c", script],
        cwd=Path(__file__).parent,
        env=environment,
        capture_output=True,
        text=True,
        check=True,
    )
    assert done.stderr.count("UserWarning") == 1
    assert "no-such-c++" in done.stderr
