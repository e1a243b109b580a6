"""Random graphs over random shapes, strides and dtypes give eager's values and gradients.

HEADRACE_SEEDS=100:400 tries others. A failure prints its seed and its graph.
"""

import math
import os
import random

import pytest
import torch
import torch.nn.functional as F
from kernel_support import assert_alike, together, values_and_gradients

import headrace as hr

FIRST, LAST = map(int, os.environ.get("HEADRACE_SEEDS", "0:60").split(":"))
BATCH = 20
SIZES = [1, 2, 3, 4, 6, 8, 12, 17, 35]

# Steps of the form (a, b, a dimension of a, a random number). With small whole numbers for inputs
# the first kind round nothing, or round as eager does, so they must agree bit for bit.
EXACT = {
    "add": lambda a, b, _d, _n: a + b,
    "sub": lambda a, b, _d, _n: a - b,
    "mul": lambda a, b, _d, _n: a * b.clamp(0, 2),
    "number": lambda a, _b, _d, n: a * (n % 3) + 1,
    "where": lambda a, b, _d, _n: torch.where(a > b, a, b + 1),
    "relu": lambda a, _b, _d, _n: (a - 1).relu_(),
    "transpose": lambda a, _b, d, n: a.transpose(d, n % a.dim()),
    "contiguous": lambda a, _b, _d, _n: a.contiguous(),
    "reshape": lambda a, _b, _d, n: a.reshape(-1, math.gcd(a.numel(), SIZES[n % len(SIZES)])),
    "narrow": lambda a, _b, d, n: a.narrow(d, n % a.size(d), a.size(d) - n % a.size(d)),
    "every other": lambda a, _b, _d, n: a[..., n % 2 :: 2],
    "select": lambda a, _b, d, n: a.select(d, n % a.size(d)),
    "expand": lambda a, _b, d, _n: a.unsqueeze(d).expand(*a.shape[:d], 2, *a.shape[d:]),
    "cat": lambda a, b, d, _n: torch.cat((a, b), d),
    "rotate": lambda a, _b, d, _n: torch.cat(a.chunk(2, d)[::-1], d),
    "stack": lambda a, b, d, _n: torch.stack((a, b), d),
    "sum": lambda a, _b, d, n: a.sum(d, keepdim=n % 2 == 0),
    "sum of two": lambda a, _b, d, n: a.sum(tuple({d, n % a.dim()})),
    "amax": lambda a, _b, _d, _n: a - a.detach().amax(-1, keepdim=True),
    "flip": lambda a, _b, d, _n: (a + 1).add_(a.flip(d)),
}
SMOOTH = {
    **{name: step for name, step in EXACT.items() if name not in ("mul", "where", "relu")},
    "product": lambda a, b, _d, _n: a * b.tanh(),
    "sin": lambda a, _b, _d, _n: a.sin(),
    "gelu": lambda a, _b, _d, _n: F.gelu(a),
    "centre": lambda a, _b, d, _n: a * 2 - a.mean(d, keepdim=True),
    "softmax": lambda a, _b, d, _n: a.softmax(d) + a,
    "row softmax": lambda a, _b, _d, _n: a.log_softmax(-1) + a,
    "layer_norm": lambda a, _b, d, _n: F.layer_norm(a, a.shape[d:], eps=0.1) + a,
    "rms": lambda a, _b, _d, _n: a * (a.square().mean(-1, keepdim=True) + 1).rsqrt(),
}


def random_input(rng, shape, dtype, is_exact):
    """Broadcast, permuted or with gaps."""
    shape = [1 if rng.random() < 0.15 else size for size in shape[rng.choice([0, 0, 0, 1]) :]]
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.3 else range(len(shape))
    stored = [shape[d] + (rng.random() < 0.1) for d in order]
    data = (torch.randint(4, stored) if is_exact else torch.randn(stored)).to(dtype)
    data = data.permute([list(order).index(d) for d in range(len(shape))])
    return data[tuple(map(slice, shape))].requires_grad_(dtype.is_floating_point)


class RandomGraph:
    def __init__(self, seed):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        self.seed, self.is_exact, self.steps = seed, seed % 2 == 0, []
        self.table = EXACT if self.is_exact else SMOOTH
        mixed = [
            torch.float32,
            torch.float64,
            torch.bfloat16,
            torch.float16,
            torch.int64,
            torch.int16,
        ]
        shape = rng.choices(SIZES, k=rng.randint(1, 3))
        self.inputs = [
            random_input(
                rng, shape, rng.choice(mixed) if self.is_exact else torch.float64, self.is_exact
            )
            for _ in range(3)
        ]
        values = list(self.inputs)
        while len(self.steps) < 10:
            self.grow(rng, values)
        self.outputs = sorted({len(values) - 1, len(values) - 2, rng.randrange(3, len(values))})

    def grow(self, rng, values):
        a, b = (
            rng.randrange(len(values)) if rng.random() < 0.3 else len(values) - 1,
            rng.randrange(len(values)),
        )
        step = (
            rng.choice(list(self.table)),
            a,
            b,
            rng.randrange(values[a].dim() or 1),
            rng.randrange(99),
        )
        try:
            value = self.apply(step, values)
        except (RuntimeError, IndexError, ZeroDivisionError):
            return  # the shapes do not suit it
        if 0 < value.numel() < 50_000:
            self.steps.append(step)
            values.append(value)

    def apply(self, step, values):
        name, a, b, dim, number = step
        return self.table[name](values[a], values[b], dim, number)

    def __call__(self, *inputs):
        values = list(inputs)
        for step in self.steps:
            values.append(self.apply(step, values))
        return [values[i] * 1 for i in self.outputs]

    def __str__(self):
        inputs = [(each.dtype, tuple(each.shape), each.stride()) for each in self.inputs]
        return f"seed {self.seed}, inputs {inputs}, steps {self.steps}, outputs {self.outputs}"


@pytest.mark.parametrize("first", range(FIRST, LAST, BATCH))
def test_random_graphs(first):
    graphs = [RandomGraph(seed) for seed in range(first, first + BATCH)]
    inputs = [graph.inputs for graph in graphs]
    function = together(graphs, inputs)
    runs = [values_and_gradients(f, inputs, whole=True) for f in (hr.compile(function), function)]
    for graph, ours, eager in zip(graphs, *runs, strict=True):
        assert_alike(ours[0], eager[0], f"values of {graph}", 0 if graph.is_exact else 1e-11)
        assert_alike(ours[1], eager[1], f"gradients of {graph}", None if graph.is_exact else 1e-11)
