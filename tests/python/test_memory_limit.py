"""A memory limit is kept, at the least cost in time, and the gradients stay the plain model's."""

import re

import pytest
import torch
from support import Gpt, Twins, token_loss, tokens

import headrace as hr

UNITS = {"bytes": 1, "kB": 1e3, "MB": 1e6, "GB": 1e9}


def model():
    return Gpt(depth=6, width=32)


def batch(count=32, length=32):
    return {"tokens": tokens(count, length), "target": tokens(count, length)}


def free_peak(**options):
    pipe = hr.Pipeline(model(), token_loss, **options)
    pipe.prepare(**batch())
    return max(pipe.plan.peak_bytes)


def budgets(pipe):
    return [stage.memory_budget for stage in pipe.plan.stages]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("share", [0.8, 0.6])
def test_stages_compute_again_what_does_not_fit(ranks, share):
    options = {"ranks": ranks, "microbatches": 2, "schedule": "gpipe"}
    limit = share * free_peak(**options)
    twins = Twins(model(), token_loss, memory_limit=limit, **options).step(**batch())
    assert max(twins.pipe.plan.peak_bytes) <= limit
    assert min(budgets(twins.pipe)) < 1


def test_a_limit_that_is_met_anyway_costs_nothing():
    pipe = hr.Pipeline(model(), token_loss, ranks=2, memory_limit="70 GiB")
    pipe.prepare(**batch())
    assert set(budgets(pipe)) == {1}


def test_with_nothing_fixed_it_takes_smaller_microbatches_too():
    limit = 0.5 * free_peak(ranks=2)
    twins = Twins(model(), token_loss, microbatches=None, memory_limit=limit).step(**batch())
    assert max(twins.pipe.plan.peak_bytes) <= limit


def test_dropout_is_the_same_when_it_is_computed_again():
    noisy = model()
    for block in noisy.blocks:
        block.up = torch.nn.Sequential(block.up, torch.nn.Dropout(0.3))
    options = {"ranks": 2, "microbatches": 2, "schedule": "gpipe"}
    pipe = hr.Pipeline(noisy, token_loss, memory_limit=0.6 * free_peak(**options), **options)
    pipe.verify(**batch())
    assert min(budgets(pipe)) < 1


def test_a_later_batch_that_is_larger_is_fitted_again():
    options = {"ranks": 2, "microbatches": 2, "schedule": "gpipe"}
    limit = 0.7 * free_peak(**options)
    twins = Twins(model(), token_loss, memory_limit=limit, **options)
    for length in (8, 32, 8):
        twins.step(**batch(length=length))
        assert max(twins.pipe.plan.peak_bytes) <= limit


def test_if_nothing_fits_the_error_says_what_would():
    refused = model()
    with pytest.raises(hr.ArgumentError, match=r"for weights.*gradients.*activations") as caught:
        hr.Pipeline(refused, token_loss, ranks=2, memory_limit="100kB").step(**batch())
    assert all(each.grad is None for each in refused.parameters())
    number, unit = re.search(r"([\d.]+) (\w+) would fit", str(caught.value)).groups()
    limit = 1.01 * float(number) * UNITS[unit]
    twins = Twins(refused, token_loss, microbatches=None, memory_limit=limit).step(**batch())
    assert max(twins.pipe.plan.peak_bytes) <= limit
