"""The checker: every rule under every placement on a 3 by 2 mesh, against whole tensors."""

import itertools
import math
import os
import random
import warnings

import pytest
import torch
from rule_cases import CASES, SIZES
from shard_support import assert_same, every_placement, numbers, on_mesh, spread

# Otherwise each operand takes every placement, beside placements of the others drawn by lot.
EVERY_COMBINATION = bool(os.environ.get("HEADRACE_EXHAUSTIVE"))
MOST_COMBINATIONS = 5000


def make_operand(description, sizes, seed):
    kind, _, letters = description.rpartition(":")
    shape = [sizes.get(letter) or int(letter) for letter in letters]
    values = numbers(*shape, seed=seed)
    if kind == "?":
        return values > -1
    return (values.abs() * 1000).long() % sizes[kind] if kind else values.requires_grad_()


def combinations(operands):
    choices = [every_placement(each.dim(), each.is_floating_point()) for each in operands]
    if EVERY_COMBINATION and math.prod(map(len, choices)) <= MOST_COMBINATIONS:
        return list(itertools.product(*choices))
    lots = random.Random(0)
    count = max(map(len, choices))
    columns = [lots.sample((each * count)[:count], count) for each in choices]
    return list(zip(*columns, strict=True))


def results_and_gradients(function, operands):
    results = function(*operands)
    results = [results] if isinstance(results, torch.Tensor) else list(results)
    roots = [each for each in results if each.requires_grad]
    leaves = [each for each in operands if each.requires_grad]
    if not roots:
        return results
    cotangents = [numbers(*each.shape, seed=9).to(each.dtype) for each in roots]
    gradients = torch.autograd.grad(roots, leaves, cotangents, allow_unused=True)
    return results + [each for each in gradients if each is not None]


def check(mesh, function, operands, expected):
    for placements in combinations(operands):
        sharded = [spread(x, mesh, each) for x, each in zip(operands, placements, strict=True)]
        try:
            actual = results_and_gradients(function, sharded)
        except RuntimeError as error:
            raise AssertionError(f"under {placements}") from error
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"tensor {index} under {placements}")


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name, sizes):
    function, *descriptions = CASES[name]
    operands = [make_operand(each, SIZES[sizes], seed) for seed, each in enumerate(descriptions)]
    expected = [each.detach() for each in results_and_gradients(function, operands)]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".* has no sharding rule")
        warnings.filterwarnings("ignore", "aten::nonzero")  # in the gradient of a product
        on_mesh(check, function, operands, expected)
