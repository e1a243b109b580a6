"""Any loss gives what it gives on the whole batch."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import (
    Apply,
    Twins,
    around,
    assert_close,
    assert_same_gradients,
    layered_gpt,
    mlp,
    rows,
    token_loss,
    tokens,
)

import headrace as hr


def ragged_targets():
    """Each micro-batch of two rows counts another number of them, and one counts none."""
    target = tokens()
    target[:2] = -100
    target[2, 1:] = -100
    target[7, 3] = -100
    return target


@pytest.mark.parametrize(
    "loss_fn",
    [
        token_loss,
        partial(token_loss, label_smoothing=0.1),
        partial(token_loss, weight=torch.linspace(0.5, 2, 31)),
        lambda out, target: token_loss(out, target) / 4,
        lambda out, target: F.cross_entropy(out.transpose(1, 2), target),
        lambda out, target: F.nll_loss(out.log_softmax(-1).flatten(0, 1), target.flatten()),
        lambda out, target: ((out[..., 0].square() * (target >= 0)).sum(), (target >= 0).sum()),
        lambda out, target: (out.square().sum(), target.numel()),
        # The count depends on the weights.
        lambda out, target: token_loss(out, target.masked_fill(out[..., 0] > 0, -100)),
        lambda out, _target: (out.relu().sum(), (out > 0).sum()),
    ],
)
def test_means_over_counted_targets(loss_fn, kind):
    twins = Twins(layered_gpt(1), loss_fn, **kind)
    twins.step(tokens(), target=ragged_targets()).step(tokens(), target=tokens())


def test_a_batch_with_no_counted_target_gives_nan_and_zero_gradients(kind):
    model = layered_gpt(1)
    loss = hr.Pipeline(model, token_loss, **kind).step(tokens(), target=torch.full((8, 5), -100))
    assert loss.isnan()
    assert all(not p.grad.any() for p in model.parameters())


def summed_error(out, y):
    return F.mse_loss(out, y, reduction="sum")


FREE = {
    "a sum": summed_error,
    "half a written sum": lambda out, y: 0.5 * ((out - y) ** 2).sum(),
    "a mean and a sum": lambda out, y: summed_error(out, y) + F.l1_loss(out, y),
    "a sum over a constant": lambda out, y: summed_error(out, y) / torch.tensor(8.0),
    "a sum over the rows": lambda out, y: summed_error(out, y) / len(y),
    "batchmean": lambda out, y: F.kl_div(out, y.softmax(1), reduction="batchmean"),
    "a mean times its count": lambda out, y: F.mse_loss(out, y) * y.numel(),
    "a masked mean": lambda out, y: (out.square() * (y > 0)).sum() / (y > 0).sum(),
    "a count as a number": lambda out, y: (out.square() * (y > 0)).sum() / (y > 0).sum().item(),
    "a selection": lambda out, y: F.mse_loss(out[y > 0], y[y > 0]),
    "a z-loss": lambda out, y: F.cross_entropy(out, y) + out.logsumexp(1).square().mean(),
    "a sum and a count": lambda out, y: (summed_error(out, y), 3),
    "some rows": lambda out, y: F.mse_loss(out[:4], y[:4]) + out[4:].abs().mean(),
    "one row": lambda out, _: out[5].exp().sum().log(),
    "every other row": lambda out, y: F.mse_loss(out[1::2], y[1::2]),
    "a loop over the rows": lambda out, y: sum(map(F.mse_loss, out, y)) / len(y),
    "a root for each row": lambda out, _: torch.stack([row[:3].norm() for row in out]).mean(),
    "gathered rows": lambda out, y: (
        out.gather(0, (y[:, 0] > 0).nonzero().expand(-1, 6)).exp().sum()
    ),
    "margins": lambda out, y: F.multi_margin_loss(out, y.argmax(1)),
}
MIXING = {
    "a root of a mean": lambda out, y: F.mse_loss(out, y).sqrt(),
    "a maximum": lambda out, y: (out - y).amax() + 1,
    "contrastive": lambda out, y: F.cross_entropy(out @ out.t() + y @ y.t(), torch.arange(len(y))),
    "pairs": lambda out, _: F.logsigmoid(torch.sub(*out.sum(1).chunk(2))).mean(),
    "a variance": lambda out, _: out.var(0).sum(),
}


@pytest.mark.parametrize("name", FREE)
def test_means_and_sums_cost_nothing(name, kind):
    twins = Twins(mlp(4), FREE[name], **kind)
    twins.step(rows(10), target=rows(10)).step(rows(10), target=rows(10))
    assert twins.pipe.plan.barriers == []


@pytest.mark.parametrize("name", MIXING)
def test_a_loss_that_mixes_rows_is_exact_and_named(name, kind):
    twins = Twins(mlp(4), MIXING[name], **kind)
    twins.step(rows(10), target=rows(10)).step(rows(10), target=rows(10))
    line = MIXING[name].__code__.co_firstlineno
    (barrier,) = twins.pipe.plan.barriers
    assert "aten::" in barrier
    assert f"test_losses.py:{line}" in barrier
    assert "Cost: " in barrier
    assert "one micro-batch" not in barrier


def test_layers_with_no_activation_keep_their_overlap_under_a_loss_that_mixes_rows():
    model = torch.nn.Sequential(*(torch.nn.Linear(6, 6) for _ in range(4)))
    twins = Twins(model, MIXING["contrastive"], ranks=2).step(10 * rows(), target=rows())
    assert "one more forward pass" in twins.pipe.plan.barriers[0]


def scale_a_part(total):
    scales = torch.ones(6)
    scales[:2] *= total[0]
    return scales


OF_SUMS = {
    "matrix_exp": lambda _m, h: h @ torch.matrix_exp(h.t() @ h / 8),
    "logcumsumexp": lambda _m, h: h * h.mean(0).logcumsumexp(0),
    "a product in a view": lambda _m, h: h * scale_a_part(h.mean(0)),
    "a maximum that some micro-batches have no part in": lambda _m, h: (
        h - h[3:].max() + h[:5].amin(0)
    ),
}


@pytest.mark.parametrize("name", OF_SUMS)
def test_what_only_seems_linear_in_a_sum_over_the_rows_gets_all_of_it(name):
    Twins(around(OF_SUMS[name]), ranks=2, microbatches=4).step(rows(), target=rows())


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8])
def test_a_sum_of_short_integers_wraps_around_as_a_whole(dtype, kind):
    twins = Twins(mlp(4), lambda out, _y: out.sum() * (50 * (out > 0)).sum(dtype=dtype), **kind)
    twins.step(rows(10), target=rows(10))


def test_ctc_with_its_lengths_in_tensors(kind):
    def loss_fn(out, target):
        scores, frames = out.log_softmax(-1).transpose(0, 1), torch.full((8,), 5)
        return F.ctc_loss(scores, target.clamp(min=1), frames, (target > 9).sum(1))

    Twins(layered_gpt(1), loss_fn, **kind).step(tokens(), target=tokens(8, 2))


def test_a_penalty_on_the_weights_counts_once(kind):
    model, x = mlp(), rows()

    def loss_fn(out, _):
        return out.sum() + model[0][0].bias.norm()

    (expected,) = torch.autograd.grad(loss_fn(model(x), None), model[0][0].bias)
    hr.Pipeline(model, loss_fn, **kind).step(x)
    assert_close(model[0][0].bias.grad, expected)


def test_two_cross_entropies_and_a_micro_batch_with_no_target(kind):
    def loss_fn(out, target):
        return token_loss(out, target) + token_loss(out[:, 1:], target[:, :-1])

    Twins(layered_gpt(1), loss_fn, **kind).step(tokens(), target=ragged_targets())


class AuxiliaryLoss(torch.autograd.Function):
    @staticmethod
    def forward(_ctx, hidden, _loss):
        return hidden.clone()

    @staticmethod
    def backward(_ctx, gradient):
        return gradient, torch.ones(())


@pytest.mark.parametrize("reduce", [torch.mean, torch.sum])
def test_a_function_that_gives_an_auxiliary_loss_its_gradient(reduce, kind):
    model = around(lambda _m, h: AuxiliaryLoss.apply(h, reduce(h.square())))
    Twins(model, **kind).step(rows(), target=rows())


def test_per_microbatch_weighs_each_ones_own_loss(kind):
    loss_fn = MIXING["contrastive"]
    for reduction, weights in (("mean", [0.3, 0.3, 0.2, 0.2]), ("sum", [1, 1, 1, 1])):
        twins = Twins(mlp(4), loss_fn, per_microbatch=True, reduction=reduction, **kind)
        x, y = rows(10), rows(10)
        parts = zip(weights, x.tensor_split(4), y.tensor_split(4), strict=True)
        expected = sum(weight * loss_fn(twins.reference(a), b) for weight, a, b in parts)
        expected.backward()
        assert_close(twins.pipe.step(x, target=y), expected)
        assert_same_gradients(twins.model, twins.reference)


def test_a_loss_module_with_weights(kind):
    class Scaled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = torch.nn.Parameter(torch.tensor(2.0))

        def forward(self, output, target):
            return F.mse_loss(output * self.scale, target)

    model, loss_fn, x, y = mlp(), Scaled(), rows(), rows()
    (expected,) = torch.autograd.grad(loss_fn(model(x), y), loss_fn.scale)
    hr.Pipeline(model, loss_fn, **kind).step(x, target=y)
    torch.testing.assert_close(loss_fn.scale.grad, expected)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda loss: sum([loss]),
        lambda loss: loss * torch.tensor(0.5),
        lambda loss: 1 - loss / torch.tensor(4.0),
    ],
)
def test_constants_leave_a_cross_entropy_its_count(wrap, kind):
    twins = Twins(layered_gpt(1), lambda *both: wrap(token_loss(*both)), **kind)
    twins.step(tokens(), target=ragged_targets())


def test_a_models_own_loss_among_other_outputs(kind):
    def ending_with(function):
        return mlp(2).append(Apply(lambda _m, h: (h.square().mean(), function(h))))

    model, x = ending_with(torch.sin), rows()
    assert_close(hr.Pipeline(model, **kind).step(x), model(x)[0])
    with pytest.raises(ValueError, match="a loss and a metric"):
        hr.Pipeline(ending_with(lambda h: h.detach().mean()), **kind).step(x)
