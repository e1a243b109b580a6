"""A step gives the loss and gradients of the unsplit model."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import (
    FAMILIES,
    SCHEDULES,
    Around,
    Gpt,
    Twins,
    assert_close,
    assert_same_gradients,
    layered_gpt,
    mlp,
    rows,
    token_loss,
    tokens,
)
from torch import nn

import headrace as hr


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
@pytest.mark.parametrize("schedule", [*SCHEDULES, "auto"])
def test_each_schedule_on_each_number_of_ranks(schedule, ranks):
    twins = Twins(Gpt(), token_loss, ranks=ranks, schedule=schedule)
    twins.step(tokens(), target=tokens()).step(tokens(), target=tokens())
    assert {stage.rank for stage in twins.pipe.plan.stages} == set(range(ranks))
    Twins(mlp(), ranks=ranks, schedule=schedule).step(rows(), target=rows())


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_batches_of_any_size_and_length(schedule):
    twins = Twins(Gpt(), token_loss, ranks=3, schedule=schedule)
    for shape in [(10, 5), (3, 5), (1, 5), (8, 7), (10, 5)]:
        twins.step(tokens(*shape), target=tokens(*shape))


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("schedule", FAMILIES)
def test_every_family_with_any_number_of_micro_batches(schedule, ranks, kind):
    for microbatches in (1, 2, 7):
        options = {"ranks": ranks, "microbatches": microbatches, "schedule": schedule, **kind}
        Twins(layered_gpt(4), token_loss, **options).step(tokens(7), target=tokens(7))


def test_training_follows_the_plain_model():
    twins = Twins(Gpt(), token_loss)
    optimizers = [
        torch.optim.SGD(each.parameters(), 0.01) for each in (twins.pipe, twins.reference)
    ]
    for step in range(6):
        twins.step(tokens(), target=tokens())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad(set_to_none=step % 3 > 0)


def test_a_gradient_that_the_caller_keeps_is_not_overwritten(kind):
    model = mlp()
    pipe = hr.Pipeline(model, F.mse_loss, **kind)
    pipe.step(rows(), target=rows())
    kept, expected = model[0][0].weight.grad, model[0][0].weight.grad.clone()
    model.zero_grad()
    pipe.step(rows(), target=rows())
    assert torch.equal(kept, expected)


class Skips(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(4))
        self.register_buffer("offset", torch.randn(6))

    def forward(self, x):
        first = self.layers[0](x)
        mask, offset = first > 0, self.offset.clone()
        hr.pipe_split()
        hidden = self.layers[1](first.sin())
        hr.pipe_split()
        hidden = self.layers[2](self.layers[2](hidden.mul_(2).relu_()))
        hr.pipe_split()
        return self.layers[3](hidden) * first * mask + offset + self.layers[0](x)


@pytest.mark.parametrize(("schedule", "ranks"), [(s, 2 if s == "zb-v" else 4) for s in SCHEDULES])
def test_values_and_weights_that_skip_stages(schedule, ranks):
    Twins(Skips(), ranks=ranks, schedule=schedule).step(rows(), target=rows())


def test_frozen_and_unused_parameters(kind):
    model = mlp()
    model[0].unused = nn.Parameter(torch.ones(3))
    model[:4].requires_grad_(False)
    model[0].unused.requires_grad_()
    twins = Twins(model, split=["4"], schedule="zb-h1", **kind).step(rows(), target=rows())
    assert model[0].unused.grad is None
    twins.both(lambda each: each[6].requires_grad_(False))
    twins.step(rows(), target=rows())
    twins.both(lambda each: each.requires_grad_(True))
    twins.step(rows(), target=rows())


def test_gradients_reach_inputs_targets_and_what_made_them(kind):
    model, source, target = mlp(), rows().requires_grad_(), rows().requires_grad_()
    expected = torch.autograd.grad(F.mse_loss(model(source.sin()), target), [source, target])
    hr.Pipeline(model, F.mse_loss, **kind).step(source.sin(), target=target)
    assert_close(source.grad, expected[0])
    assert_close(target.grad, expected[1])


def test_a_weight_outside_the_model_gets_its_gradient(kind):
    model, x, y, temperature = mlp(), rows(), rows(), torch.tensor(2.0, requires_grad=True)

    def loss_fn(output, target):
        return F.mse_loss(output * temperature, target)

    (expected,) = torch.autograd.grad(loss_fn(model(x), y), temperature)
    hr.Pipeline(model, loss_fn, **kind).step(x, target=y)
    assert_close(temperature.grad, expected)


def test_hooks_see_the_whole_gradient_once(kind):
    twins, calls = Twins(mlp(), **kind), []
    twins.both(lambda each: each[2][0].weight.register_hook(lambda g: g.clamp(-1e-4, 1e-4)))
    twins.model[5][0].bias.register_post_accumulate_grad_hook(
        lambda p: calls.append(p.grad.clone())
    )
    twins.step(rows(), target=rows())
    assert len(calls) == 1
    assert_close(calls[0], twins.reference[5][0].bias.grad)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient * ctx.saved_tensors[0].cos()


def test_a_custom_function_keeps_its_own_backward():
    Twins(Around(lambda _m, h, _x: Reverse.apply(h))).step(rows(), target=rows())


def test_nested_and_keyword_arguments():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = mlp(2)

        def forward(self, pair, table, *, mask=None, double=False):
            hidden = self.body(pair[0] + pair[1]["b"] + table.sum(0)) * (2 if double else 1)
            return hidden if mask is None else hidden.masked_fill(mask, 0)

    twins = Twins(Model(), chunk_spec={"table": None})
    for keywords in [{}, {"double": True}, {"mask": rows() > 0}, {"mask": None}]:
        twins.step((rows(), {"b": rows()}), rows(3), target=rows(), **keywords)


def test_a_batch_along_another_dimension_and_strided_inputs(kind):
    twins = Twins(mlp(), chunk_spec={0: 1, "target": -2}, **kind)
    twins.step(torch.randn(3, 8, 12)[..., ::2], target=torch.randn(8, 3, 6).transpose(0, 1))


@pytest.mark.parametrize("checkpoint", ["except_last", "always"])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_recomputation(schedule, checkpoint):
    Twins(Gpt(), token_loss, schedule=schedule, checkpoint=checkpoint).step(
        tokens(), target=tokens()
    )


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
def test_other_dtypes(dtype, kind):
    model = nn.Sequential(*(nn.Linear(6, 6, dtype=dtype) for _ in range(4)))
    twins = Twins(model, lambda output, target: (output.conj() - target).abs().mean(), **kind)
    twins.step(torch.randn(8, 6, dtype=dtype), target=torch.randn(8, 6, dtype=dtype))


def leave_gradients_unrounded(linear):
    """As compiled stages do, where autocast would round each micro-batch's to bfloat16."""
    terms = {}

    def note(_, inputs, output):
        x = inputs[0].detach().bfloat16().float()
        output.register_hook(lambda g: terms.update(weight=g.float().T @ x, bias=g.float().sum(0)))

    linear.register_forward_hook(note)
    for name, parameter in linear.named_parameters():
        parameter.register_hook(lambda _, name=name: terms[name])


def test_autocast_and_a_scaled_loss(kind):
    model, x, y = mlp(4), rows(), rows()
    reference = copy.deepcopy(model)
    for layer in reference if kind["compile"] else ():
        leave_gradients_unrounded(layer[0])
    for part, target in zip(x.chunk(2), y.chunk(2), strict=True):
        with torch.autocast("cpu", torch.bfloat16):
            loss = F.mse_loss(reference(part), target)
        (loss * 512).backward()
    with torch.autocast("cpu", torch.bfloat16):
        model(x)  # fills autocast's cache of weights
        hr.Pipeline(model, F.mse_loss, microbatches=2, **kind).step(x, target=y, loss_scale=1024)
    assert_same_gradients(model, reference)


def test_a_grad_scaler_skips_an_overflow_and_then_trains(kind):
    twins, scaler = Twins(mlp(4), **kind), torch.amp.GradScaler("cpu", init_scale=2.0**10)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (twins.pipe, twins.reference)]
    for overflows in (True, False):
        x, y = rows(), rows() * (1e37 if overflows else 1)
        optimizers[0].zero_grad()
        twins.pipe.step(x, target=y, loss_scale=scaler.scale(torch.ones(())))
        scaler.step(optimizers[0])
        scaler.update()
    assert scaler.get_scale() == 2.0**9
    F.mse_loss(twins.reference(x), y).backward()
    optimizers[1].step()
    torch.testing.assert_close(twins.model.state_dict(), twins.reference.state_dict())


@pytest.mark.parametrize(
    ("dtype", "grad_dtype"),
    [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16), (torch.float32, None)],
)
def test_a_gradient_has_its_parameters_grad_dtype(kind, dtype, grad_dtype):
    model = mlp(2).to(dtype)
    reference, x = copy.deepcopy(model), rows().to(dtype)
    for parameter in (*model.parameters(), *reference.parameters()):
        parameter.grad_dtype = grad_dtype
    pipe = hr.Pipeline(model, F.mse_loss, ranks=2, microbatches=2, **kind)
    for _ in range(2):
        pipe.step(x, target=x)
        F.mse_loss(reference(x), x).backward()
        assert_same_gradients(model, reference, 1e-4 if grad_dtype is None else 2e-2)
