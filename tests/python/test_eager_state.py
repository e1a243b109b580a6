"""Buffers and random numbers in eager stages."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import (
    SCHEDULES,
    Apply,
    Twins,
    around,
    assert_close,
    assert_same_buffers,
    assert_same_gradients,
    mlp,
    rows,
    seeded_step,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import headrace as hr

THREE = {"compile": False, "ranks": 3, "microbatches": 4, "schedule": "zb-h1"}
APART = {**THREE, "per_microbatch": True}


class Counter(nn.Module):
    """Replaces its buffer, and does not write to it."""

    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.tensor(0))

    def forward(self, x):
        self.seen = self.seen + len(x)
        return x


def stateful(**options):
    return nn.Sequential(
        nn.Linear(6, 6, bias=False), nn.BatchNorm1d(6, **options), Counter(), nn.Linear(6, 6)
    )


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("recompute", ["never", "always"])
def test_buffers_see_each_micro_batch_once(recompute, momentum):
    model = stateful(momentum=momentum)
    reference = copy.deepcopy(model)
    pipe = hr.Pipeline(model, F.mse_loss, checkpoint=recompute, **APART)
    for _ in range(2):
        x, y = rows(32), rows(32)
        pipe.step(x, target=y)
        F.mse_loss(pipe(x), y).backward()
        for _ in range(2):
            F.mse_loss(torch.cat([reference(part) for part in x.chunk(4)]), y).backward()
    assert_same_gradients(model, reference)
    assert_same_buffers(model, reference)


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("recompute", ["never", "except_last"])
def test_deferred_batch_norm_has_the_whole_batchs_statistics(recompute, momentum):
    model = stateful(momentum=momentum)
    reference = copy.deepcopy(model)
    pipe = hr.Pipeline(model, F.mse_loss, deferred_batch_norm=True, checkpoint=recompute, **APART)
    for _ in range(2):
        x = rows(18) + 5
        pipe.step(x, target=rows(18))
        reference(x)
        assert_same_buffers(model, reference)


def test_a_failed_step_and_verify_leave_the_buffers():
    model = stateful()
    reference = copy.deepcopy(model)
    with pytest.raises(RuntimeError, match="size of tensor"):
        hr.Pipeline(model, torch.add, **THREE).step(rows(), target=rows()[:, :5])
    with pytest.raises(hr.Error, match="differs from the unsplit"):
        hr.Pipeline(model, F.mse_loss, **APART).verify(rows(16), target=rows(16))
    assert_same_buffers(model, reference)


@pytest.mark.parametrize("recompute", ["never", "always"])
def test_buffers_are_updated_once_as_by_the_whole_batch(recompute):
    model = mlp(3).append(Counter())
    nn.utils.parametrizations.spectral_norm(model[1][0])
    twins = Twins(model, checkpoint=recompute, **THREE)
    twins.step(rows(), target=rows()).step(rows(), target=rows())
    assert_same_buffers(model, twins.reference)


def test_a_buffer_that_a_layer_hands_on_keeps_its_contents():
    first = Apply(lambda m, x: (m.inner(x), m.mask.copy_(x > 0)), inner=nn.Linear(6, 6))
    first.register_buffer("mask", torch.zeros(2, 6, dtype=torch.bool))
    layers, x = [first, Apply(lambda _m, h, mask: h * mask)], rows()
    pipe = hr.Pipeline(
        layers,
        ranks=1,
        split=["1"],
        compile=False,
        schedule=hr.make_schedule("looped-bfs", 1, 4),
        per_microbatch=True,
    )
    assert_close(pipe(x), first.inner(x) * (x > 0))


def test_a_buffer_that_two_stages_write_is_refused():
    norm = nn.BatchNorm1d(6)
    pipe = hr.Pipeline([norm, nn.Linear(6, 6), norm], F.mse_loss, **APART)
    with pytest.raises(hr.Error, match="two stages hold"):
        pipe.step(rows(), target=rows())


def noisy(skips_layers):
    def perturb(m, h):
        if skips_layers and torch.rand(()) < 0.3:
            return h
        return F.dropout(m.inner(h), 0.2) + 0.1 * torch.randn_like(h)

    return nn.Sequential(
        nn.Linear(6, 6), *(Apply(perturb, inner=nn.Linear(6, 6)) for _ in range(6))
    )


@pytest.mark.parametrize("recompute", ["never", "always"])
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("per_microbatch", [False, True])
def test_one_seed_gives_the_compiled_step(schedule, recompute, per_microbatch):
    model = noisy(skips_layers=per_microbatch)
    expected_loss, expected = seeded_step(model, 1, ranks=1, per_microbatch=per_microbatch)
    loss, actual = seeded_step(
        model,
        1,
        ranks=3,
        schedule=schedule,
        checkpoint=recompute,
        compile=False,
        per_microbatch=per_microbatch,
    )
    assert_close(loss, expected_loss)
    for name, gradient in actual.items():
        assert_close(gradient, expected[name], name)
    assert seeded_step(model, 2, compile=False)[0] != loss
    hr.Pipeline(model, F.mse_loss, **THREE).verify(rows(), target=rows())


def drop_twice(h):
    return F.dropout(F.dropout(h, 0.1), 0.1) * torch.rand(h.shape).lt(0.9)


OWN = torch.Generator()


@pytest.mark.parametrize("recompute", ["never", "always"])
@pytest.mark.parametrize(
    "drop",
    [
        drop_twice,
        lambda h: checkpoint(drop_twice, h, use_reentrant=False),
        lambda h: checkpoint(drop_twice, drop_twice(h), use_reentrant=True),
        lambda h: h * torch.rand(h.shape, generator=OWN).lt(0.9),
    ],
)
def test_the_backward_pass_uses_the_forward_mask(drop, recompute):
    layers = [Apply(lambda _m, h: drop(h)) for _ in range(3)]
    x = torch.ones(4, 64, requires_grad=True)
    output = hr.Pipeline(layers, checkpoint=recompute, **THREE)(x)
    output.sum().backward()
    assert_close(x.grad, output)
    assert len((output != 0).unique(dim=0)) == 4


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda h: (torch.manual_seed(5), F.dropout(h))[1], "seeds the random generator"),
        (
            lambda h: checkpoint(F.dropout, h, use_reentrant=False, preserve_rng_state=False),
            "preserve_rng_state=True",
        ),
    ],
)
def test_numbers_that_cannot_be_repeated_are_refused(function, message):
    with pytest.raises(RuntimeError, match=message):
        hr.Pipeline(around(lambda _m, h: function(h)), F.mse_loss, **THREE).step(
            rows(), target=rows()
        )


def test_a_layer_under_torch_compile():
    twins = Twins(mlp(2), compile=False)
    twins.model[1].compile(backend="aot_eager")
    twins.step(rows(), target=rows())


ALIASED = {
    "both require grad": lambda x: (x, x),
    "the input does": lambda x: (x, x.detach()),
    "the target does": lambda x: (x.detach(), x),
}


@pytest.mark.parametrize("case", ALIASED)
def test_a_write_that_the_target_would_miss_is_refused(case):
    twins = Twins(nn.Sequential(nn.ReLU(inplace=True), *mlp(2)), compile=False)
    x, y = ALIASED[case](rows().requires_grad_() * 1)
    with pytest.raises(hr.Error, match="an argument that shares memory with another"):
        twins.pipe.step(x, target=y)
    twins.both(lambda each: setattr(each[0], "inplace", False))
    x, y = ALIASED[case](rows().requires_grad_())
    twins.step(x, target=y)


def test_a_write_that_a_closure_would_miss_is_refused():
    x = rows().requires_grad_() * 1
    layers = [nn.ReLU(inplace=True), Apply(lambda _m, h: h + x[:1]), *mlp(2)]
    with pytest.raises(hr.Error, match="through a closure"):
        hr.Pipeline(layers, F.mse_loss, compile=False).step(x, target=rows())


def count_in_place(self, output, target):
    self.inner.calls.add_(1)
    return F.cross_entropy(output, target)


def count_anew(self, output, target):
    self.inner.calls = self.inner.calls + 1
    return F.cross_entropy(output, target)


@pytest.mark.parametrize("per_microbatch", [False, True])
@pytest.mark.parametrize("function", [count_in_place, count_anew])
def test_a_buffer_of_the_loss_is_updated_as_a_layers_is(kind, function, per_microbatch):
    model = nn.Sequential(nn.BatchNorm1d(6).eval(), *mlp(2))
    loss_fn = Apply(function, inner=Apply(None, calls=nn.Buffer(torch.zeros(()))), model=model)
    pipe = hr.Pipeline(
        model,
        loss_fn,
        ranks=2,
        microbatches=4,
        checkpoint="always",
        per_microbatch=per_microbatch,
        **kind,
    )
    x, y = rows(), torch.arange(8) % 6
    pipe.verify(x, target=y)
    with pytest.raises(IndexError):
        pipe.step(x, target=torch.arange(8))
    assert loss_fn.inner.calls == 0
    model.train()
    pipe.step(x, target=y)
    assert loss_fn.inner.calls == model[0].num_batches_tracked == (4 if per_microbatch else 1)
