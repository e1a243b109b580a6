"""`verify` and `clip_grad_norm`."""

import copy
import random

import numpy
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from support import (
    Around,
    Gpt,
    Twins,
    around,
    assert_close,
    assert_same_gradients,
    mlp,
    rows,
    token_loss,
    tokens,
)
from torch import nn

import headrace as hr


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_verify_passes_and_changes_nothing(dropout):
    model, x, y = Gpt(), tokens(10), tokens(10)
    y[:4] = -100
    model.blocks[1] = nn.Sequential(model.blocks[1], nn.Dropout(dropout))
    nn.utils.parametrizations.spectral_norm(model.blocks[0].up)
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    hr.Pipeline(model, token_loss, microbatches=4).verify(x, target=y)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator)
    assert all(p.grad is None for p in model.parameters())


FAULTS = [
    (lambda _m, h: h - h.mean(0), F.mse_loss),
    (lambda m, h: m.norm(h), F.mse_loss),
    (lambda _m, h: h * torch.arange(len(h))[:, None], F.mse_loss),
    (lambda _m, h: h, lambda out, y: 0.5 * (out - y).square().sum()),
    (lambda _m, h: h, lambda out, y: F.mse_loss(out, y).sqrt()),
    (lambda _m, h: h, lambda out, y: (out * (y > 1)).sum() / (y > 1).sum().clamp(min=1)),
    (lambda _m, h: h, lambda out, y: F.cross_entropy(out @ y.t(), torch.arange(len(y)))),
    (lambda _m, h: h, lambda out, _: F.logsigmoid(torch.sub(*out.chunk(2))).mean()),
]


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize(("function", "loss_fn"), FAULTS)
def test_verify_finds_what_other_pipelines_get_wrong(function, loss_fn, dropout, kind):
    model = around(function, norm=nn.BatchNorm1d(6)).insert(1, nn.Dropout(dropout))
    x, y = rows(), rows()
    hr.Pipeline(model, loss_fn, microbatches=4, **kind).verify(x, target=y)
    wrong = hr.Pipeline(model, loss_fn, microbatches=4, per_microbatch=True, **kind)
    with pytest.raises(hr.Error, match=r'the gradient of "0\.weight" differs.*per_microbatch'):
        wrong.verify(x, target=y)


def test_verify_takes_a_tolerance():
    pipe = hr.Pipeline(mlp(2), FAULTS[4][1], per_microbatch=True)
    pipe.verify(rows(), target=rows(), tolerance=0.9)
    with pytest.raises(ValueError, match="tolerance is -1"):
        pipe.verify(rows(), target=rows(), tolerance=-1)


def test_verify_repeats_and_takes_back_what_the_code_does():
    def function(model, h, _x):
        model.calls += 1
        model.log.append(h.detach())
        return h * model.calls * model.random.random() * random.random()

    model = Around(function, calls=0, log=[], random=random.Random(0))
    hr.Pipeline(model, F.mse_loss).verify(rows(), target=rows())
    assert (model.calls, model.log, model.random.random()) == (0, [], random.Random(0).random())


def test_verify_repeats_the_generators_that_the_code_closes_over():
    layers, losses = numpy.random.default_rng(0), random.Random(0)
    model = Around(lambda _m, h, _x: h * layers.random())
    pipe = hr.Pipeline(model, lambda out, y: F.mse_loss(out, y) * losses.random())
    pipe.verify(rows(), target=rows())
    assert layers.random() == numpy.random.default_rng(0).random()


@pytest.mark.parametrize("seed", range(3))
def test_verify_passes_a_convnext_in_bfloat16(seed):
    torch.manual_seed(seed)
    config = hf.ConvNextConfig(num_stages=2, hidden_sizes=[8, 16], depths=[2, 2])
    model = hf.ConvNextForImageClassification(config).bfloat16()
    images = torch.randn(8, 3, 16, 16).bfloat16()
    hr.Pipeline(model).verify(pixel_values=images, labels=torch.randint(2, (8,)))
    assert all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize("limit", [0.01, 100.0])
def test_clipping(limit, kind):
    twins = Twins(mlp(), **kind).step(rows(), target=rows())
    expected = nn.utils.clip_grad_norm_(twins.reference.parameters(), limit)
    assert_close(twins.pipe.clip_grad_norm(limit), expected)
    assert_same_gradients(twins.model, twins.reference)
