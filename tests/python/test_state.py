"""Buffers, arguments and attributes that the forward pass writes to."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import (
    Apply,
    Around,
    Twins,
    assert_close,
    assert_same_buffers,
    assert_same_gradients,
    mlp,
    rows,
)
from torch import nn

import headrace as hr


def average_by_rebinding(model, h, _x):
    model.average = 0.9 * model.average + h.detach().mean(0)
    return h


def average_through_data(model, h, _x):
    model.average.data = 0.9 * model.average + h.detach().mean(0)
    return h


def with_average(function):
    model = Around(function)
    model.register_buffer("average", torch.zeros(6))
    return model


STATEFUL = [
    lambda: Around(lambda m, h, _x: m.norm(h), norm=nn.BatchNorm1d(6)),
    lambda: Around(lambda m, h, _x: m.norm(m.first(m.norm(h).sin())), norm=nn.BatchNorm1d(6)),
    lambda: Around(
        lambda m, h, _x: m.norm(h.view(-1, 2, 3)).flatten(1),
        norm=nn.InstanceNorm1d(2, track_running_stats=True),
    ),
    lambda: with_average(average_by_rebinding),
    lambda: with_average(average_through_data),
]


def follow_the_batch(model, h, _x):
    model.average.add_(h.detach().mean())
    return h * model.average.clone()


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        *STATEFUL,
        lambda: Around(lambda m, h, _x: m.norm(h), norm=nn.BatchNorm1d(6, momentum=None)),
        lambda: with_average(follow_the_batch),
    ],
)
def test_buffers_see_the_whole_batch_once(make, static):
    twins = Twins(make(), static=static)
    twins.pipe.prepare(rows(10), target=rows(10))
    assert_same_buffers(twins.model, twins.reference)
    for _ in range(2):
        x = rows(10)
        twins.step(rows(10), target=rows(10))
        assert_close(twins.pipe(x), twins.reference(x))
        assert_same_buffers(twins.model, twins.reference)


@pytest.mark.parametrize("checkpoint", ["never", "always"])
@pytest.mark.parametrize("make", STATEFUL)
def test_per_microbatch_running_statistics_see_each_one_once(make, checkpoint):
    model = make()
    reference = copy.deepcopy(model)
    pipe = hr.Pipeline(
        model, F.mse_loss, microbatches=4, checkpoint=checkpoint, per_microbatch=True
    )
    pipe.prepare(rows(32), target=rows(32))
    assert_same_buffers(model, reference)
    for _ in range(2):
        x, y = rows(32), rows(32)
        pipe.step(x, target=y)
        F.mse_loss(torch.cat([reference(part) for part in x.chunk(4)]), y).backward()
    assert_same_gradients(model, reference)
    assert_same_buffers(model, reference)


def test_per_microbatch_a_cumulative_average_is_refused():
    model = Around(lambda m, h, _x: m.norm(h), norm=nn.BatchNorm1d(6, momentum=None))
    with pytest.raises(hr.CaptureError, match="momentum=None"):
        hr.Pipeline(model, F.mse_loss, per_microbatch=True).step(rows(32), target=rows(32))


@pytest.mark.parametrize("options", [{}, {"affine": True, "track_running_stats": True}])
def test_an_instance_norm_mixes_no_rows(options):
    def normalize(model, h, x):
        return model.norm(model.both(h, x).view(-1, 2, 3)).flatten(1)

    model = Around(normalize, norm=nn.InstanceNorm1d(2, **options), both=nn.Bilinear(6, 6, 6))
    twins = Twins(model).step(rows(10), target=rows(10))
    assert_same_buffers(model, twins.reference)
    assert twins.pipe.plan.barriers == []


def test_spectral_norm_iterates_once_per_step():
    model = mlp(4)
    nn.utils.parametrizations.spectral_norm(model[1][0])
    twins = Twins(model).step(rows(), target=rows()).step(rows(), target=rows())
    assert_same_buffers(model, twins.reference)


def test_a_weight_that_a_hook_computes():
    models = []
    for _ in range(2):
        torch.manual_seed(1)
        models.append(mlp(4))
        nn.utils.spectral_norm(models[-1][1][0])
    pipe = hr.Pipeline(models[0], F.mse_loss)
    for _ in range(3):
        x, y = rows(), rows()
        pipe.step(x, target=y)
        F.mse_loss(models[1](x), y).backward()
    assert_same_gradients(*models)


def test_a_mask_cached_on_first_use():
    def cache(model, h, _x):
        if model.mask is None:
            model.mask = torch.arange(6.0).sqrt()
        return h * model.mask

    twins = Twins(Around(cache, mask=None))
    twins.step(rows(10), target=rows(10)).step(rows(10), target=rows(10))
    assert torch.equal(twins.model.mask, twins.reference.mask)


def test_a_tensor_left_for_the_loss_has_its_gradient_and_its_value():
    def remember(model, h, _x):
        model.penalty = h.square().mean()
        return h

    model, x, y = Around(remember), rows(), rows()
    reference = copy.deepcopy(model)
    (F.mse_loss(reference(x), y) + reference.penalty).backward()
    pipe = hr.Pipeline(model, lambda out, target: F.mse_loss(out, target) + model.penalty)
    pipe.step(x, target=y)
    assert_same_gradients(model, reference)
    assert_close(model.penalty, reference.penalty)
    with pytest.raises(RuntimeError, match="no backward pass"):
        model.penalty.backward()


def test_an_argument_written_in_place():
    model, x, y = nn.Sequential(nn.ReLU(inplace=True), *mlp(2)), rows(), rows()
    reference, expected = copy.deepcopy(model), x.clone()
    F.mse_loss(reference(expected), y).backward()
    pipe = hr.Pipeline(model, F.mse_loss)
    pipe.step(x, target=y)
    assert_same_gradients(model, reference)
    assert torch.equal(x, expected)
    with pytest.raises(ValueError, match='shares memory with "target"'):
        pipe.step(x, target=x)


def test_a_view_of_a_weight_made_before_the_capture():
    model, x, y = Around(lambda m, h, _x: h @ m.transposed), rows(), rows()
    model.transposed = model.first.weight.t()
    (expected,) = torch.autograd.grad(F.mse_loss(model(x), y), model.first.weight)
    hr.Pipeline(model, F.mse_loss).step(x, target=y)
    assert_close(model.first.weight.grad, expected)


def test_deferred_batch_norm_has_the_whole_batchs_statistics():
    model = Around(lambda m, h, _x: m.norm(h + 5), norm=nn.BatchNorm1d(6))
    reference = copy.deepcopy(model)
    pipe = hr.Pipeline(
        model, F.mse_loss, microbatches=4, deferred_batch_norm=True, per_microbatch=True
    )
    for _ in range(2):
        x = rows(18)
        pipe.step(x, target=rows(18))
        reference(x)
        assert_same_buffers(model, reference)


@pytest.mark.parametrize("microbatches", [1, 4])
def test_a_write_to_an_argument_that_the_model_also_closes_over_is_refused(microbatches):
    x = rows()
    before, first_row = x.clone(), x[0]
    model = nn.Sequential(Apply(lambda _, given: given.mul_(2) + first_row), *mlp(2))
    twins = Twins(model, microbatches=microbatches)
    with pytest.raises(ValueError, match='writes to "0", which shares memory with "constant"'):
        twins.pipe.step(x, target=rows())
    assert torch.equal(x, before)
    F.mse_loss(twins.reference(x.clone()), before).backward()
    twins.pipe.step(x.clone(), target=before)
    assert_same_gradients(model, twins.reference)
