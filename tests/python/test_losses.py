"""Micro-batches' losses are weighed so that they add up to the whole batch's."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import Apply, Twins, assert_close, layered_gpt, mlp, rows, token_loss, tokens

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


def test_a_sum(kind):
    Twins(mlp(), partial(F.mse_loss, reduction="sum"), reduction="sum", **kind).step(
        rows(10), target=rows(10)
    )


@pytest.mark.parametrize(("actual", "claimed"), [("sum", "mean"), ("mean", "sum")])
@pytest.mark.parametrize("loss", [F.mse_loss, F.l1_loss, F.cross_entropy, F.huber_loss])
def test_the_wrong_reduction_is_refused(loss, actual, claimed, kind):
    pipe = hr.Pipeline(
        mlp(), lambda *both: 0.3 * loss(*both, reduction=actual), reduction=claimed, **kind
    )
    with pytest.raises(ValueError, match=f'Pass reduction="{actual}"'):
        pipe.step(rows(), target=rows())


@pytest.mark.parametrize(
    ("loss_fn", "reduction"),
    [
        (lambda out, y: F.mse_loss(out, y, reduction="sum") / len(y), "mean"),
        (lambda out, y: F.kl_div(out, y.softmax(1), reduction="batchmean"), "mean"),
        (lambda out, y: (out - y).square().mean(0).sum(), "mean"),
        (lambda out, y: F.mse_loss(out, y) * y.numel(), "sum"),
    ],
)
def test_a_factor_of_the_rows_turns_one_reduction_into_the_other(loss_fn, reduction, kind):
    Twins(mlp(), loss_fn, reduction=reduction, **kind).step(rows(6), target=rows(6))


def test_a_written_sum_and_a_penalty_beside_a_sum_warn(kind):
    model = mlp()
    with pytest.warns(UserWarning, match='Pass reduction="sum"'):
        hr.Pipeline(model, lambda out, y: (out * y).sum(), **kind).step(rows(), target=rows())
    pipe = hr.Pipeline(
        model, lambda out, _: out.sum() + model[0][0].bias.norm(), reduction="sum", **kind
    )
    with pytest.warns(UserWarning, match="each micro-batch adds again"):
        pipe.step(rows())
    with pytest.raises(ValueError, match="stands for a mean"):
        hr.Pipeline(model, lambda out, _: (out.sum(), 3), reduction="sum", **kind).step(rows())


def test_a_mixed_loss_warns_only_when_the_counts_differ(kind):
    twins = Twins(
        layered_gpt(1), lambda out, target: token_loss(out, target) + out.square().mean(), **kind
    )
    twins.step(tokens(), target=tokens())
    with pytest.warns(UserWarning, match=r"Return \(sum, count\)"):
        twins.pipe.step(tokens(), target=ragged_targets())


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda out, mask: (out.square() * mask).sum() / mask.sum(),
        lambda out, mask: (out.square() * mask).sum() / mask.sum().item(),
        lambda out, mask: F.mse_loss(out[mask > 0], mask[mask > 0]),
        lambda out, mask: out.masked_fill(mask == 0, torch.nan).nanmean(),
    ],
)
def test_a_masked_mean_warns_when_the_counts_differ(loss_fn, kind):
    pipe = hr.Pipeline(mlp(), loss_fn, **kind)
    pipe.step(rows(), target=torch.ones(8, 6))
    with pytest.warns(UserWarning, match=r"Return \(sum, count\)"):
        pipe.step(rows(), target=torch.ones(8, 6).tril())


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


def summed_error(out, y):
    return F.mse_loss(out, y, reduction="sum")


@pytest.mark.parametrize(
    ("loss_fn", "message"),
    [
        (lambda out, y: summed_error(out, y) + 0.5 * out.square().sum(), 'Pass reduction="sum"'),
        (lambda out, y: summed_error(out, y) / torch.tensor(8.0), 'Pass reduction="sum"'),
        (lambda out, y: summed_error(out, y) + F.l1_loss(out, y), "neither a sum nor a mean"),
        (lambda out, y: F.mse_loss(out, y).sqrt(), "neither a sum nor a mean"),
        (lambda out, y: (out - y).amax() + 1, "neither a sum nor a mean"),
    ],
)
def test_a_loss_that_is_no_mean_warns(loss_fn, message, kind):
    with pytest.warns(UserWarning, match=message):
        hr.Pipeline(mlp(2), loss_fn, **kind).step(rows(), target=rows())


def test_means_that_add_up_are_refused_as_a_sum(kind):
    pipe = hr.Pipeline(
        mlp(2), lambda *both: F.mse_loss(*both) + F.l1_loss(*both), reduction="sum", **kind
    )
    with pytest.raises(ValueError, match='Pass reduction="mean"'):
        pipe.step(rows(), target=rows())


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
