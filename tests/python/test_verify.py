"""`verify` and `clip_grad_norm`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import (
    Around,
    Gpt,
    Twins,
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


@pytest.mark.parametrize(
    ("model", "loss_fn"),
    [
        (Around(lambda _m, h, _x: h - h.mean(0)), F.mse_loss),
        (Around(lambda _m, h, _x: h), lambda out, target: (out - target).square().sum()),
    ],
)
def test_verify_names_a_gradient_that_differs(model, loss_fn):
    with pytest.raises(hr.Error, match=r'the gradient of "first\.weight" differs'):
        hr.Pipeline(model, loss_fn).verify(rows(), target=rows())


@pytest.mark.parametrize("limit", [0.01, 100.0])
def test_clipping(limit, kind):
    twins = Twins(mlp(), **kind).step(rows(), target=rows())
    expected = nn.utils.clip_grad_norm_(twins.reference.parameters(), limit)
    assert_close(twins.pipe.clip_grad_norm(limit), expected)
    assert_same_gradients(twins.model, twins.reference)
