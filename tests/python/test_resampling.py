"""Headrace's own halving and doubling of images, and what it leaves to ATen."""

import pytest
import torch
import torch.nn.functional as F
from compile_support import assert_same

OPERATORS = {
    "pool": lambda x: F.avg_pool2d(x, 2),
    "pool up to the edge": lambda x: F.avg_pool2d(x, 2, ceil_mode=True),
    "pool with a divisor": lambda x: F.avg_pool2d(x, 2, divisor_override=3),
    "pool with padding": lambda x: F.avg_pool2d(x, 2, padding=1),
    "pool wider": lambda x: F.avg_pool2d(x, 3, 2, 1),
    "double": lambda x: F.interpolate(x, scale_factor=2),
    "double by size": lambda x: F.interpolate(x, (2 * x.size(2), 2 * x.size(3))),
    "a little more": lambda x: F.interpolate(x, scale_factor=2.02),
}
VIEWS = {
    "whole": lambda x: x,
    "odd": lambda x: x[:, :, 1:, 1:],
    "inner": lambda x: x[1:, 1:, 2:, 1:-1],
    "transposed": lambda x: x.mT,
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("name", OPERATORS)
def test_values_and_gradients(name, view, dtype):
    image = torch.randn(3, 4, 6, 38, dtype=dtype, requires_grad=True)
    assert_same(lambda x: OPERATORS[name](VIEWS[view](x)), image)
